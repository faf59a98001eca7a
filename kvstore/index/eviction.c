#include "kvstore/index/eviction.h"

#include "kvstore/index/block_table.h"
#include "kvstore/index/private.h"

/* A block that is of use without its parent is never an orphan. */
static hx_policy_parent parent_of(const hx_namespace *space, const hx_block *block, const hx_block *parent,
                                  hx_tier tier)
{
    hx_policy_node *node = node_of(parent, tier);
    return (hx_policy_parent){node, block->depth == 0 || (!node && !hx_spec_needs_parent(&space->spec))};
}

void hx_eviction_admit(hx_index *index, const hx_namespace *space, hx_block *block, hx_tier tier)
{
    hx_policy_parent above = parent_of(space, block, hx_index_parent(index, block), tier);
    hx_policy_admit(policy_of(index, space->tenant, tier), node_of(block, tier), above, last_use(block, tier));
}

void hx_eviction_remove(hx_index *index, const hx_namespace *space, hx_block *block, hx_tier tier)
{
    hx_policy_remove(policy_of(index, space->tenant, tier), node_of(block, tier),
                     node_of(hx_index_parent(index, block), tier));
}

void hx_eviction_touch(hx_index *index, const hx_namespace *space, hx_block *block, hx_block *parent, hx_use use)
{
    for (hx_tier tier = HX_DEVICE; tier < HX_TIERS; tier++)
        if (node_of(block, tier))
            hx_policy_touch(policy_of(index, space->tenant, tier), node_of(block, tier),
                            parent_of(space, block, parent, tier), use);
}

float hx_eviction_reuse_chance(hx_index *index, const hx_block *block)
{
    /* Of blocks that are alike, a context's earlier ones come first, since the later are of no use without them. */
    float earliness = 1 - 0.01F * (float)block->depth / (float)(block->depth + 1024);
    return hx_history_odds(index->history)->chance[last_use(block, HX_TIERS).kind] * earliness;
}
