#include "kvstore/index/observer.h"

#include "kvstore/index/buckets.h"
#include "kvstore/index/lookup.h"

void hx_observers_add(const hx_namespace *space, const hx_block *block, const hx_key *parent, const uint32_t *tokens)
{
    HX_LIST_EACH (link, &space->observers) {
        hx_block_observer *observer = HX_CONTAINER(link, hx_block_observer, link);
        if (observer->add)
            observer->add(observer, block, parent, tokens);
    }
}

void hx_observers_add_from(const hx_chain *chain, size_t depth, const hx_block *block)
{
    const hx_namespace *space = chain->space;
    if (!hx_list_empty(&space->observers) && !chain->prefix.salt_bytes && depth < chain->prefix.plain_blocks)
        hx_observers_add(space, block, &chain->prefix.keys[depth],
                         chain->prefix.tokens + depth * space->spec.block_tokens);
}

void hx_observers_expect(const hx_chain *chain, size_t depth)
{
    if (depth % HX_EXPECTED_KEYS)
        return;
    HX_LIST_EACH (link, &chain->space->observers) {
        hx_block_observer *observer = HX_CONTAINER(link, hx_block_observer, link);
        if (observer->expect)
            observer->expect(observer, &chain->prefix.keys[depth + 1], hx_chain_blocks(chain) - depth);
    }
}

void hx_observers_note(const hx_namespace *space, const hx_block *block)
{
    HX_LIST_EACH (link, &space->observers) {
        hx_block_observer *observer = HX_CONTAINER(link, hx_block_observer, link);
        observer->note(observer, block);
    }
}

void hx_observers_forget(const hx_namespace *space, const hx_block *block)
{
    HX_LIST_EACH (link, &space->observers) {
        hx_block_observer *observer = HX_CONTAINER(link, hx_block_observer, link);
        observer->forget(observer, block);
    }
}
