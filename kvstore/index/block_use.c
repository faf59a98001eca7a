#include "kvstore/index/block_use.h"

#include "kvstore/index/block_table.h"
#include "kvstore/index/eviction.h"
#include "kvstore/index/private.h"

/* The ticks of unused blocks only order them. Those that a start finds count up from 0, and arrivals down from here,
 * with room for a segment's slots between them. */
#define FIRST_ARRIVAL_TICK ((uint64_t)1 << 38)
#define MAX_ARRIVALS ((uint64_t)1 << 31)
enum { TICKS_AN_ARRIVAL = 64 };

unsigned hx_block_children(const hx_block *block)
{
    unsigned children = 0;
    for (hx_tier tier = HX_DEVICE; tier < HX_TIERS; tier++)
        if (node_of(block, tier))
            children = HX_MAX(children, (unsigned)node_of(block, tier)->children);
    return children;
}

hx_block_age hx_block_age_of(const hx_index *index, const hx_block *block)
{
    hx_use use = last_use(block, HX_TIERS);
    return (hx_block_age){use.tick ? hx_history_now(index->history) - use.tick : 0, use.kind};
}

hx_block_worth hx_block_worth_of(const hx_index *index, const hx_block *block)
{
    hx_tier tier = HX_DISK; /* whose order of unused blocks no read disturbs */
    while (tier > HX_DEVICE && !node_of(block, tier))
        tier--;
    const hx_policy_node *node = node_of(block, tier);
    /* So that a segment's blocks stay together, and in order. */
    uint64_t slot = node->kind == HX_KIND_UNKNOWN && hx_block_segment(block) ? block->slot : 0;
    return (hx_block_worth){(uint64_t)node->tick + TICKS_AN_ARRIVAL - slot,
                            (float)hx_policy_merit(policy_of(index, hx_block_space(index, block)->tenant, tier), node)};
}

void hx_block_restore_age(hx_index *index, hx_block *block, hx_block_age age, uint64_t arrival)
{
    if (last_use(block, HX_TIERS).tick)
        return;
    uint64_t now = hx_history_now(index->history);
    hx_use use = {FIRST_ARRIVAL_TICK - arrival % MAX_ARRIVALS * TICKS_AN_ARRIVAL, .kind = HX_KIND_UNKNOWN};
    if (age.kind < HX_KIND_UNKNOWN && age.requests < now)
        use = (hx_use){now - age.requests, .kind = age.kind};
    hx_eviction_touch(index, hx_block_space(index, block), block, hx_index_parent(index, block), use);
}
