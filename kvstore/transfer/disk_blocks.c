#include "kvstore/transfer/disk_blocks.h"

#include "kvstore/index/allocator.h"
#include "kvstore/index/block_copy.h"
#include "kvstore/index/block_table.h"
#include "kvstore/index/context_pins.h"
#include "kvstore/index/eviction.h"
#include "kvstore/index/index.h"
#include "kvstore/index/observer.h"
#include "kvstore/index/upkeep.h"
#include "kvstore/segment/catalog.h"
#include "kvstore/segment/disk.h"
#include "kvstore/segment/drive_health.h"
#include "kvstore/transfer/private.h"

#include <assert.h>

hx_block *hx_block_in_slot(const hx_transfers *transfers, const hx_segment *segment, uint32_t slot)
{
    return hx_index_block(transfers->index, segment->blocks[slot]);
}

void hx_block_attach_slot(hx_transfers *transfers, hx_segment *segment, uint32_t slot, hx_block *block)
{
    bool known = hx_block_segment(block) || block->dirty;
    if (hx_block_segment(block)) {
        assert(hx_block_segment(block)->pins > 0);
        hx_segment_set_slot(transfers->disk, hx_block_segment(block), block->slot, 0);
    }
    hx_block_set_segment(block, segment);
    block->slot = (uint8_t)slot;
    hx_segment_set_slot(transfers->disk, segment, slot, hx_index_number(transfers->index, block));
    hx_observers_note(segment->space, block);
    if (!known)
        hx_eviction_admit(transfers->index, segment->space, block, HX_DISK);
}

void hx_block_detach_slot(hx_transfers *transfers, hx_block *block)
{
    hx_segment *segment = hx_block_segment(block);
    segment->pins++;
    if (!block->dirty) /* or a new copy is on its way */
        hx_eviction_remove(transfers->index, segment->space, block, HX_DISK);
    hx_segment_set_slot(transfers->disk, segment, block->slot, 0);
    hx_block_set_segment(block, NULL);
    hx_index_prune(transfers->index, segment->space, block);
    hx_catalog_segment(transfers->disk, segment);
    hx_segment_unpin(transfers->disk, segment);
}

bool hx_block_is_unverified(const hx_block *block)
{
    return hx_block_segment(block) && hx_block_segment(block)->unverified >> block->slot & 1;
}

bool hx_block_is_durable(const hx_transfers *transfers, const hx_block *block)
{
    return hx_block_segment(block) && !hx_block_is_unverified(block) &&
           hx_segment_is_synced(transfers->disk, hx_block_segment(block));
}

void hx_block_mark_unreadable(hx_block *block)
{
    hx_block_segment(block)->unreadable |= (uint64_t)1 << block->slot;
    hx_block_segment(block)->unverified |= (uint64_t)1 << block->slot;
    hx_observers_note(hx_block_segment(block)->space, block);
}

bool hx_block_is_unreadable(const hx_transfers *transfers, const hx_block *block)
{
    const hx_segment *segment = hx_block_segment(block);
    return segment &&
           (segment->unreadable >> block->slot & 1 || hx_drive_reads_stalled(transfers->disk, segment->drive));
}

/* ---- The index's view of the disk */

static const hx_namespace *space_of(const hx_block *block)
{
    return hx_block_segment(block)->space;
}

static bool is_pinned(const hx_block *block)
{
    return hx_block_segment(block)->pins > 0;
}

static bool is_unreadable(void *transfers, const hx_block *block)
{
    return hx_block_is_unreadable(transfers, block);
}

static bool is_offline(void *context, const hx_block *block)
{
    const hx_transfers *transfers = context;
    return transfers->disk_counters->quarantined_drives && hx_block_is_unreadable(transfers, block) &&
           hx_drive_is_quarantined(transfers->disk, hx_block_segment(block)->drive);
}

static void drop_block(void *transfers, hx_block *block)
{
    hx_block_detach_slot(transfers, block);
}

static bool is_behind(void *context)
{
    const hx_transfers *transfers = context;
    return hx_catalog_is_behind(transfers->disk);
}

static uint64_t drive_states(void *context)
{
    const hx_transfers *transfers = context;
    return hx_disk_drive_states(transfers->disk);
}

/* ---- The disk's calls about its slots */

static void expect(void *context, uint64_t blocks)
{
    const hx_transfers *transfers = context;
    hx_index_reserve(transfers->index, blocks);
}

/* A start outruns the index's own thread, and would then wait under the lock for the huge page that it is zeroing. */
static void prepare(void *context)
{
    const hx_transfers *transfers = context;
    while (hx_block_table_back(transfers->index))
        continue;
}

static const hx_key *parent_of_slot(const hx_segment_header *header, uint32_t slot)
{
    return slot ? &header->keys[slot - 1] : &header->parent;
}

static void offer_tokens(void *context, const hx_segment *segment, const hx_segment_header *header)
{
    const hx_transfers *transfers = context;
    const hx_namespace_spec *spec = &segment->space->spec;
    hx_segment_layout layout = hx_segment_layout_of(spec, segment->slots);
    for (uint32_t slot = 0; slot < segment->slots; slot++) {
        if (segment->blocks[slot] && hx_segment_key_is_of_tokens(spec, &layout, header, slot))
            hx_observers_add(segment->space, hx_block_in_slot(transfers, segment, slot), parent_of_slot(header, slot),
                             hx_segment_tokens(spec, &layout, header, slot));
        hx_lock_yield(transfers->lock);
    }
}

static bool lacks_parent(void *context, const hx_segment *segment, const hx_segment_header *header)
{
    const hx_transfers *transfers = context;
    uint32_t slot = segment->unloaded ? (uint32_t)__builtin_ctzll(segment->unloaded) : 0;
    return segment->first_depth + slot > 0 && !hx_spec_is_sparse(&segment->space->spec) &&
           !hx_index_find(transfers->index, parent_of_slot(header, slot));
}

/* The block has come another way too. Of two copies that the start found, the older was on its way out. One that was
 * written since may stand in for the found one, which may be durable, only once it is synced. */
static void restore_again(hx_transfers *transfers, hx_segment *segment, uint32_t slot, hx_block *block,
                          uint64_t last_found_id)
{
    hx_segment *other = hx_block_segment(block);
    if (other && other->id >= segment->id &&
        (other->id <= last_found_id || hx_segment_is_synced(transfers->disk, other)))
        return;
    if (other)
        other->pins++;
    hx_block_attach_slot(transfers, segment, slot, block);
    if (block->in_memory) /* so nobody will read this copy, and a durable put must write its own */
        hx_block_mark_unreadable(block);
    if (other) {
        hx_catalog_segment(transfers->disk, other);
        hx_segment_unpin(transfers->disk, other);
    }
}

static hx_status restore(void *context, hx_segment *segment, const hx_segment_header *header, uint64_t last_found_id)
{
    hx_transfers *transfers = context;
    hx_index_expect(transfers->index, header->keys, segment->slots);
    for (; segment->unloaded; segment->unloaded &= segment->unloaded - 1) {
        uint32_t slot = (uint32_t)__builtin_ctzll(segment->unloaded);
        const hx_key *key = &header->keys[slot];
        hx_block *block = hx_index_find(transfers->index, key);
        if (block) {
            restore_again(transfers, segment, slot, block, last_found_id);
            continue;
        }
        hx_status status = hx_index_add(transfers->index, segment->space, key, parent_of_slot(header, slot),
                                        header->first_depth + slot, &block);
        if (status == HX_OK)
            hx_block_attach_slot(transfers, segment, slot, block);
        else if (hx_pinned_tiers(transfers->index, key))
            return status;
    }
    return HX_OK;
}

static void move_slot(void *context, uint32_t block, hx_segment *to, uint32_t slot)
{
    hx_transfers *transfers = context;
    hx_block_attach_slot(transfers, to, slot, hx_index_block(transfers->index, block));
}

static void drop_slot(void *context, uint32_t block)
{
    hx_transfers *transfers = context;
    hx_block_detach_slot(transfers, hx_index_block(transfers->index, block));
}

static void mark_slot_unreadable(void *context, uint32_t block)
{
    const hx_transfers *transfers = context;
    hx_block_mark_unreadable(hx_index_block(transfers->index, block));
}

void hx_disk_blocks_connect(hx_transfers *transfers, hx_disk_owner *owner)
{
    owner->expect = expect;
    owner->prepare = prepare;
    owner->lacks_parent = lacks_parent;
    owner->restore = restore;
    owner->offer_tokens = offer_tokens;
    owner->move = move_slot;
    owner->drop = drop_slot;
    owner->mark_unreadable = mark_slot_unreadable;
    hx_disk_set_owner(transfers->disk, owner);
    hx_disk_view view = {.room_bytes = transfers->sizes.drive_count * transfers->sizes.drive_bytes,
                         .metadata_bytes = transfers->sizes.metadata_bytes,
                         .max_pinned_blocks = hx_pins_that_fit(transfers->disk),
                         .context = transfers,
                         .space_of = space_of,
                         .is_pinned = is_pinned,
                         .is_unreadable = is_unreadable,
                         .is_offline = is_offline,
                         .mark_unreadable = hx_block_mark_unreadable,
                         .drop = drop_block,
                         .is_behind = is_behind,
                         .epoch = drive_states};
    hx_index_set_disk(transfers->index, &view);
}
