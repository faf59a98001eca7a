#include "kvstore/index/upkeep.h"

#include "base/thread.h"
#include "kvstore/index/block_copy.h"
#include "kvstore/index/block_table.h"
#include "kvstore/index/lazy_array.h"
#include "kvstore/index/private.h"

enum { CATALOG_POLL_MS = 1 };

/* For one hold of the lock. */
static void sweep(hx_index *index)
{
    hx_upkeep *own = &index->upkeep;
    while (index->counters->deleted_blocks && !hx_lock_is_due(index->lock)) {
        hx_block *block;
        if (!hx_index_scan(index, &own->cursor, &block))
            own->cursor = 0;
        else if (block && !hx_block_space(index, block)->names)
            hx_index_delete(index, block);
    }
    hx_lock_pause(index->lock);
}

/* As hx_block_table_back, for the structs of copies in DRAM. */
static bool back_copies(hx_index *index)
{
    void *step = hx_slab_next_step(&index->copies[HX_DRAM]);
    if (!step)
        return false;
    hx_lock_release(index->lock);
    hx_lazy_array_back(step);
    hx_lock_acquire(index->lock);
    return true;
}

static void *serve(void *argument)
{
    hx_index *index = argument;
    hx_upkeep *own = &index->upkeep;
    hx_lock_acquire(index->lock);
    while (!own->stopping) {
        if (hx_block_table_back(index) || back_copies(index))
            continue;
        if (!index->counters->deleted_blocks) {
            hx_wait_queue_wake_all(&own->swept);
            hx_wait_queue_wait(&own->wake, index->lock, INT64_MAX);
        } else if (index->disk.is_behind && index->disk.is_behind(index->disk.context)) {
            hx_wait_queue_wait(&own->wake, index->lock, hx_deadline_in_ms(CATALOG_POLL_MS));
        } else {
            sweep(index);
        }
    }
    hx_lock_release(index->lock);
    return NULL;
}

hx_status hx_upkeep_start(hx_index *index)
{
    HX_TRY(hx_thread_start("index upkeep", serve, index, &index->upkeep.thread));
    index->upkeep.has_thread = true;
    return HX_OK;
}

void hx_upkeep_stop(hx_index *index)
{
    if (!index || !index->upkeep.has_thread)
        return;
    hx_lock_acquire(index->lock);
    index->upkeep.stopping = true;
    hx_wait_queue_wake_one(&index->upkeep.wake);
    hx_lock_release(index->lock);
    pthread_join(index->upkeep.thread, NULL);
    index->upkeep.has_thread = false;
}

void hx_upkeep_drop_copies(hx_index *index)
{
    if (!index)
        return;
    const hx_tier_counters *tiers = index->counters->tiers;
    hx_block *block;
    hx_lock_acquire(index->lock);
    for (uint32_t cursor = 0;
         (tiers[HX_DEVICE].blocks || tiers[HX_DRAM].blocks) && hx_index_scan(index, &cursor, &block);
         hx_lock_yield(index->lock)) {
        if (!block || !block->in_memory)
            continue;
        /* The last of these may free the block. */
        hx_block_copy *on_device = hx_block_in(block, HX_DEVICE), *in_dram = hx_block_in(block, HX_DRAM);
        if (on_device)
            hx_block_copy_detach(index, on_device);
        if (in_dram)
            hx_block_copy_detach(index, in_dram);
    }
    hx_lock_release(index->lock);
}

void hx_upkeep_delete_namespace(hx_index *index, const hx_namespace *space)
{
    index->counters->deleted_blocks += space->blocks;
    hx_wait_queue_wake_one(&index->upkeep.wake);
}

bool hx_upkeep_await_sweep(hx_index *index, int64_t deadline_ns)
{
    while (index->counters->deleted_blocks)
        if (!hx_wait_queue_wait(&index->upkeep.swept, index->lock, deadline_ns))
            return false;
    return true;
}
