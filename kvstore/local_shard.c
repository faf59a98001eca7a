#include "kvstore/local_shard.h"

#include "kvstore/context/context_table.h"
#include "kvstore/index/block_table.h"
#include "kvstore/index/chain.h"
#include "kvstore/namespaces.h"
#include "kvstore/segment/drive_health.h"
#include "kvstore/segment/segment.h"
#include "kvstore/transfer/deletion.h"

#include <stdlib.h>

struct hx_shard_pin {
    hx_store *store;
    hx_pins pins;
};

hx_status hx_shard_pin_take(const hx_chain *shard, hx_tier tier, bool forced, hx_shard_pin **hold_out)
{
    hx_shard_pin *hold = malloc(sizeof *hold);
    if (!hold)
        return HX_OUT_OF_MEMORY();
    hold->store = shard->store;
    hx_store_lock(shard->store);
    hx_status status = hx_context_pin(shard, tier, &hold->pins);
    if (status != HX_OK && forced)
        status = hx_pins_take(shard, HX_DISK, &hold->pins);
    hx_store_unlock(shard->store);
    if (status == HX_OK)
        *hold_out = hold;
    else
        free(hold);
    return status;
}

void hx_shard_pin_release(hx_shard_pin *hold)
{
    if (!hold)
        return;
    hx_store_lock(hold->store);
    hx_pins_release(hold->store, &hold->pins);
    hx_store_unlock(hold->store);
    free(hold);
}

void hx_local_shard_warm(const hx_chain *shard, hx_tier tier, int64_t deadline_ns)
{
    hx_store_lock(shard->store);
    hx_context_warm(shard, tier, deadline_ns);
    hx_store_unlock(shard->store);
}

bool hx_local_shard_is_durable(const hx_chain *shard, bool trusted)
{
    hx_store *store = shard->store;
    bool durable = true;
    hx_store_lock(store);
    for (size_t depth = 0; durable && depth < hx_chain_blocks(shard); depth++) {
        const hx_block *block = hx_chain_block(shard, depth);
        durable = block && block->segment && !hx_block_is_offline(store, block) &&
                  (hx_block_is_durable(store, block) || (trusted && hx_block_is_unverified(block)));
    }
    hx_store_unlock(store);
    return durable;
}

bool hx_local_shard_is_pinned(hx_store *store, const hx_key *key)
{
    hx_store_lock(store);
    bool held = hx_pinned_tiers(store, key) != 0;
    hx_store_unlock(store);
    return held;
}

static hx_status delete_listed(hx_store *store, const hx_key_list *list, hx_key *unheld, bool purge,
                               int64_t deadline_ns, uint8_t *deleted_bits)
{
    hx_namespace *space;
    if (hx_namespace_find(store, list->tenant, list->namespace_name, &space) != HX_OK ||
        (list->of_shards && !(space = hx_namespace_of_shards(store, space))))
        return HX_OK;
    uint32_t count = 0;
    for (size_t i = 0; i < list->count; i++) {
        if (hx_pinned_tiers(store, &list->keys[i]))
            continue;
        unheld[count++] = list->keys[i];
        if (deleted_bits && hx_index_find(store, &list->keys[i]))
            deleted_bits[i / 8] |= 1 << i % 8;
    }
    hx_delete_set targets = {hx_namespace_hold(space), unheld, {0, count}, .scattered = true};
    hx_status status = hx_delete_blocks(store, &targets, purge, deadline_ns, &(size_t){0});
    hx_namespace_release(space);
    return status;
}

hx_status hx_store_delete_keys(hx_store *store, const hx_key_list *list, bool purge, int64_t deadline_ns,
                               uint8_t *deleted_bits)
{
    hx_key *unheld = malloc((list->count + 1) * sizeof *unheld);
    if (!unheld)
        return HX_OUT_OF_MEMORY();
    hx_store_lock(store);
    hx_status status = delete_listed(store, list, unheld, purge, deadline_ns, deleted_bits);
    hx_store_unlock(store);
    free(unheld);
    return status;
}

hx_status hx_store_delete_unpinned(hx_store *store, const char *tenant, bool purge, int64_t deadline_ns)
{
    hx_namespace *spaces[HX_MAX_NAMESPACES];
    size_t count = 0;
    hx_store_lock(store);
    HX_LIST_EACH (link, &store->names) {
        hx_namespace *space = HX_CONTAINER(link, hx_name, link)->space;
        if (!strcmp(space->spec.tenant, tenant))
            spaces[count++] = hx_namespace_hold(space);
    }
    hx_status status = HX_OK;
    for (size_t i = 0; i < count; i++) {
        status = status == HX_OK ? hx_delete_unpinned(store, spaces[i], purge, false, deadline_ns) : status;
        hx_namespace_release(spaces[i]);
    }
    hx_store_unlock(store);
    return status;
}
