/* A deleted block's bytes and tokens may be in the segment that held it, in a dead slot of a segment that held it
 * before an eviction, in free space, and after a crash in any segment's room (see kvstore/segment/scrub.h). A purge
 * empties and overwrites such segments, and has the filesystem zero the free space. */
#include "kvstore/transfer/deletion.h"

#include "kvstore/index/block_table.h"
#include "kvstore/segment/catalog.h"
#include "kvstore/segment/compaction.h"
#include "kvstore/segment/disk.h"
#include "kvstore/segment/drive_health.h"
#include "kvstore/segment/key_db.h"
#include "kvstore/segment/scrub.h"
#include "kvstore/segment/segment.h"
#include "kvstore/transfer/writer.h"

#include <stdlib.h>

typedef struct purge {
    const hx_delete_set *targets;
    int64_t deadline_ns;
    hx_segment **held; /* the blocks' segments, pinned so that their room is not taken for free space */
    size_t held_count;
    bool scrubbed;
    hx_key *sorted; /* the deleted keys, if they may be at any depth */
} purge;

static void hold(purge *job, hx_segment *segment)
{
    segment->pins++;
    segment->purge_pins++;
    job->held[job->held_count++] = segment;
}

static void let_go(hx_store *store, purge *job)
{
    while (job->held_count) {
        hx_segment *segment = job->held[--job->held_count];
        segment->purge_pins--;
        hx_segment_unpin(store, segment);
    }
}

static bool is_scattered(const hx_delete_set *targets)
{
    return targets->scattered || hx_spec_is_opaque(&targets->space->spec);
}

static bool may_hold(const hx_segment *segment, const hx_delete_set *targets)
{
    bool overlaps = segment->first_depth < targets->depths.first + targets->depths.count &&
                    targets->depths.first < segment->first_depth + segment->slots;
    return segment->space == targets->space && segment->completed &&
           __builtin_popcountll(segment->live) < segment->slots && (overlaps || is_scattered(targets));
}

/* Pins them. NULL when out of memory. */
static hx_segment **find_suspects(hx_store *store, const hx_delete_set *targets, size_t *count_out)
{
    hx_segment **segments = malloc((store->disk->segment_count + 1) * sizeof *segments);
    *count_out = 0;
    for (size_t i = 0; segments && i < HX_SEGMENT_LISTS; i++) {
        HX_LIST_EACH (link, &store->disk->segments[i]) {
            hx_segment *segment = HX_CONTAINER(link, hx_segment, link);
            if (segment->unchecked || may_hold(segment, targets)) {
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

static bool lists_targets(const hx_segment *segment, const hx_segment_header *header, const purge *job)
{
    const hx_delete_set *targets = job->targets;
    if (job->sorted) {
        for (uint32_t slot = 0; slot < segment->slots; slot++)
            if (bsearch(&header->keys[slot], job->sorted, targets->depths.count, sizeof(hx_key), by_bytes))
                return true;
        return false;
    }
    /* If any slot matches, so does the first that is at a deleted depth. */
    uint32_t depth = HX_MAX(segment->first_depth, targets->depths.first);
    return hx_key_equal(&header->keys[depth - segment->first_depth], &targets->keys[depth - targets->depths.first]);
}

/* Where the index has no entry, it may. Lets go of the lock meanwhile. */
static bool holds(hx_store *store, const hx_segment *segment, const purge *job)
{
    _Alignas(hx_segment_header) char bytes[sizeof(hx_segment_header) + HX_MAX_SEGMENT_SLOTS * sizeof(hx_key)];
    hx_segment_header *header = (hx_segment_header *)bytes;
    hx_segment_record record = {
        .id = segment->id, .slots = segment->slots, .header_checksum = segment->header_checksum};
    hx_store_unlock(store);
    bool may = !hx_key_db_get(store->disk->index, &record, header) || lists_targets(segment, header, job);
    hx_store_lock(store);
    return may;
}

static hx_status overwrite_segment(hx_store *store, hx_segment *segment, int64_t deadline_ns)
{
    HX_TRY(hx_empty_segment(store, segment));
    while (segment->pins > 1 + segment->purge_pins) /* reads of the blocks that have moved */
        if (!hx_store_wait(store, deadline_ns))
            return HX_FAIL(HX_TIMEOUT, "reads from the disk did not finish before the deadline");
    HX_TRY(hx_catalog_flush(store, false));
    size_t bytes = hx_segment_layout_of(&segment->space->spec, segment->slots).total_bytes;
    store->counters.disk_written_bytes += bytes;
    hx_store_unlock(store);
    hx_status status = hx_arena_erase(hx_segment_arena(store, segment), segment->offset, bytes, true);
    hx_store_lock(store);
    return status;
}

/* Only this thread takes room, so what is free now stays so. */
static hx_status zero_free_space(hx_store *store, hx_arena *drive)
{
    size_t count;
    hx_hole *holes = hx_extents_holes(&drive->extents, &count);
    if (!holes)
        return HX_OUT_OF_MEMORY();
    hx_status status = hx_catalog_flush(store, false);
    hx_store_unlock(store);
    for (size_t i = 0; i < count && status == HX_OK; i++)
        status = hx_arena_erase(drive, holes[i].offset, holes[i].bytes, false);
    hx_store_lock(store);
    free(holes);
    return status;
}

static hx_status check_drives(const hx_store *store)
{
    hx_status status = hx_disk_check_all(store->disk);
    return status == HX_OK ? HX_OK : HX_FAIL(status, "cannot purge while a drive is set aside: %s", hx_last_error());
}

static hx_status erase(hx_store *store, purge *job)
{
    size_t count;
    hx_segment **suspects = find_suspects(store, job->targets, &count);
    if (!suspects)
        return HX_OUT_OF_MEMORY();
    let_go(store, job);
    hx_status status = HX_OK;
    for (size_t i = 0; i < count; i++) {
        if (status == HX_OK && (suspects[i]->unchecked || job->targets->and_evicted || holds(store, suspects[i], job)))
            status = overwrite_segment(store, suspects[i], job->deadline_ns);
        if (status == HX_OK && i + 1 == count) /* the zeros must reach the drive before the filesystem forgets them */
            status = hx_disk_sync_segments(store);
        hx_segment_unpin(store, suspects[i]);
    }
    free(suspects);
    for (uint32_t i = 0; i < store->disk->drive_count && status == HX_OK; i++)
        status = zero_free_space(store, store->disk->drives[i].arena);
    return status == HX_OK ? hx_disk_sync_segments(store) : status;
}

/* On the writer's thread, which writes what has queued between one round and the next. */
static hx_status run_round(hx_store *store, void *argument)
{
    purge *job = argument;
    HX_TRY(check_drives(store));
    HX_TRY(hx_scrub(store, &job->scrubbed));
    return job->scrubbed ? erase(store, job) : HX_OK;
}

/* Lets go of the lock meanwhile. */
static hx_status sort_keys(hx_store *store, purge *job)
{
    size_t count = job->targets->depths.count;
    if (!(job->sorted = malloc(count * sizeof(hx_key))))
        return HX_OUT_OF_MEMORY();
    hx_store_unlock(store);
    qsort(memcpy(job->sorted, job->targets->keys, count * sizeof(hx_key)), count, sizeof(hx_key), by_bytes);
    hx_store_lock(store);
    return HX_OK;
}

static hx_status run_rounds(hx_store *store, purge *job)
{
    if (is_scattered(job->targets) && !job->targets->and_evicted)
        HX_TRY(sort_keys(store, job));
    for (;;) {
        hx_status status = hx_writer_call(store, run_round, job, job->deadline_ns);
        if (status == HX_BUSY)
            return HX_FAIL(status, "busy: the disk has no room to purge now; try again");
        if (status != HX_OK || job->scrubbed)
            return status;
        if (hx_now_ns() >= job->deadline_ns)
            return HX_FAIL(HX_TIMEOUT, "the first purge after a crash reads the whole disk; repeat it to go on");
    }
}

hx_status hx_deletion_tell(hx_store *store, const hx_deletion *deletion, int64_t deadline_ns)
{
    hx_delete_listener *listener = store->options.delete_listener;
    if (!listener || !(deletion->count || deletion->everything))
        return HX_OK;
    hx_store_unlock(store);
    hx_status status = listener->tell(listener, store, deletion, deadline_ns);
    hx_store_lock(store);
    return status;
}

hx_status hx_delete_blocks(hx_store *store, const hx_delete_set *targets, bool purge_too, int64_t deadline_ns,
                           size_t *deleted_out)
{
    purge job = {.targets = targets, .deadline_ns = deadline_ns};
    hx_deletion told = {targets->space->spec, targets->keys, targets->and_evicted ? 0 : targets->depths.count,
                        targets->and_evicted, purge_too};
    purge_too = purge_too && store->disk && (targets->depths.count || targets->and_evicted);
    if (purge_too && !(job.held = malloc((targets->depths.count + 1) * sizeof *job.held)))
        return HX_OUT_OF_MEMORY();
    size_t deleted = 0;
    for (size_t i = targets->depths.count; i-- > 0;) {
        hx_block *block = hx_index_find(store, &targets->keys[i]);
        if (!block)
            continue;
        if (purge_too && block->segment)
            hold(&job, block->segment);
        hx_index_delete(store, block);
        deleted++;
    }
    /* At once, so that neither the blocks nor their copies have time to be made again from the others. */
    hx_status status = targets->silent ? HX_OK : hx_deletion_tell(store, &told, deadline_ns);
    if (status == HX_OK)
        status = hx_writer_sync(store, false, deadline_ns);
    if (purge_too && status == HX_OK)
        status = hx_writer_drain(store, deadline_ns); /* a write that was on its way still carries them */
    if (purge_too && status == HX_OK)
        status = run_rounds(store, &job);
    let_go(store, &job);
    free(job.held);
    free(job.sorted);
    if (status == HX_OK)
        *deleted_out = deleted;
    return status;
}

hx_status hx_delete_unpinned(hx_store *store, const hx_namespace *space, bool purge_too, bool silent,
                             int64_t deadline_ns)
{
    hx_key *keys = malloc((space->blocks + 1) * sizeof *keys);
    if (!keys)
        return HX_OUT_OF_MEMORY();
    hx_delete_set targets = {space,
                             keys,
                             {0, (uint32_t)hx_index_list_unpinned(store, space, keys)},
                             .scattered = true,
                             .and_evicted = true,
                             .silent = silent};
    hx_status status = hx_delete_blocks(store, &targets, purge_too, deadline_ns, &(size_t){0});
    free(keys);
    return status;
}
