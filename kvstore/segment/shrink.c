#include "kvstore/segment/shrink.h"

#include "base/log.h"
#include "base/size.h"
#include "kvstore/index/eviction.h"
#include "kvstore/segment/catalog.h"
#include "kvstore/segment/compaction.h"
#include "kvstore/segment/disk.h"
#include "kvstore/segment/drive_health.h"
#include "kvstore/segment/format.h"
#include "kvstore/segment/segment.h"

#include <stdlib.h>

enum { BATCH_SEGMENTS = 64 };

static bool is_outside(const hx_disk *disk, const hx_segment *segment)
{
    return segment->offset + hx_segment_layout_of(&segment->space->spec, segment->slots).total_bytes >
           disk->drive_bytes;
}

/* Pins some of them. Segments that have been moved are at the ends of the lists, so these are soon found. */
static size_t find_outside(hx_disk *disk, hx_segment **segments_out)
{
    size_t count = 0;
    for (size_t i = 0; i < HX_SEGMENT_LISTS; i++) {
        for (hx_link *link = disk->segments[i].next; link != &disk->segments[i] && count < BATCH_SEGMENTS;
             link = link->next) {
            hx_segment *segment = HX_CONTAINER(link, hx_segment, link);
            if (is_outside(disk, segment)) {
                segment->pins++;
                segments_out[count++] = segment;
            }
        }
    }
    return count;
}

static bool evict_one(hx_store *store)
{
    hx_victim_scan scan = hx_scan_start(store, NULL, HX_DISK, NULL, false);
    hx_block *victim = hx_scan_next(&scan);
    if (victim)
        hx_eviction_evict(store, victim, HX_DISK);
    return victim;
}

static hx_status move_inside(hx_store *store)
{
    hx_disk *disk = store->disk;
    hx_segment *segments[BATCH_SEGMENTS];
    /* First, so that nothing is moved only to be evicted. */
    while (store->counters.disk_live_bytes > disk->drive_count * disk->drive_bytes / 16 * 15 && evict_one(store))
        continue;
    for (size_t count; (count = find_outside(disk, segments));) {
        hx_status status = hx_move_segments(store, segments, count);
        while (count)
            hx_segment_unpin(store, segments[--count]);
        HX_TRY(hx_disk_check_all(disk));
        if (status == HX_BUSY)
            status = evict_one(store) ? HX_OK : hx_compact(store);
        if (status == HX_BUSY)
            return HX_FAIL(HX_NO_SPACE, "the named contexts could not be packed into --disk %s; raise it a little",
                           hx_size_format(store->options.disk_bytes).text);
        HX_TRY(status);
    }
    return hx_catalog_flush(store, true);
}

hx_status hx_disk_shrink(hx_store *store)
{
    hx_disk *disk = store->disk;
    bool shrinks = false;
    for (uint32_t i = 0; i < disk->drive_count; i++) {
        shrinks = shrinks || disk->drives[i].arena->extents.capacity_bytes > disk->drive_bytes;
        hx_extents_shrink(&disk->drives[i].arena->extents, disk->drive_bytes);
    }
    if (!shrinks)
        return HX_OK;
    hx_log(HX_LOG_INFO, "fitting the data directory into --disk %s", hx_size_format(store->options.disk_bytes).text);
    HX_TRY(move_inside(store));
    for (uint32_t i = 0; i < disk->drive_count; i++)
        HX_TRY(hx_arena_truncate(disk->drives[i].arena));
    return HX_OK;
}
