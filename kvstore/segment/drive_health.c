#include "kvstore/segment/drive_health.h"

#include "base/log.h"
#include "kvstore/events/block_tree.h"
#include "kvstore/index/block_table.h"
#include "kvstore/segment/watchdog.h"
#include "kvstore/transfer/writer.h"

#include <stdio.h>

/* So many errors within the time quarantine a drive. One that relapses within it waits twice as long for its probe. */
enum { MAX_FAILURES = 3, MEMORY_MS = 60000, FIRST_PAUSE_MS = 1000, MAX_PAUSE_MS = 32000 };

static void announce_change(hx_store *store)
{
    const hx_disk *disk = store->disk;
    uint32_t count = 0;
    for (uint32_t i = 0; i < disk->drive_count; i++)
        count += hx_is_quarantined(&disk->catalog_fault) || hx_is_quarantined(&disk->drives[i].fault);
    store->counters.quarantined_drives = count;
    store->counters.tiers[HX_DISK].degraded = count > 0;
    hx_writer_wake(store);
    hx_store_wake(store);
}

void hx_quarantine_begin(hx_store *store, hx_drive_fault *fault, hx_status status)
{
    bool is_news = !hx_is_quarantined(fault);
    hx_error_save(&fault->cause, status);
    if (!is_news)
        return;
    bool relapsed = hx_now_ns() < fault->trusted_from_ns;
    fault->pause_ms = relapsed ? HX_MIN(2 * fault->pause_ms, MAX_PAUSE_MS) : FIRST_PAUSE_MS;
    fault->probe_ns = hx_deadline_in_ms(fault->pause_ms);
    fault->probes_answered = store->disk->probes_asked;
    hx_log(HX_LOG_WARNING, "%s: %s",
           fault == &store->disk->catalog_fault ? "no new blocks go to disk for now" : "setting a drive aside",
           fault->cause.text);
    announce_change(store);
}

void hx_quarantine_end(hx_store *store, hx_drive_fault *fault)
{
    if (!hx_is_quarantined(fault))
        return;
    hx_log(HX_LOG_INFO, "the disk has recovered from this: %s", fault->cause.text);
    fault->cause.status = HX_OK;
    fault->trusted_from_ns = hx_deadline_in_ms(MEMORY_MS);
    announce_change(store);
}

void hx_drive_note_failure(hx_store *store, uint32_t drive, hx_status status)
{
    if (status != HX_IO && status != HX_NO_SPACE)
        return;
    hx_drive *failed = &store->disk->drives[drive];
    hx_error_save(&store->disk->last_error, status);
    if (hx_now_ns() > failed->failures_until_ns) {
        failed->failures = 0;
        failed->failures_until_ns = hx_deadline_in_ms(MEMORY_MS);
    }
    if (++failed->failures >= MAX_FAILURES || status == HX_NO_SPACE)
        hx_quarantine_begin(store, &failed->fault, status);
}

void hx_catalog_note(hx_store *store, hx_status status)
{
    hx_disk *disk = store->disk;
    disk->catalog_busy_ns = 0;
    disk->catalog_fault.stalled = false;
    if (status == HX_OK)
        hx_quarantine_end(store, &disk->catalog_fault);
    else
        hx_quarantine_begin(store, &disk->catalog_fault, status);
}

hx_status hx_disk_check_unblocked(const hx_disk *disk)
{
    for (uint32_t i = 0; disk->copying && i < disk->drive_count; i++)
        if (disk->drives[i].fault.stalled)
            return hx_error_restore(&disk->drives[i].fault.cause);
    return disk->catalog_fault.stalled ? hx_error_restore(&disk->catalog_fault.cause) : HX_OK;
}

hx_status hx_disk_check_all(const hx_disk *disk)
{
    for (uint32_t i = 0; i < disk->drive_count; i++)
        HX_TRY(hx_error_restore(&disk->drives[i].fault.cause));
    return hx_error_restore(&disk->catalog_fault.cause);
}

hx_status hx_disk_check_writable(const hx_disk *disk)
{
    HX_TRY(hx_error_restore(&disk->catalog_fault.cause));
    HX_TRY(hx_disk_check_unblocked(disk));
    for (uint32_t i = 0; i < disk->drive_count; i++)
        if (!hx_is_quarantined(&disk->drives[i].fault))
            return HX_OK;
    return hx_disk_check_all(disk);
}

/* ---- Syncs */

/* Without the lock. */
static void sync_done(void *context, hx_status status)
{
    hx_drive *drive = context;
    hx_store_lock(drive->store);
    drive->syncing = false;
    drive->sync_failed = drive->sync_failed || status != HX_OK;
    if (status != HX_OK)
        hx_quarantine_begin(drive->store, &drive->fault, status);
    hx_store_wake(drive->store);
    hx_store_unlock(drive->store);
}

hx_status hx_disk_sync(hx_store *store)
{
    hx_disk *disk = store->disk;
    bool included[HX_MAX_DRIVES] = {false};
    hx_watchdog_wake(store);
    for (uint32_t i = 0; i < disk->drive_count; i++) {
        hx_drive *drive = &disk->drives[i];
        included[i] = !drive->sync_failed;
        if (!included[i])
            continue;
        drive->syncing = true;
        hx_store_unlock(store);
        drive->arena->submit(drive->arena, HX_SYNC, NULL, 0, sync_done, drive);
        hx_store_lock(store);
    }
    hx_error failure = {HX_OK};
    for (uint32_t i = 0; i < disk->drive_count; i++) {
        hx_drive *drive = &disk->drives[i];
        while (included[i] && drive->syncing && !drive->fault.stalled)
            hx_store_wait(store, INT64_MAX);
        if (included[i] && (drive->syncing || drive->sync_failed)) {
            drive->sync_failed = true;
            failure = drive->fault.cause;
        }
    }
    return hx_error_restore(&failure);
}

/* ---- Blocks */

void hx_block_mark_unreadable(hx_block *block)
{
    block->segment->unreadable |= (uint64_t)1 << block->slot;
    block->segment->unverified |= (uint64_t)1 << block->slot;
    hx_observers_note(block->segment->space, block);
}

bool hx_block_is_unreadable(const hx_store *store, const hx_block *block)
{
    const hx_segment *segment = block->segment;
    return segment && (segment->unreadable >> block->slot & 1 || store->disk->drives[segment->drive].reads_stalled);
}

bool hx_block_wants_bytes(const hx_store *store, const hx_block *block)
{
    return hx_block_is_unreadable(store, block) && hx_block_tier(block) == HX_DISK;
}

bool hx_block_is_offline(const hx_store *store, const hx_block *block)
{
    return store->counters.quarantined_drives && hx_block_wants_bytes(store, block) &&
           hx_is_quarantined(&store->disk->drives[block->segment->drive].fault);
}

/* ---- For the user */

hx_health hx_store_health(hx_store *store, hx_tier tier)
{
    const hx_tier_counters *counters = &store->counters.tiers[tier];
    hx_health health = {.on = counters->capacity_bytes > 0, .writable = counters->capacity_bytes > 0};
    if (!counters->degraded)
        return health;
    hx_store_lock(store);
    health.degraded =
        (tier == HX_DISK ? hx_disk_check_all(store->disk) : hx_error_restore(&store->device_fault)) != HX_OK;
    snprintf(health.cause, sizeof health.cause, "%s", health.degraded ? hx_last_error() : "");
    health.writable = tier != HX_DISK || hx_disk_check_writable(store->disk) == HX_OK;
    hx_store_unlock(store);
    return health;
}
