#include "kvstore/segment/sync.h"

#include "kvstore/segment/catalog.h"
#include "kvstore/segment/private.h"
#include "kvstore/segment/watchdog.h"

/* Without the lock. */
static void sync_done(void *context, hx_status status)
{
    hx_drive *drive = context;
    hx_lock_acquire(drive->disk->lock);
    drive->syncing = false;
    drive->sync_failed = drive->sync_failed || status != HX_OK;
    if (status != HX_OK)
        hx_quarantine_begin(drive->disk, &drive->fault, status);
    hx_lock_wake(drive->disk->lock);
    hx_lock_release(drive->disk->lock);
}

hx_status hx_disk_sync(hx_disk *disk)
{
    bool included[HX_MAX_DRIVES] = {false};
    hx_watchdog_wake(disk);
    for (uint32_t i = 0; i < disk->drive_count; i++) {
        hx_drive *drive = &disk->drives[i];
        included[i] = !drive->sync_failed;
        if (!included[i])
            continue;
        drive->syncing = true;
        hx_lock_release(disk->lock);
        drive->arena->submit(drive->arena, HX_SYNC, NULL, 0, sync_done, drive);
        hx_lock_acquire(disk->lock);
    }
    hx_error failure = {HX_OK};
    for (uint32_t i = 0; i < disk->drive_count; i++) {
        hx_drive *drive = &disk->drives[i];
        while (included[i] && drive->syncing && !drive->fault.stalled)
            hx_lock_wait(disk->lock, INT64_MAX);
        if (included[i] && (drive->syncing || drive->sync_failed)) {
            drive->sync_failed = true;
            failure = drive->fault.cause;
        }
    }
    return hx_error_restore(&failure);
}

hx_status hx_disk_sync_segments(hx_disk *disk)
{
    hx_status status = hx_disk_sync(disk);
    disk->failed_syncs += status != HX_OK;
    if (status != HX_OK)
        hx_segments_drop_unsynced(disk);
    HX_TRY(status);
    HX_TRY(hx_catalog_flush(disk, true));
    disk->syncs++;
    return HX_OK;
}

hx_status hx_disk_commit(hx_disk *disk, bool durably)
{
    return hx_catalog_flush(disk, durably);
}

uint32_t hx_disk_failed_syncs(const hx_disk *disk)
{
    return disk->failed_syncs;
}
