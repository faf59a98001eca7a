#include "kvstore/local_shard.h"

#include "kvstore/index/block.h"
#include "kvstore/index/block_table.h"
#include "kvstore/index/context_pins.h"
#include "kvstore/index/lookup.h"
#include "kvstore/private.h"
#include "kvstore/transfer/deletion.h"
#include "kvstore/transfer/load_start.h"

#include <stdlib.h>
#include <string.h>

struct hx_shard_pin {
    hx_lock *lock;
    hx_index *index;
    hx_pins pins;
};

hx_status hx_shard_pin_take(const hx_chain *shard, hx_tier tier, bool forced, hx_shard_pin **pin_out)
{
    hx_shard_pin *pin = malloc(sizeof *pin);
    if (!pin)
        return HX_OUT_OF_MEMORY();
    pin->lock = hx_chain_lock(shard);
    pin->index = shard->index;
    hx_lock_acquire(hx_chain_lock(shard));
    hx_status status = hx_pins_reserve(shard, tier, &pin->pins);
    if (status != HX_OK && forced)
        status = hx_pins_take(shard, HX_DISK, &pin->pins);
    hx_lock_release(hx_chain_lock(shard));
    if (status == HX_OK)
        *pin_out = pin;
    else
        free(pin);
    return status;
}

void hx_shard_pin_release(hx_shard_pin *pin)
{
    if (!pin)
        return;
    hx_lock_acquire(pin->lock);
    hx_pins_release(pin->index, &pin->pins);
    hx_lock_release(pin->lock);
    free(pin);
}

void hx_local_shard_warm(const hx_chain *shard, hx_tier tier, int64_t deadline_ns)
{
    hx_lock_acquire(hx_chain_lock(shard));
    hx_chain_warm(shard, tier, deadline_ns, NULL);
    hx_lock_release(hx_chain_lock(shard));
}

bool hx_local_shard_is_pinned(hx_store *store, const hx_key *key)
{
    hx_lock_acquire(&store->lock);
    bool pinned = hx_pinned_tiers(store->index, key) != 0;
    hx_lock_release(&store->lock);
    return pinned;
}

static hx_status delete_listed(hx_store *store, const hx_key_list *list, hx_key *unpinned, bool purge,
                               int64_t deadline_ns, uint8_t *deleted_bits)
{
    hx_namespace *space;
    if (hx_namespace_find(&store->names, list->tenant, list->namespace_name, &space) != HX_OK ||
        (list->of_shards && !(space = hx_namespace_of_shards(&store->names, space))))
        return HX_OK;
    uint32_t count = 0;
    for (size_t i = 0; i < list->count; i++) {
        if (hx_pinned_tiers(store->index, &list->keys[i]))
            continue;
        unpinned[count++] = list->keys[i];
        if (deleted_bits && hx_index_find(store->index, &list->keys[i]))
            deleted_bits[i / 8] |= 1 << i % 8;
    }
    hx_delete_set set = {hx_namespace_hold(space), unpinned, {0, count}, .scattered = true};
    hx_status status = hx_delete_blocks(store->transfers, &set, purge, deadline_ns, &(size_t){0});
    hx_namespace_release(space);
    return status;
}

hx_status hx_store_delete_keys(hx_store *store, const hx_key_list *list, bool purge, int64_t deadline_ns,
                               uint8_t *deleted_bits)
{
    hx_key *unpinned = malloc((list->count + 1) * sizeof *unpinned);
    if (!unpinned)
        return HX_OUT_OF_MEMORY();
    hx_lock_acquire(&store->lock);
    hx_status status = delete_listed(store, list, unpinned, purge, deadline_ns, deleted_bits);
    hx_lock_release(&store->lock);
    free(unpinned);
    return status;
}

hx_status hx_store_delete_unpinned(hx_store *store, const char *tenant, bool purge, int64_t deadline_ns)
{
    hx_namespace *spaces[HX_MAX_NAMESPACES];
    size_t count = 0;
    hx_lock_acquire(&store->lock);
    HX_LIST_EACH (link, &store->names.list) {
        hx_namespace *space = HX_CONTAINER(link, hx_name, link)->space;
        if (!strcmp(space->spec.tenant, tenant))
            spaces[count++] = hx_namespace_hold(space);
    }
    hx_status status = HX_OK;
    for (size_t i = 0; i < count; i++) {
        for (hx_namespace *group = spaces[i]; group && status == HX_OK; group = hx_namespace_next_group(group))
            status = hx_delete_unpinned(store->transfers, group, purge, false, deadline_ns);
        hx_namespace_release(spaces[i]);
    }
    hx_lock_release(&store->lock);
    return status;
}
