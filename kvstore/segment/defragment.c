#include "kvstore/segment/defragment.h"

#include "kvstore/segment/compaction.h"
#include "kvstore/segment/drive_health.h"
#include "kvstore/segment/metadata/format.h"
#include "kvstore/segment/private.h"
#include "kvstore/segment/space.h"
#include "kvstore/segment/watchdog.h"

#include <stdlib.h>

enum { ROUND_SEGMENTS = 256, MAX_CANDIDATES = 4096 /* ranges of each drive */ };

#define IMMOVABLE UINT64_MAX

typedef struct range {
    uint32_t drive;
    uint64_t offset, end;
} range;

static uint64_t end_of(const hx_segment *segment)
{
    return segment->offset + hx_segment_layout_of(&segment->space->spec, segment->slots).total_bytes;
}

static bool is_movable(const hx_segment *segment)
{
    return !segment->pins && !(segment->unreadable & segment->live);
}

/* Ranges that start at multiples of `bytes`: on each drive, `count` of them from number `first`. */
typedef struct candidates {
    uint64_t bytes, first, count;
    uint64_t *costs; /* [drive][range] */
} candidates;

static void add_costs(hx_disk *disk, const candidates *ranges)
{
    hx_segment_cursor cursor;
    hx_segment_cursor_start(disk, &cursor);
    for (const hx_segment *segment; (segment = hx_segment_cursor_next(disk, &cursor)); hx_lock_yield(disk->lock)) {
        uint64_t end = end_of(segment);
        for (uint64_t i = HX_MAX(segment->offset / ranges->bytes, ranges->first);
             i < ranges->first + ranges->count && i * ranges->bytes < end; i++) {
            uint64_t *cost = &ranges->costs[segment->drive * ranges->count + i - ranges->first];
            *cost = !is_movable(segment) || *cost == IMMOVABLE ? IMMOVABLE : *cost + end - segment->offset;
        }
    }
    hx_segment_cursor_end(&cursor);
}

/* On a large drive, each round looks at another part. */
static hx_status find_emptiest(hx_disk *disk, uint64_t bytes, range *range_out)
{
    uint64_t all = disk->drive_bytes / bytes, least = IMMOVABLE;
    if (!all)
        return HX_BUSY;
    candidates ranges = {bytes, disk->clearings++ % hx_div_up(all, MAX_CANDIDATES) * MAX_CANDIDATES, 0, NULL};
    ranges.count = HX_MIN(all - ranges.first, (uint64_t)MAX_CANDIDATES);
    if (!(ranges.costs = calloc(ranges.count * disk->drive_count, sizeof *ranges.costs)))
        return HX_OUT_OF_MEMORY();
    add_costs(disk, &ranges);
    for (uint64_t i = 0; i < ranges.count * disk->drive_count; i++) {
        uint32_t drive = (uint32_t)(i / ranges.count);
        uint64_t offset = (ranges.first + i % ranges.count) * bytes;
        if (ranges.costs[i] < least && !hx_is_quarantined(&disk->drives[drive].fault)) {
            least = ranges.costs[i];
            *range_out = (range){drive, offset, offset + bytes};
        }
        hx_lock_yield(disk->lock);
    }
    free(ranges.costs);
    return least == IMMOVABLE ? HX_BUSY : HX_OK;
}

static size_t pin_segments(hx_disk *disk, range chosen, hx_segment **segments_out)
{
    size_t count = 0;
    hx_segment_cursor cursor;
    hx_segment_cursor_start(disk, &cursor);
    for (hx_segment *segment; count < ROUND_SEGMENTS && (segment = hx_segment_cursor_next(disk, &cursor));
         hx_lock_yield(disk->lock))
        if (segment->drive == chosen.drive && segment->offset < chosen.end && end_of(segment) > chosen.offset &&
            is_movable(segment))
            (segments_out[count++] = segment)->pins++;
    hx_segment_cursor_end(&cursor);
    return count;
}

/* What is free in the range is taken meanwhile, so that no copy lands there. */
static hx_status move_out(hx_disk *disk, range chosen, hx_segment *const *segments, size_t count)
{
    hx_extents *extents = &disk->drives[chosen.drive].arena->extents;
    hx_hole *holes = malloc((chosen.end - chosen.offset) / HX_DISK_ALIGNMENT * sizeof *holes);
    if (!holes)
        return HX_OUT_OF_MEMORY();
    hx_disk_reclaim_all(disk);
    size_t taken = 0;
    for (hx_hole hole; taken < (chosen.end - chosen.offset) / HX_DISK_ALIGNMENT; hx_lock_yield(disk->lock)) {
        hole = hx_extents_hole_within(extents, chosen.offset, chosen.end - chosen.offset);
        if (!hx_extents_take_at(extents, hole.offset, hole.bytes))
            break;
        holes[taken++] = hole;
    }
    hx_status status = hx_move_segments(disk, segments, count);
    for (size_t i = 0; i < taken; i++, hx_lock_yield(disk->lock))
        hx_extents_give_back(extents, holes[i].offset, holes[i].bytes);
    free(holes);
    return status;
}

static hx_status clear_hole(hx_disk *disk, uint64_t bytes)
{
    range chosen = {0};
    HX_TRY(find_emptiest(disk, bytes, &chosen));
    hx_segment *segments[ROUND_SEGMENTS];
    size_t count = pin_segments(disk, chosen, segments);
    hx_status status = count ? move_out(disk, chosen, segments, count) : HX_BUSY;
    while (count)
        hx_segment_unpin(disk, segments[--count]);
    return status;
}

static void run_round(hx_job *job)
{
    hx_disk *disk = HX_CONTAINER(job, hx_disk, clearing);
    hx_lock_acquire(disk->lock);
    hx_status status = clear_hole(disk, disk->clearing_bytes);
    hx_disk_note_write_error(disk, status == HX_BUSY ? HX_OK : status);
    disk->clearing_bytes = 0;
    disk->owner.wake_writer(disk->owner.context);
    hx_lock_release(disk->lock);
}

void hx_clear_hole_start(hx_disk *disk, uint64_t bytes)
{
    uint32_t healthy = hx_disk_healthy_drives(disk);
    disk->clearing_bytes = bytes;
    disk->clearing.run = run_round;
    hx_worker_post(disk->drives[healthy ? __builtin_ctz(healthy) : 0].maintenance, &disk->clearing);
    hx_watchdog_wake(disk);
}

bool hx_is_clearing_hole(const hx_disk *disk)
{
    return disk->clearing_bytes > 0;
}
