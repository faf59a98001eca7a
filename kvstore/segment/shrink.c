#include "kvstore/segment/shrink.h"

#include "base/log.h"
#include "base/size.h"
#include "kvstore/segment/compaction.h"
#include "kvstore/segment/drive_health.h"
#include "kvstore/segment/metadata/format.h"
#include "kvstore/segment/private.h"
#include "kvstore/segment/sync.h"
#include "tiers/file/file_arena.h"

enum { BATCH_SEGMENTS = 64 };

static bool is_outside(const hx_disk *disk, const hx_segment *segment)
{
    return segment->offset + hx_segment_layout_of(&segment->space->spec, segment->slots).total_bytes >
           disk->drive_bytes;
}

/* Pins the first few, and moves the cursor up to them. */
static size_t find_outside(hx_disk *disk, hx_segment_cursor *from, hx_segment **segments_out)
{
    size_t count = 0;
    for (hx_link *link = from->last->next; link != &disk->segments && count < BATCH_SEGMENTS; link = link->next) {
        hx_segment *segment = HX_CONTAINER(link, hx_segment, link);
        if (is_outside(disk, segment)) {
            segment->pins++;
            segments_out[count++] = segment;
        } else if (!count) {
            hx_segment_cursor_next(disk, from);
        }
    }
    return count;
}

static hx_status move_inside(hx_disk *disk, hx_segment_cursor *cursor)
{
    hx_segment *segments[BATCH_SEGMENTS];
    /* First, so that nothing is moved only to be evicted. */
    while (disk->counters->live_bytes > disk->drive_count * disk->drive_bytes / 16 * 15 &&
           disk->owner.evict_one(disk->owner.context))
        continue;
    for (size_t count; (count = find_outside(disk, cursor, segments));) {
        hx_status status = hx_move_segments(disk, segments, count);
        while (count)
            hx_segment_unpin(disk, segments[--count]);
        HX_TRY(hx_disk_check_all(disk));
        if (status == HX_BUSY)
            status = disk->owner.evict_one(disk->owner.context) ? HX_OK : hx_compact(disk);
        if (status == HX_BUSY)
            return HX_FAIL(HX_NO_SPACE, "the named contexts could not be packed into --disk %s; raise it a little",
                           hx_size_format(disk->options->disk_bytes).text);
        HX_TRY(status);
    }
    return hx_disk_commit(disk, true);
}

bool hx_disk_must_shrink(const hx_disk *disk)
{
    for (uint32_t i = 0; i < disk->drive_count; i++)
        if (disk->drives[i].arena->extents.capacity_bytes > disk->drive_bytes)
            return true;
    return false;
}

hx_status hx_disk_shrink(hx_disk *disk)
{
    if (!hx_disk_must_shrink(disk))
        return HX_OK;
    for (uint32_t i = 0; i < disk->drive_count; i++)
        hx_extents_shrink(&disk->drives[i].arena->extents, disk->drive_bytes);
    hx_log(HX_LOG_INFO, "fitting the data directory into --disk %s", hx_size_format(disk->options->disk_bytes).text);
    hx_segment_cursor cursor;
    hx_segment_cursor_start(disk, &cursor);
    hx_status status = move_inside(disk, &cursor);
    hx_segment_cursor_end(&cursor);
    HX_TRY(status);
    for (uint32_t i = 0; i < disk->drive_count; i++)
        HX_TRY(hx_arena_truncate(disk->drives[i].arena));
    return HX_OK;
}
