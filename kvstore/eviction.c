#include "kvstore/eviction.h"

#include "kvstore/disk.h"
#include "kvstore/prefix_index.h"
#include "kvstore/resident.h"
#include "kvstore/run.h"
#include "kvstore/tenant.h"
#include "kvstore/turn.h"

/* Nothing tells the policy when a pin ends, so each scan looks again at a few of the leaves that were set aside. */
enum { MEMORY_REVIEWS = 4, DISK_REVIEWS = 64 };
/* Below this part of its share a tenant may take from anybody, as when only holes are in its way. */
#define NEEDY_LOAD 0.5

/* NULL unless the tier holds the block. */
static hx_policy_node *node_of(const hx_block *block, hx_level level)
{
    if (!block)
        return NULL;
    if (level == HX_DISK)
        return block->run || block->dirty ? (hx_policy_node *)&block->on_disk : NULL;
    return block->in[level] ? &block->in[level]->node : NULL;
}

static hx_block *block_of(hx_policy_node *node, hx_level level)
{
    return level == HX_DISK ? HX_CONTAINER(node, hx_block, on_disk) : HX_CONTAINER(node, hx_resident, node)->block;
}

/* As the tiers know it, leaving one out unless that is HX_LEVELS. */
static hx_use last_use(const hx_block *block, hx_level except)
{
    for (hx_level level = HX_DEVICE; level < HX_LEVELS; level++)
        if (level != except && node_of(block, level))
            return hx_policy_last_use(node_of(block, level));
    return (hx_use){0, HX_KIND_UNKNOWN};
}

/* An opaque block is of use without its parent, so it is never an orphan. */
static hx_kin kin_of(const hx_namespace *space, const hx_block *block, const hx_block *parent, hx_level level)
{
    hx_policy_node *above = node_of(parent, level);
    return (hx_kin){above, block->depth == 0 || (!above && hx_spec_is_opaque(&space->spec))};
}

void hx_eviction_admit(hx_store *store, const hx_namespace *space, hx_block *block, hx_level level)
{
    hx_kin kin = kin_of(space, block, hx_index_parent(store, block), level);
    hx_policy_admit(&space->tenant->in[level].policy, node_of(block, level), kin, last_use(block, level));
}

void hx_eviction_remove(hx_store *store, const hx_namespace *space, hx_block *block, hx_level level)
{
    hx_policy_remove(&space->tenant->in[level].policy, node_of(block, level),
                     node_of(hx_index_parent(store, block), level));
}

void hx_eviction_touch(const hx_namespace *space, hx_block *block, hx_block *parent, hx_use use)
{
    for (hx_level level = HX_DEVICE; level < HX_LEVELS; level++)
        if (node_of(block, level))
            hx_policy_touch(&space->tenant->in[level].policy, node_of(block, level),
                            kin_of(space, block, parent, level), use);
}

float hx_eviction_promise(hx_store *store, const hx_block *block)
{
    /* Of blocks that are alike, a context's earlier ones come first, since the later are of no use without them. */
    float earliness = 1 - 0.01F * (float)block->depth / (float)(block->depth + 1024);
    return hx_history_odds(store->history)->chance[last_use(block, HX_LEVELS).kind] * earliness;
}

bool hx_eviction_declines(const hx_chain *chain, size_t depth, hx_use use)
{
    hx_store *store = chain->store;
    hx_level level = store->options.dram_bytes ? HX_DRAM : HX_DEVICE;
    const hx_level_counters *tier = &store->counters.levels[level];
    const hx_holding *own = &chain->space->tenant->in[level];
    uint64_t block_bytes = hx_spec_block_bytes(&chain->space->spec), block_tokens = chain->space->spec.block_tokens;
    bool at_quota = own->used_bytes + block_bytes > own->quota_bytes;
    if (store->disk || (!at_quota && tier->used_bytes + block_bytes <= tier->capacity_bytes) ||
        !hx_policy_may_decline(&own->policy, depth * block_tokens, own->capacity_bytes / block_bytes * block_tokens))
        return false;
    hx_scan scan = hx_scan_start(store, chain->space->tenant, level, &chain->keys[depth], false);
    const hx_block *victim = at_quota ? hx_scan_next_own(&scan) : hx_scan_next(&scan);
    return victim && scan.policy == &own->policy && hx_policy_prefers(&own->policy, node_of(victim, level), use);
}

/* ---- Scans */

typedef enum obstacle { NONE, IN_PROGRESS, NEEDED, PINNED, NAMED } obstacle;

static bool is_pinned(const hx_block *block, hx_level level)
{
    return level == HX_DISK ? block->run && block->run->pins : block->in[level]->pins > 0;
}

static bool can_pass(const hx_scan *scan, const hx_block *block)
{
    return scan->passing_through && !(block->named >> scan->level & 1) && (block->run || block->in[HX_DEVICE]);
}

static obstacle obstacle_to(const hx_scan *scan, hx_policy_node *leaf)
{
    const hx_block *block = block_of(leaf, scan->level);
    uint64_t tick = hx_policy_last_use(leaf).tick;
    if (block->named >> scan->level & 1)
        return NAMED;
    if (is_pinned(block, scan->level))
        return PINNED;
    if (scan->level == HX_DISK && !block->run)
        return NEEDED;
    if (leaf->orphan && can_pass(scan, block))
        return NONE;
    /* Where the tier has a gap in the context, its earlier blocks are known by having been used together. */
    bool is_ancestor = tick && tick == scan->parent_tick && block->depth < scan->parent_depth;
    if ((scan->parent && hx_key_equal(&block->key, scan->parent)) || (is_ancestor && !can_pass(scan, block)))
        return NEEDED;
    return hx_turn_shields(scan->store, tick, scan->level) ? IN_PROGRESS : NONE;
}

/* Sets the leaf aside, behind the others, unless it may go. */
static bool pass_over(hx_scan *scan, hx_policy_node *leaf)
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

static void review(hx_scan *scan, size_t most)
{
    hx_policy *policy = scan->policy;
    for (size_t count = HX_MIN(most, policy->aside_count); count > 0; count--) {
        hx_policy_node *leaf = hx_policy_next_aside(policy, NULL);
        if (!pass_over(scan, leaf))
            hx_policy_bring_back(policy, leaf);
    }
}

static hx_block *first_choice(hx_scan *scan)
{
    hx_policy_node *leaf;
    while ((leaf = hx_policy_victim(scan->policy)) && pass_over(scan, leaf))
        continue;
    return leaf ? block_of(leaf, scan->level) : NULL;
}

/* The nearest block on the way up from a leaf that another tier holds. Those below it become orphans, which go first
 * once they are free: so a context that is larger than the tier passes through without flushing its own start. */
static hx_block *cut_above(hx_scan *scan, hx_policy_node *leaf)
{
    hx_store *store = scan->store;
    hx_level level = scan->level;
    hx_block *below = block_of(leaf, level), *cut = below;
    while (is_pinned(cut, level) || !can_pass(scan, cut)) {
        scan->pinned += is_pinned(cut, level);
        if (node_of(cut, level)->orphan || !node_of(cut = hx_index_parent(store, cut), level))
            return NULL;
    }
    for (hx_block *above; below != cut; below = above) {
        above = hx_index_parent(store, below);
        hx_policy_disown(scan->policy, node_of(below, level), node_of(above, level));
    }
    return cut;
}

/* Every leaf has been set aside. A request that must give way does so from then on, which keeps this search rare. */
static hx_block *last_resort(hx_scan *scan)
{
    hx_policy *policy = scan->policy;
    hx_block *victim = NULL;
    for (hx_policy_node *leaf = NULL; scan->passing_through && !victim && (leaf = hx_policy_next_aside(policy, leaf));)
        victim = cut_above(scan, leaf);
    for (hx_policy_node *leaf = NULL; !victim && (leaf = hx_policy_next_aside(policy, leaf));)
        if (obstacle_to(scan, leaf) == IN_PROGRESS)
            victim = block_of(leaf, scan->level);
    if (victim)
        hx_turn_expose(scan->store, last_use(victim, HX_LEVELS).tick, scan->level);
    return victim;
}

hx_scan hx_scan_start(hx_store *store, hx_tenant *asker, hx_level level, const hx_key *parent, bool passing_through)
{
    return (hx_scan){.store = store,
                     .asker = asker,
                     .level = level,
                     .parent = parent,
                     .passing_through = passing_through,
                     .oldest_needed_tick = UINT64_MAX};
}

/* Not in hx_scan_start, since most scans find room without evicting. */
static void begin(hx_scan *scan)
{
    const hx_block *parent = scan->parent ? hx_index_find(scan->store, scan->parent) : NULL;
    scan->parent_tick = last_use(parent, HX_LEVELS).tick;
    scan->parent_depth = parent ? parent->depth : 0;
}

static hx_block *next_of(hx_scan *scan, hx_tenant *tenant)
{
    hx_holding *holding = &tenant->in[scan->level];
    if (!scan->policy)
        begin(scan);
    if (scan->policy != &holding->policy) {
        scan->policy = &holding->policy;
        review(scan, scan->level == HX_DISK ? DISK_REVIEWS : MEMORY_REVIEWS);
    }
    hx_block *victim = first_choice(scan);
    if (!victim) {
        review(scan, SIZE_MAX);
        victim = first_choice(scan);
    }
    if (!victim)
        victim = last_resort(scan);
    scan->needed += scan->oldest_needed_tick < (victim ? last_use(victim, HX_LEVELS).tick : UINT64_MAX);
    scan->lent |= !victim && holding->private_residents;
    return victim;
}

hx_block *hx_scan_next_own(hx_scan *scan)
{
    return next_of(scan, scan->asker);
}

/* What a tenant has, as a multiple of its share. */
static double load_of(const hx_scan *scan, const hx_tenant *tenant)
{
    if (scan->shortage == HX_LACKS_METADATA)
        return (double)tenant->run_metadata_bytes /
               (double)hx_tenant_portion(scan->store, scan->store->disk->metadata_budget_bytes);
    if (scan->shortage == HX_LACKS_ENTRIES)
        return (double)tenant->blocks / (double)hx_tenant_portion(scan->store, scan->store->options.max_blocks);
    return (double)tenant->in[scan->level].used_bytes / (double)(tenant->in[scan->level].share_bytes + 1);
}

/* Whether the asker could use room that the tenant gives up, as far as that is memory. */
static bool shares_memory(const hx_scan *scan, const hx_tenant *tenant)
{
    if (!scan->asker || tenant == scan->asker || scan->level == HX_DISK || scan->shortage != HX_LACKS_BYTES)
        return true;
    return !scan->asker->in[scan->level].confined && tenant->in[scan->level].common_bytes;
}

static bool is_within_reservation(const hx_scan *scan, const hx_tenant *tenant)
{
    return scan->level == HX_DISK && scan->shortage == HX_LACKS_BYTES && hx_tenant_is_within_disk_reservation(tenant);
}

/* Of the tenants that are within their reservations on disk, or of the others. NULL if none has `least`. */
static hx_tenant *most_loaded(const hx_scan *scan, bool within, double least)
{
    hx_store *store = scan->store;
    hx_tenant *chosen = NULL;
    for (uint32_t i = 0; i < store->tenant_count; i++) {
        hx_tenant *tenant = &store->tenants[i];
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
static hx_tenant *next_to_give(const hx_scan *scan)
{
    double own = scan->asker ? load_of(scan, scan->asker) : 0;
    own = own < NEEDY_LOAD ? 0 : own;
    if (scan->asker && !is_within_reservation(scan, scan->asker))
        return most_loaded(scan, false, own);
    hx_tenant *chosen = most_loaded(scan, false, 0);
    return chosen ? chosen : most_loaded(scan, true, own);
}

hx_block *hx_scan_next(hx_scan *scan)
{
    hx_tenant *tenants = scan->store->tenants;
    if (scan->store->tenant_count == 1)
        return next_of(scan, tenants);
    for (hx_tenant *tenant; (tenant = next_to_give(scan));) {
        hx_block *victim = next_of(scan, tenant);
        if (victim)
            return victim;
        scan->spent[(tenant - tenants) / 64] |= (uint64_t)1 << (tenant - tenants) % 64;
    }
    return NULL;
}

void hx_eviction_count(hx_store *store, const hx_block *block, hx_level level)
{
    store->counters.levels[level].evicted_blocks++;
    hx_block_space(block)->tenant->in[level].evicted_blocks++;
}

void hx_eviction_evict(hx_store *store, hx_block *block, hx_level level)
{
    hx_eviction_count(store, block, level);
    if (level == HX_DISK)
        hx_run_detach(store, block);
    else
        hx_resident_detach(store, block->in[level]);
}

void hx_store_evict_all(hx_store *store, hx_level level)
{
    hx_store_lock(store);
    hx_scan scan = hx_scan_start(store, NULL, level, NULL, false);
    for (hx_block *victim; (victim = hx_scan_next(&scan));)
        hx_eviction_evict(store, victim, level);
    hx_store_unlock(store);
}
