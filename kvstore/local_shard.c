#include "kvstore/local_shard.h"

#include "kvstore/index/block.h"
#include "kvstore/index/block_table.h"
#include "kvstore/index/block_use.h"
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

const hx_prefix *hx_chain_steps(const hx_chain *chain)
{
    return chain->steps;
}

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

/* ---- Lists of keys */

/* Goes through a list's blocks, one group after another. With the lock, which it lets go of now and then. */
typedef struct block_cursor {
    hx_store *store;
    const hx_key_list *list;
    hx_step_layout layout;
    hx_namespace *space; /* held */
    hx_namespace *group; /* NULL after the last */
    size_t passed;       /* of the group's blocks */

    /* The present block. */
    hx_key key;
    size_t step, place; /* among the list's steps, and among all their blocks */
} block_cursor;

/* Takes the lock. */
static block_cursor start_cursor(hx_store *store, const hx_key_list *list)
{
    hx_namespace *space;
    hx_lock_acquire(&store->lock);
    if (hx_namespace_find(&store->names, list->tenant, list->namespace_name, &space) != HX_OK ||
        (list->of_shards && !(space = hx_namespace_of_shards(&store->names, space))))
        return (block_cursor){.store = store};
    hx_step_layout layout = hx_step_layout_of(&space->spec);
    return (block_cursor){store, list, layout, hx_namespace_hold(space),
                          .group = layout.blocks == list->step_blocks ? space : NULL};
}

static void end_cursor(const block_cursor *at)
{
    if (at->space)
        hx_namespace_release(at->space);
    hx_lock_release(&at->store->lock);
}

/* False after the group's last. */
static bool next_block(block_cursor *at)
{
    hx_range own = at->layout.groups[at->group->spec.group];
    if (at->passed == at->list->count * own.count)
        return false;
    hx_lock_yield(&at->store->lock);
    uint32_t nth = (uint32_t)(at->passed % own.count);
    at->step = at->passed++ / own.count;
    at->place = at->step * at->layout.blocks + own.first + nth;
    at->key = hx_step_block_key(&at->group->spec, &at->list->keys[at->step], own.count - 1 - nth);
    return true;
}

static void next_group(block_cursor *at)
{
    at->group = hx_namespace_next_group(at->group);
    at->passed = 0;
}

bool hx_store_has_pinned_keys(hx_store *store, const hx_key_list *list)
{
    bool pinned = false;
    block_cursor at = start_cursor(store, list);
    for (; at.group; next_group(&at))
        while (!pinned && next_block(&at))
            pinned = hx_pinned_tiers(store->index, &at.key) != 0;
    end_cursor(&at);
    return pinned;
}

bool hx_store_has_unpinned_blocks(hx_store *store, const hx_key_list *list)
{
    bool found = false;
    block_cursor at = start_cursor(store, list);
    for (; at.group; next_group(&at)) {
        while (!found && next_block(&at)) {
            const hx_block *block = hx_index_find(store->index, &at.key);
            found = block && !block->named;
        }
    }
    end_cursor(&at);
    return found;
}

void hx_store_find_keys(hx_store *store, const hx_key_list *list, uint8_t *tiers, uint8_t *children)
{
    block_cursor at = start_cursor(store, list);
    for (; at.group; next_group(&at)) {
        while (next_block(&at)) {
            const hx_block *block = hx_index_find(store->index, &at.key);
            if (block && hx_block_tier(block) != HX_TIERS && !hx_block_is_offline(store->index, block))
                tiers[at.place] = (uint8_t)(hx_block_tier(block) + 1);
            if (block && children && !hx_spec_is_sparse(&at.group->spec))
                children[at.place] = (uint8_t)HX_MIN(hx_block_children(block), UINT8_MAX);
        }
    }
    end_cursor(&at);
}

/* Whether a named context has the present step's tokens, which only a full group's pins tell. */
static bool is_step_pinned(const block_cursor *at)
{
    const hx_namespace *full = at->space;
    while (full && hx_spec_is_sparse(&full->spec))
        full = hx_namespace_next_group(full);
    if (!full)
        return false;
    hx_key key = hx_step_block_key(&full->spec, &at->list->keys[at->step], 0);
    return hx_pinned_tiers(at->store->index, &key) != 0;
}

static hx_status delete_group(block_cursor *at, bool purge, int64_t deadline_ns, uint8_t *deleted_bits)
{
    const hx_key_list *list = at->list;
    hx_index *index = at->store->index;
    hx_group shape = hx_spec_group(&at->group->spec, at->group->spec.group);
    size_t step_blocks = at->layout.groups[at->group->spec.group].count;
    size_t first_needed = hx_group_needs(&shape, list->resume_tokens).first;
    hx_key *keys = malloc((list->count * step_blocks + 1) * sizeof *keys);
    if (!keys)
        return HX_OUT_OF_MEMORY();
    hx_delete_set set = {at->group, keys, .scattered = true};
    for (size_t depth = list->first_step * step_blocks; next_block(at); depth++) {
        if (hx_pinned_tiers(index, &at->key) || (depth < first_needed && (list->keeps_earlier || is_step_pinned(at))))
            continue;
        keys[set.depths.count++] = at->key;
        if (deleted_bits && hx_index_find(index, &at->key))
            deleted_bits[at->place / 8] |= 1 << at->place % 8;
    }
    hx_status status = hx_delete_blocks(at->store->transfers, &set, purge, deadline_ns, &(size_t){0});
    free(keys);
    return status;
}

hx_status hx_store_delete_keys(hx_store *store, const hx_key_list *list, bool purge, int64_t deadline_ns,
                               uint8_t *deleted_bits)
{
    hx_status status = HX_OK;
    block_cursor at = start_cursor(store, list);
    for (; at.group && status == HX_OK; next_group(&at))
        status = delete_group(&at, purge, deadline_ns, deleted_bits);
    end_cursor(&at);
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
