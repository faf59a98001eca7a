#include "kvstore/shard_paths.h"

#include "kvstore/index/block_copy.h"
#include "kvstore/index/block_table.h"
#include "kvstore/index/lookup.h"
#include "kvstore/private.h"
#include "kvstore/schema/step.h"
#include "kvstore/segment/catalog.h"
#include "kvstore/transfer/writer.h"

/* Of the index, in one stretch of a walk. */
enum { SCANNED_BLOCKS = 1 << 16 };

/* ---- Steps. All below is with the lock, up to the functions that take it. */

/* The group whose blocks link a shard's steps, or NULL. */
static const hx_namespace *linking_group(const hx_namespace *space)
{
    if (!hx_spec_has_fixed_depths(&space->spec))
        return NULL;
    for (space = hx_namespace_group(space, 0); space && hx_spec_is_sparse(&space->spec);)
        space = hx_namespace_next_group(space);
    return space;
}

static uint32_t blocks_a_step(const hx_namespace *group)
{
    return hx_spec_step_tokens(&group->spec) / group->spec.block_tokens;
}

static hx_key step_key_of(const hx_namespace *group, const hx_block *block)
{
    hx_key key = hx_block_key(block);
    uint32_t count = blocks_a_step(group);
    return hx_step_block_key(&group->spec, &key, count - 1 - block->depth % count);
}

static hx_block *block_in_step(const hx_index *index, const hx_namespace *group, const hx_key *step_key, uint32_t later)
{
    hx_key key = hx_step_block_key(&group->spec, step_key, later);
    return hx_index_find(index, &key);
}

/* One of a step's blocks stands for them all. */
static const hx_block *last_in_step(const hx_index *index, const hx_namespace *space, const hx_key *step_key)
{
    const hx_block *block = NULL;
    for (space = hx_namespace_group(space, 0); space && !block; space = hx_namespace_next_group(space))
        for (uint32_t later = 0, count = blocks_a_step(space); later < count && !block; later++)
            block = block_in_step(index, space, step_key, later);
    return block;
}

/* A block names its parent by a part of the key, which is all that eviction needs to link them again. */
static hx_key step_key_before(const hx_index *index, const hx_namespace *space, const hx_key *step_key)
{
    hx_key key = {{0}};
    for (space = hx_namespace_group(space, 0); space; space = hx_namespace_next_group(space)) {
        const hx_block *first = block_in_step(index, space, step_key, blocks_a_step(space) - 1);
        if (!first)
            continue;
        uint64_t prefix = first->parent;
        memcpy(&key, &prefix, sizeof prefix);
        return hx_step_block_key(&space->spec, &key, 0);
    }
    return key;
}

/* ---- Paths */

static bool ends_path(const hx_index *index, const hx_block *block)
{
    const hx_namespace *space = hx_block_space(index, block);
    if (!space->holds_shards || !space->names || (block->named && !hx_spec_has_groups(&space->spec)))
        return false;
    if (linking_group(space))
        return linking_group(space) == space && !hx_block_children(block);
    hx_key step_key = step_key_of(space, block);
    return last_in_step(index, space, &step_key) == block;
}

static void trace_lone_step(const hx_index *index, const hx_block *block, hx_shard_path *path)
{
    const hx_namespace *space = hx_block_space(index, block);
    uint32_t last = path->steps - 1;
    memset(path->keys, 0, last * sizeof *path->keys);
    for (uint32_t step = 0; step <= last; step++)
        path->ages[step] = hx_block_age_of(index, block);
    path->keys[last] = step_key_of(space, block);
    if (last)
        path->keys[last - 1] = step_key_before(index, space, &path->keys[last]);
}

/* False if it has lost its start. `*fork_out` is the step after its last wide branch, or 0. */
static bool trace(const hx_index *index, const hx_block *block, unsigned fork_children, hx_shard_path *path,
                  uint32_t *fork_out)
{
    const hx_namespace *space = hx_block_space(index, block);
    uint32_t count = blocks_a_step(space);
    path->fingerprint = space->spec.fingerprint;
    path->steps = hx_spec_has_fixed_depths(&space->spec) ? block->depth / count + 1 : 1;
    path->is_lone = !linking_group(space);
    *fork_out = 0;
    if (path->steps > HX_PATH_STEPS)
        return false;
    if (path->is_lone) {
        trace_lone_step(index, block, path);
        return true;
    }
    for (uint32_t traced = path->steps; block; block = hx_index_parent(index, block)) {
        if (block->depth / count < traced) {
            if (!*fork_out && traced < path->steps && hx_block_children(block) >= fork_children)
                *fork_out = traced;
            path->keys[--traced] = step_key_of(space, block);
            path->ages[traced] = hx_block_age_of(index, block);
        }
        if (!block->depth)
            return true;
    }
    return false;
}

static hx_block *find_end(const hx_index *index, const hx_path_end *end)
{
    hx_block *block = hx_index_block(index, end->number);
    if (!block || !block->place)
        return NULL;
    hx_key key = hx_block_key(block);
    const hx_namespace *space = hx_block_space(index, block);
    return hx_key_prefix(&key) == end->key_prefix && space->holds_shards && space->names ? block : NULL;
}

bool hx_store_scan_paths(hx_store *store, unsigned fork_children, uint32_t *cursor, size_t most, hx_path_end *ends_out,
                         size_t *count_out)
{
    hx_index *index = store->index;
    bool has_more = true;
    *count_out = 0;
    hx_lock_acquire(&store->lock);
    for (size_t i = 0; has_more && i < SCANNED_BLOCKS && *count_out < most; i++, hx_lock_yield(&store->lock)) {
        hx_block *block = NULL;
        hx_shard_path path;
        uint32_t fork;
        has_more = hx_index_scan(index, cursor, &block);
        if (!block || !ends_path(index, block) || !trace(index, block, fork_children, &path, &fork))
            continue;
        hx_key key = hx_block_key(block);
        ends_out[(*count_out)++] =
            (hx_path_end){hx_key_prefix(&key), hx_key_prefix(&path.keys[path.is_lone ? path.steps - 1 : 0]),
                          fork ? hx_key_prefix(&path.keys[fork]) : 0, hx_block_worth_of(index, block), *cursor};
    }
    hx_lock_release(&store->lock);
    return has_more;
}

bool hx_store_read_path(hx_store *store, const hx_path_end *end, hx_shard_path *path_out)
{
    hx_lock_acquire(&store->lock);
    const hx_block *block = find_end(store->index, end);
    bool is_there = block && trace(store->index, block, UINT32_MAX, path_out, &(uint32_t){0});
    hx_lock_release(&store->lock);
    return is_there;
}

static size_t drop_step(hx_index *index, const hx_namespace *space, const hx_key *step_key)
{
    size_t dropped = 0;
    for (space = hx_namespace_group(space, 0); space; space = hx_namespace_next_group(space)) {
        for (uint32_t later = 0, count = blocks_a_step(space); later < count; later++) {
            hx_block *block = block_in_step(index, space, step_key, later);
            if (block && !block->named) {
                hx_index_delete(index, block);
                dropped++;
            }
        }
    }
    return dropped;
}

/* A path that has lost its start meanwhile goes as far as it reaches. */
static size_t drop_from_end(hx_index *index, const hx_block *block)
{
    const hx_namespace *space = hx_block_space(index, block);
    bool is_linked = linking_group(space) != NULL;
    uint32_t count = blocks_a_step(space);
    size_t dropped = 0;
    while (block && !(is_linked && hx_block_children(block))) {
        hx_key step_key = step_key_of(space, block);
        const hx_block *before = is_linked ? block : NULL;
        for (uint32_t left = block->depth % count + 1; before && left > 0; left--)
            before = hx_index_parent(index, before);
        dropped += drop_step(index, space, &step_key);
        block = before;
    }
    return dropped;
}

hx_status hx_store_drop_path(hx_store *store, const hx_path_end *end, int64_t deadline_ns, size_t *dropped)
{
    hx_lock_acquire(&store->lock);
    const hx_block *block = find_end(store->index, end);
    if (block)
        *dropped += drop_from_end(store->index, block);
    hx_status status = hx_catalog_is_behind(store->disk) ? hx_writer_sync(store->transfers, false, deadline_ns) : HX_OK;
    hx_lock_release(&store->lock);
    return status;
}

/* ---- Chains over them */

hx_status hx_path_open(hx_store *store, const char *tenant, const char *namespace_name, const hx_key *keys,
                       size_t steps, hx_chain **chain_out)
{
    hx_chain_source source = {.shard_parent = &(hx_key){{0}}, .stored_keys = keys, .stored_count = steps};
    return hx_chain_create_from(store, tenant, namespace_name, &source, chain_out);
}

void hx_path_restore_ages(const hx_chain *chain, hx_range blocks, const hx_block_age *ages, uint64_t arrival)
{
    hx_lock *lock = hx_chain_lock(chain);
    hx_lock_acquire(lock);
    for (size_t depth = blocks.first; depth < blocks.first + blocks.count; depth++, hx_lock_yield(lock)) {
        hx_block *block = hx_chain_block(chain, depth);
        if (block)
            hx_block_restore_age(chain->index, block, ages[depth / hx_chain_step_blocks(chain)], arrival);
    }
    hx_lock_release(lock);
}
