#include "kvstore/shrink.h"

#include "base/log.h"
#include "base/size.h"
#include "kvstore/compaction.h"
#include "kvstore/disk.h"
#include "kvstore/drive_health.h"
#include "kvstore/eviction.h"
#include "kvstore/format.h"
#include "kvstore/journal.h"
#include "kvstore/run.h"

#include <stdlib.h>

enum { BATCH_RUNS = 64 };

static bool is_outside(const hx_disk *disk, const hx_run *run)
{
    return run->offset + hx_run_layout_of(&run->space->spec, run->slots).total_bytes > disk->drive_bytes;
}

/* Pins some of them. Runs that have been moved are at the ends of the lists, so these are soon found. */
static size_t find_outside(hx_disk *disk, hx_run **runs_out)
{
    size_t count = 0;
    for (size_t i = 0; i < HX_RUN_LISTS; i++) {
        for (hx_link *link = disk->runs[i].next; link != &disk->runs[i] && count < BATCH_RUNS; link = link->next) {
            hx_run *run = HX_CONTAINER(link, hx_run, link);
            if (is_outside(disk, run)) {
                run->pins++;
                runs_out[count++] = run;
            }
        }
    }
    return count;
}

static bool evict_one(hx_store *store)
{
    hx_scan scan = hx_scan_start(store, NULL, HX_DISK, NULL, false);
    hx_block *victim = hx_scan_next(&scan);
    if (victim)
        hx_eviction_evict(store, victim, HX_DISK);
    return victim;
}

static hx_status move_inside(hx_store *store)
{
    hx_disk *disk = store->disk;
    hx_run *runs[BATCH_RUNS];
    /* First, so that nothing is moved only to be evicted. */
    while (store->counters.disk_live_bytes > disk->drive_count * disk->drive_bytes / 16 * 15 && evict_one(store))
        continue;
    for (size_t count; (count = find_outside(disk, runs));) {
        hx_status status = hx_move_runs(store, runs, count);
        while (count)
            hx_run_unpin(store, runs[--count]);
        HX_TRY(hx_disk_check_all(disk));
        if (status == HX_BUSY)
            status = evict_one(store) ? HX_OK : hx_compact(store);
        if (status == HX_BUSY)
            return HX_FAIL(HX_NO_SPACE, "the named contexts could not be packed into --disk %s; raise it a little",
                           hx_size_format(store->options.disk_bytes).text);
        HX_TRY(status);
    }
    return hx_journal_flush(store, true);
}

hx_status hx_disk_shrink(hx_store *store)
{
    hx_disk *disk = store->disk;
    bool shrinks = false;
    for (uint32_t i = 0; i < disk->drive_count; i++) {
        shrinks = shrinks || disk->drives[i].tier->extents.capacity_bytes > disk->drive_bytes;
        hx_extents_shrink(&disk->drives[i].tier->extents, disk->drive_bytes);
    }
    if (!shrinks)
        return HX_OK;
    hx_log(HX_LOG_INFO, "fitting the data directory into --disk %s", hx_size_format(store->options.disk_bytes).text);
    HX_TRY(move_inside(store));
    for (uint32_t i = 0; i < disk->drive_count; i++)
        HX_TRY(hx_tier_truncate(disk->drives[i].tier));
    return HX_OK;
}
