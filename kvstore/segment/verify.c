#include "kvstore/segment/verify.h"

#include "base/log.h"
#include "kvstore/segment/metadata/format.h"
#include "kvstore/segment/metadata/key_db.h"
#include "kvstore/segment/private.h"
#include "kvstore/segment/recovery.h"
#include "tiers/common/completion.h"
#include "tiers/file/file_arena.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

typedef struct verification {
    hx_disk *disk;
    hx_key_db *key_db; /* or NULL */
    bool rebuilding;
    hx_check_totals totals;
} verification;

/* Why the slot is damaged, as this thread's error. */
static hx_status verify_slot(const hx_segment *segment, const hx_segment_layout *layout, const char *bytes, size_t slot)
{
    const hx_namespace_spec *spec = &segment->space->spec;
    const hx_segment_header *header = (const hx_segment_header *)bytes;
    if (header->magic[sizeof header->magic - 1] == HX_SEGMENT_OTHER_KEYS || hx_spec_has_groups(spec)) {
        if (hx_checksum(bytes, layout->header_end) != segment->header_checksum)
            return HX_FAIL(HX_CORRUPT, "its header fails its checksum");
    } else if (!hx_segment_key_is_of_tokens(spec, layout, header, slot)) {
        return HX_FAIL(HX_CORRUPT, "its key is not that of its tokens");
    }
    uint32_t intact = hx_segment_intact_layers(spec, layout, bytes, slot);
    return intact == spec->layers ? HX_OK : HX_FAIL(HX_CORRUPT, "layer %u fails its checksum", intact);
}

static void verify_entry(verification *job, const hx_segment *segment, const hx_segment_header *header)
{
    _Alignas(hx_segment_header) char entry[HX_MAX_KEYS_END];
    hx_segment_record record = hx_key_db_record(segment);
    if (job->rebuilding)
        hx_key_db_put_now(job->key_db, header, segment->header_checksum);
    else if (!hx_key_db_get(job->key_db, &record, (hx_segment_header *)entry))
        job->totals.unindexed_segments++;
    else if (memcmp(entry, header, hx_segment_keys_end(segment->slots)) != 0)
        hx_report_damage(job->disk->options, "the index has the wrong keys for run %" PRIu64 "; use --rebuild-index",
                         segment->id);
}

/* Damaged blocks leave the store in memory, so that the contexts that need them can be found. */
static hx_status verify_segment(verification *job, hx_segment *segment)
{
    hx_disk *disk = job->disk;
    hx_arena *drive = hx_segment_arena(disk, segment);
    hx_segment_layout layout = hx_segment_layout_of(&segment->space->spec, segment->slots);
    char *bytes = aligned_alloc(HX_DISK_ALIGNMENT, layout.total_bytes);
    if (!bytes)
        return HX_OUT_OF_MEMORY();
    hx_status status = hx_arena_transfer(drive, HX_READ, &(hx_piece){bytes, segment->offset, layout.total_bytes}, 1);
    if (status == HX_OK)
        verify_entry(job, segment, (const hx_segment_header *)bytes);
    else
        hx_report_damage(disk->options, "run %" PRIu64 " at byte %" PRIu64 ": %s", segment->id, segment->offset,
                         hx_last_error());
    for (uint32_t slot = 0; slot < segment->slots; slot++) {
        job->totals.blocks += segment->blocks[slot] != 0;
        if (!segment->blocks[slot] || (status == HX_OK && verify_slot(segment, &layout, bytes, slot) == HX_OK))
            continue;
        if (status == HX_OK)
            hx_report_damage(disk->options, "%s: block %u of a context, in run %" PRIu64 " at byte %" PRIu64 ": %s",
                             hx_arena_path(drive), segment->first_depth + slot, segment->id, segment->offset,
                             hx_last_error());
        job->totals.damaged_blocks++;
        disk->owner.drop(disk->owner.context, segment->blocks[slot]);
    }
    job->totals.bytes += layout.total_bytes;
    free(bytes);
    return HX_OK;
}

static hx_status verify_segments(verification *job)
{
    hx_disk *disk = job->disk;
    hx_segment **segments =
        malloc((disk->segment_count + 1) * sizeof *segments); /* since detaching moves a segment to another list */
    if (!segments)
        return HX_OUT_OF_MEMORY();
    size_t count = 0;
    HX_LIST_EACH (link, &disk->segments)
        (segments[count++] = HX_CONTAINER(link, hx_segment, link))->pins++;
    uint64_t total_bytes = job->disk->counters->used_bytes;
    hx_progress progress = hx_progress_start("checking blocks", "MiB");
    hx_status status = HX_OK;
    for (size_t i = 0; i < count; i++) {
        status = status == HX_OK ? verify_segment(job, segments[i]) : status;
        hx_segment_unpin(job->disk, segments[i]);
        hx_progress_update(&progress, job->totals.bytes / HX_MIB, total_bytes / HX_MIB);
    }
    hx_progress_end(&progress);
    job->totals.segments = count;
    free(segments);
    return status;
}

static hx_status open_key_db(verification *job)
{
    const hx_disk *disk = job->disk;
    if (job->rebuilding) {
        HX_TRY(hx_dir_remove(disk->key_db_path.text));
        return hx_key_db_open(disk->key_db_path.text, disk->metadata_budget_bytes, 0, &job->key_db);
    }
    if (hx_key_db_inspect(disk->key_db_path.text, &job->key_db) == HX_CORRUPT)
        hx_report_damage(job->disk->options, "%s; use --rebuild-index, or leave that to the next start",
                         hx_last_error());
    return HX_OK;
}

hx_status hx_disk_verify(hx_disk *disk, bool rebuild_index, hx_check_totals *totals_out)
{
    verification job = {.disk = disk, .rebuilding = rebuild_index};
    hx_status status = open_key_db(&job);
    if (status == HX_OK)
        status = verify_segments(&job);
    if (status == HX_OK && rebuild_index)
        status = hx_key_db_save(job.key_db);
    hx_key_db_close(job.key_db);
    if (status == HX_OK)
        *totals_out = job.totals;
    return status;
}
