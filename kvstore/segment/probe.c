#include "kvstore/segment/probe.h"

#include "kvstore/segment/drive_health.h"
#include "kvstore/segment/private.h"
#include "kvstore/segment/sync.h"
#include "kvstore/segment/watchdog.h"
#include "tiers/common/completion.h"

enum { PATIENCE_MS = 1000 };

/* Lets go of the lock meanwhile. */
static hx_status move_sector(hx_drive *drive, hx_operation operation, uint64_t offset)
{
    _Alignas(HX_DISK_ALIGNMENT) char sector[HX_DISK_ALIGNMENT] = {0};
    hx_lock_release(drive->disk->lock);
    hx_status status = hx_arena_transfer(drive->arena, operation, &(hx_piece){sector, offset, sizeof sector}, 1);
    hx_lock_acquire(drive->disk->lock);
    if (status != HX_OK)
        hx_quarantine_begin(drive->disk, &drive->fault, status);
    return status;
}

/* On a drive with no free sector it only syncs and reads. */
static hx_status exercise(hx_drive *drive, bool has_room, uint64_t offset)
{
    hx_disk *disk = drive->disk;
    if (drive->syncs.in_flight && drive->syncs.failed)
        return HX_BUSY;
    HX_TRY(hx_disk_commit(disk, false)); /* the eviction that freed the sector */
    if (has_room)
        HX_TRY(move_sector(drive, HX_WRITE, offset));
    HX_TRY(hx_drive_sync_again(disk, (uint32_t)(drive - disk->drives)));
    uint32_t failed_syncs = drive->syncs.failures;
    HX_TRY(move_sector(drive, HX_READ_FOR_WRITE, offset));
    return drive->fault.stalled || drive->syncs.failures != failed_syncs ? HX_BUSY : HX_OK;
}

static void announce_answer(hx_disk *disk)
{
    bool is_last = !disk->catalog_probing;
    for (uint32_t i = 0; i < disk->drive_count; i++)
        is_last = is_last && (!disk->drives[i].probing || disk->drives[i].fault.stalled);
    if (is_last)
        hx_wait_queue_wake_all(&disk->probe_answers);
    disk->owner.wake_writer(disk->owner.context);
}

/* On the drive's maintenance thread. */
static void probe_drive(hx_job *job)
{
    hx_drive *drive = HX_CONTAINER(job, hx_drive, probe);
    hx_disk *disk = drive->disk;
    hx_lock_acquire(disk->lock);
    uint64_t asked = disk->probes_asked, offset = 0;
    bool has_room = hx_extents_take(&drive->arena->extents, HX_DISK_ALIGNMENT, &offset);
    hx_status status = exercise(drive, has_room, offset);
    if (has_room)
        hx_extents_give_back(&drive->arena->extents, offset, HX_DISK_ALIGNMENT);
    drive->probing = false;
    drive->fault.probes_answered = asked;
    if (status == HX_OK) {
        drive->syncs.failed = false;
        drive->failures = 0;
        hx_quarantine_end(disk, &drive->fault);
    }
    announce_answer(disk);
    hx_lock_release(disk->lock);
}

static void start(hx_drive *drive)
{
    drive->probing = true;
    drive->probe.run = probe_drive;
    hx_worker_post(drive->maintenance, &drive->probe);
    hx_watchdog_wake(drive->disk);
}

void hx_probe_all(hx_disk *disk)
{
    hx_drive *end = disk->drives + disk->drive_count;
    for (hx_drive *drive = disk->drives; drive < end; drive++)
        if (!hx_is_quarantined(&drive->fault) && !hx_is_quarantined(&disk->catalog_fault))
            start(drive);
    for (const hx_drive *drive = disk->drives; drive < end; drive++)
        while (drive->probing && !drive->fault.stalled)
            hx_wait_queue_wait(&disk->probe_answers, disk->lock, INT64_MAX);
}

static bool is_due(const hx_disk *disk, hx_drive_fault *fault, int64_t *wake_ns)
{
    if (!hx_is_quarantined(fault) || fault->stalled)
        return false;
    bool due = fault->probes_answered < disk->probes_asked || fault->probe_ns <= hx_now_ns();
    if (due)
        fault->probe_ns = hx_deadline_in_ms(fault->pause_ms);
    *wake_ns = HX_MIN(*wake_ns, fault->probe_ns);
    return due;
}

/* The flush has noted its own result. */
static void catalog_answered(void *context, hx_status status)
{
    (void)status;
    hx_disk *disk = context;
    disk->catalog_probing = false;
    disk->catalog_fault.probes_answered = disk->catalog_probe_asked;
    announce_answer(disk);
}

void hx_probe_quarantined(hx_disk *disk, int64_t *wake_ns)
{
    if (!disk->catalog_probing && is_due(disk, &disk->catalog_fault, wake_ns)) {
        disk->catalog_probing = true;
        disk->catalog_probe_asked = disk->probes_asked;
        disk->catalog_probe = (hx_commit){.durably = true, .done = catalog_answered, .context = disk};
        hx_commit_post(disk, &disk->catalog_probe);
    }
    for (hx_drive *drive = disk->drives; drive < disk->drives + disk->drive_count; drive++)
        if (!drive->probing && is_due(disk, &drive->fault, wake_ns))
            start(drive);
}

static bool owes_answer(const hx_drive_fault *fault, uint64_t asked)
{
    return hx_is_quarantined(fault) && !fault->stalled && fault->probes_answered < asked;
}

static bool has_answered(const hx_disk *disk, uint64_t asked)
{
    bool owed = owes_answer(&disk->catalog_fault, asked);
    for (uint32_t i = 0; i < disk->drive_count; i++)
        owed = owed || owes_answer(&disk->drives[i].fault, asked);
    return !owed || hx_disk_check_unblocked(disk) != HX_OK;
}

hx_status hx_probe_await_writable(hx_disk *disk, int64_t deadline_ns)
{
    if (hx_disk_check_writable(disk) == HX_OK)
        return HX_OK;
    int64_t wait_ns = hx_deadline_in_ms(PATIENCE_MS);
    uint64_t asked = ++disk->probes_asked;
    disk->owner.wake_writer(disk->owner.context);
    while (hx_disk_check_writable(disk) != HX_OK && !has_answered(disk, asked) &&
           hx_wait_queue_wait(&disk->probe_answers, disk->lock, HX_MIN(deadline_ns, wait_ns)))
        continue;
    hx_status status = hx_disk_check_writable(disk);
    return status == HX_OK ? HX_OK : HX_FAIL(status, "the disk takes no writes for now: %s", hx_last_error());
}
