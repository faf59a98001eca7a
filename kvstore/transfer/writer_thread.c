/* The thread that gives each batch its place, since eviction is one order for all drives. It also starts what is due:
 * syncs, probes and compaction. Only a task makes it wait for I/O. */
#include "base/thread.h"
#include "base/time_slice.h"
#include "kvstore/segment/compaction.h"
#include "kvstore/segment/defragment.h"
#include "kvstore/segment/drive_health.h"
#include "kvstore/segment/probe.h"
#include "kvstore/segment/sync.h"
#include "kvstore/segment/write_budget.h"
#include "kvstore/transfer/writer_state.h"

#include <stdlib.h>

enum { MAX_DRIVE_BATCHES = 64, READ_PATIENCE_MS = 2000, READ_POLL_MS = 2, MAX_COMPACTIONS = 8, MAX_CLEARINGS = 4 };

/* Lets go of the lock meanwhile. */
static void save_write_budget(void *context, hx_status unused)
{
    (void)unused;
    hx_writer *writer = context;
    hx_transfers *transfers = writer->transfers;
    double credit_bytes = hx_write_budget_credit(&transfers->write_budget, hx_now_ns(), spent_bytes(transfers));
    hx_lock_release(transfers->lock);
    hx_status status = hx_write_budget_save(&transfers->write_budget, credit_bytes);
    hx_lock_acquire(transfers->lock);
    hx_disk_note_write_error(transfers->disk, status);
    writer->saving_budget = false;
}

static void start_sync(hx_writer *writer)
{
    hx_transfers *transfers = writer->transfers;
    writer->sync_due_ns = INT64_MAX;
    hx_disk_flush_soon(transfers->disk);
    if (!transfers->options->daily_write_bytes || writer->saving_budget)
        return;
    writer->saving_budget = true; /* on the catalog's thread, as its file is on that drive */
    writer->budget_saver = (hx_commit){.outlasts_stalls = true, .done = save_write_budget, .context = writer};
    hx_commit_post(transfers->disk, &writer->budget_saver);
}

/* A block that is unwritten keeps all before it on disk, so a long put can leave nothing to evict. Drops the queued
 * batches that have less claim to the room than this one. True if there was one. */
static bool drop_lesser_writes(hx_writer *writer, const hx_write_batch *batch)
{
    bool awaited = hx_writer_is_awaited(writer, batch), dropped = false,
         entitled = hx_tenant_is_within_disk_reservation(batch->space->tenant);
    if (!awaited && !entitled)
        return false;
    hx_writer_make_all_ready(writer);
    writer->lesser.next = writer->ready.next;
    for (hx_write_batch *other; (other = hx_queue_scan_next(writer, &writer->lesser));) {
        bool other_entitled = hx_tenant_is_within_disk_reservation(other->space->tenant);
        if (entitled == other_entitled ? awaited && !hx_writer_is_awaited(writer, other) : entitled) {
            hx_writer_dequeue(writer, other);
            hx_writer_end_batch(writer, other, false);
            dropped = true;
        }
        hx_lock_yield(writer->transfers->lock);
    }
    return dropped;
}

/* For a batch that has found no place, and is in no queue. False if it must wait: for an in-flight batch, whose room
 * may be what it lacks, or for reads. */
static bool settle_unplaced(hx_writer *writer, hx_write_batch *batch, hx_status status)
{
    if (status == HX_BUSY && !writer->inflight_count && !writer->blocked_until_ns)
        writer->blocked_until_ns = hx_deadline_in_ms(READ_PATIENCE_MS);
    if ((writer->inflight_count && (status == HX_BUSY || status == HX_NO_SPACE)) ||
        (status == HX_BUSY && hx_now_ns() < writer->blocked_until_ns)) {
        hx_writer_requeue(writer, batch);
        return false;
    }
    writer->blocked_until_ns = 0;
    if (status == HX_BUSY || (status == HX_NO_SPACE && drop_lesser_writes(writer, batch)))
        hx_writer_requeue(writer, batch);
    else
        hx_writer_end_batch(writer, batch, false);
    if (status == HX_BUSY)
        hx_writer_start_dropping(writer, false);
    return true;
}

/* Lets go of the lock meanwhile. False if it must wait. */
static bool start(hx_writer *writer, hx_write_batch *batch)
{
    hx_transfers *transfers = writer->transfers;
    uint64_t hole_bytes = 0;
    bool clears = batch->clearings < MAX_CLEARINGS && !hx_is_clearing_hole(transfers->disk);
    hx_placing placing = {.drives = hx_writer_drives_below(writer, MAX_DRIVE_BATCHES, transfers->limits.write_bytes),
                          .queued_bytes = writer->inflight_bytes,
                          .has_idle_drive = hx_writer_drives_below(writer, 1, UINT64_MAX),
                          .can_wait = writer->inflight_count > 0,
                          .hole_bytes_out = clears ? &hole_bytes : NULL};
    bool useless = hx_disk_check_writable(transfers->disk) != HX_OK || hx_write_batch_lacks_parent(batch);
    if (!useless && !placing.drives)
        return false;
    hx_writer_dequeue(writer, batch);
    if (useless) {
        hx_writer_end_batch(writer, batch, false);
        return true;
    }
    hx_write_batch *rest = NULL;
    hx_status status = hx_write_batch_place(batch, &placing, &rest);
    if (rest)
        hx_writer_requeue(writer, rest);
    if (status == HX_OK) {
        writer->blocked_until_ns = 0;
        hx_drive_write(writer, batch);
    } else if (hole_bytes) {
        batch->clearings++;
        hx_clear_hole_start(transfers->disk, hole_bytes);
        hx_writer_requeue(writer, batch);
    } else if (placing.can_wait && !writer->inflight_count) { /* what it would wait for has ended meanwhile */
        hx_writer_requeue(writer, batch);
    } else {
        return settle_unplaced(writer, batch, status);
    }
    return true;
}

static void ripen(hx_writer *writer, int64_t *wake_ns)
{
    bool hurried = writer->hurried || hx_writer_holds_up_puts(writer);
    for (int64_t now_ns = hx_now_ns(); !hx_list_empty(&writer->lingering);) {
        hx_write_batch *batch = batch_at(writer->lingering.next);
        /* While the drives are busy, room is on its way, and cutting this one short would only make small segments. */
        bool early = writer->stopping || (hurried && hx_list_empty(&writer->ready) &&
                                          (!writer->inflight_count || hx_writer_drives_below(writer, 1, UINT64_MAX)));
        if (batch->due_ns > now_ns && !early) {
            *wake_ns = HX_MIN(*wake_ns, batch->due_ns);
            return;
        }
        hx_writer_make_ready(writer, batch);
    }
    writer->hurried = false;
}

/* Writes wait for compaction only when no drive is free of it, which keeps them from evicting what it would save. */
static bool waits_for_moves(hx_writer *writer)
{
    hx_transfers *transfers = writer->transfers;
    hx_disk *disk = transfers->disk;
    bool has_credit = !transfers->options->daily_write_bytes ||
                      hx_write_budget_credit(&transfers->write_budget, hx_now_ns(), spent_bytes(transfers)) > 0;
    if (writer->compactions < MAX_COMPACTIONS && has_credit && hx_list_empty(&writer->tasks) &&
        !hx_is_clearing_hole(disk))
        writer->compactions += hx_compaction_start(disk);
    uint32_t healthy = hx_disk_healthy_drives(disk);
    return healthy && (hx_is_clearing_hole(disk) || !(healthy & ~hx_compacting_drives(disk))) &&
           !hx_disk_stalled_drives(disk) && hx_disk_check_writable(disk) == HX_OK;
}

/* Starts a batch, or makes room for one. If not, it says when to try again without being woken. */
static bool advance_queue(hx_writer *writer, int64_t *wake_ns)
{
    ripen(writer, wake_ns);
    if (hx_list_empty(&writer->ready) || waits_for_moves(writer))
        return false;
    if (start(writer, batch_at(writer->ready.next))) {
        writer->compactions = 0;
        writer->hurried = false; /* whoever still lacks room will ask again */
        return true;
    }
    if (!writer->inflight_count)
        *wake_ns = HX_MIN(*wake_ns, hx_deadline_in_ms(READ_POLL_MS));
    return false;
}

static bool has_task(const hx_writer *writer)
{
    hx_disk *disk = writer->transfers->disk;
    return !hx_list_empty(&writer->tasks) && !hx_compacting_drives(disk) && !hx_is_clearing_hole(disk);
}

/* The room of a write in flight is not free, but may still hold what a purge has to erase. */
static bool run_task(hx_writer *writer)
{
    hx_disk *disk = writer->transfers->disk;
    if (!has_task(writer) || writer->inflight_count)
        return false;
    hx_writer_task *task = HX_CONTAINER(writer->tasks.next, hx_writer_task, link);
    hx_list_remove(&task->link);
    task->started = true;
    hx_disk_set_exclusive(disk, true);
    hx_error_save(&task->result, task->run(disk, task->argument));
    hx_disk_set_exclusive(disk, false);
    task->done = true;
    hx_wait_queue_wake_one(&task->caller);
    writer->starts_before_task = 2 * writer->transfers->sizes.drive_count;
    return true;
}

/* False if there is nothing to do before `*wake_ns`. */
static bool take_step(hx_writer *writer, int64_t *wake_ns)
{
    hx_disk *disk = writer->transfers->disk;
    for (uint32_t stalled = hx_disk_stalled_drives(disk); stalled; stalled &= stalled - 1)
        if (hx_drive_writes_abandon(writer, (uint32_t)__builtin_ctz(stalled)))
            return true;
    if (writer->dropping.next) {
        hx_writer_drop_some(writer);
        return true;
    }
    if (writer->sync_due_ns <= hx_now_ns())
        start_sync(writer);
    *wake_ns = writer->sync_due_ns;
    if (!writer->stopping)
        hx_probe_quarantined(disk, wake_ns);
    if ((!writer->starts_before_task && has_task(writer)) || !advance_queue(writer, wake_ns))
        return run_task(writer);
    writer->starts_before_task -= writer->starts_before_task > 0;
    return true;
}

static void *serve(void *argument)
{
    hx_writer *writer = argument;
    hx_transfers *transfers = writer->transfers;
    hx_time_slice_set(HX_SLICE_SHORT_US);
    hx_lock_acquire(transfers->lock);
    hx_disk_set_exclusive(transfers->disk, false);
    while (!writer->stopping || !hx_list_empty(&writer->unfinished) || writer->stuck_count) {
        int64_t wake_ns = INT64_MAX;
        writer->woken = false;
        if (!take_step(writer, &wake_ns) && !writer->woken) {
            hx_writer_wake_waiters(writer); /* after a change in the drives' health */
            hx_wait_queue_wait(&writer->has_work, transfers->lock, wake_ns);
        } else if (hx_lock_has_run_long(transfers->lock)) {
            hx_lock_pause(transfers->lock);
        }
    }
    hx_disk_finish(transfers->disk);
    if (transfers->options->daily_write_bytes && writer->sync_due_ns < INT64_MAX)
        save_write_budget(writer, HX_OK);
    hx_lock_release(transfers->lock);
    return NULL;
}

hx_status hx_writer_start(hx_transfers *transfers)
{
    hx_writer *writer = calloc(1, sizeof *writer);
    if (!writer)
        return HX_OUT_OF_MEMORY();
    writer->transfers = transfers;
    writer->sync_due_ns = INT64_MAX;
    hx_link *lists[] = {&writer->lingering,    &writer->ready,          &writer->unfinished,
                        &writer->waiting_puts, &writer->waiting_drains, &writer->tasks};
    for (size_t i = 0; i < HX_COUNT(lists); i++)
        hx_list_init(lists[i]);
    hx_list_init(&writer->latest);
    for (size_t i = 0; i < HX_COUNT(writer->open); i++)
        hx_list_init(&writer->open[i]);
    hx_status status = hx_drive_writers_open(writer);
    hx_lock_acquire(transfers->lock);
    if (status == HX_OK)
        status = hx_thread_start("disk placement", serve, writer, &writer->thread);
    if (status == HX_OK)
        transfers->writer = writer;
    hx_lock_release(transfers->lock);
    if (status != HX_OK) {
        hx_drive_writers_close(writer);
        free(writer);
    }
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
    hx_drive_writers_close(writer);
    free(writer);
}
