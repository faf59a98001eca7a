#include "kvstore/transfer/writer.h"

#include "kvstore/index/block.h"
#include "kvstore/index/block_copy.h"
#include "kvstore/index/block_table.h"
#include "kvstore/index/eviction.h"
#include "kvstore/index/lookup.h"
#include "kvstore/segment/drive_health.h"
#include "kvstore/segment/write_budget.h"
#include "kvstore/transfer/disk_blocks.h"
#include "kvstore/transfer/private.h"
#include "kvstore/transfer/write_batch.h"
#include "kvstore/transfer/writer_state.h"

enum { LINGER_MS = 500, MAX_OPEN_BATCHES = 256 };

void hx_writer_wake(hx_transfers *transfers)
{
    if (transfers->writer)
        hx_wait_queue_wake_one(&transfers->writer->has_work);
}

/* The queued batch that this block would continue. */
static hx_write_batch *batch_before(const hx_writer *writer, const hx_chain *chain, size_t depth, const hx_block *block)
{
    hx_link *link = writer->queued.prev;
    for (size_t i = 0; i < MAX_OPEN_BATCHES && link != &writer->queued; i++, link = link->prev)
        if (batch_at(link)->first_depth + batch_at(link)->count == block->depth &&
            hx_write_batch_leads_to(batch_at(link), chain, depth))
            return batch_at(link);
    return NULL;
}

static bool within_budget(const hx_chain *chain, const hx_block *block)
{
    hx_transfers *transfers = transfers_of(chain);
    if (!transfers->options->daily_write_bytes)
        return true;
    const hx_block *parent = hx_index_parent(transfers->index, block);
    bool stands_alone = !block->depth || !hx_spec_needs_parent(&chain->space->spec);
    bool admitted = hx_write_budget_admits(&transfers->write_budget, hx_now_ns(), spent_bytes(transfers),
                                           hx_spec_block_bytes(&chain->space->spec),
                                           hx_eviction_reuse_chance(transfers->index, block));
    return admitted && (stands_alone || (parent && (hx_block_segment(parent) || parent->dirty)));
}

/* A named context's copy is given up only for a durable put. */
static bool needs_copy(const hx_transfers *transfers, const hx_block *block, bool durable)
{
    return !block->dirty &&
           (!hx_block_segment(block) || (hx_block_is_unreadable(transfers, block) && (durable || !block->named)));
}

/* However much others have waiting, a tenant may queue its part, which lies in its own memory. */
static bool has_own_place(const hx_transfers *transfers, const hx_tenant *tenant, uint64_t bytes)
{
    uint64_t part = HX_MIN(hx_tenant_share(transfers->options, transfers->options->dirty_bytes),
                           tenant->in[HX_DRAM].reserved_bytes / 2);
    return !tenant->dirty_bytes || tenant->dirty_bytes + bytes <= part;
}

bool hx_writer_add(const hx_chain *chain, size_t depth, bool durable)
{
    hx_transfers *transfers = transfers_of(chain);
    hx_writer *writer = transfers->writer;
    hx_block *block = writer ? hx_chain_block(chain, depth) : NULL;
    hx_tier source = block && needs_copy(transfers, block, durable) ? hx_block_tier(block) : HX_TIERS;
    if (source >= HX_DISK)
        return true;
    if (hx_disk_check_writable(transfers->disk) != HX_OK) {
        transfers->counters->dropped_writes++;
        return true;
    }
    uint64_t dirty_bytes = transfers->counters->dirty_bytes, bytes = hx_spec_block_bytes(&chain->space->spec);
    bool fits = dirty_bytes + bytes <= transfers->options->dirty_bytes &&
                (source == HX_DEVICE || hx_background_may_pin(transfers->index, dirty_bytes, bytes));
    if (writer->stalled || !(fits || has_own_place(transfers, chain->space->tenant, bytes)))
        return false;
    if (!durable && !within_budget(chain, block)) {
        transfers->counters->refused_blocks++;
        return true;
    }
    hx_write_batch *batch = batch_before(writer, chain, depth, block);
    if (!batch || batch->count == batch->capacity) {
        batch = hx_write_batch_create(chain, depth);
        if (!batch) {
            transfers->counters->dropped_writes++;
            return true;
        }
        batch->ticket = ++writer->last_ticket;
        batch->due_ns = hx_deadline_in_ms(LINGER_MS);
        hx_list_insert_before(&writer->queued, &batch->link);
    }
    hx_write_batch_add(batch, chain, depth, hx_block_in(block, source));
    if (batch->count == batch->capacity)
        batch->due_ns = 0;
    if (batch->count == 1 || batch->count == batch->capacity)
        hx_writer_wake(transfers);
    return true;
}

void hx_writer_count_durable_put(hx_transfers *transfers, int change)
{
    if (transfers->writer)
        transfers->writer->durable_puts += (size_t)change;
}

void hx_writer_await(const hx_chain *chain, size_t depth)
{
    hx_block *block = hx_chain_block(chain, depth);
    if (block)
        block->awaited = block->dirty;
}

bool hx_writer_is_awaited(const hx_writer *writer, const hx_write_batch *batch)
{
    for (uint32_t slot = 0; writer->durable_puts && !batch->released && slot < batch->count; slot++)
        if (batch->sources[slot]->block && batch->sources[slot]->block->awaited)
            return true;
    return false;
}

void hx_writer_drop_queued(hx_writer *writer, bool all)
{
    HX_LIST_EACH (link, &writer->queued)
        if (all || !hx_writer_is_awaited(writer, batch_at(link)))
            hx_write_batch_finish(writer->transfers, batch_at(link), false);
}

void hx_writer_end_chain(const hx_chain *chain)
{
    hx_transfers *transfers = transfers_of(chain);
    hx_writer *writer = transfers->writer;
    if (!writer)
        return;
    hx_link *link = writer->queued.prev;
    for (size_t i = 0; i < MAX_OPEN_BATCHES && link != &writer->queued; i++, link = link->prev) {
        hx_write_batch *batch = batch_at(link);
        size_t end = batch->first_depth + batch->count;
        /* Depths that are not fixed say nothing of places in a chain. A batch left waiting would keep its ancestors on
         * disk. */
        bool ends = !hx_spec_has_fixed_depths(&chain->space->spec)
                        ? batch->space == chain->space
                        : end <= hx_chain_blocks(chain) && hx_write_batch_leads_to(batch, chain, end);
        if (batch->due_ns && ends) {
            batch->due_ns = 0;
            hx_writer_wake(transfers);
        }
    }
}

void hx_writer_hurry(hx_transfers *transfers)
{
    if (transfers->writer)
        transfers->writer->hurried = true;
    hx_writer_wake(transfers);
}

bool hx_writer_give_up(hx_transfers *transfers)
{
    hx_writer *writer = transfers->writer;
    uint64_t dirty_bytes = transfers->counters->dirty_bytes;
    if (!writer)
        return false;
    bool hopeless = hx_disk_check_unblocked(transfers->disk) != HX_OK;
    hx_writer_drop_queued(writer, hopeless);
    if (!writer->gathering) {
        HX_LIST_EACH (link, &writer->inflight) {
            if (hopeless || !hx_writer_is_awaited(writer, batch_at(link)))
                hx_write_batch_abandon(transfers, batch_at(link));
            writer->stalled = true;
        }
    }
    hx_writer_wake(transfers);
    return transfers->counters->dirty_bytes < dirty_bytes;
}

static void make_all_due(hx_writer *writer)
{
    HX_LIST_EACH (link, &writer->queued)
        batch_at(link)->due_ns = 0;
}

static hx_status time_out(void)
{
    return HX_FAIL(HX_TIMEOUT, "the disk did not finish writing before the deadline");
}

hx_status hx_writer_drain(hx_transfers *transfers, int64_t deadline_ns)
{
    hx_writer *writer = transfers->writer;
    if (!writer)
        return HX_OK;
    make_all_due(writer);
    hx_writer_wake(transfers);
    for (uint64_t ticket = writer->last_ticket;
         writer->recorded_ticket < ticket && hx_disk_check_unblocked(transfers->disk) == HX_OK;)
        if (!hx_lock_wait(transfers->lock, deadline_ns))
            return time_out();
    return HX_OK;
}

hx_status hx_writer_sync(hx_transfers *transfers, bool blocks_too, int64_t deadline_ns)
{
    hx_writer *writer = transfers->writer;
    if (!writer)
        return HX_OK;
    if (blocks_too)
        HX_TRY(hx_writer_drain(transfers, deadline_ns));
    writer->segments_asked = writer->segments_asked || blocks_too;
    hx_writer_wake(transfers);
    for (uint64_t sync = ++writer->syncs_asked; writer->syncs_done < sync;) {
        HX_TRY(hx_disk_check_unblocked(transfers->disk));
        if (!hx_lock_wait(transfers->lock, deadline_ns))
            return time_out();
    }
    return hx_error_restore(&writer->sync_error);
}

hx_status hx_writer_call(hx_transfers *transfers, hx_task_function *run, void *argument, int64_t deadline_ns)
{
    hx_writer *writer = transfers->writer;
    hx_writer_task task = {.run = run, .argument = argument};
    while (writer->task)
        if (!hx_lock_wait(transfers->lock, deadline_ns))
            return time_out();
    writer->task = &task;
    hx_writer_wake(transfers);
    while (!task.done && (hx_lock_wait(transfers->lock, task.started ? INT64_MAX : deadline_ns) || task.started))
        continue;
    writer->task = NULL;
    hx_lock_wake(transfers->lock);
    return task.done ? hx_error_restore(&task.result) : time_out();
}
