/* A deleted block's bytes and tokens may be in the segment that held it, in a dead slot of a segment that held it
 * before an eviction, in free space, and after a crash in any segment's room (see kvstore/segment/scrub.h). A purge
 * empties and overwrites such segments, and has the filesystem zero the free space. */
#include "kvstore/segment/purge.h"

#include "kvstore/segment/compaction.h"
#include "kvstore/segment/drive_health.h"
#include "kvstore/segment/format.h"
#include "kvstore/segment/key_db.h"
#include "kvstore/segment/private.h"
#include "kvstore/segment/scrub.h"
#include "kvstore/segment/sync.h"
#include "tiers/file/file_arena.h"

#include <stdlib.h>
#include <string.h>

void hx_purge_hold(hx_purge *job, hx_segment *segment)
{
    segment->pins++;
    segment->purge_pins++;
    job->held[job->held_count++] = segment;
}

void hx_purge_release(hx_disk *disk, hx_purge *job)
{
    while (job->held_count) {
        hx_segment *segment = job->held[--job->held_count];
        segment->purge_pins--;
        hx_segment_unpin(disk, segment);
    }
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

/* Pins them. NULL when out of memory. */
static hx_segment **find_suspects(hx_disk *disk, const hx_delete_set *set, size_t *count_out)
{
    hx_segment **segments = malloc((disk->segment_count + 1) * sizeof *segments);
    *count_out = 0;
    if (segments) {
        HX_LIST_EACH (link, &disk->segments) {
            hx_segment *segment = HX_CONTAINER(link, hx_segment, link);
            if (segment->unchecked || may_hold(segment, set)) {
                segment->pins++;
                segments[(*count_out)++] = segment;
            }
        }
    }
    return segments;
}

static int by_bytes(const void *a, const void *b)
{
    return memcmp(a, b, sizeof(hx_key));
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
    _Alignas(hx_segment_header) char bytes[sizeof(hx_segment_header) + HX_MAX_SEGMENT_SLOTS * sizeof(hx_key)];
    hx_segment_header *header = (hx_segment_header *)bytes;
    hx_segment_record record = {
        .id = segment->id, .slots = segment->slots, .header_checksum = segment->header_checksum};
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

/* Only this thread takes room, so what is free now stays so. */
static hx_status zero_free_space(hx_disk *disk, hx_arena *drive)
{
    size_t count;
    hx_hole *holes = hx_extents_holes(&drive->extents, &count);
    if (!holes)
        return HX_OUT_OF_MEMORY();
    hx_status status = hx_disk_commit(disk, false);
    hx_lock_release(disk->lock);
    for (size_t i = 0; i < count && status == HX_OK; i++)
        status = hx_arena_erase(drive, holes[i].offset, holes[i].bytes, false);
    hx_lock_acquire(disk->lock);
    free(holes);
    return status;
}

static hx_status check_drives(const hx_disk *disk)
{
    hx_status status = hx_disk_check_all(disk);
    return status == HX_OK ? HX_OK : HX_FAIL(status, "cannot purge while a drive is set aside: %s", hx_last_error());
}

static hx_status erase(hx_disk *disk, hx_purge *job)
{
    size_t count;
    hx_segment **suspects = find_suspects(disk, job->set, &count);
    if (!suspects)
        return HX_OUT_OF_MEMORY();
    hx_purge_release(disk, job);
    hx_status status = HX_OK;
    for (size_t i = 0; i < count; i++) {
        if (status == HX_OK && (suspects[i]->unchecked || job->set->and_evicted || holds(disk, suspects[i], job)))
            status = overwrite_segment(disk, suspects[i], job->deadline_ns);
        if (status == HX_OK && i + 1 == count) /* the zeros must reach the drive before the filesystem forgets them */
            status = hx_disk_sync_segments(disk);
        hx_segment_unpin(disk, suspects[i]);
    }
    free(suspects);
    for (uint32_t i = 0; i < disk->drive_count && status == HX_OK; i++)
        status = zero_free_space(disk, disk->drives[i].arena);
    return status == HX_OK ? hx_disk_sync_segments(disk) : status;
}

hx_status hx_purge_round(hx_disk *disk, void *argument)
{
    hx_purge *job = argument;
    HX_TRY(check_drives(disk));
    HX_TRY(hx_scrub(disk, &job->scrubbed));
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
