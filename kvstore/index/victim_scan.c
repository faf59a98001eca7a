#include "kvstore/index/victim_scan.h"

#include "kvstore/index/block_copy.h"
#include "kvstore/index/block_table.h"
#include "kvstore/index/index.h"
#include "kvstore/index/lookup.h"
#include "kvstore/index/private.h"
#include "kvstore/index/request_tracker.h"

#include <assert.h>

/* Nothing tells the policy when a pin ends, so each scan looks again at a few of the leaves that were set aside. */
enum { MEMORY_REVIEWS = 4, DISK_REVIEWS = 64 };
/* Below this part of its share a tenant may take from anybody, as when only holes are in its way. */
#define NEEDY_LOAD 0.5

static hx_block *block_of(hx_policy_node *node, hx_tier tier)
{
    return tier == HX_DISK ? HX_CONTAINER(node, hx_block, on_disk) : HX_CONTAINER(node, hx_block_copy, node)->block;
}

typedef enum obstacle { NONE, IN_PROGRESS, NEEDED, PINNED, NAMED } obstacle;

static bool is_pinned(const hx_index *index, const hx_block *block, hx_tier tier)
{
    return tier == HX_DISK ? hx_block_segment(block) && index->disk.is_pinned(block)
                           : hx_block_in(block, tier)->pins > 0;
}

static bool may_evict_ancestor(const hx_victim_scan *scan, const hx_block *block)
{
    if (scan->reclaims)
        return !(block->named >> scan->tier & 1);
    return scan->may_evict_ancestors && !(block->named >> scan->tier & 1) &&
           (hx_block_segment(block) || hx_block_in(block, HX_DEVICE));
}

static obstacle obstacle_to(const hx_victim_scan *scan, hx_policy_node *leaf)
{
    const hx_block *block = block_of(leaf, scan->tier);
    uint64_t tick = hx_policy_last_use(leaf).tick;
    if (block->named >> scan->tier & 1)
        return NAMED;
    if (is_pinned(scan->index, block, scan->tier))
        return PINNED;
    if (scan->tier == HX_DISK && !hx_block_segment(block))
        return NEEDED;
    if (leaf->orphan && may_evict_ancestor(scan, block))
        return NONE;
    /* Where the tier has a gap in the context, its earlier blocks are known by having been used together. */
    bool is_ancestor = tick && tick == scan->parent_tick && block->depth < scan->parent_depth;
    if ((scan->parent && hx_block_has_key(block, scan->parent)) || (is_ancestor && !may_evict_ancestor(scan, block)))
        return NEEDED;
    return hx_tracker_protects(scan->index, tick, scan->tier) ? IN_PROGRESS : NONE;
}

/* Sets the leaf aside, behind the others, unless it may go. */
static bool pass_over(hx_victim_scan *scan, hx_policy_node *leaf)
{
    obstacle why = obstacle_to(scan, leaf);
    if (why == NONE)
        return false;
    scan->pinned += why == PINNED;
    if (why == NEEDED)
        scan->oldest_needed_tick = HX_MIN(scan->oldest_needed_tick, hx_policy_last_use(leaf).tick);
    hx_policy_set_aside(scan->policy, leaf);
    return true;
}

static void review(hx_victim_scan *scan, size_t most)
{
    hx_policy *policy = scan->policy;
    for (size_t count = HX_MIN(most, policy->aside_count); count > 0; count--) {
        hx_policy_node *leaf = hx_policy_next_aside(policy, NULL);
        if (!pass_over(scan, leaf))
            hx_policy_bring_back(policy, leaf);
    }
}

static hx_block *first_choice(hx_victim_scan *scan)
{
    hx_policy_node *leaf;
    while ((leaf = hx_policy_victim(scan->policy)) && pass_over(scan, leaf))
        continue;
    return leaf ? block_of(leaf, scan->tier) : NULL;
}

/* The nearest block on the way up from a leaf that another tier holds. Those below it become orphans, which go first
 * once they are free: so a context that is larger than the tier passes through without flushing its own start. */
static hx_block *cut_above(hx_victim_scan *scan, hx_policy_node *leaf)
{
    hx_index *index = scan->index;
    hx_tier tier = scan->tier;
    hx_block *below = block_of(leaf, tier), *cut = below;
    while (is_pinned(index, cut, tier) || !may_evict_ancestor(scan, cut)) {
        scan->pinned += is_pinned(index, cut, tier);
        if (node_of(cut, tier)->orphan || !node_of(cut = hx_index_parent(index, cut), tier))
            return NULL;
    }
    for (hx_block *above; below != cut; below = above) {
        above = hx_index_parent(index, below);
        hx_policy_disown(scan->policy, node_of(below, tier), node_of(above, tier));
    }
    return cut;
}

/* Every leaf has been set aside. A request that must give way does so from then on, which keeps this search rare. */
static hx_block *last_resort(hx_victim_scan *scan)
{
    hx_policy *policy = scan->policy;
    hx_block *victim = NULL;
    for (hx_policy_node *leaf = NULL;
         (scan->may_evict_ancestors || scan->reclaims) && !victim && (leaf = hx_policy_next_aside(policy, leaf));)
        victim = cut_above(scan, leaf);
    for (hx_policy_node *leaf = NULL; !victim && (leaf = hx_policy_next_aside(policy, leaf));)
        if (obstacle_to(scan, leaf) == IN_PROGRESS)
            victim = block_of(leaf, scan->tier);
    if (victim)
        hx_tracker_unprotect(scan->index, last_use(victim, HX_TIERS).tick, scan->tier);
    return victim;
}

hx_victim_scan hx_scan_start(hx_index *index, hx_tenant *asker, hx_tier tier, const hx_key *parent,
                             bool may_evict_ancestors)
{
    return (hx_victim_scan){.index = index,
                            .asker = asker,
                            .tier = tier,
                            .parent = parent,
                            .may_evict_ancestors = may_evict_ancestors,
                            .oldest_needed_tick = UINT64_MAX};
}

/* Not in hx_scan_start, since most scans find room without evicting. */
static void begin(hx_victim_scan *scan)
{
    const hx_block *parent = scan->parent ? hx_index_find(scan->index, scan->parent) : NULL;
    scan->parent_tick = last_use(parent, HX_TIERS).tick;
    scan->parent_depth = parent ? parent->depth : 0;
}

static hx_block *next_of(hx_victim_scan *scan, hx_tenant *tenant)
{
    hx_tenant_usage *usage = &tenant->in[scan->tier];
    hx_policy *policy = policy_of(scan->index, tenant, scan->tier);
    assert(policy);
    if (!scan->policy)
        begin(scan);
    if (scan->policy != policy) {
        scan->policy = policy;
        review(scan, scan->tier == HX_DISK ? DISK_REVIEWS : MEMORY_REVIEWS);
    }
    hx_block *victim = first_choice(scan);
    if (scan->is_optional)
        return victim;
    if (!victim) {
        review(scan, SIZE_MAX);
        victim = first_choice(scan);
    }
    if (!victim)
        victim = last_resort(scan);
    scan->needed += scan->oldest_needed_tick < (victim ? last_use(victim, HX_TIERS).tick : UINT64_MAX);
    scan->lent |= !victim && usage->private_copies;
    return victim;
}

hx_block *hx_scan_next_own(hx_victim_scan *scan)
{
    return next_of(scan, scan->asker);
}

/* What a tenant has, as a multiple of its share. */
static double load_of(const hx_victim_scan *scan, const hx_tenant *tenant)
{
    if (scan->shortage == HX_LACKS_METADATA)
        return (double)tenant->segment_metadata_bytes /
               (double)hx_tenant_share(scan->index->options, scan->index->disk.metadata_bytes);
    if (scan->shortage == HX_LACKS_ENTRIES)
        return (double)tenant->blocks / (double)hx_tenant_share(scan->index->options, scan->index->options->max_blocks);
    return (double)tenant->in[scan->tier].used_bytes / (double)(tenant->in[scan->tier].share_bytes + 1);
}

/* Whether the asker could use room that the tenant gives up, as far as that is memory. */
static bool shares_memory(const hx_victim_scan *scan, const hx_tenant *tenant)
{
    if (scan->asker && scan->tier == HX_DRAM && scan->shortage == HX_LACKS_BYTES)
        return tenant->in[HX_DRAM].used_bytes > tenant->in[HX_DRAM].reserved_bytes ||
               (tenant == scan->asker && !scan->reclaims && !scan->is_optional);
    if (!scan->asker || tenant == scan->asker || scan->tier == HX_DISK || scan->shortage != HX_LACKS_BYTES)
        return true;
    return !scan->asker->in[scan->tier].confined && tenant->in[scan->tier].common_bytes;
}

static bool is_within_reservation(const hx_victim_scan *scan, const hx_tenant *tenant)
{
    return scan->tier == HX_DISK && scan->shortage == HX_LACKS_BYTES && hx_tenant_is_within_disk_reservation(tenant);
}

/* Of the tenants that are within their reservations on disk, or of the others. NULL if none has `least`. */
static hx_tenant *most_loaded(const hx_victim_scan *scan, bool within, double least)
{
    hx_index *index = scan->index;
    hx_tenant *chosen = NULL;
    for (uint32_t i = 0; i < index->tenants->count; i++) {
        hx_tenant *tenant = &index->tenants->items[i];
        double load = load_of(scan, tenant);
        if (load >= least && !(scan->spent[i / 64] >> i % 64 & 1) && shares_memory(scan, tenant) &&
            is_within_reservation(scan, tenant) == within) {
            least = load;
            chosen = tenant;
        }
    }
    return chosen;
}

/* NULL if those that are left have less than the asker, whose context then gives way as it does in a full tier.
 * Reservations on disk are lent while they are idle, and are taken from only where they do not all fit. */
static hx_tenant *next_to_give(const hx_victim_scan *scan)
{
    double own = scan->asker ? load_of(scan, scan->asker) : 0;
    own = own < NEEDY_LOAD || scan->reclaims ? 0 : own;
    if (scan->asker && !is_within_reservation(scan, scan->asker))
        return most_loaded(scan, false, own);
    hx_tenant *chosen = most_loaded(scan, false, 0);
    return chosen ? chosen : most_loaded(scan, true, own);
}

hx_block *hx_scan_next(hx_victim_scan *scan)
{
    hx_tenant *tenants = scan->index->tenants->items;
    if (scan->index->tenants->count == 1)
        return next_of(scan, tenants);
    for (hx_tenant *tenant; (tenant = next_to_give(scan));) {
        hx_block *victim = next_of(scan, tenant);
        if (victim)
            return victim;
        scan->spent[(tenant - tenants) / 64] |= (uint64_t)1 << (tenant - tenants) % 64;
    }
    return NULL;
}

void hx_victim_count(hx_index *index, const hx_block *block, hx_tier tier)
{
    index->counters->tiers[tier].evicted_blocks++;
    hx_block_space(index, block)->tenant->in[tier].evicted_blocks++;
}

void hx_victim_evict(hx_index *index, hx_block *block, hx_tier tier)
{
    hx_victim_count(index, block, tier);
    if (tier == HX_DISK)
        index->disk.drop(index->disk.context, block);
    else
        hx_block_copy_detach(index, hx_block_in(block, tier));
}

bool hx_victim_is_worth_more(const hx_chain *chain, size_t depth, hx_use use)
{
    hx_index *index = chain->index;
    hx_tier tier = index->options->dram_bytes ? HX_DRAM : HX_DEVICE;
    const hx_tier_counters *whole = &index->counters->tiers[tier];
    const hx_tenant_usage *own = &chain->space->tenant->in[tier];
    uint64_t block_bytes = hx_spec_block_bytes(&chain->space->spec), block_tokens = chain->space->spec.block_tokens;
    hx_policy *policy = policy_of(index, chain->space->tenant, tier);
    bool at_quota = own->used_bytes + block_bytes > own->quota_bytes;
    /* With layer groups, a context that is cut short has no resume point. */
    if (index->options->disk_bytes || hx_spec_has_groups(&chain->space->spec) ||
        (!at_quota && whole->used_bytes + block_bytes <= hx_tier_capacity(index->options, tier)) ||
        !hx_policy_may_decline(policy, depth * block_tokens, own->capacity_bytes / block_bytes * block_tokens))
        return false;
    hx_victim_scan scan = hx_scan_start(index, chain->space->tenant, tier, &chain->prefix.keys[depth], false);
    const hx_block *victim = at_quota ? hx_scan_next_own(&scan) : hx_scan_next(&scan);
    return victim && scan.policy == policy && hx_policy_prefers(policy, node_of(victim, tier), use);
}

void hx_victims_evict_all(hx_index *index, hx_tier tier)
{
    hx_victim_scan scan = hx_scan_start(index, NULL, tier, NULL, false);
    for (hx_block *victim; (victim = hx_scan_next(&scan));)
        hx_victim_evict(index, victim, tier);
}
