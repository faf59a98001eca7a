#include "kvstore/index/victim_scan.h"

#include "kvstore/index/block_copy.h"
#include "kvstore/index/block_table.h"
#include "kvstore/index/eviction.h"
#include "kvstore/index/index.h"
#include "kvstore/index/lookup.h"
#include "kvstore/index/private.h"
#include "kvstore/index/request_tracker.h"

#include <assert.h>
#include <math.h>

/* Nothing tells the policy when a pin ends, so each scan looks again at a few of the leaves that were set aside. */
enum { MEMORY_REVIEWS = 4, DISK_REVIEWS = 64 };
/* Blocks that a search looks at before it pauses or gives up, which takes up to about 0.2 ms. */
enum { MAX_STEPS = 1024, MAX_CLIMB = 2048, MAX_ROUNDS = 3 };
/* Below this part of its share a tenant may take from anybody, as when only holes are in its way. */
#define NEEDY_LOAD 0.5

static hx_block *block_of(hx_policy_node *node, hx_tier tier)
{
    return tier == HX_DISK ? HX_CONTAINER(node, hx_block, on_disk) : HX_CONTAINER(node, hx_block_copy, node)->block;
}

/* In rising order of weight. */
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

/* Counts a step. False if the search has had its share of this hold, and may not pause. */
static bool may_go_on(hx_victim_scan *scan)
{
    if (++scan->steps < MAX_STEPS)
        return true;
    if (!scan->may_pause || scan->is_optional)
        return false;
    uint64_t pinned_blocks = scan->index->counters->pinned_blocks;
    hx_lock_pause(scan->index->lock);
    scan->is_stale |= scan->index->counters->pinned_blocks < pinned_blocks;
    scan->steps = 0;
    return true;
}

static size_t end_tokens_of(const hx_index *index, const hx_block *block)
{
    return ((size_t)block->depth + 1) * hx_block_space(index, block)->spec.block_tokens;
}

/* Where the tier has a gap in the context, its earlier blocks are known by having been used together. So are those of
 * its other groups, but it can do without an earlier resume point. */
static bool is_ancestor(const hx_victim_scan *scan, const hx_block *block, const hx_policy_node *node)
{
    uint64_t tick = hx_policy_last_use(node).tick;
    return tick && tick == scan->parent_tick && (!node->point || hx_kind_is_added(node->kind)) &&
           end_tokens_of(scan->index, block) <= scan->parent_end_tokens;
}

static obstacle own_obstacle(const hx_victim_scan *scan, const hx_block *block)
{
    const hx_policy_node *leaf = node_of(block, scan->tier);
    uint64_t tick = hx_policy_last_use(leaf).tick;
    if (block->named >> scan->tier & 1)
        return NAMED;
    if (is_pinned(scan->index, block, scan->tier))
        return PINNED;
    if (scan->tier == HX_DISK && (!hx_block_segment(block) || hx_tracker_has_durable_put(scan->index, tick)))
        return NEEDED;
    if (leaf->orphan && may_evict_ancestor(scan, block))
        return NONE;
    if ((scan->parent && hx_block_has_key(block, scan->parent)) ||
        (is_ancestor(scan, block, leaf) && !may_evict_ancestor(scan, block)))
        return NEEDED;
    bool may_be_completed = (leaf->bare || leaf->orphan) && hx_tracker_expects_point(scan->index, tick, scan->tier);
    return may_be_completed || hx_tracker_protects(scan->index, tick, scan->tier) ? IN_PROGRESS : NONE;
}

/* What goes when the leaf is chosen: first the resume point that rests on it, and then the leaf itself. */
static hx_block *victim_for(const hx_victim_scan *scan, hx_policy_node *leaf)
{
    hx_block *block = block_of(leaf, scan->tier), *dependent = hx_eviction_dependent(scan->index, block, scan->tier);
    return dependent ? dependent : block;
}

static obstacle obstacle_to(const hx_victim_scan *scan, hx_policy_node *leaf, hx_block **victim_out)
{
    hx_block *block = *victim_out = block_of(leaf, scan->tier);
    obstacle own = own_obstacle(scan, block);
    if (own > IN_PROGRESS || (*victim_out = victim_for(scan, leaf)) == block)
        return own;
    obstacle dependents = own_obstacle(scan, *victim_out);
    return HX_MAX(own, dependents);
}

/* The block that may go for the leaf. If there is none, it sets the leaf aside, behind the others. */
static hx_block *take_or_pass_over(hx_victim_scan *scan, hx_policy_node *leaf)
{
    hx_block *victim;
    obstacle why = obstacle_to(scan, leaf, &victim);
    if (why == NONE)
        return victim;
    scan->pinned += why == PINNED;
    if (why == NEEDED)
        scan->oldest_needed_tick = HX_MIN(scan->oldest_needed_tick, hx_policy_last_use(leaf).tick);
    if (why == NAMED && victim == block_of(leaf, scan->tier))
        hx_policy_park(scan->policy, leaf);
    else
        hx_policy_set_aside(scan->policy, leaf);
    return NULL;
}

/* Blocks reach a tier in any order, so whether a leaf ends at a resume point is found out only when that matters. */
static bool confirm(hx_victim_scan *scan, hx_policy_node *leaf)
{
    bool confirmed = leaf->bare && !leaf->orphan &&
                     hx_eviction_ends_at_point(scan->index, block_of(leaf, scan->tier), scan->tier, &scan->steps);
    if (confirmed)
        hx_policy_set_bare(scan->policy, leaf, false);
    return confirmed;
}

static void review(hx_victim_scan *scan, size_t most)
{
    hx_policy *policy = scan->policy;
    hx_policy_node *leaf;
    for (size_t count = HX_MIN(most, policy->aside_count);
         count > 0 && may_go_on(scan) && (leaf = hx_policy_next_aside(policy, NULL)); count--) {
        confirm(scan, leaf);
        if (take_or_pass_over(scan, leaf))
            hx_policy_bring_back(policy, leaf);
    }
}

static hx_block *first_of(hx_victim_scan *scan, hx_policy_node *(*choose)(hx_policy *))
{
    hx_block *victim = NULL;
    scan->steps = 0;
    for (hx_policy_node *leaf; !victim && may_go_on(scan) && (leaf = choose(scan->policy));)
        victim = confirm(scan, leaf) ? NULL : take_or_pass_over(scan, leaf);
    return victim;
}

/* After a restart, every leaf of a namespace with groups is bare. A search that may not pause does not see to them all.
 */
static hx_block *first_choice(hx_victim_scan *scan)
{
    hx_block *victim = first_of(scan, hx_policy_victim);
    if (victim || scan->steps < MAX_STEPS)
        return victim;
    victim = first_of(scan, hx_policy_least_worth);
    scan->pinned += !victim; /* so that its caller tries again */
    return victim;
}

static void disown_up_to(const hx_victim_scan *scan, hx_block *below, const hx_block *top)
{
    for (hx_block *above; below != top; below = above) {
        above = hx_index_parent(scan->index, below);
        hx_policy_disown(scan->policy, node_of(below, scan->tier), node_of(above, scan->tier));
    }
}

/* The nearest block on the way up from a leaf that another tier holds. Those below it become orphans, which go first
 * once they are free: so a context that is larger than the tier passes through without flushing its own start. */
static hx_block *cut_above(hx_victim_scan *scan, hx_policy_node *leaf)
{
    hx_index *index = scan->index;
    hx_tier tier = scan->tier;
    hx_block *below = block_of(leaf, tier), *cut = below;
    for (size_t climbed = 0; is_pinned(index, cut, tier) || !may_evict_ancestor(scan, cut); climbed++, scan->steps++) {
        scan->pinned += is_pinned(index, cut, tier);
        if (climbed == MAX_CLIMB && may_evict_ancestor(scan, cut)) {
            disown_up_to(scan, below, cut); /* the next round goes on from there */
            scan->is_stale = true;
        }
        if (climbed == MAX_CLIMB || leaf->point || node_of(cut, tier)->orphan ||
            !node_of(cut = hx_index_parent(index, cut), tier))
            return NULL;
    }
    disown_up_to(scan, below, cut);
    return cut;
}

/* The first block above a run of pinned ones, though no other tier has it. Its path must not branch, or it could be the
 * child's own ancestor. */
static hx_block *cut_above_pins(hx_victim_scan *scan, hx_policy_node *leaf)
{
    hx_block *block = block_of(leaf, scan->tier), *cut = block, *victim;
    if (leaf->point || obstacle_to(scan, leaf, &victim) != PINNED)
        return NULL;
    for (size_t climbed = 0; climbed < MAX_CLIMB; climbed++, scan->steps++) {
        const hx_policy_node *node = node_of(cut, scan->tier);
        if (!node || node->children > 1 || (scan->parent && hx_block_has_key(cut, scan->parent)))
            return NULL;
        if (!is_pinned(scan->index, cut, scan->tier))
            break;
        cut = node->orphan ? NULL : hx_index_parent(scan->index, cut);
    }
    if (!node_of(cut, scan->tier) || own_obstacle(scan, cut) > IN_PROGRESS)
        return NULL;
    disown_up_to(scan, block, cut);
    return cut;
}

static hx_block *interrupt(hx_victim_scan *scan, hx_policy_node *leaf)
{
    hx_block *victim;
    return obstacle_to(scan, leaf, &victim) == IN_PROGRESS ? victim : NULL;
}

/* Tries each leaf that is aside. It moves them to the back as it goes, which keeps its place through a pause. */
static hx_block *search_aside(hx_victim_scan *scan, hx_block *(*try)(hx_victim_scan *, hx_policy_node *))
{
    hx_block *victim = NULL;
    hx_policy_node *leaf;
    scan->steps = 0;
    for (size_t count = scan->policy->aside_count;
         !victim && count > 0 && may_go_on(scan) && (leaf = hx_policy_next_aside(scan->policy, NULL)); count--)
        if (!(victim = try(scan, leaf)))
            hx_policy_set_aside(scan->policy, leaf);
    return victim;
}

/* Every leaf has been set aside. A request that must give way does so from then on, which keeps this search rare. */
static hx_block *last_resort(hx_victim_scan *scan)
{
    hx_block *victim = scan->may_evict_ancestors || scan->reclaims ? search_aside(scan, cut_above) : NULL;
    if (!victim)
        victim = search_aside(scan, interrupt);
    if (!victim && scan->is_last_try)
        victim = search_aside(scan, cut_above_pins);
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
    scan->parent_end_tokens = parent ? end_tokens_of(scan->index, parent) : 0;
}

static hx_block *next_of(hx_victim_scan *scan, hx_tenant *tenant)
{
    hx_tenant_usage *usage = &tenant->in[scan->tier];
    hx_policy *policy = policy_of(scan->index, tenant, scan->tier);
    assert(policy);
    scan->steps = 0;
    if (!scan->policy)
        begin(scan);
    if (scan->policy != policy) {
        scan->policy = policy;
        review(scan, scan->tier == HX_DISK ? DISK_REVIEWS : MEMORY_REVIEWS);
    }
    hx_block *victim = first_choice(scan);
    if (scan->is_optional)
        return victim;
    for (int round = 0; !victim && round < MAX_ROUNDS && (!round || scan->is_stale); round++) {
        scan->is_stale = false;
        review(scan, SIZE_MAX);
        if (!(victim = first_choice(scan)))
            victim = last_resort(scan);
    }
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
    hx_counter_add_locked(&index->counters->tiers[tier].evicted_blocks, 1);
    hx_counter_add_locked(&hx_block_space(index, block)->tenant->in[tier].evicted_blocks, 1);
}

void hx_victim_evict(hx_index *index, hx_block *block, hx_tier tier)
{
    hx_victim_count(index, block, tier);
    if (tier == HX_DISK)
        index->disk.drop(index->disk.context, block);
    else
        hx_block_copy_detach(index, hx_block_in(block, tier));
}

static bool is_worth_more(const hx_chain *chain, size_t depth, hx_use use)
{
    hx_index *index = chain->index;
    hx_tier tier = index->options->dram_bytes ? HX_DRAM : HX_DEVICE;
    const hx_namespace_spec *spec = &chain->space->spec;
    const hx_tier_counters *whole = &index->counters->tiers[tier];
    const hx_tenant_usage *own = &chain->space->tenant->in[tier];
    uint64_t block_bytes = hx_spec_block_bytes(spec), block_tokens = spec->block_tokens;
    uint64_t all_full_bytes = hx_spec_has_groups(spec)
                                  ? (uint64_t)ceil(hx_groups_token_bytes(&spec->groups) * spec->block_tokens)
                                  : block_bytes;
    hx_policy *policy = policy_of(index, chain->space->tenant, tier);
    bool at_quota = own->used_bytes + block_bytes > own->quota_bytes;
    if ((!at_quota && whole->used_bytes + block_bytes <= hx_tier_capacity(index->options, tier)) ||
        !hx_policy_may_decline(policy, depth * block_tokens, own->capacity_bytes / all_full_bytes * block_tokens))
        return false;
    hx_victim_scan scan = hx_scan_start(index, chain->space->tenant, tier, &chain->prefix.keys[depth], false);
    const hx_block *victim = at_quota ? hx_scan_next_own(&scan) : hx_scan_next(&scan);
    /* What it would lose is the policy's own choice, of which the victim may be the resume point. */
    const hx_policy_node *lost =
        victim && node_of(victim, tier)->point ? hx_policy_victim(policy) : node_of(victim, tier);
    return lost && scan.policy == policy && hx_policy_prefers(policy, lost, use);
}

bool hx_victim_is_worth_more(const hx_chain *chain, size_t depth, hx_use use)
{
    /* A shard's other groups come in other calls, which would not know. */
    if (chain->index->options->disk_bytes || (hx_spec_has_groups(&chain->space->spec) && chain->space->holds_shards))
        return false;
    if (chain != hx_chain_first_full(chain))
        return hx_tracker_is_cut(chain, depth);
    bool cut = is_worth_more(chain, depth, use);
    hx_tracker_note_cut(chain, cut ? depth : 0);
    return cut;
}

void hx_victims_evict_all(hx_index *index, hx_tier tier)
{
    hx_victim_scan scan = hx_scan_start(index, NULL, tier, NULL, false);
    scan.may_pause = true;
    for (hx_block *victim; (victim = hx_scan_next(&scan)); hx_lock_yield(index->lock))
        hx_victim_evict(index, victim, tier);
}
