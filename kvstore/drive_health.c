#include "kvstore/drive_health.h"

#include "base/log.h"
#include "kvstore/feed_source.h"
#include "kvstore/prefix_index.h"
#include "kvstore/watchdog.h"
#include "kvstore/writer.h"

#include <stdio.h>

/* So many errors within the time set a drive aside. One that relapses within it waits twice as long for its probe. */
enum { MAX_STRIKES = 3, MEMORY_MS = 60000, FIRST_PAUSE_MS = 1000, MAX_PAUSE_MS = 32000 };

static void announce_change(hx_store *store)
{
    const hx_disk *disk = store->disk;
    uint32_t count = 0;
    for (uint32_t i = 0; i < disk->drive_count; i++)
        count += hx_is_ailing(&disk->catalog) || hx_is_ailing(&disk->drives[i].ailment);
    store->counters.disk_drives_set_aside = count;
    store->counters.levels[HX_DISK].degraded = count > 0;
    hx_writer_wake(store);
    hx_store_wake(store);
}

void hx_ailment_begin(hx_store *store, hx_ailment *ailment, hx_status status)
{
    bool is_news = !hx_is_ailing(ailment);
    hx_error_save(&ailment->cause, status);
    if (!is_news)
        return;
    bool relapsed = hx_now_ns() < ailment->trusted_from_ns;
    ailment->pause_ms = relapsed ? HX_MIN(2 * ailment->pause_ms, MAX_PAUSE_MS) : FIRST_PAUSE_MS;
    ailment->probe_ns = hx_deadline_in_ms(ailment->pause_ms);
    ailment->probes_answered = store->disk->probes_asked;
    hx_log(HX_LOG_WARNING, "%s: %s",
           ailment == &store->disk->catalog ? "no new blocks go to disk for now" : "setting a drive aside",
           ailment->cause.text);
    announce_change(store);
}

void hx_ailment_end(hx_store *store, hx_ailment *ailment)
{
    if (!hx_is_ailing(ailment))
        return;
    hx_log(HX_LOG_INFO, "the disk has recovered from this: %s", ailment->cause.text);
    ailment->cause.status = HX_OK;
    ailment->trusted_from_ns = hx_deadline_in_ms(MEMORY_MS);
    announce_change(store);
}

void hx_drive_note_failure(hx_store *store, uint32_t drive, hx_status status)
{
    if (status != HX_IO && status != HX_NO_SPACE)
        return;
    hx_drive *failed = &store->disk->drives[drive];
    hx_error_save(&store->disk->last_error, status);
    if (hx_now_ns() > failed->strikes_until_ns) {
        failed->strikes = 0;
        failed->strikes_until_ns = hx_deadline_in_ms(MEMORY_MS);
    }
    if (++failed->strikes >= MAX_STRIKES || status == HX_NO_SPACE)
        hx_ailment_begin(store, &failed->ailment, status);
}

void hx_catalog_note(hx_store *store, hx_status status)
{
    hx_disk *disk = store->disk;
    disk->catalog_busy_ns = 0;
    disk->catalog.stalled = false;
    if (status == HX_OK)
        hx_ailment_end(store, &disk->catalog);
    else
        hx_ailment_begin(store, &disk->catalog, status);
}

hx_status hx_disk_check_unblocked(const hx_disk *disk)
{
    for (uint32_t i = 0; disk->copying && i < disk->drive_count; i++)
        if (disk->drives[i].ailment.stalled)
            return hx_error_restore(&disk->drives[i].ailment.cause);
    return disk->catalog.stalled ? hx_error_restore(&disk->catalog.cause) : HX_OK;
}

hx_status hx_disk_check_all(const hx_disk *disk)
{
    for (uint32_t i = 0; i < disk->drive_count; i++)
        HX_TRY(hx_error_restore(&disk->drives[i].ailment.cause));
    return hx_error_restore(&disk->catalog.cause);
}

hx_status hx_disk_check_writable(const hx_disk *disk)
{
    HX_TRY(hx_error_restore(&disk->catalog.cause));
    HX_TRY(hx_disk_check_unblocked(disk));
    for (uint32_t i = 0; i < disk->drive_count; i++)
        if (!hx_is_ailing(&disk->drives[i].ailment))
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
        hx_ailment_begin(drive->store, &drive->ailment, status);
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
        drive->tier->submit(drive->tier, HX_SYNC, NULL, 0, sync_done, drive);
        hx_store_lock(store);
    }
    hx_error failure = {HX_OK};
    for (uint32_t i = 0; i < disk->drive_count; i++) {
        hx_drive *drive = &disk->drives[i];
        while (included[i] && drive->syncing && !drive->ailment.stalled)
            hx_store_wait(store, INT64_MAX);
        if (included[i] && (drive->syncing || drive->sync_failed)) {
            drive->sync_failed = true;
            failure = drive->ailment.cause;
        }
    }
    return hx_error_restore(&failure);
}

/* ---- Blocks */

void hx_block_mark_unreadable(hx_block *block)
{
    block->run->unreadable |= (uint64_t)1 << block->slot;
    block->run->in_doubt |= (uint64_t)1 << block->slot;
    hx_feeds_note(block->run->space, block);
}

bool hx_block_is_stranded(const hx_store *store, const hx_block *block)
{
    const hx_run *run = block->run;
    return run && (run->unreadable >> block->slot & 1 || store->disk->drives[run->drive].reads_stalled);
}

bool hx_block_wants_bytes(const hx_store *store, const hx_block *block)
{
    return hx_block_is_stranded(store, block) && hx_block_level(block) == HX_DISK;
}

bool hx_block_is_out_of_reach(const hx_store *store, const hx_block *block)
{
    return store->counters.disk_drives_set_aside && hx_block_wants_bytes(store, block) &&
           hx_is_ailing(&store->disk->drives[block->run->drive].ailment);
}

/* ---- For the user */

hx_health hx_store_health(hx_store *store, hx_level level)
{
    const hx_level_counters *counters = &store->counters.levels[level];
    hx_health health = {.on = counters->capacity_bytes > 0, .writable = counters->capacity_bytes > 0};
    if (!counters->degraded)
        return health;
    hx_store_lock(store);
    health.degraded =
        (level == HX_DISK ? hx_disk_check_all(store->disk) : hx_error_restore(&store->device_fault)) != HX_OK;
    snprintf(health.cause, sizeof health.cause, "%s", health.degraded ? hx_last_error() : "");
    health.writable = level != HX_DISK || hx_disk_check_writable(store->disk) == HX_OK;
    hx_store_unlock(store);
    return health;
}
