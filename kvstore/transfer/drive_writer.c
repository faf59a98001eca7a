/* One batch's way to its drive. The catalog's thread records the evictions that made its room, if there were any. The
 * drive's owner gives it staging, a worker checksums it, and the owner writes it and ties its blocks to their slots. No
 * step waits for another drive. */
#include "kvstore/segment/drive_health.h"
#include "kvstore/segment/space.h"
#include "kvstore/segment/sync.h"
#include "kvstore/segment/watchdog.h"
#include "kvstore/transfer/writer_state.h"
#include "tiers/memory/memory_arena.h"

enum { SYNC_MS = 30000, MAX_ATTEMPTS = 4 };

static hx_write_batch *batch_of(hx_job *job)
{
    return HX_CONTAINER(job, hx_write_batch, job);
}

static hx_drive_writer *drive_of(const hx_write_batch *batch)
{
    return &batch->transfers->writer->drives[batch->segment->drive];
}

static size_t segment_bytes(const hx_write_batch *batch)
{
    return hx_segment_layout_of(&batch->segment->space->spec, batch->count).total_bytes;
}

static void pass_to(hx_worker *worker, hx_write_batch *batch, void (*step)(hx_job *job))
{
    batch->job.run = step;
    hx_worker_post(worker, &batch->job);
}

static void pass_to_owner(hx_write_batch *batch, void (*step)(hx_job *job))
{
    pass_to(hx_drive_owner(batch->transfers->disk, batch->segment->drive), batch, step);
}

/* ---- The end, with the lock */

static void stop_counting(hx_writer *writer, hx_write_batch *batch)
{
    writer->inflight_bytes[batch->segment->drive] -= segment_bytes(batch);
    writer->inflight_count--;
    hx_list_remove(&batch->link);
    if (--drive_of(batch)->inflight_count == 0)
        writer->stalled = false;
    hx_writer_wake(writer->transfers);
}

/* A write that failed goes back to the queue, for the next drive. */
static void conclude(hx_write_batch *batch, hx_status status)
{
    hx_transfers *transfers = batch->transfers;
    hx_writer *writer = transfers->writer;
    if (status == HX_OK)
        transfers->disk_counters->written_bytes += segment_bytes(batch);
    if (status == HX_OK && writer->sync_due_ns == INT64_MAX)
        writer->sync_due_ns = hx_deadline_in_ms(SYNC_MS);
    if (batch->stuck) {
        writer->stuck_count--;
        hx_writer_wake(transfers);
    } else {
        stop_counting(writer, batch);
    }
    if (status == HX_OK || batch->released || writer->staging_leaked || ++batch->attempts == MAX_ATTEMPTS ||
        hx_disk_check_writable(transfers->disk) != HX_OK) {
        hx_writer_end_batch(writer, batch, status == HX_OK);
        return;
    }
    hx_write_batch_leave_segment(transfers, batch);
    batch->capacity = batch->count;
    hx_writer_requeue(writer, batch);
    hx_writer_wake_waiters(writer);
}

/* Its blocks go to a new batch if a durable put awaits them. */
static void abandon(hx_writer *writer, hx_write_batch *batch)
{
    hx_transfers *transfers = writer->transfers;
    stop_counting(writer, batch);
    batch->stuck = true;
    writer->stuck_count++;
    transfers->disk_counters->errors += !batch->released;
    hx_disk_note_stalled_write(transfers->disk, batch->segment->drive);
    bool again = hx_disk_check_writable(transfers->disk) == HX_OK && hx_writer_is_awaited(writer, batch);
    hx_write_batch *copy = again ? hx_write_batch_clone(batch) : NULL;
    if (copy)
        hx_writer_requeue(writer, copy);
    hx_write_batch_abandon(transfers, batch);
    hx_list_remove(&batch->by_ticket);
    hx_writer_wake_waiters(writer);
}

bool hx_drive_writes_abandon(hx_writer *writer, uint32_t drive)
{
    /* The newest first, since each goes to the front of the queue. */
    hx_link *inflight = &writer->drives[drive].inflight;
    for (hx_link *link = inflight->prev; link != inflight; link = link->prev) {
        if (!batch_at(link)->reading_sources) {
            abandon(writer, batch_at(link));
            return true;
        }
    }
    return false;
}

/* ---- The steps, last first. Each starts without the lock. */

/* On the drive's maintenance thread. */
static void replace_copies(hx_job *job)
{
    hx_write_batch *batch = batch_of(job);
    hx_transfers *transfers = batch->transfers;
    uint32_t drive = batch->segment->drive;
    hx_lock_acquire(transfers->lock);
    (void)hx_drives_flush(transfers->disk, 1U << drive, INT64_MAX); /* the check finds its failure */
    hx_status status = hx_drive_check_kept(transfers->disk, drive, batch->failed_syncs);
    if (status == HX_OK)
        hx_write_batch_replace(batch);
    conclude(batch, status);
    hx_lock_release(transfers->lock);
}

static void stage_waiting(hx_drive_writer *drive);

/* On the owner. */
static void leave_staging(hx_write_batch *batch, bool leaked)
{
    if (!leaked)
        hx_extents_give_back(&drive_of(batch)->staging->extents, batch->staging_offset, batch->staging_bytes);
    stage_waiting(drive_of(batch));
}

/* On the owner. */
static void finish_write(hx_job *job)
{
    hx_write_batch *batch = batch_of(job);
    hx_transfers *transfers = batch->transfers;
    uint32_t drive = batch->segment->drive;
    leave_staging(batch, false);
    hx_lock_acquire(transfers->lock);
    hx_status status = hx_disk_note_write_error(transfers->disk, hx_error_restore(&batch->result));
    hx_drive_note_failure(transfers->disk, drive, status);
    hx_segment_complete(transfers->disk, batch->segment);
    if (status == HX_OK)
        status = hx_drive_check_kept(transfers->disk, drive, batch->failed_syncs);
    if (status == HX_OK && hx_write_batch_replaces(batch))
        pass_to(hx_drive_maintenance(transfers->disk, drive), batch, replace_copies);
    else
        conclude(batch, status);
    hx_lock_release(transfers->lock);
}

static void write_done(void *context, hx_status status)
{
    hx_write_batch *batch = context;
    hx_error_save(&batch->result, status);
    pass_to_owner(batch, finish_write);
}

static char *staging_of(const hx_write_batch *batch)
{
    return drive_of(batch)->staging->memory + batch->staging_offset;
}

/* On the owner. */
static void submit(hx_job *job)
{
    hx_write_batch *batch = batch_of(job);
    hx_transfers *transfers = batch->transfers;
    hx_status status = hx_error_restore(&batch->result);
    bool leaked = status != HX_OK && status != HX_NO_MEMORY;
    if (status == HX_OK)
        status = hx_write_batch_write(batch, staging_of(batch), write_done);
    hx_lock_acquire(transfers->lock);
    batch->reading_sources = false;
    transfers->writer->staging_leaked |= leaked;
    hx_disk_note_write_error(transfers->disk, status);
    if (hx_disk_stalled_drives(transfers->disk) >> batch->segment->drive & 1)
        hx_writer_wake(transfers);
    hx_lock_release(transfers->lock);
    if (status == HX_OK)
        return;
    leave_staging(batch, leaked);
    hx_lock_acquire(transfers->lock);
    conclude(batch, status);
    hx_lock_release(transfers->lock);
}

/* On a worker. */
static void encode(hx_job *job)
{
    hx_write_batch *batch = batch_of(job);
    hx_error_save(&batch->result, hx_write_batch_encode(batch, staging_of(batch)));
    pass_to_owner(batch, submit);
}

/* On the owner, with the lock. False if it must wait for staging. */
static bool stage(hx_write_batch *batch)
{
    hx_writer *writer = batch->transfers->writer;
    bool goes = !batch->released && !writer->staging_leaked;
    if (goes && !hx_extents_take(&drive_of(batch)->staging->extents, batch->staging_bytes, &batch->staging_offset))
        return false;
    hx_list_remove(&batch->job.link);
    batch->reading_sources = goes;
    if (goes)
        pass_to(writer->workers, batch, encode);
    else if (batch->released)
        conclude(batch, HX_TIMEOUT);
    else
        conclude(batch, hx_disk_note_write_error(writer->transfers->disk,
                                                 HX_FAIL(HX_IO, "a device failed while its blocks were being written; "
                                                                "restart to use the disk again")));
    return true;
}

static void stage_waiting(hx_drive_writer *drive)
{
    for (bool more = !hx_list_empty(&drive->unstaged); more;) {
        hx_write_batch *batch = HX_CONTAINER(drive->unstaged.next, hx_write_batch, job.link);
        hx_lock *lock = batch->transfers->lock;
        hx_lock_acquire(lock);
        more = stage(batch) && !hx_list_empty(&drive->unstaged);
        hx_lock_release(lock);
    }
}

/* On the owner. */
static void arrive(hx_job *job)
{
    hx_drive_writer *drive = drive_of(batch_of(job));
    hx_list_insert_before(&drive->unstaged, &job->link);
    stage_waiting(drive);
}

/* With the lock. */
static void room_is_free(void *context, hx_status status)
{
    if (status == HX_OK)
        pass_to_owner(context, arrive);
    else
        conclude(context, status);
}

void hx_drive_write(hx_writer *writer, hx_write_batch *batch)
{
    hx_disk *disk = writer->transfers->disk;
    uint32_t drive = batch->segment->drive;
    hx_list_insert_before(&writer->drives[drive].inflight, &batch->link);
    writer->drives[drive].inflight_count++;
    writer->inflight_count++;
    writer->inflight_bytes[drive] += segment_bytes(batch);
    batch->failed_syncs = hx_drive_failed_syncs(disk, drive);
    batch->staging_bytes = hx_write_batch_staging_bytes(batch);
    batch->commit = (hx_commit){.done = room_is_free, .context = batch};
    hx_watchdog_wake(disk);
    if (hx_drive_needs_commit(disk, drive))
        hx_commit_post(disk, &batch->commit);
    else
        room_is_free(batch, HX_OK);
}

hx_status hx_drive_writers_open(hx_writer *writer)
{
    const hx_transfers *transfers = writer->transfers;
    for (hx_drive_writer *drive = writer->drives; drive < writer->drives + transfers->sizes.drive_count; drive++) {
        hx_list_init(&drive->inflight);
        hx_list_init(&drive->unstaged);
        HX_TRY(hx_arena_open_dram(transfers->options->gpu, HX_ANY_NODE, transfers->limits.write_staging_bytes,
                                  HX_DISK_ALIGNMENT, &drive->staging));
    }
    return hx_worker_open_pool("write checksum", transfers->limits.workers, HX_SLICE_LONG_US, &writer->workers);
}

void hx_drive_writers_close(hx_writer *writer)
{
    hx_worker_close(writer->workers, INT64_MAX);
    for (uint32_t i = 0; i < writer->transfers->sizes.drive_count; i++)
        hx_arena_close(writer->drives[i].staging);
}
