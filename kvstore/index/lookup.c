#include "kvstore/index/lookup.h"

#include "kvstore/index/block_table.h"
#include "kvstore/index/private.h"

hx_block *hx_chain_block(const hx_chain *chain, size_t depth)
{
    hx_index_expect(chain->index, &chain->prefix.keys[depth + 1], hx_chain_blocks(chain) - depth);
    /* A chain that outlived its namespace must not see the blocks of a new one with the same spec. */
    return chain->space->names ? hx_index_find(chain->index, &chain->prefix.keys[depth + 1]) : NULL;
}

hx_tier hx_chain_block_tier(const hx_chain *chain, size_t depth)
{
    const hx_block *block = chain->remote_only ? NULL : hx_chain_block(chain, depth);
    hx_tier tier = block ? hx_block_tier(block) : HX_TIERS;
    return tier == HX_DISK && hx_block_is_offline(chain->index, block) ? HX_TIERS : tier;
}

hx_match hx_chain_match(const hx_chain *chain)
{
    hx_match match = {.blocks = hx_chain_first_needed(chain)};
    for (; match.blocks < hx_chain_blocks(chain); match.blocks++) {
        hx_lock_yield(chain->index->lock);
        hx_tier tier = hx_chain_block_tier(chain, match.blocks);
        if (tier == HX_TIERS)
            break;
        match.blocks_at[tier]++;
    }
    return match;
}
