#include "kvstore/segment/segment.h"

#include "kvstore/segment/metadata/format.h"
#include "kvstore/segment/metadata/key_db.h"
#include "kvstore/segment/private.h"

#include <assert.h>
#include <sanitizer/asan_interface.h>
#include <stdlib.h>
#include <string.h>

/* Worst cases on disk: the catalog holds a record up to three times over while it is rewritten, and RocksDB an entry
 * while it compacts. */
enum { SEGMENT_METADATA_BYTES = 1024, SLOT_METADATA_BYTES = 96, NAME_METADATA_BYTES = 1664 };

static uint64_t metadata_bytes(uint32_t slots)
{
    return SEGMENT_METADATA_BYTES + (uint64_t)slots * SLOT_METADATA_BYTES;
}

bool hx_segment_metadata_fits(const hx_disk *disk, uint32_t slots)
{
    return disk->names->count * NAME_METADATA_BYTES + disk->segment_metadata_bytes + metadata_bytes(slots) <=
           disk->metadata_budget_bytes;
}

uint64_t hx_pins_that_fit(const hx_disk *disk)
{
    return disk->metadata_budget_bytes / 2 / SLOT_METADATA_BYTES;
}

uint64_t hx_names_that_fit(const hx_disk *disk)
{
    return disk ? disk->metadata_budget_bytes / 2 / NAME_METADATA_BYTES : UINT64_MAX;
}

/* Keeps the segment on the list for its share of live slots, and the sums true. `sign` is -1 before a change and 1
 * after. */
static void account(hx_disk *disk, hx_segment *segment, int sign)
{
    assert(segment->slots > 0);
    uint32_t live = (uint32_t)__builtin_popcountll(segment->live);
    uint64_t block_bytes = segment->space->block_bytes;
    /* A segment with no block is still being written, or about to go: it is not for compaction. */
    size_t quarters = hx_div_up(4 * (uint64_t)live, segment->slots);
    hx_counter_add_locked(&disk->counters->live_bytes, (uint64_t)sign * live * block_bytes);
    hx_counter_add_locked(&segment->space->tenant->in[HX_DISK].used_bytes,
                          (uint64_t)sign * (live ? live : segment->slots) * block_bytes);
    disk->drives[segment->drive].dead_bytes += live ? (uint64_t)sign * (segment->slots - live) * block_bytes : 0;
    if (!quarters || quarters > HX_SPARSE_LISTS)
        return;
    if (sign > 0)
        hx_list_insert_before(&disk->drives[segment->drive].sparse[quarters - 1], &segment->by_share);
    else
        hx_list_remove(&segment->by_share);
}

hx_arena *hx_segment_arena(const hx_disk *disk, const hx_segment *segment)
{
    return disk->drives[segment->drive].arena;
}

/* A segment's memory is kept for the next of about its size. Freed, a million of them would at some point have malloc
 * give their pages back all at once, under the lock. */
static size_t size_class(uint32_t slots)
{
    return (slots - 1) / HX_SLOTS_A_CLASS;
}

static size_t struct_bytes(uint32_t slots)
{
    return sizeof(hx_segment) + (size_class(slots) + 1) * HX_SLOTS_A_CLASS * sizeof(uint32_t);
}

static hx_segment *take_struct(hx_disk *disk, uint32_t slots)
{
    hx_link **spare = &disk->spare_segments[size_class(slots)];
    if (!*spare)
        return calloc(1, struct_bytes(slots));
    hx_segment *segment = HX_CONTAINER(*spare, hx_segment, link);
    *spare = segment->link.next;
    ASAN_UNPOISON_MEMORY_REGION(segment, struct_bytes(slots));
    return memset(segment, 0, struct_bytes(slots));
}

static void give_back_struct(hx_disk *disk, hx_segment *segment)
{
    hx_link **spare = &disk->spare_segments[size_class(segment->slots)];
    segment->link.next = *spare;
    *spare = &segment->link;
    ASAN_POISON_MEMORY_REGION(&segment->link + 1, struct_bytes(segment->slots) - sizeof segment->link);
}

hx_status hx_segment_create(hx_disk *disk, hx_namespace *space, uint32_t slots, uint32_t drive, uint64_t offset,
                            hx_segment **segment_out)
{
    size_t bytes = hx_segment_layout_of(&space->spec, slots).total_bytes;
    hx_segment *segment = take_struct(disk, slots);
    if (!segment) {
        hx_extents_give_back(&disk->drives[drive].arena->extents, offset, bytes);
        return HX_OUT_OF_MEMORY();
    }
    segment->space = hx_namespace_hold(space);
    segment->drive = (uint8_t)drive;
    segment->offset = offset;
    segment->slots = (uint16_t)slots;
    segment->pins = 1;
    account(disk, segment, 1);
    hx_list_insert_before(&disk->segments, &segment->link);
    disk->segment_count++;
    disk->segment_metadata_bytes += metadata_bytes(slots);
    space->tenant->segment_metadata_bytes += metadata_bytes(slots);
    disk->counters->used_bytes += bytes;
    *segment_out = segment;
    return HX_OK;
}

static void free_if_unused(hx_disk *disk, hx_segment *segment)
{
    if (segment->live || segment->pins)
        return;
    size_t bytes = hx_segment_layout_of(&segment->space->spec, segment->slots).total_bytes;
    disk->counters->used_bytes -= bytes;
    disk->segment_metadata_bytes -= metadata_bytes(segment->slots);
    segment->space->tenant->segment_metadata_bytes -= metadata_bytes(segment->slots);
    hx_drive_free_room(&disk->drives[segment->drive], segment->offset, bytes);
    HX_LIST_EACH (link, &disk->cursors) {
        hx_segment_cursor *cursor = HX_CONTAINER(link, hx_segment_cursor, link);
        cursor->last = cursor->last == &segment->link ? segment->link.prev : cursor->last;
    }
    hx_list_remove(&segment->link);
    disk->segment_count--;
    account(disk, segment, -1);
    hx_namespace_release(segment->space);
    give_back_struct(disk, segment);
}

void hx_segment_unpin(hx_disk *disk, hx_segment *segment)
{
    assert(segment->pins > 0);
    segment->pins--;
    if (segment == disk->purging && segment->pins <= 1 + segment->purge_pins)
        hx_wait_queue_wake_one(&disk->purge_unpinned);
    free_if_unused(disk, segment);
}

void hx_segment_set_slot(hx_disk *disk, hx_segment *segment, uint32_t slot, uint32_t block)
{
    assert(!segment->blocks[slot] != !block);
    account(disk, segment, -1);
    segment->blocks[slot] = block;
    segment->live ^= (uint64_t)1 << slot;
    account(disk, segment, 1);
    hx_counter_add_locked(&disk->counters->blocks, block ? 1 : UINT64_MAX);
}

void hx_segment_cursor_start(hx_disk *disk, hx_segment_cursor *cursor)
{
    cursor->last = &disk->segments;
    hx_list_insert_before(&disk->cursors, &cursor->link);
}

hx_segment *hx_segment_cursor_next(hx_disk *disk, hx_segment_cursor *cursor)
{
    if (cursor->last->next == &disk->segments)
        return NULL;
    cursor->last = cursor->last->next;
    return HX_CONTAINER(cursor->last, hx_segment, link);
}

void hx_segment_cursor_end(hx_segment_cursor *cursor)
{
    hx_list_remove(&cursor->link);
}

static void drop_blocks(hx_disk *disk, hx_segment *segment)
{
    segment->pins++;
    for (uint32_t slot = 0; slot < segment->slots; slot++)
        if (segment->blocks[slot])
            disk->owner.drop(disk->owner.context, segment->blocks[slot]);
    hx_segment_unpin(disk, segment);
}

void hx_segments_drop_unsynced(hx_disk *disk, uint32_t drive)
{
    hx_segment_cursor cursor;
    hx_segment_cursor_start(disk, &cursor);
    for (hx_segment *segment; (segment = hx_segment_cursor_next(disk, &cursor)); hx_lock_yield(disk->lock))
        if (segment->drive == drive && segment->syncs >= disk->drives[drive].syncs.flushed)
            drop_blocks(disk, segment);
    hx_segment_cursor_end(&cursor);
}

void hx_segments_destroy(hx_disk *disk)
{
    HX_LIST_EACH (link, &disk->segments) {
        hx_segment *segment = HX_CONTAINER(link, hx_segment, link);
        hx_namespace_release(segment->space);
        free(segment);
    }
    for (size_t i = 0; i < HX_COUNT(disk->spare_segments); i++) {
        for (hx_link *link = disk->spare_segments[i], *next; link; link = next) {
            next = link->next;
            free(HX_CONTAINER(link, hx_segment, link));
        }
    }
}

void hx_disk_charge_metadata(hx_disk *disk, int64_t bytes)
{
    disk->segment_metadata_bytes += (uint64_t)bytes;
}

/* ---- Writing */

static hx_scatter layer_of(const hx_segment *segment, const hx_segment_contents *contents,
                           const hx_segment_layout *layout, size_t slot, uint32_t layer)
{
    size_t layer_bytes = segment->space->layer_bytes;
    return contents->blocks
               ? hx_scatter_part(contents->blocks[slot], layer * layer_bytes, layer_bytes)
               : hx_scatter_of(contents->staging + layout->data + layer * layout->stripe_bytes + slot * layer_bytes,
                               layer_bytes);
}

static void write_header(const hx_segment *segment, const hx_segment_contents *contents,
                         const hx_segment_layout *layout)
{
    char *staging = contents->staging;
    const hx_namespace_spec *spec = &segment->space->spec;
    hx_segment_header *header = (hx_segment_header *)staging;
    *header = (hx_segment_header){HX_SEGMENT_MAGIC,  segment->id,          segment->space->digest,
                                  *contents->parent, segment->first_depth, segment->slots};
    if (contents->other_keys)
        header->magic[sizeof header->magic - 1] = HX_SEGMENT_OTHER_KEYS;
    memcpy(header->keys, contents->keys, segment->slots * sizeof(hx_key));
    uint64_t *checksums = (uint64_t *)(staging + layout->checksums);
    for (size_t slot = 0; slot < segment->slots; slot++)
        for (uint32_t layer = 0; layer < spec->layers; layer++)
            *checksums++ =
                hx_layer_checksum(&contents->keys[slot], layer, layer_of(segment, contents, layout, slot, layer));
    memcpy(staging + layout->tokens, contents->tokens, layout->header_end - layout->tokens);
    /* The padding must not carry an earlier segment's bytes. A segment that is written in place has none at its end. */
    memset(staging + layout->header_end, 0, layout->data - layout->header_end);
    if (!contents->blocks)
        memset(staging + layout->data_end, 0, layout->total_bytes - layout->data_end);
}

void hx_segment_encode(hx_disk *disk, hx_segment *segment, const hx_segment_contents *contents)
{
    hx_segment_layout layout = hx_segment_layout_of(&segment->space->spec, segment->slots);
    write_header(segment, contents, &layout);
    segment->header_checksum = hx_checksum(contents->staging, layout.header_end);
    hx_key_db_put(disk->key_db, (const hx_segment_header *)contents->staging, segment->header_checksum);
}

hx_status hx_segment_write(hx_disk *disk, hx_segment *segment, const hx_segment_contents *contents, hx_done *done,
                           void *context)
{
    const hx_namespace_spec *spec = &segment->space->spec;
    hx_segment_layout layout = hx_segment_layout_of(spec, segment->slots);
    size_t layer_bytes = hx_spec_layer_bytes(spec),
           count = contents->blocks ? (size_t)segment->slots * spec->layers : 0;
    size_t most = count + 1;
    for (size_t slot = 0; contents->blocks && slot < segment->slots; slot++)
        most += contents->blocks[slot].later_count;
    hx_piece *pieces = malloc(most * sizeof *pieces), *end = pieces;
    if (!pieces)
        return HX_OUT_OF_MEMORY();
    *end++ = (hx_piece){contents->staging, segment->offset, contents->blocks ? layout.data : layout.total_bytes};
    for (size_t i = 0, layer = 0; i < count; layer++)
        for (size_t slot = 0; slot < segment->slots && i < count; slot++, i++)
            end = hx_pieces_add(end, layer_of(segment, contents, &layout, slot, (uint32_t)layer),
                                segment->offset + layout.data + i * layer_bytes);
    hx_arena *drive = hx_segment_arena(disk, segment);
    drive->submit(drive, HX_WRITE, pieces, (size_t)(end - pieces), done, context);
    free(pieces);
    return HX_OK;
}

void hx_segment_complete(hx_disk *disk, hx_segment *segment)
{
    hx_drive_syncs *syncs = &disk->drives[segment->drive].syncs;
    segment->completed = true;
    segment->syncs = syncs->begun;
    syncs->needed = syncs->begun + 1;
}

bool hx_segment_is_synced(const hx_disk *disk, const hx_segment *segment)
{
    const hx_drive_syncs *syncs = &disk->drives[segment->drive].syncs;
    /* What was found at the start counts as synced only if its drive can sync. */
    return segment->syncs < syncs->durable && (segment->syncs != HX_FOUND_AT_START || !syncs->failed);
}
