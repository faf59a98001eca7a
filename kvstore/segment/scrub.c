#include "kvstore/segment/scrub.h"

#include "kvstore/segment/compaction.h"
#include "kvstore/segment/metadata/format.h"
#include "kvstore/segment/private.h"
#include "kvstore/segment/watchdog.h"
#include "tiers/common/completion.h"

#include <stdlib.h>
#include <string.h>

#define ROUND_BYTES (64 * HX_MIB)

typedef struct findings {
    uint64_t damaged_slots;
    bool damaged_padding;
} findings;

static bool is_zero(const char *bytes, size_t size)
{
    return !size || (!bytes[0] && !memcmp(bytes, bytes + 1, size - 1));
}

static findings examine(const hx_segment *segment, const hx_segment_layout *layout, const char *bytes)
{
    const hx_namespace_spec *spec = &segment->space->spec;
    if (hx_checksum(bytes, layout->header_end) != segment->header_checksum)
        return (findings){.damaged_slots = UINT64_MAX};
    findings found = {.damaged_padding = !is_zero(bytes + layout->header_end, layout->data - layout->header_end) ||
                                         !is_zero(bytes + layout->data_end, layout->total_bytes - layout->data_end)};
    for (uint32_t slot = 0; slot < segment->slots; slot++)
        if (hx_segment_intact_layers(spec, layout, bytes, slot) < spec->layers)
            found.damaged_slots |= (uint64_t)1 << slot;
    return found;
}

static hx_status read_and_examine(hx_disk *disk, const hx_segment *segment, findings *found_out)
{
    hx_segment_layout layout = hx_segment_layout_of(&segment->space->spec, segment->slots);
    char *bytes = aligned_alloc(HX_DISK_ALIGNMENT, layout.total_bytes);
    if (!bytes)
        return HX_OUT_OF_MEMORY();
    disk->counters->read_bytes += layout.total_bytes;
    hx_watchdog_wake(disk);
    hx_lock_release(disk->lock);
    hx_status status = hx_arena_transfer(hx_segment_arena(disk, segment), HX_READ_FOR_WRITE,
                                         &(hx_piece){bytes, segment->offset, layout.total_bytes}, 1);
    if (status == HX_OK)
        *found_out = examine(segment, &layout, bytes);
    free(bytes);
    hx_lock_acquire(disk->lock);
    disk->counters->errors += status == HX_IO;
    return status;
}

static hx_status scrub_segment(hx_disk *disk, hx_segment *segment)
{
    findings found = {0};
    HX_TRY(read_and_examine(disk, segment, &found));
    for (uint32_t slot = 0; slot < segment->slots; slot++) {
        if (segment->blocks[slot] && found.damaged_slots >> slot & 1) {
            disk->counters->corrupt_blocks++;
            disk->owner.drop(disk->owner.context, segment->blocks[slot]);
        }
    }
    segment->unchecked = false; /* nor are the copies of what is left */
    if (!found.damaged_slots && !found.damaged_padding)
        return HX_OK;
    hx_status status = hx_empty_segment(disk, segment);
    segment->unchecked = true;
    return status;
}

hx_status hx_scrub(hx_disk *disk, hx_segment_cursor *cursor, bool *done_out)
{
    hx_segment *segment = NULL;
    for (uint64_t bytes = 0; bytes < ROUND_BYTES && (segment = hx_segment_cursor_next(disk, cursor));
         hx_lock_yield(disk->lock)) {
        if (!segment->unchecked || !segment->live)
            continue;
        bytes += hx_segment_layout_of(&segment->space->spec, segment->slots).total_bytes;
        segment->pins++;
        hx_status status = scrub_segment(disk, segment);
        hx_segment_unpin(disk, segment);
        HX_TRY(status);
    }
    *done_out = !segment;
    return HX_OK;
}
