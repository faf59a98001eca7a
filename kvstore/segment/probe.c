#include "kvstore/segment/probe.h"

#include "kvstore/segment/catalog.h"
#include "kvstore/segment/drive_health.h"
#include "kvstore/segment/private.h"
#include "kvstore/segment/sync.h"
#include "kvstore/segment/watchdog.h"
#include "tiers/file/file_arena.h"

#include <stdlib.h>

enum { PATIENCE_MS = 1000 };

static const hx_operation STEPS[] = {HX_WRITE, HX_SYNC, HX_READ_FOR_WRITE};

typedef struct probe {
    _Alignas(HX_DISK_ALIGNMENT) char sector[HX_DISK_ALIGNMENT];
    hx_drive *drive;
    uint64_t offset;
    bool has_room; /* on a drive with no free sector it only syncs and reads */
    size_t step;
    uint64_t asked; /* the disk's count when it began */
} probe;

static void conclude(hx_disk *disk, probe *ended, hx_status status)
{
    hx_drive *drive = ended->drive;
    if (ended->has_room)
        hx_extents_give_back(&drive->arena->extents, ended->offset, HX_DISK_ALIGNMENT);
    drive->probing = false;
    drive->fault.probes_answered = ended->asked;
    free(ended);
    if (status == HX_OK && !drive->fault.stalled && !drive->syncing) {
        drive->sync_failed = false;
        drive->failures = 0;
        hx_quarantine_end(disk, &drive->fault);
    }
    disk->owner.wake_writer(disk->owner.context);
    hx_lock_wake(disk->lock);
}

/* Without the lock. */
static void take_step(void *context, hx_status status)
{
    probe *own = context;
    hx_drive *drive = own->drive;
    if (status == HX_OK && own->step < HX_COUNT(STEPS)) {
        hx_operation operation = STEPS[own->step++];
        hx_piece piece = {own->sector, own->offset, sizeof own->sector};
        drive->arena->submit(drive->arena, operation, &piece, operation != HX_SYNC, take_step, own);
        return;
    }
    hx_lock_acquire(drive->disk->lock);
    if (status != HX_OK)
        hx_quarantine_begin(drive->disk, &drive->fault, status);
    conclude(drive->disk, own, status);
    hx_lock_release(drive->disk->lock);
}

/* The system reports a lost write to only one sync, which must not be the probe's. */
static hx_status prepare(hx_disk *disk, const hx_drive *drive)
{
    if (hx_arena_silence_ns(drive->arena, HX_WRITE))
        return HX_BUSY;
    if (hx_is_quarantined(&drive->fault) && !drive->sync_failed)
        (void)hx_disk_sync_segments(disk); /* which deals with its own failure */
    return hx_catalog_flush(disk, false);  /* the eviction that freed the sector */
}

static void start(hx_disk *disk, hx_drive *drive)
{
    probe *own = aligned_alloc(HX_DISK_ALIGNMENT, sizeof *own);
    if (!own)
        return;
    *own = (probe){.drive = drive, .asked = disk->probes_asked};
    drive->probing = true;
    own->has_room = hx_extents_take(&drive->arena->extents, HX_DISK_ALIGNMENT, &own->offset);
    own->step = !own->has_room;
    hx_status status = prepare(disk, drive);
    if (status != HX_OK) {
        conclude(disk, own, status);
        return;
    }
    hx_watchdog_wake(disk);
    hx_lock_release(disk->lock);
    take_step(own, HX_OK);
    hx_lock_acquire(disk->lock);
}

void hx_probe_all(hx_disk *disk)
{
    for (hx_drive *drive = disk->drives; drive < disk->drives + disk->drive_count; drive++) {
        if (!hx_is_quarantined(&drive->fault) && !hx_is_quarantined(&disk->catalog_fault))
            start(disk, drive);
        while (drive->probing && !drive->fault.stalled)
            hx_lock_wait(disk->lock, INT64_MAX);
    }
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

bool hx_probe_quarantined(hx_disk *disk, int64_t *wake_ns)
{
    uint64_t asked = disk->probes_asked;
    bool probed = is_due(disk, &disk->catalog_fault, wake_ns);
    if (probed) {
        (void)hx_catalog_flush(disk, true); /* which notes its result */
        disk->catalog_fault.probes_answered = asked;
        hx_lock_wake(disk->lock);
    }
    for (hx_drive *drive = disk->drives; drive < disk->drives + disk->drive_count; drive++) {
        if (!drive->probing && is_due(disk, &drive->fault, wake_ns)) {
            start(disk, drive);
            probed = true;
        }
    }
    return probed;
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
           hx_lock_wait(disk->lock, HX_MIN(deadline_ns, wait_ns)))
        continue;
    hx_status status = hx_disk_check_writable(disk);
    return status == HX_OK ? HX_OK : HX_FAIL(status, "the disk takes no writes for now: %s", hx_last_error());
}

void hx_probe_finish(hx_disk *disk)
{
    for (uint32_t i = 0; i < disk->drive_count; i++)
        while (disk->drives[i].probing || disk->drives[i].syncing)
            hx_lock_wait(disk->lock, INT64_MAX);
}
