#include "kvstore/index/block_copy.h"

#include "kvstore/index/block_table.h"
#include "kvstore/index/eviction.h"
#include "kvstore/index/observer.h"
#include "kvstore/index/private.h"
#include "kvstore/index/reservation.h"
#include "kvstore/index/slab.h"

#include <assert.h>

enum { READERS_SHARE = 4 };

void hx_block_copies_init(hx_index *index)
{
    for (hx_tier tier = 0; tier < HX_COUNT(index->copies); tier++)
        index->copies[tier].item_bytes = sizeof(hx_block_copy) + part_count(index, tier) * sizeof(uint64_t);
}

static hx_range part_heads(const hx_index *index, const hx_namespace_spec *spec, uint32_t part)
{
    return hx_split(spec->kv_heads, part_count(index, HX_DEVICE), part);
}

static hx_arena *part_arena(const hx_index *index, const hx_block_copy *copy, uint32_t part)
{
    return index->devices[copy->first_device + part];
}

size_t hx_block_copy_dram_bytes(const hx_block_copy *copy)
{
    return hx_round_up(copy->layers * copy->space->layer_bytes, HX_DRAM_UNIT_BYTES);
}

size_t hx_block_copy_part_bytes(const hx_index *index, const hx_block_copy *copy, uint32_t part)
{
    const hx_namespace_spec *spec = &copy->space->spec;
    size_t bytes = hx_spec_head_bytes(spec) * part_heads(index, spec, part).count * copy->layers;
    return hx_round_up(bytes, part_arena(index, copy, part)->extents.alignment);
}

char *hx_block_copy_device_address(const hx_index *index, const hx_block_copy *copy, uint32_t part)
{
    return part_arena(index, copy, part)->memory + copy->parts[part];
}

hx_scatter hx_block_copy_bytes(const hx_block_copy *copy)
{
    return hx_dram_place_bytes(copy->dram, copy->layers * copy->space->layer_bytes);
}

hx_scatter hx_block_copy_layers(const hx_block_copy *copy, hx_range layers)
{
    size_t layer_bytes = copy->space->layer_bytes;
    return hx_scatter_part(hx_block_copy_bytes(copy), layers.first * layer_bytes, layers.count * layer_bytes);
}

bool hx_block_copy_suits_disk(const hx_block_copy *copy)
{
    return copy->tier == HX_DRAM && copy->space->layer_bytes % HX_DISK_ALIGNMENT == 0 &&
           hx_dram_place_is_paged(copy->dram);
}

/* The buffer that stands in for a DRAM tier that is off is not reported as one. */
static bool is_cache(const hx_index *index, hx_tier tier)
{
    return tier == HX_DEVICE || index->options->dram_bytes;
}

void hx_block_copy_count_use(hx_index *index, const hx_block_copy *copy, uint64_t bytes)
{
    if (!is_cache(index, copy->tier))
        return;
    hx_counter_add_locked(&index->counters->tiers[copy->tier].used_bytes, bytes);
    hx_counter_add_locked(&usage_of(copy)->used_bytes, bytes);
}

void hx_block_copy_destroy(hx_index *index, hx_block_copy *copy, uint32_t parts)
{
    if (copy->dram.bytes && !copy->leaked) {
        hx_block_copy_count_use(index, copy, -(uint64_t)hx_block_copy_dram_bytes(copy));
        hx_dram_give_back(index->dram, copy->dram, hx_block_copy_dram_bytes(copy));
    }
    for (uint32_t part = 0; part < parts && !copy->leaked; part++) {
        size_t bytes = hx_block_copy_part_bytes(index, copy, part);
        hx_block_copy_count_use(index, copy, -(uint64_t)bytes);
        if (bytes)
            hx_device_give_back(index, copy->space->tenant, copy->first_device + part, copy->parts[part], bytes);
    }
    hx_namespace_release(copy->space);
    hx_slab_give_back(&index->copies[copy->tier], copy);
}

bool hx_background_may_pin(const hx_index *index, uint64_t held_bytes, uint64_t bytes)
{
    uint64_t alloc = hx_dram_or_buffer_bytes(index->options) - index->counters->tiers[HX_DRAM].pinned_bytes;
    return held_bytes + bytes <= alloc - alloc / READERS_SHARE;
}

/* `sign` is 1 or -1. */
static void count_pin(hx_index *index, const hx_block_copy *copy, int sign)
{
    uint64_t bytes = copy->tier == HX_DRAM ? (uint64_t)sign * hx_block_copy_dram_bytes(copy) : 0;
    hx_counter_add_locked(&index->counters->pinned_blocks, (uint64_t)sign);
    index->pinned_dram_bytes += bytes;
    usage_of(copy)->held_bytes += bytes;
}

bool hx_block_copy_may_pin(const hx_index *index, const hx_block_copy *copy)
{
    return copy->pins || copy->tier != HX_DRAM || !index->reserved_dram_bytes ||
           hx_dram_may_hold(index, copy->space->tenant, (hx_hold){.pinned_bytes = hx_block_copy_dram_bytes(copy)});
}

void hx_block_copy_pin(hx_index *index, hx_block_copy *copy)
{
    if (copy->pins++ == 0)
        count_pin(index, copy, 1);
}

void hx_block_copy_unpin(hx_index *index, hx_block_copy *copy)
{
    assert(copy->pins > 0);
    if (--copy->pins > 0)
        return;
    hx_tier tier = copy->tier;
    count_pin(index, copy, -1);
    if (!copy->block) {
        usage_of(copy)->private_copies--;
        hx_block_copy_destroy(index, copy, part_count(index, copy->tier));
    } else if (!is_cache(index, copy->tier)) {
        hx_block_copy_detach(index, copy);
    }
    note_room(index, tier);
}

void hx_index_prune(hx_index *index, hx_namespace *space, hx_block *block)
{
    if (hx_block_in(block, HX_DEVICE) || hx_block_in(block, HX_DRAM) || hx_block_segment(block)) {
        hx_observers_note(space, block);
        return;
    }
    hx_observers_forget(space, block);
    if (block->dirty)
        hx_eviction_remove(index, space, block, HX_DISK);
    hx_block_table_remove(index, space, block);
}

void hx_block_copy_attach(hx_index *index, hx_block_copy *copy, hx_block *block)
{
    assert(copy->pins && !copy->block && !hx_block_in(block, copy->tier));
    copy->block = block;
    hx_block_set_copy(block, copy->tier, copy);
    usage_of(copy)->private_copies--;
    hx_counter_add_locked(&index->counters->tiers[copy->tier].blocks, 1);
    hx_eviction_admit(index, copy->space, block, copy->tier);
    hx_observers_note(copy->space, block);
}

void hx_block_copy_detach(hx_index *index, hx_block_copy *copy)
{
    hx_block *block = copy->block;
    hx_eviction_remove(index, copy->space, block, copy->tier);
    hx_counter_add_locked(&index->counters->tiers[copy->tier].blocks, -1);
    hx_block_set_copy(block, copy->tier, NULL);
    copy->block = NULL;
    hx_index_prune(index, copy->space, block);
    if (copy->pins)
        usage_of(copy)->private_copies++;
    else
        hx_block_copy_destroy(index, copy, part_count(index, copy->tier));
}

size_t hx_block_copy_pieces(const hx_index *index, uint32_t device, const hx_layer_copy *items, size_t count,
                            hx_piece *pieces)
{
    hx_piece *end = pieces;
    for (const hx_layer_copy *item = items; item < items + count; item++) {
        const hx_block_copy *copy = item->copy;
        uint32_t part = device - copy->first_device;
        if (copy->tier != HX_DEVICE || part >= part_count(index, HX_DEVICE))
            continue;
        hx_range heads = part_heads(index, &copy->space->spec, part);
        size_t head_bytes = hx_spec_head_bytes(&copy->space->spec), bytes = heads.count * head_bytes;
        end = hx_pieces_add(end, hx_scatter_part(item->host, heads.first * head_bytes, bytes),
                            copy->parts[part] + item->layer * bytes);
    }
    return (size_t)(end - pieces);
}

void hx_index_delete(hx_index *index, hx_block *block)
{
    /* The last of these frees the block. */
    hx_block_copy *on_device = hx_block_in(block, HX_DEVICE), *in_dram = hx_block_in(block, HX_DRAM);
    if (hx_block_segment(block))
        index->disk.drop(index->disk.context, block);
    if (on_device)
        hx_block_copy_detach(index, on_device);
    if (in_dram)
        hx_block_copy_detach(index, in_dram);
}
