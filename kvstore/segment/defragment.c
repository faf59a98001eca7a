#include "kvstore/segment/defragment.h"

#include "kvstore/segment/compaction.h"
#include "kvstore/segment/format.h"
#include "kvstore/segment/private.h"

#include <stdlib.h>

enum { ROUND_SEGMENTS = 256 };

#define IMMOVABLE UINT64_MAX

typedef struct range {
    uint32_t drive;
    uint64_t offset, end;
} range;

static uint64_t end_of(const hx_segment *segment)
{
    return segment->offset + hx_segment_layout_of(&segment->space->spec, segment->slots).total_bytes;
}

/* Among the ranges that start at multiples of `bytes`. */
static hx_status find_emptiest(const hx_disk *disk, uint64_t bytes, range *range_out)
{
    size_t per_drive = disk->drive_bytes / bytes, count = per_drive * disk->drive_count;
    uint64_t *costs = calloc(count + 1, sizeof *costs), least = IMMOVABLE;
    if (!costs)
        return HX_OUT_OF_MEMORY();
    HX_LIST_EACH (link, &disk->segments) {
        const hx_segment *segment = HX_CONTAINER(link, hx_segment, link);
        uint64_t end = end_of(segment), *own = costs + segment->drive * per_drive;
        for (size_t i = segment->offset / bytes; i < per_drive && i * bytes < end; i++)
            own[i] = segment->pins || segment->unreadable & segment->live || own[i] == IMMOVABLE
                         ? IMMOVABLE
                         : own[i] + end - segment->offset;
    }
    for (size_t i = 0; i < count; i++) {
        if (costs[i] < least && !hx_is_quarantined(&disk->drives[i / per_drive].fault)) {
            least = costs[i];
            *range_out = (range){(uint32_t)(i / per_drive), i % per_drive * bytes, (i % per_drive + 1) * bytes};
        }
    }
    free(costs);
    return least == IMMOVABLE ? HX_BUSY : HX_OK;
}

static hx_status move_out(hx_disk *disk, range chosen)
{
    hx_segment *segments[ROUND_SEGMENTS];
    size_t count = 0;
    HX_LIST_EACH (link, &disk->segments) {
        hx_segment *segment = HX_CONTAINER(link, hx_segment, link);
        if (count < ROUND_SEGMENTS && segment->drive == chosen.drive && segment->offset < chosen.end &&
            end_of(segment) > chosen.offset)
            (segments[count++] = segment)->pins++;
    }
    hx_status status = count ? hx_move_segments(disk, segments, count) : HX_BUSY;
    while (count)
        hx_segment_unpin(disk, segments[--count]);
    return status;
}

hx_status hx_clear_hole(hx_disk *disk, uint64_t bytes)
{
    range chosen = {0};
    HX_TRY(find_emptiest(disk, bytes, &chosen));
    hx_extents *extents = &disk->drives[chosen.drive].arena->extents;
    size_t count, taken = 0;
    hx_hole *holes = hx_extents_holes(extents, &count);
    if (!holes)
        return HX_OUT_OF_MEMORY();
    /* What is free in the range is taken meanwhile, so that no copy lands there. */
    for (size_t i = 0; i < count; i++) {
        uint64_t start = HX_MAX(holes[i].offset, chosen.offset),
                 end = HX_MIN(holes[i].offset + holes[i].bytes, chosen.end);
        if (start < end && hx_extents_take_at(extents, start, end - start))
            holes[taken++] = (hx_hole){start, end - start};
    }
    hx_status status = move_out(disk, chosen);
    for (size_t i = 0; i < taken; i++)
        hx_extents_give_back(extents, holes[i].offset, holes[i].bytes);
    free(holes);
    return status;
}
