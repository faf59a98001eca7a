#include "kvstore/index/chain.h"

#include "kvstore/index/lookup.h"

const hx_chain *hx_chain_group(const hx_chain *chain, uint32_t number)
{
    for (chain = chain->first_group; number > 0; number--)
        chain = chain->next_group;
    return chain;
}

size_t hx_chain_first_needed(const hx_chain *chain)
{
    hx_group own = hx_spec_group(&chain->space->spec, chain->space->spec.group);
    const hx_prefix *prefix = &chain->prefix;
    size_t first =
        hx_group_needs(&own, hx_chain_whole_tokens(chain) + prefix->tokens_before + prefix->tokens_after).first;
    return HX_MIN(first - HX_MIN(first, prefix->tokens_before / own.block_tokens), hx_chain_blocks(chain));
}

bool hx_chain_spans_groups(const hx_chain *chain)
{
    return hx_spec_has_groups(&chain->space->spec) && !chain->is_shard;
}

size_t hx_chain_blocks(const hx_chain *chain)
{
    return hx_prefix_blocks(&chain->prefix);
}

size_t hx_chain_whole_tokens(const hx_chain *chain)
{
    return hx_chain_blocks(chain) * chain->prefix.block_tokens;
}

size_t hx_chain_common_blocks(const hx_chain *chain, const hx_chain *other)
{
    size_t same = 0, differ = HX_MIN(hx_chain_blocks(chain), hx_chain_blocks(other)) + 1;
    while (differ - same > 1) {
        size_t middle = (same + differ) / 2;
        *(hx_key_equal(&chain->prefix.keys[middle], &other->prefix.keys[middle]) ? &same : &differ) = middle;
    }
    return same;
}

const hx_namespace_spec *hx_chain_spec(const hx_chain *chain)
{
    return &chain->space->spec;
}

const uint32_t *hx_chain_tokens(const hx_chain *chain, size_t *count_out)
{
    *count_out = chain->prefix.token_count;
    return chain->prefix.tokens;
}

const void *hx_chain_salt(const hx_chain *chain, size_t *size_out)
{
    *size_out = chain->prefix.salt_bytes;
    return chain->prefix.salt;
}

bool hx_chain_has_own_devices(const hx_chain *chain)
{
    return chain->space->tenant->in[HX_DEVICE].confined;
}

const hx_key *hx_chain_keys(const hx_chain *chain)
{
    return chain->prefix.keys;
}

size_t hx_chain_plain_blocks(const hx_chain *chain)
{
    return chain->prefix.plain_blocks;
}

const char *hx_chain_namespace(const hx_chain *chain)
{
    return chain->namespace_name;
}
