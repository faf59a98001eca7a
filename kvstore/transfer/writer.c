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

enum { LINGER_MS = 500, MAX_PROBES = 8, MAX_ENDED_SEARCH = 1024 };

void hx_writer_wake(hx_transfers *transfers)
{
    hx_writer *writer = transfers->writer;
    if (!writer)
        return;
    writer->woken = true;
    hx_wait_queue_wake_one(&writer->has_work);
}

/* ---- The queue */

static hx_link *bucket_of(hx_writer *writer, const hx_key *key)
{
    uint32_t bits;
    memcpy(&bits, key, sizeof bits);
    return &writer->open[bits % HX_OPEN_BATCH_BUCKETS];
}

/* After its last key has changed. */
static void keep_open(hx_writer *writer, hx_write_batch *batch)
{
    hx_list_remove(&batch->by_key);
    if (batch->count == batch->capacity)
        return;
    if (!hx_list_empty(&writer->latest)) {
        hx_write_batch *other = HX_CONTAINER(writer->latest.next, hx_write_batch, by_key);
        hx_list_remove(&other->by_key);
        hx_list_insert_before(bucket_of(writer, &other->keys[other->count - 1])->next, &other->by_key);
    }
    hx_list_insert_before(&writer->latest, &batch->by_key);
}

static hx_write_batch *batch_in(hx_link *list, const hx_chain *chain, size_t depth, const hx_block *block)
{
    hx_link *link = list->next;
    for (size_t i = 0; i < MAX_PROBES && link != list; i++, link = link->next) {
        hx_write_batch *batch = HX_CONTAINER(link, hx_write_batch, by_key);
        if (batch->first_depth + batch->count == block->depth && hx_write_batch_leads_to(batch, chain, depth))
            return batch;
    }
    return NULL;
}

/* The queued batch that this block would continue. Missing one only makes a segment shorter. */
static hx_write_batch *batch_before(hx_writer *writer, const hx_chain *chain, size_t depth, const hx_block *block)
{
    hx_write_batch *batch = batch_in(&writer->latest, chain, depth, block);
    return batch ? batch : batch_in(bucket_of(writer, &chain->prefix.keys[depth]), chain, depth, block);
}

void hx_writer_dequeue(hx_writer *writer, hx_write_batch *batch)
{
    if (writer->lesser.next == &batch->link)
        writer->lesser.next = batch->link.next;
    if (writer->dropping.next == &batch->link)
        writer->dropping.next = batch->link.next;
    hx_list_remove(&batch->link);
    hx_list_remove(&batch->by_key);
}

void hx_writer_requeue(hx_writer *writer, hx_write_batch *batch)
{
    hx_list_insert_before(writer->ready.next, &batch->link);
    keep_open(writer, batch);
}

void hx_writer_make_ready(hx_writer *writer, hx_write_batch *batch)
{
    if (!batch->due_ns)
        return;
    batch->due_ns = 0;
    hx_list_remove(&batch->link);
    if (hx_list_empty(&writer->ready)) /* or the placement thread is waiting for something else */
        hx_writer_wake(writer->transfers);
    hx_list_insert_before(&writer->ready, &batch->link);
}

void hx_writer_make_all_ready(hx_writer *writer)
{
    HX_LIST_EACH (link, &writer->lingering)
        hx_writer_make_ready(writer, batch_at(link));
}

void hx_writer_end_batch(hx_writer *writer, hx_write_batch *batch, bool written)
{
    hx_write_batch_finish(writer->transfers, batch, written);
    hx_writer_wake_waiters(writer);
}

hx_write_batch *hx_queue_scan_next(hx_writer *writer, hx_queue_scan *scan)
{
    hx_link *link = scan->next == &writer->ready ? NULL : scan->next;
    scan->next = link ? link->next : NULL;
    return link ? batch_at(link) : NULL;
}

uint32_t hx_writer_drives_below(const hx_writer *writer, size_t batches, uint64_t bytes)
{
    uint32_t drives = 0;
    for (uint32_t i = 0; i < writer->transfers->sizes.drive_count; i++)
        drives |= (uint32_t)(writer->drives[i].inflight_count < batches && writer->inflight_bytes[i] < bytes) << i;
    return drives & hx_disk_healthy_drives(writer->transfers->disk);
}

/* ---- Adding blocks */

static bool within_budget(const hx_chain *chain, const hx_block *block)
{
    hx_transfers *transfers = transfers_of(chain);
    if (!transfers->options->daily_write_bytes)
        return true;
    const hx_block *parent = hx_index_parent(transfers->index, block);
    bool stands_alone = !block->depth || !hx_spec_needs_parent(&chain->space->spec);
    bool admitted =
        hx_write_budget_admits(&transfers->write_budget, hx_now_ns(), spent_bytes(transfers), chain->space->block_bytes,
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
static bool has_own_place(const hx_transfers *transfers, const hx_dirty_claim *claim)
{
    const hx_tenant *tenant = claim->tenant;
    uint64_t part = HX_MIN(hx_tenant_share(transfers->options, transfers->options->dirty_bytes),
                           tenant->in[HX_DRAM].reserved_bytes / 2);
    uint64_t taken = tenant->dirty_bytes + (claim->ahead_tenant == tenant ? claim->ahead_bytes : 0);
    return !taken || taken + claim->bytes <= part;
}

bool hx_writer_has_room(const hx_writer *writer, const hx_dirty_claim *claim)
{
    const hx_transfers *transfers = writer->transfers;
    uint64_t taken = transfers->counters->dirty_bytes + claim->ahead_bytes;
    bool fits = taken + claim->bytes <= transfers->options->dirty_bytes &&
                (claim->source == HX_DEVICE || hx_background_may_pin(transfers->index, taken, claim->bytes));
    return !writer->stalled && (fits || has_own_place(transfers, claim));
}

static hx_write_batch *start_batch(hx_writer *writer, const hx_chain *chain, size_t depth)
{
    hx_write_batch *batch = hx_write_batch_create(chain, depth);
    if (!batch)
        return NULL;
    batch->ticket = ++writer->last_ticket;
    batch->due_ns = hx_deadline_in_ms(LINGER_MS);
    if (hx_list_empty(&writer->lingering)) /* or its timer is set already */
        hx_writer_wake(writer->transfers);
    hx_list_insert_before(&writer->lingering, &batch->link);
    hx_list_insert_before(&writer->unfinished, &batch->by_ticket);
    return batch;
}

bool hx_writer_try_add(const hx_chain *chain, size_t depth, bool durable, hx_dirty_claim *claim)
{
    hx_transfers *transfers = transfers_of(chain);
    hx_writer *writer = transfers->writer;
    hx_block *block = hx_chain_block(chain, depth);
    hx_tier source = block && needs_copy(transfers, block, durable) ? hx_block_tier(block) : HX_TIERS;
    if (source >= HX_DISK)
        return true;
    if (hx_disk_check_writable(transfers->disk) != HX_OK) {
        transfers->counters->dropped_writes++;
        return true;
    }
    claim->tenant = chain->space->tenant;
    claim->source = source;
    claim->bytes = chain->space->block_bytes;
    if (!hx_writer_has_room(writer, claim))
        return false;
    if (!durable && !within_budget(chain, block)) {
        transfers->counters->refused_blocks++;
        return true;
    }
    hx_write_batch *batch = batch_before(writer, chain, depth, block);
    if (!batch && !(batch = start_batch(writer, chain, depth))) {
        transfers->counters->dropped_writes++;
        return true;
    }
    hx_write_batch_add(batch, chain, depth, hx_block_in(block, source));
    keep_open(writer, batch);
    if (batch->count == batch->capacity)
        hx_writer_make_ready(writer, batch);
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

void hx_writer_end_chain(const hx_chain *chain)
{
    hx_transfers *transfers = transfers_of(chain);
    hx_writer *writer = transfers->writer;
    if (!writer)
        return;
    hx_link *link = writer->lingering.prev;
    for (size_t i = 0; i < MAX_ENDED_SEARCH && link != &writer->lingering; i++) {
        hx_write_batch *batch = batch_at(link);
        link = link->prev;
        size_t end = batch->first_depth + batch->count;
        /* Depths that are not fixed say nothing of places in a chain. A batch left waiting would keep its ancestors on
         * disk. */
        bool ends = !hx_spec_has_fixed_depths(&chain->space->spec)
                        ? batch->space == chain->space
                        : end <= hx_chain_blocks(chain) && hx_write_batch_leads_to(batch, chain, end);
        if (ends)
            hx_writer_make_ready(writer, batch);
    }
}

void hx_writer_hurry(hx_transfers *transfers)
{
    hx_writer *writer = transfers->writer;
    if (!writer || writer->hurried || hx_list_empty(&writer->lingering))
        return;
    writer->hurried = true;
    hx_writer_wake(transfers);
}

/* ---- Dropping writes */

void hx_writer_start_dropping(hx_writer *writer, bool all)
{
    hx_writer_make_all_ready(writer);
    if (!writer->dropping.next || all != writer->dropping_all)
        writer->dropping.next = writer->ready.next;
    writer->dropping_ticket = writer->last_ticket;
    writer->dropping_all = all;
    hx_writer_wake(writer->transfers);
}

void hx_writer_drop_some(hx_writer *writer)
{
    for (hx_write_batch *batch; (batch = hx_queue_scan_next(writer, &writer->dropping));) {
        if (batch->ticket <= writer->dropping_ticket &&
            (writer->dropping_all || !hx_writer_is_awaited(writer, batch))) {
            hx_writer_dequeue(writer, batch);
            hx_writer_end_batch(writer, batch, false);
        }
        if (hx_lock_is_due(writer->transfers->lock))
            return;
    }
}

static void abandon_inflight(hx_writer *writer, bool all)
{
    hx_transfers *transfers = writer->transfers;
    for (uint32_t i = 0; i < transfers->sizes.drive_count; i++) {
        HX_LIST_EACH (link, &writer->drives[i].inflight) {
            hx_write_batch *batch = batch_at(link);
            if (batch->released || batch->reading_sources || (!all && hx_writer_is_awaited(writer, batch)))
                continue;
            hx_write_batch_abandon(transfers, batch);
            if (hx_lock_is_due(transfers->lock))
                return;
        }
    }
}

bool hx_writer_give_up(hx_transfers *transfers)
{
    hx_writer *writer = transfers->writer;
    uint64_t dirty_bytes = transfers->counters->dirty_bytes;
    if (!writer)
        return false;
    bool hopeless = hx_disk_check_unblocked(transfers->disk) != HX_OK;
    writer->stalled = writer->inflight_count && !hx_writer_drives_below(writer, 1, UINT64_MAX);
    hx_writer_start_dropping(writer, hopeless);
    hx_writer_drop_some(writer);
    abandon_inflight(writer, hopeless);
    hx_writer_wake_waiters(writer);
    return transfers->counters->dirty_bytes < dirty_bytes;
}
