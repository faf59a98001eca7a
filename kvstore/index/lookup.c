#include "kvstore/index/lookup.h"

#include "kvstore/index/block_table.h"
#include "kvstore/index/private.h"

/* Callers walk along a chain, and look back at a parent on the way. */
void hx_chain_expect(const hx_chain *chain, size_t depth)
{
    if (depth < chain->expected_end && chain->expected_end - depth <= 2 * (size_t)HX_EXPECTED_KEYS)
        return;
    size_t first = hx_round_down(depth, HX_EXPECTED_KEYS);
    size_t end = HX_MIN(first + HX_EXPECTED_KEYS, hx_chain_blocks(chain));
    ((hx_chain *)chain)->expected_end = end; /* it is the store's, under the lock */
    if (first < end)
        hx_index_expect(chain->index, &chain->prefix.keys[first + 1], end - first);
}

hx_block *hx_chain_block(const hx_chain *chain, size_t depth)
{
    hx_chain_expect(chain, depth);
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
