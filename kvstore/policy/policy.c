#include "kvstore/policy/policy.h"

#include "base/arith.h"

#include <math.h>

/* Hits are counted in units of the tier's size, so that these suit any tier. */
#define EVEN_CAUTION 0.25F /* where LRU would get half of the reuses, and the policy is level with it */
#define EVEN_ODDS 0.1      /* LRU's hits and misses before any are seen */
#define REUSE_MEMORY 8     /* the odds fade over this much reuse */
#define HALVING_LEAD 0.15  /* this lead halves the caution, and this debt doubles it */
#define MOST_LEAD 4.0
#define MOST_DEBT 1.0
#define LEAD_MEMORY 16 /* a lead fades over this many new blocks */
#define ALLOWANCE                                                                                                      \
    0.001 /* a debt is forgiven by this share of the blocks asked for, so that learning is tried again                 \
           */
#define DECLINING_CAUTION 0.2F
#define DECLINING_MARGIN 0.25                        /* about a fifth more worth */
enum { ASSURED_SHARES = 4, ASSURED_TOKENS = 32768 }; /* any context may have a quarter of the tier, or this much */
enum { EVEN_YIELD = 2 };                             /* of a point that unlocks as much as it takes */

static_assert(sizeof(hx_policy_node) == 20, "every block pays for a node in each tier");
static_assert(HX_KIND_UNKNOWN < 1 << 7, "a kind must fit its field");

void hx_policy_init(hx_policy *policy, hx_policy_rule rule, const hx_history *history)
{
    *policy = (hx_policy){.history = history, .rule = rule, .caution = EVEN_CAUTION};
}

hx_use hx_visit_point_use(const hx_visit *visit, size_t blocks, double point_blocks)
{
    /* A prefix that others share has a point of its own, so a request's end unlocks only what follows that. */
    bool ends = blocks >= visit->blocks;
    size_t before = ends ? visit->shared : visit->reused.first;
    double unlocked = (double)(blocks > before ? blocks - before : blocks);
    double yield = round(log2(unlocked / point_blocks) / 2) + EVEN_YIELD;
    return (hx_use){visit->tick, ends ? visit->added_kind : visit->known_kind,
                    (uint8_t)fmin(fmax(yield, 0), HX_YIELDS - 1)};
}

static bool is_leaf(const hx_policy_node *node)
{
    return node->point || !node->children;
}

static size_t tree_of(const hx_policy_node *node)
{
    return node->kind + (node->point ? (node->children + 1U) * (HX_KINDS + 1) : 0);
}

/* A parked node is aside but in no list, which its link to itself tells. */
static bool is_parked(const hx_policy_node *node)
{
    return node->aside && hx_policy_list_next(node) == node;
}

/* Every change to a node lies between withdrawing it and offering it again. */
static void withdraw(hx_policy *policy, hx_policy_node *node)
{
    if (!is_leaf(node))
        return;
    if (node->aside && !is_parked(node)) {
        hx_policy_list_remove(&policy->aside, node);
        policy->aside_count--;
    } else if (!node->aside && (node->orphan || node->bare)) {
        hx_policy_list_remove(&policy->useless, node);
    } else if (!node->aside) {
        size_t tree = tree_of(node);
        hx_policy_tree_remove(&policy->leaves[tree], node);
        policy->trees_in_use[tree / 64] ^= (uint64_t)!policy->leaves[tree].oldest << tree % 64;
    }
    node->aside = false;
    if (policy->victim == node)
        policy->victim = NULL;
}

static void offer(hx_policy *policy, hx_policy_node *node)
{
    if (!is_leaf(node))
        return;
    if (node->orphan || node->bare) {
        hx_policy_list_insert(&policy->useless, NULL, node);
        return;
    }
    size_t tree = tree_of(node);
    hx_policy_tree_insert(&policy->leaves[tree], node);
    policy->trees_in_use[tree / 64] |= (uint64_t)1 << tree % 64;
}

static void add_child(hx_policy *policy, hx_policy_node *parent)
{
    withdraw(policy, parent);
    parent->children += parent->children < (1 << HX_CHILD_BITS) - 1;
}

static void drop_child(hx_policy *policy, hx_policy_node *parent)
{
    if (!parent || !parent->children)
        return;
    parent->children--;
    offer(policy, parent);
}

static bool is_cut_off(hx_policy_parent above)
{
    return !above.first && (!above.parent || above.parent->orphan);
}

/* Higher for a node that is better kept. */
static double merit(const hx_policy *policy, hx_use use, bool point)
{
    /* A block without a history has been idle for longer than anything that is remembered. */
    uint64_t age = hx_history_now(policy->history) - use.tick + (use.tick ? 0 : HX_HORIZON_TICKS);
    if (policy->rule == HX_POLICY_LRU)
        return -(double)age;
    float log_yield = point && use.tick ? 2.0F * (float)(use.yield - EVEN_YIELD) : 0;
    return log2f(hx_odds_worth(hx_history_odds(policy->history, point), use.kind, age)) + log_yield -
           policy->caution * log2f((float)age + 1);
}

double hx_policy_merit(const hx_policy *policy, const hx_policy_node *node)
{
    return merit(policy, hx_policy_last_use(node), node->point);
}

/* Where a request's end shares window blocks with a point before it, the better of the two keeps them. */
static bool is_better_kept(const hx_policy *policy, const hx_policy_node *node, hx_use use)
{
    return node->point && !hx_kind_is_added(node->kind) && hx_kind_is_added(use.kind) &&
           hx_policy_merit(policy, node) >= merit(policy, use, true);
}

static void stamp(hx_policy *policy, hx_policy_node *node, hx_use use)
{
    node->tick = use.tick ? use.tick : ++policy->unknown_blocks;
    node->kind = use.tick ? use.kind : HX_KIND_UNKNOWN;
    node->children = node->point ? use.yield : node->children;
}

void hx_policy_admit(hx_policy *policy, hx_policy_node *node, hx_policy_parent above, hx_use use)
{
    *node = (hx_policy_node){.orphan = is_cut_off(above), .point = above.point, .bare = above.bare};
    policy->blocks++;
    policy->point_blocks += node->point;
    stamp(policy, node, use);
    if (above.parent && !node->orphan)
        add_child(policy, above.parent);
    offer(policy, node);
}

void hx_policy_touch(hx_policy *policy, hx_policy_node *node, hx_policy_parent above, hx_use use)
{
    bool orphan = is_cut_off(above);
    withdraw(policy, node);
    if (orphan && !node->orphan)
        drop_child(policy, above.parent);
    else if (!orphan && above.parent && (node->orphan || !above.parent->children))
        add_child(policy, above.parent);
    node->orphan = orphan;
    if (use.tick >= hx_policy_last_use(node).tick && !is_better_kept(policy, node, use))
        stamp(policy, node, use);
    offer(policy, node);
}

void hx_policy_remove(hx_policy *policy, hx_policy_node *node, hx_policy_node *parent)
{
    bool was_victim = policy->victim == node;
    policy->blocks--;
    policy->point_blocks -= node->point;
    if (was_victim && node->point) {
        policy->broken_tree = &policy->leaves[tree_of(node)];
        policy->broken_tick = node->tick;
    }
    withdraw(policy, node);
    if (node->orphan)
        return;
    drop_child(policy, parent);
    if (was_victim && parent && !parent->children && !parent->aside && parent->kind == node->kind &&
        (parent->tick == node->tick || node->kind == HX_KIND_UNKNOWN))
        policy->victim = parent;
}

void hx_policy_disown(hx_policy *policy, hx_policy_node *node, hx_policy_node *parent)
{
    withdraw(policy, node);
    if (!node->orphan)
        drop_child(policy, parent);
    node->orphan = true;
    offer(policy, node);
}

void hx_policy_set_bare(hx_policy *policy, hx_policy_node *node, bool bare)
{
    hx_policy_node *victim = policy->victim;
    if (node->bare == bare)
        return;
    bool moves = !node->aside;
    if (moves)
        withdraw(policy, node);
    node->bare = bare;
    if (moves)
        offer(policy, node);
    /* A leaf that is of use after all may be the worst of those. */
    bool stands = victim && (bare || (victim->kind == node->kind && victim->tick == node->tick));
    policy->victim = stands ? victim : NULL;
}

static double next_lead(double lead, double asked, double added)
{
    lead = lead < 0 ? fmin(lead + ALLOWANCE * asked, 0) : lead / (1 + added / LEAD_MEMORY);
    return fmin(fmax(lead, -MOST_DEBT), MOST_LEAD);
}

/* Leaving LRU's order risks what LRU would hit, and can win only what it would miss. Caution goes by those odds, and by
 * how it has paid off so far. */
void hx_policy_judge(hx_policy *policy, const hx_visit *visit, size_t cached_blocks, size_t nodes_per_block)
{
    double held = (double)(policy->blocks - policy->point_blocks) / (double)nodes_per_block;
    double unit = held + 1, reused = visit->reused.count / unit;
    double hits = fmin(fmax((double)cached_blocks - visit->reused.first, 0) / unit, reused);
    double lru_hits = fmin(fmax(held - visit->distance_blocks, 0) / unit, reused);
    policy->lead =
        next_lead(policy->lead + hits - lru_hits, visit->blocks / unit, (visit->blocks - visit->known) / unit);
    policy->lru_hits = (policy->lru_hits + lru_hits) / (1 + reused / REUSE_MEMORY);
    policy->lru_misses = (policy->lru_misses + reused - lru_hits) / (1 + reused / REUSE_MEMORY);
    double odds = (policy->lru_hits + EVEN_ODDS) / (policy->lru_misses + EVEN_ODDS);
    policy->caution = EVEN_CAUTION * (float)(odds * exp2(-policy->lead / HALVING_LEAD));
}

/* Worth rises until a kind's usual time of return and then falls, so the least is at one end of a tree. */
static void consider(hx_policy *policy, const hx_policy_tree *tree, double *least)
{
    hx_policy_node *ends[] = {tree->oldest, tree->youngest != tree->oldest ? tree->youngest : NULL};
    for (size_t end = 0; end < HX_COUNT(ends) && ends[end]; end++) {
        double value = hx_policy_merit(policy, ends[end]);
        if (value < *least) {
            *least = value;
            policy->victim = ends[end];
        }
    }
}

hx_policy_node *hx_policy_least_worth(hx_policy *policy)
{
    hx_policy_node *rest = policy->broken_tree ? hx_policy_tree_find(policy->broken_tree, policy->broken_tick) : NULL;
    if (rest)
        return rest;
    policy->broken_tree = NULL;
    if (policy->victim && !policy->victim->bare && policy->victim_tick == hx_history_now(policy->history))
        return policy->victim;
    policy->victim = NULL;
    policy->victim_tick = hx_history_now(policy->history);
    double least = INFINITY;
    for (size_t word = 0; word < HX_COUNT(policy->trees_in_use); word++)
        for (uint64_t trees = policy->trees_in_use[word]; trees; trees &= trees - 1)
            consider(policy, &policy->leaves[word * 64 + (size_t)__builtin_ctzll(trees)], &least);
    return policy->victim;
}

hx_policy_node *hx_policy_victim(hx_policy *policy)
{
    return policy->useless.first ? policy->useless.first : hx_policy_least_worth(policy);
}

bool hx_policy_may_decline(const hx_policy *policy, uint64_t kept_tokens, uint64_t capacity_tokens)
{
    return policy->rule != HX_POLICY_LRU && kept_tokens > HX_MAX(capacity_tokens / ASSURED_SHARES, ASSURED_TOKENS) &&
           policy->caution < DECLINING_CAUTION;
}

bool hx_policy_prefers(const hx_policy *policy, const hx_policy_node *victim, hx_use newcomer)
{
    return !victim->orphan && !victim->bare &&
           hx_policy_merit(policy, victim) > merit(policy, newcomer, false) + DECLINING_MARGIN;
}

void hx_policy_set_aside(hx_policy *policy, hx_policy_node *node)
{
    assert(is_leaf(node));
    withdraw(policy, node);
    node->aside = true;
    policy->aside_count++;
    hx_policy_list_insert(&policy->aside, policy->aside.last, node);
}

void hx_policy_park(hx_policy *policy, hx_policy_node *node)
{
    if (!is_leaf(node))
        return;
    withdraw(policy, node);
    node->aside = true;
    node->links.younger.address = hx_address_pack(node);
}

hx_policy_node *hx_policy_next_aside(const hx_policy *policy, const hx_policy_node *after)
{
    return after ? hx_policy_list_next(after) : policy->aside.first;
}

void hx_policy_bring_back(hx_policy *policy, hx_policy_node *node)
{
    withdraw(policy, node);
    offer(policy, node);
    policy->victim = NULL; /* this may be a better one */
}
