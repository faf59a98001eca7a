#include "kvstore/index/block.h"

#include "kvstore/index/private.h"

static_assert(sizeof(hx_block) == 64, "nearly all of the index's memory is entries");

/* A block that only the disk has pays for one pointer. Its fastest copy holds the other two. */
static void set_places(hx_block *block, hx_block_copy *on_device, hx_block_copy *in_dram, struct hx_segment *segment)
{
    hx_block_copy *fastest = on_device ? on_device : in_dram;
    block->in_memory = fastest != NULL;
    block->place = hx_address_pack(fastest ? (void *)fastest : segment) >> HX_PLACE_SHIFT;
    if (fastest) {
        fastest->slower = on_device ? in_dram : NULL;
        fastest->segment = segment;
    }
}

void hx_block_set_copy(hx_block *block, hx_tier tier, hx_block_copy *copy)
{
    set_places(block, tier == HX_DEVICE ? copy : hx_block_in(block, HX_DEVICE),
               tier == HX_DRAM ? copy : hx_block_in(block, HX_DRAM), hx_block_segment(block));
}

void hx_block_set_segment(hx_block *block, struct hx_segment *segment)
{
    set_places(block, hx_block_in(block, HX_DEVICE), hx_block_in(block, HX_DRAM), segment);
}

hx_tier hx_block_tier(const hx_block *block)
{
    for (hx_tier tier = HX_DEVICE; tier < HX_DISK; tier++)
        if (hx_block_in(block, tier) && !hx_block_in(block, tier)->load)
            return tier;
    return hx_block_segment(block) ? HX_DISK : HX_TIERS;
}

const hx_namespace *hx_block_space(const hx_index *index, const hx_block *block)
{
    return block->in_memory ? ((hx_block_copy *)hx_block_place(block))->space : index->disk.space_of(block);
}

bool hx_block_wants_bytes(const hx_index *index, const hx_block *block)
{
    return hx_block_tier(block) == HX_DISK && index->disk.is_unreadable(index->disk.context, block);
}

bool hx_block_is_offline(const hx_index *index, const hx_block *block)
{
    return hx_block_tier(block) == HX_DISK && index->disk.is_offline(index->disk.context, block);
}
