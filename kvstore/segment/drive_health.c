#include "kvstore/segment/drive_health.h"

#include "base/log.h"
#include "kvstore/segment/private.h"

#include <string.h>

/* So many errors within the time quarantine a drive. One that relapses within it waits twice as long for its probe. */
enum { MAX_FAILURES = 3, MEMORY_MS = 60000, FIRST_PAUSE_MS = 1000, MAX_PAUSE_MS = 32000 };

static void announce_change(hx_disk *disk)
{
    uint32_t count = 0;
    for (uint32_t i = 0; i < disk->drive_count; i++)
        count += hx_is_quarantined(&disk->catalog_fault) || hx_is_quarantined(&disk->drives[i].fault);
    disk->counters->quarantined_drives = count;
    disk->counters->degraded = count > 0;
    disk->owner.wake_writer(disk->owner.context);
    if (count < disk->drive_count)
        hx_wait_queue_wake_all(&disk->probe_answers);
}

void hx_quarantine_begin(hx_disk *disk, hx_drive_fault *fault, hx_status status)
{
    bool is_news = !hx_is_quarantined(fault);
    hx_error_save(&fault->cause, status);
    if (!is_news)
        return;
    bool relapsed = hx_now_ns() < fault->trusted_from_ns;
    fault->pause_ms = relapsed ? HX_MIN(2 * fault->pause_ms, MAX_PAUSE_MS) : FIRST_PAUSE_MS;
    fault->probe_ns = hx_deadline_in_ms(fault->pause_ms);
    fault->probes_answered = disk->probes_asked;
    hx_log(HX_LOG_WARNING, "%s: %s",
           fault == &disk->catalog_fault ? "no new blocks go to disk for now" : "setting a drive aside",
           fault->cause.text);
    announce_change(disk);
}

void hx_quarantine_end(hx_disk *disk, hx_drive_fault *fault)
{
    if (!hx_is_quarantined(fault))
        return;
    hx_log(HX_LOG_INFO, "the disk has recovered from this: %s", fault->cause.text);
    fault->cause.status = HX_OK;
    fault->trusted_from_ns = hx_deadline_in_ms(MEMORY_MS);
    announce_change(disk);
}

void hx_drive_note_failure(hx_disk *disk, uint32_t drive, hx_status status)
{
    if (status != HX_IO && status != HX_NO_SPACE)
        return;
    hx_drive *failed = &disk->drives[drive];
    hx_error_save(&disk->last_error, status);
    if (hx_now_ns() > failed->failures_until_ns) {
        failed->failures = 0;
        failed->failures_until_ns = hx_deadline_in_ms(MEMORY_MS);
    }
    if (++failed->failures >= MAX_FAILURES || status == HX_NO_SPACE)
        hx_quarantine_begin(disk, &failed->fault, status);
}

void hx_catalog_note(hx_disk *disk, hx_status status)
{
    disk->catalog_busy_ns = 0;
    disk->catalog_fault.stalled = false;
    if (status == HX_OK)
        hx_quarantine_end(disk, &disk->catalog_fault);
    else
        hx_quarantine_begin(disk, &disk->catalog_fault, status);
}

hx_status hx_disk_check_unblocked(const hx_disk *disk)
{
    for (uint32_t i = 0; disk->exclusive && i < disk->drive_count; i++)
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

bool hx_drive_is_quarantined(const hx_disk *disk, uint32_t drive)
{
    return hx_is_quarantined(&disk->drives[drive].fault);
}

uint32_t hx_disk_healthy_drives(const hx_disk *disk)
{
    uint32_t drives = 0;
    for (uint32_t i = 0; i < disk->drive_count; i++)
        drives |= (uint32_t)!hx_is_quarantined(&disk->drives[i].fault) << i;
    return drives;
}

uint32_t hx_disk_stalled_drives(const hx_disk *disk)
{
    uint32_t drives = 0;
    for (uint32_t i = 0; i < disk->drive_count; i++)
        drives |= (uint32_t)disk->drives[i].fault.stalled << i;
    return drives;
}

bool hx_drive_reads_stalled(const hx_disk *disk, uint32_t drive)
{
    return disk->drives[drive].reads_stalled;
}

uint64_t hx_disk_drive_states(const hx_disk *disk)
{
    uint64_t states = 0;
    for (uint32_t i = 0; i < disk->drive_count; i++)
        if (hx_is_quarantined(&disk->drives[i].fault))
            states |= (uint64_t)(1 + disk->drives[i].reads_stalled) << 2 * i;
    return states;
}

hx_status hx_disk_note_write_error(hx_disk *disk, hx_status status)
{
    if (status == HX_OK)
        return status;
    if (strcmp(disk->last_error.text, hx_last_error()) != 0)
        hx_log(HX_LOG_WARNING, "blocks are not reaching the disk: %s", hx_last_error());
    hx_error_save(&disk->last_error, status);
    disk->counters->errors++;
    return status;
}

void hx_disk_note_stalled_write(hx_disk *disk, uint32_t drive)
{
    disk->last_error = disk->drives[drive].fault.cause;
}

hx_status hx_disk_last_error(const hx_disk *disk)
{
    const hx_error *error = &disk->last_error;
    return error->status ? hx_error_restore(error) : HX_FAIL(HX_IO, "the disk failed to read some of the blocks");
}
