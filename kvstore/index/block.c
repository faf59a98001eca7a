#include "kvstore/index/block.h"

#include "kvstore/index/private.h"

hx_tier hx_block_tier(const hx_block *block)
{
    for (hx_tier tier = HX_DEVICE; tier < HX_DISK; tier++)
        if (block->in[tier] && !block->in[tier]->load)
            return tier;
    return block->segment ? HX_DISK : HX_TIERS;
}

const hx_namespace *hx_block_space(const hx_index *index, const hx_block *block)
{
    return block->segment ? index->disk.space_of(block) : block->in[block->in[HX_DRAM] ? HX_DRAM : HX_DEVICE]->space;
}

bool hx_block_wants_bytes(const hx_index *index, const hx_block *block)
{
    return hx_block_tier(block) == HX_DISK && index->disk.is_unreadable(index->disk.context, block);
}

bool hx_block_is_offline(const hx_index *index, const hx_block *block)
{
    return hx_block_tier(block) == HX_DISK && index->disk.is_offline(index->disk.context, block);
}
