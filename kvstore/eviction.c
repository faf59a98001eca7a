#include "kvstore/eviction.h"

#include "kvstore/prefix_index.h"
#include "kvstore/resident.h"
#include "kvstore/run.h"

/* NULL unless the tier holds the block. */
static hx_policy_node *node_of(hx_block *block, hx_level level)
{
    if (!block)
        return NULL;
    if (level == HX_DISK)
        return block->run || block->dirty ? &block->on_disk : NULL;
    return block->in[level] ? &block->in[level]->node : NULL;
}

static hx_block *block_of(hx_policy_node *node, hx_level level)
{
    return level == HX_DISK ? HX_CONTAINER(node, hx_block, on_disk) : HX_CONTAINER(node, hx_resident, node)->block;
}

void hx_eviction_admit(hx_store *store, hx_block *block, hx_level level)
{
    hx_policy_node *parent = node_of(hx_index_parent(store, block), level);
    hx_policy_admit(&store->policies[level], node_of(block, level), parent, !parent && block->depth > 0);
}

void hx_eviction_remove(hx_store *store, hx_block *block, hx_level level)
{
    hx_policy_remove(&store->policies[level], node_of(block, level));
}

void hx_eviction_touch(hx_store *store, hx_block *block)
{
    hx_block *parent_block = hx_index_parent(store, block);
    for (hx_level level = HX_DEVICE; level < HX_LEVELS; level++) {
        hx_policy_node *node = node_of(block, level), *parent = node_of(parent_block, level);
        if (node)
            hx_policy_touch(&store->policies[level], node, parent, !parent && block->depth > 0);
    }
}

float hx_eviction_promise(hx_store *store, const hx_block *block)
{
    (void)store;
    return 1 / (1 + (float)block->depth);
}

static void spare(hx_store *store, hx_block *block)
{
    if (block)
        block->spared_in_scan = store->scans;
}

hx_scan hx_scan_start(hx_store *store, hx_level level, const hx_key *parent, bool passing_through)
{
    store->scans++;
    if (parent)
        spare(store, hx_index_find(store, parent));
    return (hx_scan){.store = store, .level = level, .passing_through = passing_through};
}

hx_block *hx_scan_next(hx_scan *scan)
{
    hx_store *store = scan->store;
    hx_level level = scan->level;
    for (hx_policy_node *node; (node = hx_policy_next_victim(&store->policies[level], scan->last_skipped));) {
        hx_block *block = block_of(node, level);
        bool unwritten = level == HX_DISK && !block->run;
        bool pinned = !unwritten && (level == HX_DISK ? block->run->pins : block->in[level]->pins) > 0;
        bool may_go = scan->passing_through && (block->run || block->in[HX_DEVICE]);
        if (!pinned && !unwritten && (block->spared_in_scan != store->scans || may_go))
            return block;
        ++*(pinned ? &scan->pinned : &scan->needed);
        scan->last_skipped = node;
        spare(store, hx_index_parent(store, block)); /* which the walk has yet to reach */
    }
    return NULL;
}

void hx_eviction_evict(hx_store *store, hx_block *block, hx_level level)
{
    store->counters.levels[level].evicted_blocks++;
    if (level == HX_DISK)
        hx_run_detach(store, block);
    else
        hx_resident_detach(store, block->in[level]);
}

void hx_store_evict_all(hx_store *store, hx_level level)
{
    hx_store_lock(store);
    hx_scan scan = hx_scan_start(store, level, NULL, false);
    for (hx_block *victim; (victim = hx_scan_next(&scan));)
        hx_eviction_evict(store, victim, level);
    hx_store_unlock(store);
}
