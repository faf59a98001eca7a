#include "kvstore/segment/recovery.h"

#include "base/log.h"
#include "kvstore/segment/catalog.h"
#include "kvstore/segment/data_dirs.h"
#include "kvstore/segment/format.h"
#include "kvstore/segment/key_db.h"
#include "kvstore/segment/name_records.h"
#include "kvstore/segment/private.h"
#include "tiers/common/completion.h"
#include "tiers/file/file_arena.h"

#include <inttypes.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define MAX_CATALOG_BYTES (64 * HX_GIB)
enum { HEADER_TRIES = 3, SAMPLED_HEADERS = 64 };

typedef struct found_segment {
    hx_segment_record record;
    uint64_t sequence;
    hx_segment *segment; /* once it has its place in the file */
} found_segment;

struct hx_recovery {
    hx_disk *disk;
    hx_name_reader name_reader;
    found_segment *segments;
    size_t count;
    uint64_t last_sequence, synced_sequence;
    uint64_t last_unchecked_id; /* of segments */
    size_t lost_records, skipped_bytes, lost_segments;
};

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

/* Whether the start must stop, rather than lose a segment of this namespace. */
static bool has_named_blocks(const hx_disk *disk, const hx_namespace *space)
{
    const hx_store_options *options = disk->options;
    return space && (space->pinned_blocks || options->has_pool_contexts) && !options->inspector &&
           !options->drops_missing;
}

/* NULL if its drive is not among the store's, or is new. */
static hx_drive *drive_of(hx_disk *disk, const hx_segment_record *record)
{
    for (uint32_t i = 0; i < disk->drive_count; i++)
        if (disk->dirs.items[i].number == record->drive && !disk->dirs.items[i].joined)
            return &disk->drives[i];
    return NULL;
}

/* 0 if the record cannot be a segment's. */
static size_t segment_bytes(const hx_namespace *space, const hx_segment_record *record)
{
    bool sound = space && record->slots >= 1 && record->slots <= HX_MAX_SEGMENT_SLOTS;
    return sound ? hx_segment_layout_of(&space->spec, record->slots).total_bytes : 0;
}

static bool is_within(const hx_drive *drive, uint64_t offset, size_t bytes)
{
    return drive && offset < drive->intact_bytes && bytes <= drive->intact_bytes - offset;
}

/* A start logs only how many there were. */
static void lose_segment(hx_recovery *state, const hx_segment_record *record, const char *cause)
{
    hx_disk *disk = state->disk;
    const hx_namespace *space = hx_namespace_with_digest(disk->names, &record->namespace_digest);
    const hx_drive *drive = drive_of(disk, record);
    uint64_t blocks = (uint64_t)__builtin_popcountll(record->live);
    disk->counters->lost_blocks += blocks;
    disk->counters->lost_bytes += space ? blocks * hx_spec_block_bytes(&space->spec) : 0;
    if (disk->options->drops_missing)
        return;
    if (disk->options->inspector)
        hx_report_damage(disk->options, "%s: run %" PRIu64 " at byte %" PRIu64 " is lost: %s",
                         drive ? hx_arena_path(drive->arena) : "a drive that is missing", record->id, record->offset,
                         cause);
    else
        state->lost_segments++;
}

static hx_status apply(hx_recovery *state, hx_record *record)
{
    bool stopped = record->type == HX_RECORD_SEGMENT && record->segment.id == HX_CLEAN_STOP_ID;
    state->last_unchecked_id = stopped && !state->lost_records ? record->segment.offset : UINT64_MAX;
    if (record->type == HX_RECORD_SEGMENT) {
        state->segments[state->count++] = (found_segment){record->segment, record->sequence, NULL};
        return HX_OK;
    }
    return hx_name_reader_apply(&state->name_reader, record, state->disk->names);
}

/* Skips what fails its checksum: a torn end, or damage that the record's other copy makes good. */
static hx_status replay(hx_recovery *state, const char *bytes, size_t size)
{
    state->segments = malloc((size / sizeof(hx_segment_record) + 1) * sizeof *state->segments);
    if (!state->segments)
        return HX_OUT_OF_MEMORY();
    for (size_t offset = 0; offset < size;) {
        hx_record record;
        size_t length = hx_record_decode(bytes + offset, size - offset, &record);
        offset += length ? length : 1;
        state->skipped_bytes += !length;
        if (!length || record.sequence <= state->last_sequence)
            continue;
        if (state->last_sequence)
            state->lost_records += record.sequence - state->last_sequence - 1;
        state->last_sequence = record.sequence;
        HX_TRY(apply(state, &record));
    }
    return HX_OK;
}

static int compare(uint64_t a, uint64_t b)
{
    return (a > b) - (a < b);
}

static int by_id(const void *first, const void *second)
{
    const found_segment *a = first, *b = second;
    return a->record.id != b->record.id ? compare(a->record.id, b->record.id) : compare(a->sequence, b->sequence);
}

static int by_depth(const void *first, const void *second)
{
    const found_segment *a = first, *b = second;
    return a->record.first_depth != b->record.first_depth ? compare(a->record.first_depth, b->record.first_depth)
                                                          : by_id(a, b);
}

static void keep_last_states(hx_recovery *state)
{
    size_t kept = 0;
    qsort(state->segments, state->count, sizeof *state->segments, by_id);
    for (size_t i = 0; i < state->count; i++) {
        const hx_segment_record *record = &state->segments[i].record;
        state->disk->last_segment_id = record->id;
        if (record->live && (i + 1 == state->count || state->segments[i + 1].record.id != record->id))
            state->segments[kept++] = state->segments[i];
    }
    state->count = kept;
}

/* Newest first: a power cut can lose the record of an eviction whose room was used again. */
static hx_status place_segments(hx_recovery *state)
{
    hx_disk *disk = state->disk;
    for (size_t i = state->count; i-- > 0;) {
        found_segment *found = &state->segments[i];
        const hx_segment_record *record = &found->record;
        hx_namespace *space = hx_namespace_with_digest(disk->names, &record->namespace_digest);
        const hx_drive *drive = drive_of(disk, record);
        size_t bytes = segment_bytes(space, record);
        if (!is_within(drive, record->offset, bytes) ||
            !hx_extents_take_at(&drive->arena->extents, record->offset, bytes)) {
            lose_segment(state, record,
                         space ? "its room is past the end of the file, or was used again" : "its namespace is gone");
            continue;
        }
        HX_TRY(hx_segment_create(disk, space, record->slots, (uint32_t)(drive - disk->drives), record->offset,
                                 &found->segment));
        found->segment->id = record->id;
        found->segment->header_checksum = record->header_checksum;
        found->segment->first_depth = record->first_depth;
        found->segment->completed = true;
        found->segment->unverified = UINT64_MAX;
        found->segment->unchecked = record->id <= state->last_unchecked_id;
    }
    return HX_OK;
}

/* HX_CORRUPT if the segment has no header that can be trusted, and HX_IO if it cannot be read. */
static hx_status read_header(hx_disk *disk, const found_segment *found, const hx_segment_layout *layout,
                             hx_segment_header *header)
{
    hx_piece piece = {header, found->record.offset, layout->data};
    hx_arena *drive = disk->drives[found->segment->drive].arena;
    hx_status status = HX_IO;
    for (int tries = 0; tries < HEADER_TRIES && status == HX_IO; tries++)
        status = hx_arena_transfer(drive, HX_READ, &piece, 1);
    HX_TRY(status);
    if (hx_checksum(header, layout->header_end) != found->record.header_checksum)
        return HX_FAIL(HX_CORRUPT, "its header fails its checksum");
    if (header->id != found->record.id || header->slots != found->record.slots ||
        header->first_depth != found->record.first_depth)
        return HX_FAIL(HX_CORRUPT, "its header is another run's");
    return HX_OK;
}

/* The index has only the keys, so a segment whose tokens an observer needs is read in any case. */
static hx_status fetch_header(hx_disk *disk, const found_segment *found, const hx_segment_layout *layout,
                              hx_segment_header *header, bool *has_tokens_out)
{
    bool indexed = hx_key_db_get(disk->key_db, &found->record, header);
    if (indexed && hx_list_empty(&found->segment->space->observers))
        return HX_OK;
    hx_status status = read_header(disk, found, layout, header);
    *has_tokens_out = status == HX_OK;
    if (status == HX_OK && !indexed)
        hx_key_db_put(disk->key_db, header, found->record.header_checksum);
    return status != HX_OK && hx_key_db_get(disk->key_db, &found->record, header) ? HX_OK : status;
}

static hx_status restore_segment(hx_recovery *state, const found_segment *found)
{
    hx_disk *disk = state->disk;
    hx_segment *segment = found->segment;
    hx_segment_layout layout = hx_segment_layout_of(&segment->space->spec, segment->slots);
    hx_segment_header *header = aligned_alloc(HX_DISK_ALIGNMENT, layout.data);
    if (!header)
        return HX_OUT_OF_MEMORY();
    bool has_tokens = false;
    hx_status status = fetch_header(disk, found, &layout, header, &has_tokens);
    if (status != HX_OK)
        lose_segment(state, &found->record, hx_last_error());
    else
        status = disk->owner.restore(disk->owner.context, segment, found->record.live, header, has_tokens);
    free(header);
    /* A segment whose keys are unknown cannot be kept for later, since a delete would miss it. */
    if (status == HX_IO && has_named_blocks(disk, segment->space))
        return hx_refuse_loss(status);
    return status == HX_NO_MEMORY ? status : HX_OK;
}

static hx_status drop_stale_entries(const hx_recovery *state)
{
    hx_segment_record *records = malloc((state->count + 1) * sizeof *records);
    if (!records)
        return HX_OUT_OF_MEMORY();
    for (size_t i = 0; i < state->count; i++)
        records[i] = state->segments[i].record;
    hx_key_db_keep(state->disk->key_db, records, state->count);
    free(records);
    return HX_OK;
}

static hx_status restore_segments(hx_recovery *state)
{
    HX_TRY(drop_stale_entries(state));
    hx_status status = place_segments(state);
    /* Parents before their children, and then oldest first, which is the best guess left at the order of use. */
    qsort(state->segments, state->count, sizeof *state->segments, by_depth);
    for (const found_segment *found = state->segments; found < state->segments + state->count; found++)
        if (found->segment && status == HX_OK)
            status = restore_segment(state, found);
    for (size_t i = 0; i < state->count; i++)
        if (state->segments[i].segment)
            hx_segment_unpin(state->disk, state->segments[i].segment);
    return status;
}

static hx_status read_catalog(hx_recovery *state, const char *path)
{
    hx_disk *disk = state->disk;
    char *bytes = NULL;
    size_t size = 0;
    hx_status status = hx_file_read(path, MAX_CATALOG_BYTES, &bytes, &size);
    bool missing = status == HX_NOT_FOUND;
    if (status == HX_OK || missing)
        status = replay(state, bytes, size);
    free(bytes);
    HX_TRY(status);
    keep_last_states(state);
    if (disk->options->drops_missing)
        return HX_OK;

    const char *dir = disk->dirs.items[0].path.text;
    bool has_contexts = hx_data_dir_has_contexts(dir);
    bool cut = state->last_sequence < state->synced_sequence || (has_contexts && !state->last_sequence);
    if (!disk->options->inspector && (missing || cut) && (has_contexts || disk->options->has_pool_contexts))
        return hx_refuse_loss(HX_FAIL(HX_CORRUPT, "%s %s", path, missing ? "is missing" : "has lost its end"));
    if (!disk->options->inspector && size && !hx_data_file_exists(dir, HX_CONTEXT_DIR))
        return hx_refuse_loss(HX_FAIL(HX_CORRUPT, "%s/" HX_CONTEXT_DIR " is missing", dir));
    if (missing && disk->options->inspector)
        hx_report_damage(disk->options, "%s is missing, so no block can be found", path);
    else if (state->lost_records || (size && (cut || !state->last_sequence)))
        hx_report_damage(disk->options, "%s is damaged; what its lost records named is now a miss", path);
    else if (state->skipped_bytes && disk->options->inspector)
        hx_report_damage(disk->options, "%s has %zu bytes that fail their checksum; the next start rewrites it", path,
                         state->skipped_bytes);
    return HX_OK;
}

/* Before a file that is missing or short is made anew, and so hides that it was. */
hx_status hx_recovery_check_files(const hx_recovery *state)
{
    hx_disk *disk = state->disk;
    for (const found_segment *found = state->segments; found < state->segments + state->count; found++) {
        const hx_namespace *space = hx_namespace_with_digest(disk->names, &found->record.namespace_digest);
        const hx_drive *drive = drive_of(disk, &found->record);
        /* Without its STRIPE file, drive 0 passes for a store of one drive. */
        bool matters =
            drive ? has_named_blocks(disk, space) : !disk->options->inspector && !disk->options->drops_missing;
        if (!matters || is_within(drive, found->record.offset, segment_bytes(space, &found->record)))
            continue;
        if (!drive)
            return hx_refuse_loss(HX_FAIL(HX_CORRUPT, "the catalog in %s lists blocks on drive %u, which is missing",
                                          disk->dirs.items[0].path.text, found->record.drive));
        return hx_refuse_loss(HX_FAIL(HX_CORRUPT, "%s/" HX_BLOCK_FILE " %s",
                                      disk->dirs.items[drive - disk->drives].path.text,
                                      drive->intact_bytes ? "has lost its end" : "is missing or empty"));
    }
    return HX_OK;
}

/* False only if the file has something else where the catalog says that this segment is. */
static bool may_hold(const hx_drive *drive, const hx_segment_record *record)
{
    hx_segment_header *header = aligned_alloc(HX_DISK_ALIGNMENT, HX_DISK_ALIGNMENT);
    hx_piece piece = {header, record->offset, HX_DISK_ALIGNMENT};
    bool may = !header || hx_arena_transfer(drive->arena, HX_READ, &piece, 1) != HX_OK || header->id == record->id;
    free(header);
    return may;
}

/* A blank file or another drive's would fail its checksums as it was read, and so cost the catalog its records. Only
 * segments that are known to have reached the drive can tell, and one that is in its place settles it. */
static hx_status check_block_file(hx_recovery *state, hx_drive *drive)
{
    hx_disk *disk = state->disk;
    size_t misplaced = 0;
    bool named = false;
    for (const found_segment *found = state->segments; found < state->segments + state->count; found++) {
        const hx_segment_record *record = &found->record;
        if (drive_of(disk, record) != drive || !is_within(drive, record->offset, HX_DISK_ALIGNMENT))
            continue;
        named = named || has_named_blocks(disk, hx_namespace_with_digest(disk->names, &record->namespace_digest));
        if (record->id <= state->last_unchecked_id || misplaced == SAMPLED_HEADERS)
            continue;
        if (may_hold(drive, record))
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

hx_status hx_recovery_restore(hx_recovery *recovery)
{
    for (uint32_t i = 0; i < recovery->disk->drive_count; i++)
        HX_TRY(check_block_file(recovery, &recovery->disk->drives[i]));
    HX_TRY(restore_segments(recovery));
    if (recovery->lost_segments)
        hx_log(HX_LOG_WARNING, "dropped %zu runs of blocks that are damaged or missing", recovery->lost_segments);
    return HX_OK;
}

void hx_recovery_free(hx_recovery *recovery)
{
    if (recovery)
        free(recovery->segments);
    free(recovery);
}

uint64_t hx_recovery_last_sequence(const hx_recovery *recovery)
{
    return HX_MAX(recovery->last_sequence, recovery->synced_sequence);
}
