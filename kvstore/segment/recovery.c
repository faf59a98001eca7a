#include "kvstore/segment/recovery.h"

#include "base/log.h"
#include "kvstore/segment/data_dirs.h"
#include "kvstore/segment/metadata/catalog_file.h"
#include "kvstore/segment/metadata/catalog_replay.h"
#include "kvstore/segment/private.h"
#include "tiers/common/completion.h"
#include "tiers/file/file_arena.h"

#include <inttypes.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { SAMPLED_HEADERS = 64, DRIVE_SHIFT = 58 };
static_assert(HX_MAX_DRIVES <= 1 << (64 - DRIVE_SHIFT), "a drive and an offset share one word");

struct hx_recovery {
    hx_disk *disk;
    hx_replay replay;
    uint64_t synced_sequence;
};

/* What becomes of a segment's claim to its room. */
typedef enum __attribute__((packed)) outcome { LOST, CONTESTED, PLACED } outcome;

typedef struct claim {
    uint64_t start; /* its drive, and its offset there */
    uint64_t bytes;
    size_t segment;
} claim;

void hx_report_damage(const hx_store_options *options, const char *format, ...)
{
    char text[HX_ERROR_BYTES];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);
    hx_error_set("%s", text); /* which makes it one line */
    const hx_inspector *inspector = options->inspector;
    if (inspector)
        inspector->report(inspector->context, hx_last_error());
    else
        hx_log(HX_LOG_WARNING, "%s", hx_last_error());
}

hx_status hx_refuse_loss(hx_status status)
{
    return HX_FAIL(status,
                   "%s, and starting now could lose named contexts; restore it, or if it is lost for good, run "
                   "`helixkv drive drop`",
                   hx_last_error());
}

bool hx_has_named_blocks(const hx_disk *disk, const hx_namespace *space)
{
    const hx_store_options *options = disk->options;
    return space && (space->pinned_blocks || options->has_pool_contexts) && !options->inspector &&
           !options->drops_missing;
}

/* NULL if its drive is not among the store's, or is new. */
static hx_drive *drive_of(hx_disk *disk, const hx_found_segment *found)
{
    for (uint32_t i = 0; i < disk->drive_count; i++)
        if (disk->dirs.items[i].number == found->drive && !disk->dirs.items[i].joined)
            return &disk->drives[i];
    return NULL;
}

/* 0 if the record cannot be a segment's. */
static size_t segment_bytes(const hx_found_segment *found)
{
    const hx_namespace *space = found->of->space;
    bool sound = space && found->slots >= 1 && found->slots <= HX_MAX_SEGMENT_SLOTS;
    return sound ? hx_segment_layout_of(&space->spec, found->slots).total_bytes : 0;
}

static bool is_within(const hx_drive *drive, uint64_t offset, size_t bytes)
{
    return drive && offset < drive->intact_bytes && bytes <= drive->intact_bytes - offset;
}

/* A start logs only how many there were. */
void hx_report_lost_segment(hx_disk *disk, const hx_namespace *space, const hx_drive *drive, uint64_t id,
                            uint64_t offset, uint64_t live)
{
    uint64_t blocks = (uint64_t)__builtin_popcountll(live);
    disk->counters->lost_segments++;
    disk->counters->lost_blocks += blocks;
    disk->counters->lost_bytes += space ? blocks * hx_spec_block_bytes(&space->spec) : 0;
    if (disk->options->inspector && !disk->options->drops_missing)
        hx_report_damage(disk->options, "%s: run %" PRIu64 " at byte %" PRIu64 " is lost: %s",
                         drive ? hx_arena_path(drive->arena) : "a drive that is missing", id, offset, hx_last_error());
}

static outcome take_room(hx_disk *disk, const hx_found_segment *found)
{
    return hx_extents_take_at(&drive_of(disk, found)->arena->extents, found->offset, segment_bytes(found)) ? PLACED
                                                                                                           : LOST;
}

static int by_start(const void *first, const void *second)
{
    return HX_COMPARE(((const claim *)first)->start, ((const claim *)second)->start);
}

/* Most take their room in the order of their offsets, which keeps the free ranges few. A power cut can lose the record
 * of an eviction whose room was used again, so of those that overlap the newest goes first. */
static hx_status settle_claims(hx_recovery *state, outcome *outcomes)
{
    hx_disk *disk = state->disk;
    const hx_found_segment *segments = state->replay.segments;
    claim *claims = malloc((state->replay.count + 1) * sizeof *claims), *end = claims;
    if (!claims)
        return HX_OUT_OF_MEMORY();
    for (size_t i = 0; i < state->replay.count; i++) {
        const hx_drive *drive = drive_of(disk, &segments[i]);
        size_t bytes = segment_bytes(&segments[i]);
        if (bytes && is_within(drive, segments[i].offset, bytes))
            *end++ = (claim){(uint64_t)(drive - disk->drives) << DRIVE_SHIFT | segments[i].offset, bytes, i};
    }
    qsort(claims, (size_t)(end - claims), sizeof *claims, by_start);
    uint64_t reached = 0;
    for (const claim *own = claims; own < end; own++) {
        hx_extents *extents = &disk->drives[own->start >> DRIVE_SHIFT].arena->extents;
        if (own->start < reached || (own + 1 < end && own[1].start < own->start + own->bytes))
            outcomes[own->segment] = CONTESTED;
        else if (hx_extents_take_at(extents, own->start & (((uint64_t)1 << DRIVE_SHIFT) - 1), own->bytes))
            outcomes[own->segment] = PLACED;
        reached = HX_MAX(reached, own->start + own->bytes);
    }
    free(claims);
    for (size_t i = state->replay.count; i-- > 0;)
        if (outcomes[i] == CONTESTED)
            outcomes[i] = take_room(disk, &segments[i]);
    return HX_OK;
}

static hx_status add_segment(hx_recovery *state, const hx_found_segment *found)
{
    hx_disk *disk = state->disk;
    hx_segment *segment;
    HX_TRY(hx_segment_create(disk, found->of->space, found->slots, (uint32_t)(drive_of(disk, found) - disk->drives),
                             found->offset, &segment));
    segment->id = found->id;
    segment->header_checksum = found->header_checksum;
    segment->first_depth = found->first_depth;
    segment->completed = true;
    segment->unverified = UINT64_MAX;
    segment->unloaded = found->live & UINT64_MAX >> (HX_MAX_SEGMENT_SLOTS - found->slots);
    segment->unchecked = found->id <= state->replay.last_unchecked_id;
    disk->counters->unloaded_blocks += (uint64_t)__builtin_popcountll(segment->unloaded);
    return HX_OK;
}

static void lose_segment(hx_disk *disk, const hx_found_segment *found)
{
    hx_error_set(found->of->space ? "its room is past the end of the file, or was used again"
                                  : "its namespace is gone");
    hx_report_lost_segment(disk, found->of->space, drive_of(disk, found), found->id, found->offset, found->live);
    hx_catalog_forget(disk, found->id);
}

static hx_status place_segments(hx_recovery *state)
{
    hx_disk *disk = state->disk;
    outcome *outcomes = calloc(state->replay.count + 1, sizeof *outcomes);
    if (!outcomes)
        return HX_OUT_OF_MEMORY();
    hx_lock_release(disk->lock); /* no other thread takes room yet */
    hx_status status = settle_claims(state, outcomes);
    hx_lock_acquire(disk->lock);
    for (size_t i = 0; i < state->replay.count && status == HX_OK; i++) {
        if (outcomes[i] == PLACED)
            status = add_segment(state, &state->replay.segments[i]);
        else
            lose_segment(disk, &state->replay.segments[i]);
        hx_lock_yield(disk->lock);
    }
    free(outcomes);
    return status;
}

static hx_status read_catalog(hx_recovery *state, const char *path)
{
    hx_disk *disk = state->disk;
    const hx_replay *replay = &state->replay;
    hx_status status = hx_replay_read(path, disk->names, &state->replay);
    bool missing = status == HX_NOT_FOUND;
    if (!missing)
        HX_TRY(status);
    uint64_t size = replay->file_bytes;
    disk->last_segment_id = replay->last_segment_id;
    if (disk->options->drops_missing)
        return HX_OK;

    const char *dir = disk->dirs.items[0].path.text;
    bool has_contexts = hx_data_dir_has_contexts(dir);
    bool cut = replay->last_sequence < state->synced_sequence || (has_contexts && !replay->last_sequence);
    if (!disk->options->inspector && (missing || cut) && (has_contexts || disk->options->has_pool_contexts))
        return hx_refuse_loss(HX_FAIL(HX_CORRUPT, "%s %s", path, missing ? "is missing" : "has lost its end"));
    if (!disk->options->inspector && size && !hx_data_file_exists(dir, HX_CONTEXT_DIR))
        return hx_refuse_loss(HX_FAIL(HX_CORRUPT, "%s/" HX_CONTEXT_DIR " is missing", dir));
    if (missing && disk->options->inspector)
        hx_report_damage(disk->options, "%s is missing, so no block can be found", path);
    else if (replay->lost_records || (size && (cut || !replay->last_sequence)))
        hx_report_damage(disk->options, "%s is damaged; what its lost records named is now a miss", path);
    else if (replay->skipped_bytes && disk->options->inspector)
        hx_report_damage(disk->options, "%s has %zu bytes that fail their checksum; the next start rewrites it", path,
                         replay->skipped_bytes);
    return HX_OK;
}

/* Before a file that is missing or short is made anew, and so hides that it was. */
hx_status hx_recovery_check_files(const hx_recovery *state)
{
    hx_disk *disk = state->disk;
    for (const hx_found_segment *found = state->replay.segments, *end = found + state->replay.count; found < end;
         found++) {
        const hx_drive *drive = drive_of(disk, found);
        /* Without its STRIPE file, drive 0 passes for a store of one drive. */
        bool matters = drive ? hx_has_named_blocks(disk, found->of->space)
                             : !disk->options->inspector && !disk->options->drops_missing;
        if (!matters || is_within(drive, found->offset, segment_bytes(found)))
            continue;
        if (!drive)
            return hx_refuse_loss(HX_FAIL(HX_CORRUPT, "the catalog in %s lists blocks on drive %u, which is missing",
                                          disk->dirs.items[0].path.text, found->drive));
        return hx_refuse_loss(HX_FAIL(HX_CORRUPT, "%s/" HX_BLOCK_FILE " %s",
                                      disk->dirs.items[drive - disk->drives].path.text,
                                      drive->intact_bytes ? "has lost its end" : "is missing or empty"));
    }
    return HX_OK;
}

/* False only if the file has something else where the catalog says that this segment is. */
static bool may_hold(const hx_drive *drive, const hx_found_segment *found)
{
    hx_segment_header *header = aligned_alloc(HX_DISK_ALIGNMENT, HX_DISK_ALIGNMENT);
    hx_piece piece = {header, found->offset, HX_DISK_ALIGNMENT};
    bool may = !header || hx_arena_transfer(drive->arena, HX_READ, &piece, 1) != HX_OK || header->id == found->id;
    free(header);
    return may;
}

/* A blank file or another drive's would fail its checksums as it was read, and so cost the catalog its records. Only
 * segments that are known to have reached the drive can tell, and one that is in its place settles it. */
static hx_status check_block_file(hx_recovery *state, hx_drive *drive)
{
    hx_disk *disk = state->disk;
    if (state->replay.last_unchecked_id == UINT64_MAX)
        return HX_OK;
    size_t misplaced = 0;
    bool named = false;
    for (const hx_found_segment *found = state->replay.segments, *end = found + state->replay.count; found < end;
         found++) {
        if (drive_of(disk, found) != drive || !is_within(drive, found->offset, HX_DISK_ALIGNMENT))
            continue;
        named = named || hx_has_named_blocks(disk, found->of->space);
        if (found->id <= state->replay.last_unchecked_id || misplaced == SAMPLED_HEADERS)
            continue;
        if (may_hold(drive, found))
            return HX_OK;
        misplaced++;
    }
    if (misplaced && named)
        return hx_refuse_loss(HX_FAIL(HX_CORRUPT, "%s is blank, or is another drive's", hx_arena_path(drive->arena)));
    if (misplaced && disk->options->drops_missing)
        drive->intact_bytes = 0;
    return HX_OK;
}

static hx_status read_records(hx_recovery *state)
{
    const char *dir = state->disk->dirs.items[0].path.text;
    hx_path path;
    HX_TRY(hx_path_format(&path, "%s/" HX_CATALOG_FILE, dir));
    state->synced_sequence = hx_catalog_synced_sequence(dir);
    return read_catalog(state, path.text);
}

hx_status hx_recovery_read(hx_disk *disk, hx_recovery **recovery_out)
{
    hx_recovery *state = calloc(1, sizeof *state);
    if (!state)
        return HX_OUT_OF_MEMORY();
    state->disk = disk;
    hx_status status = read_records(state);
    if (status != HX_OK) {
        hx_recovery_free(state);
        return status;
    }

    *recovery_out = state;
    return HX_OK;
}

hx_status hx_recovery_place(hx_recovery *recovery)
{
    hx_disk *disk = recovery->disk;
    hx_status status = HX_OK;
    hx_lock_release(disk->lock);
    for (uint32_t i = 0; i < disk->drive_count && status == HX_OK; i++)
        status = check_block_file(recovery, &disk->drives[i]);
    hx_lock_acquire(disk->lock);
    return status == HX_OK ? place_segments(recovery) : status;
}

void hx_recovery_free(hx_recovery *recovery)
{
    if (recovery)
        hx_replay_destroy(&recovery->replay);
    free(recovery);
}

hx_catalog_end hx_recovery_catalog_end(const hx_recovery *recovery)
{
    const hx_replay *replay = &recovery->replay;
    return (hx_catalog_end){HX_MAX(replay->last_sequence, recovery->synced_sequence), replay->file_bytes,
                            !replay->lost_records && replay->last_sequence >= recovery->synced_sequence,
                            replay->skipped_bytes > 0};
}
