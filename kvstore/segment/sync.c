#include "kvstore/segment/sync.h"

#include "kvstore/segment/drive_health.h"
#include "kvstore/segment/private.h"
#include "kvstore/segment/watchdog.h"

static void advance(hx_job *job);

static void wake_owner(hx_drive *drive)
{
    if (drive->syncs.posted)
        return;
    drive->syncs.posted = true;
    drive->syncs.job.run = advance;
    hx_worker_post(drive->owner, &drive->syncs.job);
}

/* Without the lock. */
static void sync_done(void *context, hx_status status)
{
    hx_drive *drive = context;
    hx_lock_acquire(drive->disk->lock);
    hx_error_save(&drive->syncs.answer, status);
    drive->syncs.in_flight = false;
    wake_owner(drive);
    hx_lock_release(drive->disk->lock);
}

/* Lets go of the lock meanwhile. */
static void end_sync(hx_drive *drive, hx_status status)
{
    hx_disk *disk = drive->disk;
    hx_drive_syncs *syncs = &drive->syncs;
    if (status == HX_OK) {
        syncs->flushed = syncs->begun;
    } else {
        bool is_news = !syncs->failed;
        syncs->failed = true;
        syncs->failures++;
        hx_quarantine_begin(disk, &drive->fault, hx_disk_note_write_error(disk, status));
        if (is_news)
            hx_segments_drop_unsynced(disk, (uint32_t)(drive - disk->drives));
    }
    syncs->ended = syncs->begun;
    while (hx_wait_queue_wake_one(&syncs->waiting[syncs->ended % 2]))
        hx_lock_yield(disk->lock);
    if (syncs->commits && syncs->asked == syncs->ended) {
        syncs->commits = false;
        hx_commit_soon(disk, true);
    }
}

/* On the owner thread. */
static void advance(hx_job *job)
{
    hx_drive *drive = HX_CONTAINER(job, hx_drive, syncs.job);
    hx_drive_syncs *syncs = &drive->syncs;
    hx_lock_acquire(drive->disk->lock);
    syncs->posted = false;
    if (syncs->ended < syncs->begun && (!syncs->in_flight || drive->fault.stalled))
        end_sync(drive, hx_error_restore(syncs->in_flight ? &drive->fault.cause : &syncs->answer));
    bool submits = false;
    while (syncs->ended == syncs->begun && syncs->asked > syncs->begun) {
        syncs->begun++;
        submits = !drive->fault.stalled && !syncs->in_flight && (!syncs->failed || drive->probing);
        if (!submits)
            end_sync(drive, hx_error_restore(&drive->fault.cause));
    }
    if (submits) {
        syncs->in_flight = true;
        hx_watchdog_wake(drive->disk);
    } else if (!syncs->in_flight) {
        hx_wait_queue_wake_all(&syncs->idle);
    }
    hx_lock_release(drive->disk->lock);
    if (submits)
        drive->arena->submit(drive->arena, HX_SYNC, NULL, 0, sync_done, drive);
}

void hx_drive_give_up_sync(hx_drive *drive)
{
    if (drive->syncs.ended < drive->syncs.begun)
        wake_owner(drive);
}

/* Returns the number to wait for. */
static uint64_t ask(hx_drive *drive, uint64_t number)
{
    if (number > drive->syncs.asked) {
        drive->syncs.asked = number;
        wake_owner(drive);
    }
    return number;
}

/* A drive that has failed is only waited for while it drops its segments. */
static uint64_t ask_unless_failed(hx_drive *drive, bool always)
{
    const hx_drive_syncs *syncs = &drive->syncs;
    if (syncs->failed)
        return drive->probing ? 0 : syncs->begun;
    return ask(drive, always ? syncs->begun + 1 : syncs->needed);
}

static bool await_sync(hx_drive *drive, uint64_t number, int64_t deadline_ns)
{
    while (drive->syncs.ended < number)
        if (!hx_wait_queue_wait(&drive->syncs.waiting[number % 2], drive->disk->lock, deadline_ns))
            return false;
    return true;
}

static hx_status sync_drives(hx_disk *disk, uint32_t drives, bool always, int64_t deadline_ns)
{
    uint64_t numbers[HX_MAX_DRIVES] = {0};
    uint32_t failures[HX_MAX_DRIVES] = {0}, count = disk->drive_count;
    for (uint32_t i = 0; i < count; i++) {
        failures[i] = disk->drives[i].syncs.failures;
        if (drives >> i & 1)
            numbers[i] = ask_unless_failed(&disk->drives[i], always);
    }
    for (uint32_t i = 0; i < count; i++)
        if (!await_sync(&disk->drives[i], numbers[i], deadline_ns))
            return hx_disk_time_out();
    for (uint32_t i = 0; i < count; i++)
        if (numbers[i] && disk->drives[i].syncs.failures != failures[i])
            return hx_drive_check_kept(disk, i, failures[i]);
    return HX_OK;
}

hx_status hx_drives_flush(hx_disk *disk, uint32_t drives, int64_t deadline_ns)
{
    return sync_drives(disk, drives, false, deadline_ns);
}

void hx_disk_flush_soon(hx_disk *disk)
{
    for (hx_drive *drive = disk->drives; drive < disk->drives + disk->drive_count; drive++) {
        if (ask_unless_failed(drive, false) > drive->syncs.ended)
            drive->syncs.commits = true;
        else if (drive->syncs.durable < drive->syncs.flushed)
            hx_commit_soon(disk, true);
    }
}

hx_status hx_disk_sync(hx_disk *disk)
{
    return sync_drives(disk, HX_ALL_DRIVES, true, INT64_MAX);
}

hx_status hx_disk_sync_segments(hx_disk *disk)
{
    HX_TRY(hx_disk_sync(disk));
    return hx_disk_commit(disk, true);
}

hx_status hx_drive_sync_again(hx_disk *disk, uint32_t drive)
{
    hx_drive *own = &disk->drives[drive];
    uint32_t failures = own->syncs.failures;
    await_sync(own, ask(own, own->syncs.begun + 1), INT64_MAX);
    return own->syncs.failures == failures ? HX_OK : hx_drive_check_kept(disk, drive, failures);
}

void hx_disk_await_syncs(hx_disk *disk)
{
    for (hx_drive *drive = disk->drives; drive < disk->drives + disk->drive_count; drive++)
        while (drive->syncs.in_flight || drive->syncs.ended < drive->syncs.asked)
            hx_wait_queue_wait(&drive->syncs.idle, disk->lock, INT64_MAX);
}

uint32_t hx_drive_failed_syncs(const hx_disk *disk, uint32_t drive)
{
    return disk->drives[drive].syncs.failures;
}

hx_status hx_drive_check_kept(const hx_disk *disk, uint32_t drive, uint32_t failed_syncs)
{
    const hx_drive *own = &disk->drives[drive];
    if (own->syncs.failures == failed_syncs && !own->syncs.failed)
        return HX_OK;
    HX_TRY(hx_error_restore(&own->fault.cause));
    return HX_FAIL(HX_IO, "a drive failed to sync, and may have lost what was written to it");
}
