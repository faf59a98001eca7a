/* The thread that keeps several batches on their way to the drives, and records, syncs and compacts between them. */
#include "base/thread.h"
#include "base/time_slice.h"
#include "kvstore/segment/catalog.h"
#include "kvstore/segment/compaction.h"
#include "kvstore/segment/defragment.h"
#include "kvstore/segment/drive_health.h"
#include "kvstore/segment/format.h"
#include "kvstore/segment/probe.h"
#include "kvstore/segment/sync.h"
#include "kvstore/segment/write_budget.h"
#include "kvstore/transfer/chain.h"
#include "kvstore/transfer/private.h"
#include "kvstore/transfer/write_batch.h"
#include "kvstore/transfer/writer.h"
#include "kvstore/transfer/writer_state.h"
#include "tiers/memory/memory_arena.h"

#include <stdlib.h>

#define STAGING_BYTES (HX_MAX_BLOCK_BYTES + 2 * HX_MIB) /* one block and its header, at least */
#define INFLIGHT_BYTES (48 * HX_MIB)                    /* for each drive */
enum { MAX_INFLIGHT = 64, READ_PATIENCE_MS = 2000, READ_POLL_MS = 2 };
enum { SYNC_MS = 30000, COMPACTION_PAUSE_MS = 100, MAX_COMPACTIONS = 8, MAX_ATTEMPTS = 4 };

static uint64_t finished_ticket(const hx_writer *writer)
{
    uint64_t ticket = hx_list_empty(&writer->queued) ? writer->last_ticket : batch_at(writer->queued.next)->ticket - 1;
    HX_LIST_EACH (link, &writer->inflight)
        ticket = HX_MIN(ticket, batch_at(link)->ticket - 1);
    return ticket;
}

static hx_status flush_records(hx_writer *writer)
{
    uint64_t ticket = finished_ticket(writer);
    hx_status status =
        hx_disk_note_write_error(writer->transfers->disk, hx_catalog_flush(writer->transfers->disk, false));
    if (writer->recorded_ticket < ticket)
        hx_lock_wake(writer->transfers->lock);
    writer->recorded_ticket = ticket;
    return status;
}

static void save_write_budget(hx_writer *writer)
{
    hx_transfers *transfers = writer->transfers;
    double credit_bytes = hx_write_budget_credit(&transfers->write_budget, hx_now_ns(), spent_bytes(transfers));
    hx_lock_release(transfers->lock);
    hx_status status = hx_write_budget_save(&transfers->write_budget, credit_bytes);
    hx_lock_acquire(transfers->lock);
    hx_disk_note_write_error(writer->transfers->disk, status);
}

/* One sync serves all who have asked so far. */
static void sync_files(hx_writer *writer)
{
    hx_transfers *transfers = writer->transfers;
    uint64_t asked = writer->syncs_asked;
    bool due = writer->stopping || writer->sync_due_ns <= hx_now_ns();
    bool segments = writer->sync_due_ns < INT64_MAX && (writer->segments_asked || due);
    writer->segments_asked = false;
    hx_status status =
        hx_disk_note_write_error(writer->transfers->disk, segments ? hx_disk_sync_segments(transfers->disk)
                                                                   : hx_catalog_flush(transfers->disk, true));
    /* What was at risk has been dropped, and the drives that are left owe their callers an answer. */
    if (status != HX_OK && segments && hx_disk_check_writable(transfers->disk) == HX_OK)
        status = hx_disk_note_write_error(writer->transfers->disk, hx_disk_sync_segments(transfers->disk));
    if (segments)
        writer->sync_due_ns = status == HX_OK || writer->stopping ? INT64_MAX : hx_deadline_in_ms(SYNC_MS);
    hx_error_save(&writer->sync_error, status);
    if (segments && transfers->options->daily_write_bytes)
        save_write_budget(writer);
    writer->syncs_done = asked;
    hx_lock_wake(transfers->lock);
}

/* Without the lock. */
static void write_done(void *context, hx_status status)
{
    hx_write_batch *batch = context;
    hx_transfers *transfers = batch->transfers;
    hx_lock_acquire(transfers->lock);
    batch->status = hx_disk_note_write_error(transfers->disk, status);
    hx_drive_note_failure(transfers->disk, batch->segment->drive, status);
    batch->completed = true;
    hx_writer_wake(transfers);
    hx_lock_release(transfers->lock);
}

static size_t segment_bytes(const hx_write_batch *batch)
{
    return hx_segment_layout_of(&batch->space->spec, batch->count).total_bytes;
}

static hx_status open_staging(hx_writer *writer)
{
    const hx_transfers *transfers = writer->transfers;
    uint64_t bytes = HX_MIN(STAGING_BYTES, transfers->sizes.drive_bytes);
    return hx_arena_open_dram(transfers->options->gpu, HX_ANY_NODE, bytes, HX_DISK_ALIGNMENT, &writer->staging);
}

static void give_back_staging(hx_writer *writer, const hx_write_batch *batch)
{
    hx_extents_give_back(&batch->staging->extents, batch->staging_offset, batch->staging_bytes);
    if (batch->staging != writer->staging && !batch->staging->extents.used_bytes && !writer->staging_leaked)
        hx_arena_close(batch->staging);
}

static void stop_counting(hx_writer *writer, hx_write_batch *batch)
{
    writer->inflight_bytes -= segment_bytes(batch);
    writer->inflight_count--;
    hx_list_remove(&batch->link);
}

/* To its old place. */
static void requeue(hx_writer *writer, hx_write_batch *batch)
{
    batch->completed = false;
    batch->capacity = batch->count;
    hx_link *next = writer->queued.next;
    while (next != &writer->queued && batch_at(next)->ticket < batch->ticket)
        next = next->next;
    hx_list_insert_before(next, &batch->link);
}

/* So that the other drives do not wait for it. It keeps its staging buffer, and they get a new one. */
static void abandon_on_stalled_drive(hx_writer *writer, hx_write_batch *batch)
{
    stop_counting(writer, batch);
    hx_list_insert_before(&writer->stuck, &batch->link);
    writer->transfers->disk_counters->errors += !batch->released;
    hx_disk_note_stalled_write(writer->transfers->disk, batch->segment->drive);
    bool has_other_drive = hx_disk_check_writable(writer->transfers->disk) == HX_OK;
    hx_write_batch *again = has_other_drive && hx_writer_is_awaited(writer, batch) ? hx_write_batch_clone(batch) : NULL;
    if (again)
        requeue(writer, again);
    hx_write_batch_abandon(writer->transfers, batch);
    if (batch->staging == writer->staging && !batch->in_place && has_other_drive)
        (void)open_staging(writer); /* or they share what is left of the old */
}

/* A write that failed goes back to its place in the queue, for the next drive. */
static bool try_again(hx_writer *writer, hx_write_batch *batch)
{
    if (batch->status == HX_OK || batch->released || writer->staging_leaked || ++batch->attempts == MAX_ATTEMPTS ||
        hx_disk_check_writable(writer->transfers->disk) != HX_OK)
        return false;
    hx_write_batch_leave_segment(writer->transfers, batch);
    requeue(writer, batch);
    return true;
}

static void finish(hx_writer *writer, hx_write_batch *batch)
{
    if (batch->status == HX_OK && hx_write_batch_replaces(batch))
        batch->status =
            hx_disk_note_write_error(writer->transfers->disk, hx_disk_sync_segments(writer->transfers->disk));
    if (batch->failed_syncs != hx_disk_failed_syncs(writer->transfers->disk))
        batch->status = HX_IO; /* the sync may have been the only word of its loss */
    if (batch->status == HX_OK && writer->sync_due_ns == INT64_MAX)
        writer->sync_due_ns = hx_deadline_in_ms(SYNC_MS);
    writer->transfers->disk_counters->written_bytes += batch->status == HX_OK ? segment_bytes(batch) : 0;
    stop_counting(writer, batch);
    give_back_staging(writer, batch);
    if (!try_again(writer, batch))
        hx_write_batch_finish(writer->transfers, batch, batch->status == HX_OK);
}

static bool finish_completed(hx_writer *writer)
{
    size_t before = writer->inflight_count;
    HX_LIST_EACH (link, &writer->inflight) {
        hx_write_batch *batch = batch_at(link);
        if (batch->completed)
            finish(writer, batch);
        else if (hx_drive_is_stalled(writer->transfers->disk, batch->segment->drive))
            abandon_on_stalled_drive(writer, batch);
    }
    HX_LIST_EACH (link, &writer->stuck) {
        if (batch_at(link)->completed) {
            give_back_staging(writer, batch_at(link));
            hx_write_batch_finish(writer->transfers, batch_at(link), false);
        }
    }
    writer->stalled = writer->stalled && writer->inflight_count;
    return writer->inflight_count < before;
}

/* Lets go of the lock meanwhile. */
static hx_status launch(hx_writer *writer, hx_write_batch *batch)
{
    HX_TRY(flush_records(writer));
    if (batch->released)
        return HX_TIMEOUT;
    if (writer->staging_leaked)
        return hx_disk_note_write_error(
            writer->transfers->disk,
            HX_FAIL(HX_IO, "a device failed while its blocks were being written; restart to use the disk again"));
    writer->gathering = true;
    hx_lock_release(writer->transfers->lock);
    hx_status status = hx_write_batch_write(batch, batch->staging->memory + batch->staging_offset, write_done);
    hx_lock_acquire(writer->transfers->lock);
    writer->gathering = false;
    writer->staging_leaked = status != HX_OK && status != HX_NO_MEMORY;
    return hx_disk_note_write_error(writer->transfers->disk, status);
}

static hx_status reserve(hx_writer *writer, hx_write_batch *batch, uint64_t *hole_bytes_out)
{
    batch->staging = writer->staging;
    batch->staging_bytes = hx_write_batch_staging_bytes(batch);
    if (!hx_extents_take(&writer->staging->extents, batch->staging_bytes, &batch->staging_offset))
        return HX_NO_SPACE;
    hx_status status = hx_write_batch_place(writer->transfers, batch, writer->inflight_count > 0, hole_bytes_out);
    if (status != HX_OK)
        hx_extents_give_back(&writer->staging->extents, batch->staging_offset, batch->staging_bytes);
    return status;
}

/* A block that is unwritten keeps all before it on disk, so a long put can leave nothing to evict. Drops the queued
 * batches that have less claim to the room than this one. True if there was one. */
static bool drop_lesser_writes(hx_writer *writer, const hx_write_batch *batch)
{
    uint64_t dirty_bytes = writer->transfers->counters->dirty_bytes;
    if (hx_write_batch_lacks_parent(batch))
        return false;
    bool awaited = hx_writer_is_awaited(writer, batch),
         entitled = hx_tenant_is_within_disk_reservation(batch->space->tenant);
    HX_LIST_EACH (link, &writer->queued) {
        hx_write_batch *other = batch_at(link);
        bool other_entitled = hx_tenant_is_within_disk_reservation(other->space->tenant);
        if (entitled == other_entitled ? awaited && !hx_writer_is_awaited(writer, other) : entitled)
            hx_write_batch_finish(writer->transfers, other, false);
    }
    return writer->transfers->counters->dirty_bytes < dirty_bytes;
}

/* False if it must wait: for an in-flight batch, whose room may be what it lacks, or for reads. */
static bool start(hx_writer *writer, hx_write_batch *batch)
{
    if (writer->inflight_count == MAX_INFLIGHT ||
        writer->inflight_bytes >= INFLIGHT_BYTES * writer->transfers->sizes.drive_count)
        return false;
    uint64_t hole_bytes = 0;
    hx_status status = reserve(writer, batch, &hole_bytes);
    if (hole_bytes) {
        batch->clearings++;
        status = hx_clear_hole(writer->transfers->disk, hole_bytes);
        hx_disk_note_write_error(writer->transfers->disk, status == HX_BUSY ? HX_OK : status);
        return true;
    }
    if (status != HX_OK && writer->inflight_count)
        return false;
    if (status == HX_BUSY && !writer->blocked_until_ns)
        writer->blocked_until_ns = hx_deadline_in_ms(READ_PATIENCE_MS);
    if (status == HX_BUSY && hx_now_ns() < writer->blocked_until_ns)
        return false;
    writer->blocked_until_ns = 0;
    if (status == HX_BUSY) {
        hx_writer_drop_queued(writer, false);
    } else if (status != HX_OK) {
        if (status != HX_NO_SPACE || !drop_lesser_writes(writer, batch))
            hx_write_batch_finish(writer->transfers, batch, false);
    } else {
        hx_list_remove(&batch->link);
        hx_list_insert_before(&writer->inflight, &batch->link);
        batch->failed_syncs = hx_disk_failed_syncs(writer->transfers->disk);
        writer->inflight_count++;
        writer->inflight_bytes += segment_bytes(batch);
        status = launch(writer, batch);
        if (status != HX_OK) {
            batch->status = status;
            batch->completed = true;
        }
    }
    return true;
}

/* The first queued batch that is due, or else the one that will be soonest. */
static hx_write_batch *next_batch(hx_writer *writer, int64_t now_ns)
{
    hx_write_batch *soonest = NULL;
    HX_LIST_EACH (link, &writer->queued) {
        if (batch_at(link)->due_ns <= now_ns)
            return batch_at(link);
        soonest = soonest ? soonest : batch_at(link);
    }
    /* While others are in flight, room is on its way, and cutting this one short would only make small segments. */
    if (soonest && (writer->stopping || (writer->hurried && !writer->inflight_count)))
        soonest->due_ns = 0;
    return soonest;
}

static bool compact(hx_writer *writer, int64_t now_ns)
{
    hx_transfers *transfers = writer->transfers;
    if (now_ns < writer->compact_from_ns || !hx_compaction_is_due(transfers->disk) ||
        (transfers->options->daily_write_bytes &&
         hx_write_budget_credit(&transfers->write_budget, now_ns, spent_bytes(transfers)) <= 0))
        return false;
    hx_status status = hx_compact(transfers->disk);
    hx_disk_note_write_error(writer->transfers->disk, status == HX_BUSY ? HX_OK : status);
    writer->compact_from_ns = status == HX_OK ? 0 : hx_deadline_in_ms(COMPACTION_PAUSE_MS);
    writer->compactions++;
    return true;
}

/* Starts a batch, or makes room for one. If not, it says when to try again without being woken. */
static bool advance_queue(hx_writer *writer, int64_t *wake_ns)
{
    int64_t now_ns = hx_now_ns();
    hx_write_batch *batch = next_batch(writer, now_ns);
    if (!batch || batch->due_ns > now_ns) {
        writer->hurried = writer->hurried && batch;
        *wake_ns = batch ? HX_MIN(*wake_ns, batch->due_ns) : *wake_ns;
        return false;
    }
    if (writer->compactions < MAX_COMPACTIONS && compact(writer, now_ns))
        return true;
    if (start(writer, batch)) {
        writer->compactions = 0;
        writer->hurried = false; /* whoever still lacks room will ask again */
        return true;
    }
    if (!writer->inflight_count)
        *wake_ns = hx_deadline_in_ms(READ_POLL_MS);
    return false;
}

static bool run_task(hx_writer *writer)
{
    hx_writer_task *task = writer->task;
    if (!task || task->started)
        return false;
    task->started = true;
    hx_error_save(&task->result, task->run(writer->transfers->disk, task->argument));
    task->done = true;
    hx_lock_wake(writer->transfers->lock);
    return true;
}

static void *serve(void *argument)
{
    hx_writer *writer = argument;
    hx_time_slice_set(HX_SLICE_LONG_US);
    hx_transfers *transfers = writer->transfers;
    hx_lock_acquire(transfers->lock);
    for (;;) {
        finish_completed(writer);
        if (writer->syncs_done < writer->syncs_asked || writer->sync_due_ns <= hx_now_ns())
            sync_files(writer);
        int64_t wake_ns = writer->sync_due_ns;
        if ((!writer->stopping && hx_probe_quarantined(transfers->disk, &wake_ns)) || run_task(writer) ||
            advance_queue(writer, &wake_ns) || finish_completed(writer))
            continue;
        if (hx_catalog_has_queued(transfers->disk) || writer->recorded_ticket < finished_ticket(writer))
            flush_records(writer);
        else if (writer->stopping && !writer->inflight_count && hx_list_empty(&writer->queued) &&
                 hx_list_empty(&writer->stuck))
            break;
        else if (writer->syncs_done == writer->syncs_asked)
            hx_wait_queue_wait(&writer->has_work, transfers->lock, wake_ns);
    }
    sync_files(writer);
    if (writer->sync_error.status == HX_OK && hx_disk_check_all(transfers->disk) == HX_OK)
        hx_catalog_mark_clean_stop(transfers->disk);
    hx_lock_release(transfers->lock);
    return NULL;
}

hx_status hx_writer_start(hx_transfers *transfers)
{
    hx_writer *writer = malloc(sizeof *writer);
    if (!writer)
        return HX_OUT_OF_MEMORY();
    *writer = (hx_writer){.transfers = transfers, .sync_due_ns = INT64_MAX};
    hx_list_init(&writer->queued);
    hx_list_init(&writer->inflight);
    hx_list_init(&writer->stuck);
    hx_status status = open_staging(writer);
    hx_lock_acquire(transfers->lock);
    transfers->writer = writer;
    if (status == HX_OK)
        status = hx_thread_start("disk writer", serve, writer, &writer->thread);
    if (status != HX_OK) {
        hx_arena_close(writer->staging);
        free(writer);
        transfers->writer = NULL;
    }
    hx_lock_release(transfers->lock);
    return status;
}

void hx_writer_stop(hx_transfers *transfers)
{
    hx_writer *writer = transfers->writer;
    if (!writer)
        return;
    hx_lock_acquire(transfers->lock);
    writer->stopping = true;
    hx_writer_wake(transfers);
    hx_lock_release(transfers->lock);
    pthread_join(writer->thread, NULL);
    hx_lock_acquire(transfers->lock);
    transfers->writer = NULL;
    hx_lock_release(transfers->lock);
    hx_arena_close(writer->staging);
    free(writer);
}
