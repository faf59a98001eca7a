#include "kvstore/segment/segment.h"

#include "kvstore/events/block_tree.h"
#include "kvstore/index/block_table.h"
#include "kvstore/index/eviction.h"
#include "kvstore/namespaces.h"
#include "kvstore/schema/tenant.h"
#include "kvstore/segment/catalog.h"
#include "kvstore/segment/disk.h"
#include "kvstore/segment/format.h"

#include <assert.h>
#include <stdlib.h>

/* Worst cases on disk: the catalog holds a record up to three times over while it is rewritten, and RocksDB an entry
 * while it compacts. */
enum { SEGMENT_METADATA_BYTES = 1024, SLOT_METADATA_BYTES = 96, NAME_METADATA_BYTES = 1664 };

static uint64_t metadata_bytes(uint32_t slots)
{
    return SEGMENT_METADATA_BYTES + (uint64_t)slots * SLOT_METADATA_BYTES;
}

bool hx_segment_metadata_fits(const hx_store *store, uint32_t slots)
{
    return store->name_count * NAME_METADATA_BYTES + store->disk->segment_metadata_bytes + metadata_bytes(slots) <=
           store->disk->metadata_budget_bytes;
}

uint64_t hx_pins_that_fit(const hx_store *store)
{
    return store->disk->metadata_budget_bytes / 2 / SLOT_METADATA_BYTES;
}

uint64_t hx_names_that_fit(const hx_store *store)
{
    return store->disk ? store->disk->metadata_budget_bytes / 2 / NAME_METADATA_BYTES : UINT64_MAX;
}

/* Keeps the segment on the list for its share of live slots, and the sums true. `sign` is -1 before a change and 1
 * after.
 */
static void account(hx_store *store, hx_segment *segment, int sign)
{
    assert(segment->slots > 0);
    uint32_t live = (uint32_t)__builtin_popcountll(segment->live);
    uint64_t block_bytes = hx_spec_block_bytes(&segment->space->spec);
    /* A segment with no block is still being written, or about to go: it is not for compaction. */
    size_t list = live ? hx_div_up((uint64_t)HX_SEGMENT_LISTS * live, segment->slots) - 1 : HX_SEGMENT_LISTS - 1;
    store->counters.disk_live_bytes += (uint64_t)sign * live * block_bytes;
    segment->space->tenant->in[HX_DISK].used_bytes += (uint64_t)sign * (live ? live : segment->slots) * block_bytes;
    store->disk->dead_bytes += live ? (uint64_t)sign * (segment->slots - live) * block_bytes : 0;
    if (sign > 0)
        hx_list_insert_before(&store->disk->segments[list], &segment->link);
    else
        hx_list_remove(&segment->link);
}

hx_arena *hx_segment_arena(const hx_store *store, const hx_segment *segment)
{
    return store->disk->drives[segment->drive].arena;
}

hx_status hx_segment_create(hx_store *store, hx_namespace *space, uint32_t slots, uint32_t drive, uint64_t offset,
                            hx_segment **segment_out)
{
    hx_disk *disk = store->disk;
    size_t bytes = hx_segment_layout_of(&space->spec, slots).total_bytes;
    hx_segment *segment = calloc(1, sizeof *segment + slots * sizeof(hx_block *));
    if (!segment) {
        hx_extents_give_back(&disk->drives[drive].arena->extents, offset, bytes);
        return HX_OUT_OF_MEMORY();
    }
    segment->space = hx_namespace_hold(space);
    segment->drive = (uint8_t)drive;
    segment->offset = offset;
    segment->slots = (uint16_t)slots;
    segment->pins = 1;
    account(store, segment, 1);
    disk->segment_count++;
    disk->segment_metadata_bytes += metadata_bytes(slots);
    space->tenant->segment_metadata_bytes += metadata_bytes(slots);
    store->counters.tiers[HX_DISK].used_bytes += bytes;
    *segment_out = segment;
    return HX_OK;
}

static void free_if_unused(hx_store *store, hx_segment *segment)
{
    if (segment->live || segment->pins)
        return;
    size_t bytes = hx_segment_layout_of(&segment->space->spec, segment->slots).total_bytes;
    store->counters.tiers[HX_DISK].used_bytes -= bytes;
    store->disk->segment_metadata_bytes -= metadata_bytes(segment->slots);
    segment->space->tenant->segment_metadata_bytes -= metadata_bytes(segment->slots);
    hx_extents_give_back(&hx_segment_arena(store, segment)->extents, segment->offset, bytes);
    store->disk->segment_count--;
    account(store, segment, -1);
    hx_namespace_release(segment->space);
    free(segment);
}

void hx_segment_unpin(hx_store *store, hx_segment *segment)
{
    assert(segment->pins > 0);
    segment->pins--;
    free_if_unused(store, segment);
}

/* `block` may be NULL. */
static void set_slot(hx_store *store, hx_segment *segment, uint32_t slot, hx_block *block)
{
    assert(!segment->blocks[slot] != !block);
    account(store, segment, -1);
    segment->blocks[slot] = block;
    segment->live ^= (uint64_t)1 << slot;
    account(store, segment, 1);
    store->counters.tiers[HX_DISK].blocks += block ? 1 : UINT64_MAX;
}

void hx_segment_attach(hx_store *store, hx_segment *segment, uint32_t slot, hx_block *block)
{
    bool known = block->segment || block->dirty;
    if (block->segment) {
        assert(block->segment->pins > 0);
        set_slot(store, block->segment, block->slot, NULL);
    }
    block->segment = segment;
    block->slot = (uint8_t)slot;
    set_slot(store, segment, slot, block);
    hx_observers_note(segment->space, block);
    if (!known)
        hx_eviction_admit(store, segment->space, block, HX_DISK);
}

void hx_segment_detach(hx_store *store, hx_block *block)
{
    hx_segment *segment = block->segment;
    if (!block->dirty) /* or a new copy is on its way */
        hx_eviction_remove(store, segment->space, block, HX_DISK);
    set_slot(store, segment, block->slot, NULL);
    block->segment = NULL;
    hx_index_prune(store, segment->space, block);
    hx_catalog_segment(store, segment);
    free_if_unused(store, segment);
}

/* Of the segments written since that many syncs. */
static void drop_segments(hx_store *store, uint32_t syncs)
{
    for (size_t i = 0; i < HX_SEGMENT_LISTS; i++) {
        HX_LIST_EACH (link, &store->disk->segments[i]) {
            hx_segment *segment = HX_CONTAINER(link, hx_segment, link);
            segment->pins++;
            for (uint32_t slot = 0; segment->syncs >= syncs && slot < segment->slots; slot++)
                if (segment->blocks[slot])
                    hx_segment_detach(store, segment->blocks[slot]);
            hx_segment_unpin(store, segment);
        }
    }
}

void hx_segments_drop_unsynced(hx_store *store)
{
    drop_segments(store, store->disk->syncs);
}

void hx_segments_destroy(hx_store *store)
{
    drop_segments(store, 0);
}

bool hx_block_is_unverified(const hx_block *block)
{
    return block->segment && block->segment->unverified >> block->slot & 1;
}

bool hx_block_is_durable(const hx_store *store, const hx_block *block)
{
    const hx_segment *segment = block->segment;
    /* What was found at the start counts as synced only if its drive can sync. */
    return segment && segment->syncs < store->disk->syncs && !hx_block_is_unverified(block) &&
           (segment->syncs || !store->disk->drives[segment->drive].sync_failed);
}
