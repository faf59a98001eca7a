#include "kvstore/segment/compaction.h"

#include "kvstore/segment/catalog.h"
#include "kvstore/segment/drive_health.h"
#include "kvstore/segment/format.h"
#include "kvstore/segment/key_db.h"
#include "kvstore/segment/private.h"
#include "kvstore/segment/space.h"
#include "kvstore/segment/sync.h"
#include "tiers/common/completion.h"

#include <stdlib.h>
#include <string.h>

#define ROUND_BYTES (128 * HX_MIB)
enum { ROUND_COPIES = 320, MAX_DEAD_SHARE = 16, NEARLY_FULL_SHARE = 8 };

/* Consecutive live slots of a segment, from `first` on, and the segment that they go to. Both segments are pinned. */
typedef struct relocation {
    hx_segment *from, *to;
    uint32_t first;
    hx_status status;
    bool was_read;
} relocation;

static uint64_t dead_limit(const hx_disk *disk)
{
    return disk->drive_count * disk->drive_bytes / MAX_DEAD_SHARE;
}

bool hx_compaction_is_due(const hx_disk *disk)
{
    bool has_sparse = false;
    for (size_t i = 0; i < (size_t)HX_SPARSE_LISTS * disk->drive_count; i++)
        has_sparse = has_sparse || !hx_list_empty(&disk->drives[i % disk->drive_count].sparse[i / disk->drive_count]);
    return has_sparse && disk->dead_bytes > dead_limit(disk) &&
           hx_disk_free_bytes(disk) < disk->drive_count * disk->drive_bytes / NEARLY_FULL_SHARE;
}

/* Reads the header and the moving slots to where they would be if the whole segment were read. */
static hx_status read_slots(hx_disk *disk, const relocation *item, const hx_segment_layout *layout, char *bytes)
{
    const hx_namespace_spec *spec = &item->from->space->spec;
    hx_piece *pieces = malloc((spec->layers + 1) * sizeof *pieces);
    if (!pieces)
        return HX_OUT_OF_MEMORY();
    size_t count = 0, done = layout->data, layer_bytes = hx_spec_layer_bytes(spec);
    pieces[count++] = (hx_piece){bytes, item->from->offset, done};
    for (uint32_t layer = 0; layer < spec->layers; layer++) {
        size_t at = layout->data + layer * layout->stripe_bytes + item->first * layer_bytes;
        size_t start = HX_MAX(hx_round_down(at, HX_DISK_ALIGNMENT), done);
        done = hx_round_up(at + item->to->slots * layer_bytes, HX_DISK_ALIGNMENT);
        if (done > start)
            pieces[count++] = (hx_piece){bytes + start, item->from->offset + start, done - start};
    }
    for (size_t i = 0; i < count; i++)
        disk->counters->read_bytes += pieces[i].bytes;
    hx_status status = hx_arena_transfer(hx_segment_arena(disk, item->from), HX_READ_FOR_WRITE, pieces, count);
    free(pieces);
    if (status == HX_OK && hx_checksum(bytes, layout->header_end) != item->from->header_checksum)
        return HX_FAIL(HX_CORRUPT, "a run's header fails its checksum");
    return status;
}

/* Every part moves towards the start, in order. The checksums move as they are, so damage stays visible. */
static void shrink(const relocation *item, const hx_segment_layout *from, const hx_segment_layout *to, char *bytes)
{
    const hx_namespace_spec *spec = &item->from->space->spec;
    size_t first = item->first, slots = item->to->slots;
    hx_segment_header *header = (hx_segment_header *)bytes;
    header->id = item->to->id;
    header->parent = first ? header->keys[first - 1] : header->parent;
    header->first_depth += item->first;
    header->slots = item->to->slots;
    memmove(header->keys, header->keys + first, slots * sizeof(hx_key));
    memmove(bytes + to->checksums, bytes + from->checksums + first * spec->layers * sizeof(uint64_t),
            to->tokens - to->checksums);
    memmove(bytes + to->tokens, bytes + from->tokens + first * spec->block_tokens * sizeof(uint32_t),
            to->header_end - to->tokens);
    for (uint32_t layer = 0; layer < spec->layers; layer++)
        memmove(bytes + to->data + layer * to->stripe_bytes,
                bytes + from->data + layer * from->stripe_bytes + first * hx_spec_layer_bytes(spec), to->stripe_bytes);
    memset(bytes + to->header_end, 0, to->data - to->header_end);
    memset(bytes + to->data_end, 0, to->total_bytes - to->data_end);
}

/* Without the lock. HX_CORRUPT if the old segment's header is damaged. */
static hx_status write_copy(hx_disk *disk, relocation *item)
{
    const hx_namespace_spec *spec = &item->from->space->spec;
    hx_segment_layout from = hx_segment_layout_of(spec, item->from->slots),
                      to = hx_segment_layout_of(spec, item->to->slots);
    char *bytes = aligned_alloc(HX_DISK_ALIGNMENT, from.total_bytes);
    if (!bytes)
        return HX_OUT_OF_MEMORY();
    hx_status status = read_slots(disk, item, &from, bytes);
    item->was_read = status == HX_OK;
    if (status == HX_OK) {
        shrink(item, &from, &to, bytes);
        item->to->header_checksum = hx_checksum(bytes, to.header_end);
        hx_key_db_put(disk->key_db, (const hx_segment_header *)bytes, item->to->header_checksum);
        disk->counters->written_bytes += to.total_bytes;
        disk->counters->compacted_bytes += to.total_bytes;
        status = hx_arena_transfer(hx_segment_arena(disk, item->to), HX_WRITE,
                                   &(hx_piece){bytes, item->to->offset, to.total_bytes}, 1);
    }
    free(bytes);
    return status;
}

/* A segment that cannot be read stays as it is, and is not chosen again. */
static void note_failure(hx_disk *disk, const relocation *item)
{
    hx_drive_note_failure(disk, (item->was_read ? item->to : item->from)->drive, item->status);
    for (uint32_t slot = item->first; !item->was_read && slot < item->first + item->to->slots; slot++)
        if (item->status == HX_IO && item->from->blocks[slot])
            disk->owner.mark_unreadable(disk->owner.context, item->from->blocks[slot]);
}

static hx_status write_copies(hx_disk *disk, relocation *copies, size_t count)
{
    HX_TRY(hx_catalog_flush(disk, false)); /* the evictions that made room */
    hx_status status = HX_OK;
    disk->copying = true;
    for (relocation *item = copies; item < copies + count && status == HX_OK; item++) {
        hx_lock_release(disk->lock);
        item->status = write_copy(disk, item);
        hx_lock_acquire(disk->lock);
        note_failure(disk, item);
        status = item->status == HX_CORRUPT ? HX_OK : item->status;
    }
    disk->copying = false;
    return status == HX_OK ? hx_disk_sync_segments(disk) : status;
}

static void move_blocks(hx_disk *disk, const relocation *item)
{
    item->to->unverified = item->from->unverified >> item->first;
    item->to->first_depth = item->from->first_depth + item->first;
    item->to->completed = true;
    item->to->unchecked = item->from->unchecked;
    item->to->syncs = item->from->syncs;
    for (uint32_t slot = 0; slot < item->to->slots; slot++) {
        uint32_t block = item->from->blocks[item->first + slot]; /* 0 if it has gone meanwhile */
        if (block && item->status == HX_OK) {
            disk->owner.move(disk->owner.context, block, item->to, slot);
        } else if (block) {
            disk->counters->corrupt_blocks++;
            disk->owner.drop(disk->owner.context, block);
        }
    }
}

/* The blocks may be durable, so a power cut must find one of their copies at every step: the new bytes are synced, then
 * the new records, and only then are the old segments given up. */
static hx_status carry_out(hx_disk *disk, relocation *copies, size_t count)
{
    hx_status status = write_copies(disk, copies, count);
    for (size_t i = 0; i < count; i++) {
        if (status == HX_OK)
            move_blocks(disk, &copies[i]);
        hx_catalog_segment(disk, copies[i].to);
    }
    HX_TRY(status);
    status = hx_catalog_flush(disk, true); /* after a failure, the next flush is one atomic rewrite */
    for (size_t i = 0; i < count; i++)
        hx_catalog_segment(disk, copies[i].from);
    return status;
}

/* One copy for each range of live slots, as far as there is room. */
static size_t plan(hx_disk *disk, hx_segment *const *segments, size_t segment_count, relocation *copies)
{
    size_t count = 0;
    for (hx_segment *const *segment = segments; segment < segments + segment_count; segment++) {
        for (uint32_t first = 0, slots; first < (*segment)->slots; first += HX_MAX(slots, 1)) {
            for (slots = 0; first + slots < (*segment)->slots && (*segment)->blocks[first + slots];)
                slots++;
            if (!slots)
                continue;
            hx_segment *to;
            if (count == ROUND_COPIES || disk->owner.place(disk->owner.context, (*segment)->space, slots, &to) != HX_OK)
                return count;
            copies[count++] = (relocation){.from = *segment, .to = to, .first = first};
            slots = to->slots;
        }
    }
    return count;
}

hx_status hx_move_segments(hx_disk *disk, hx_segment *const *segments, size_t segment_count)
{
    relocation copies[ROUND_COPIES];
    size_t count = plan(disk, segments, segment_count, copies);
    hx_status status = count ? carry_out(disk, copies, count) : HX_BUSY;
    for (size_t i = 0; i < count; i++)
        hx_segment_unpin(disk, copies[i].to);
    return status;
}

hx_status hx_empty_segment(hx_disk *disk, hx_segment *segment)
{
    while (segment->live)
        HX_TRY(hx_move_segments(disk, &segment, 1));
    return HX_OK;
}

/* Pins sparse segments that hold half of the dead space that is allowed, so that one sync pays for many. */
static size_t choose(hx_disk *disk, hx_segment **segments_out)
{
    size_t count = 0;
    uint64_t live_bytes = 0, dead_bytes = 0;
    for (size_t i = 0; i < (size_t)HX_SPARSE_LISTS * disk->drive_count; i++) {
        HX_LIST_EACH (link, &disk->drives[i % disk->drive_count].sparse[i / disk->drive_count]) {
            hx_segment *segment = HX_CONTAINER(link, hx_segment, by_share);
            if (count == ROUND_COPIES || live_bytes >= ROUND_BYTES || dead_bytes >= dead_limit(disk) / 2)
                return count;
            if (segment->pins || segment->unreadable & segment->live ||
                hx_is_quarantined(&disk->drives[segment->drive].fault))
                continue;
            uint32_t live = (uint32_t)__builtin_popcountll(segment->live);
            live_bytes += live * hx_spec_block_bytes(&segment->space->spec);
            dead_bytes += (segment->slots - live) * hx_spec_block_bytes(&segment->space->spec);
            segment->pins++;
            segments_out[count++] = segment;
        }
    }
    return count;
}

hx_status hx_compact(hx_disk *disk)
{
    hx_segment *segments[ROUND_COPIES];
    size_t count = choose(disk, segments);
    hx_status status = count ? hx_move_segments(disk, segments, count) : HX_BUSY;
    while (count)
        hx_segment_unpin(disk, segments[--count]);
    return status;
}
