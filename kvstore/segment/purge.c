/* A deleted block's bytes and tokens may be in the segment that held it, in a dead slot of a segment that held it
 * before an eviction, in free space, and after a crash in any segment's room (see kvstore/segment/scrub.h). A purge
 * empties and overwrites such segments, and has the filesystem zero the free space. */
#include "kvstore/segment/purge.h"

#include "kvstore/segment/compaction.h"
#include "kvstore/segment/drive_health.h"
#include "kvstore/segment/metadata/format.h"
#include "kvstore/segment/metadata/key_db.h"
#include "kvstore/segment/private.h"
#include "kvstore/segment/scrub.h"
#include "kvstore/segment/sync.h"
#include "tiers/file/file_arena.h"

#include <stdlib.h>
#include <string.h>

enum { HOLES_A_STEP = 256 };

static hx_status add_and_pin(hx_segment_list *list, hx_segment *segment)
{
    if (list->count == list->capacity) {
        hx_segment **larger = realloc(list->items, (2 * list->capacity + 16) * sizeof *larger);
        if (!larger)
            return HX_OUT_OF_MEMORY();
        *list = (hx_segment_list){larger, list->count, 2 * list->capacity + 16};
    }
    segment->pins++;
    list->items[list->count++] = segment;
    return HX_OK;
}

static void free_list(hx_disk *disk, hx_segment_list *list)
{
    if (list->items) {
        hx_lock_release(disk->lock);
        free(list->items);
        hx_lock_acquire(disk->lock);
    }
    *list = (hx_segment_list){0};
}

hx_status hx_purge_hold(hx_purge *job, hx_segment *segment)
{
    if (job->held.count && job->held.items[job->held.count - 1] == segment)
        return HX_OK;
    HX_TRY(add_and_pin(&job->held, segment));
    segment->purge_pins++;
    return HX_OK;
}

static void release_held(hx_disk *disk, hx_purge *job)
{
    for (size_t i = 0; i < job->held.count; i++) {
        job->held.items[i]->purge_pins--;
        hx_segment_unpin(disk, job->held.items[i]);
        hx_lock_yield(disk->lock);
    }
    free_list(disk, &job->held);
}

void hx_purge_end(hx_disk *disk, hx_purge *job)
{
    release_held(disk, job);
    if (job->scrubbing)
        hx_segment_cursor_end(&job->scrub);
    free(job->sorted);
}

static bool is_scattered(const hx_delete_set *set)
{
    return set->scattered || !hx_spec_has_fixed_depths(&set->space->spec);
}

static bool may_hold(const hx_segment *segment, const hx_delete_set *set)
{
    bool overlaps = segment->first_depth < set->depths.first + set->depths.count &&
                    set->depths.first < segment->first_depth + segment->slots;
    return segment->space == set->space && segment->completed && __builtin_popcountll(segment->live) < segment->slots &&
           (overlaps || is_scattered(set));
}

static hx_status find_suspects(hx_disk *disk, const hx_delete_set *set, hx_segment_list *suspects)
{
    hx_status status = HX_OK;
    hx_segment_cursor cursor;
    hx_segment_cursor_start(disk, &cursor);
    for (hx_segment *segment; status == HX_OK && (segment = hx_segment_cursor_next(disk, &cursor));
         hx_lock_yield(disk->lock))
        if (segment->unchecked || may_hold(segment, set))
            status = add_and_pin(suspects, segment);
    hx_segment_cursor_end(&cursor);
    return status;
}

/* A block that a pool has moved here has only as much of its key as the index does. */
static int by_bytes(const void *a, const void *b)
{
    return memcmp(a, b, HX_INDEXED_KEY_BYTES);
}

static bool lists_deleted_key(const hx_segment *segment, const hx_segment_header *header, const hx_purge *job)
{
    const hx_delete_set *set = job->set;
    if (job->sorted) {
        for (uint32_t slot = 0; slot < segment->slots; slot++)
            if (bsearch(&header->keys[slot], job->sorted, set->depths.count, sizeof(hx_key), by_bytes))
                return true;
        return false;
    }
    /* If any slot matches, so does the first that is at a deleted depth. */
    uint32_t depth = HX_MAX(segment->first_depth, set->depths.first);
    return hx_key_equal(&header->keys[depth - segment->first_depth], &set->keys[depth - set->depths.first]);
}

/* Where the index has no entry, it may. Lets go of the lock meanwhile. */
static bool holds(hx_disk *disk, const hx_segment *segment, const hx_purge *job)
{
    _Alignas(hx_segment_header) char bytes[HX_MAX_KEYS_END];
    hx_segment_header *header = (hx_segment_header *)bytes;
    hx_segment_record record = hx_key_db_record(segment);
    hx_lock_release(disk->lock);
    bool may = !hx_key_db_get(disk->key_db, &record, header) || lists_deleted_key(segment, header, job);
    hx_lock_acquire(disk->lock);
    return may;
}

static hx_status overwrite_segment(hx_disk *disk, hx_segment *segment, int64_t deadline_ns)
{
    HX_TRY(hx_empty_segment(disk, segment));
    disk->purging = segment; /* reads of the blocks that have moved may still pin it */
    while (segment->pins > 1 + segment->purge_pins &&
           hx_wait_queue_wait(&disk->purge_unpinned, disk->lock, deadline_ns))
        continue;
    disk->purging = NULL;
    if (segment->pins > 1 + segment->purge_pins)
        return HX_FAIL(HX_TIMEOUT, "reads from the disk did not finish before the deadline");
    HX_TRY(hx_disk_commit(disk, false));
    size_t bytes = hx_segment_layout_of(&segment->space->spec, segment->slots).total_bytes;
    disk->counters->written_bytes += bytes;
    hx_lock_release(disk->lock);
    hx_status status = hx_arena_erase(hx_segment_arena(disk, segment), segment->offset, bytes, true);
    hx_lock_acquire(disk->lock);
    return status;
}

/* A search finds any hole in a range, so the range shrinks until none is left in it. No bytes if there is none. */
static hx_hole first_hole(const hx_extents *extents, uint64_t from)
{
    hx_hole first = {extents->capacity_bytes, 0};
    for (hx_hole found;
         from < first.offset && (found = hx_extents_hole_within(extents, from, first.offset - from)).bytes;)
        first = found;
    return first;
}

/* Nobody takes room while a purge runs, so what is free now stays so. The records of what was there go first. */
static hx_status zero_free_space(hx_disk *disk, hx_arena *drive)
{
    hx_hole holes[HOLES_A_STEP];
    for (uint64_t from = 0;;) {
        size_t count = 0;
        for (; count < HOLES_A_STEP && (holes[count] = first_hole(&drive->extents, from)).bytes; count++) {
            from = holes[count].offset + holes[count].bytes;
            if (hx_lock_has_run_long(disk->lock))
                hx_lock_pause(disk->lock);
        }
        hx_status status = hx_disk_commit(disk, false);
        hx_lock_release(disk->lock);
        for (size_t i = 0; i < count && status == HX_OK; i++)
            status = hx_arena_erase(drive, holes[i].offset, holes[i].bytes, false);
        hx_lock_acquire(disk->lock);
        if (status != HX_OK || count < HOLES_A_STEP)
            return status;
    }
}

static hx_status check_drives(const hx_disk *disk)
{
    hx_status status = hx_disk_check_all(disk);
    return status == HX_OK ? HX_OK : HX_FAIL(status, "cannot purge while a drive is set aside: %s", hx_last_error());
}

static hx_status erase(hx_disk *disk, hx_purge *job)
{
    hx_segment_list suspects = {0};
    hx_status status = find_suspects(disk, job->set, &suspects);
    release_held(disk, job);
    for (size_t i = 0; i < suspects.count; i++) {
        hx_segment *segment = suspects.items[i];
        if (status == HX_OK && (segment->unchecked || job->set->and_evicted || holds(disk, segment, job)))
            status = overwrite_segment(disk, segment, job->deadline_ns);
        /* The zeros must reach the drive before the filesystem forgets them. */
        if (status == HX_OK && i + 1 == suspects.count)
            status = hx_disk_sync_segments(disk);
        hx_segment_unpin(disk, segment);
        hx_lock_yield(disk->lock);
    }
    free_list(disk, &suspects);
    for (uint32_t i = 0; i < disk->drive_count && status == HX_OK; i++)
        status = zero_free_space(disk, disk->drives[i].arena);
    return status == HX_OK ? hx_disk_sync_segments(disk) : status;
}

hx_status hx_purge_round(hx_disk *disk, void *argument)
{
    hx_purge *job = argument;
    HX_TRY(check_drives(disk));
    if (!job->scrubbing)
        hx_segment_cursor_start(disk, &job->scrub);
    job->scrubbing = true;
    HX_TRY(hx_scrub(disk, &job->scrub, &job->scrubbed));
    return job->scrubbed ? erase(disk, job) : HX_OK;
}

hx_status hx_purge_prepare(hx_disk *disk, hx_purge *job)
{
    if (!is_scattered(job->set) || job->set->and_evicted)
        return HX_OK;
    size_t count = job->set->depths.count;
    if (!(job->sorted = malloc(count * sizeof(hx_key))))
        return HX_OUT_OF_MEMORY();
    hx_lock_release(disk->lock);
    qsort(memcpy(job->sorted, job->set->keys, count * sizeof(hx_key)), count, sizeof(hx_key), by_bytes);
    hx_lock_acquire(disk->lock);
    return HX_OK;
}
