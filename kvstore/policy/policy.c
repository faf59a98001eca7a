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

static_assert(sizeof(hx_policy_node) == 20, "every block pays for a node in each tier");
static_assert(HX_KIND_UNKNOWN < 1 << 8, "a kind must fit its field");

void hx_policy_init(hx_policy *policy, hx_policy_rule rule, const hx_history *history)
{
    *policy = (hx_policy){.history = history, .rule = rule, .caution = EVEN_CAUTION};
}

/* Every change to a node lies between withdrawing it and offering it again. */
static void withdraw(hx_policy *policy, hx_policy_node *node)
{
    if (node->children)
        return;
    if (node->aside || node->orphan)
        hx_policy_list_remove(node->aside ? &policy->aside : &policy->orphans, node);
    else
        hx_policy_tree_remove(&policy->leaves[node->kind], node);
    policy->aside_count -= node->aside;
    node->aside = false;
    if (policy->victim == node)
        policy->victim = NULL;
}

static void offer(hx_policy *policy, hx_policy_node *node)
{
    if (node->children)
        return;
    if (node->orphan)
        hx_policy_list_insert(&policy->orphans, NULL, node);
    else
        hx_policy_tree_insert(&policy->leaves[node->kind], node);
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

static void stamp(hx_policy *policy, hx_policy_node *node, hx_use use)
{
    node->tick = use.tick ? use.tick : ++policy->unknown_blocks;
    node->kind = use.tick ? use.kind : HX_KIND_UNKNOWN;
}

void hx_policy_admit(hx_policy *policy, hx_policy_node *node, hx_policy_parent above, hx_use use)
{
    *node = (hx_policy_node){.orphan = is_cut_off(above)};
    policy->blocks++;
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
    if (use.tick >= hx_policy_last_use(node).tick)
        stamp(policy, node, use);
    offer(policy, node);
}

void hx_policy_remove(hx_policy *policy, hx_policy_node *node, hx_policy_node *parent)
{
    bool was_victim = policy->victim == node;
    policy->blocks--;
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

static double next_lead(double lead, double asked, double added)
{
    lead = lead < 0 ? fmin(lead + ALLOWANCE * asked, 0) : lead / (1 + added / LEAD_MEMORY);
    return fmin(fmax(lead, -MOST_DEBT), MOST_LEAD);
}

/* Leaving LRU's order risks what LRU would hit, and can win only what it would miss. Caution goes by those odds, and by
 * how it has paid off so far. */
void hx_policy_judge(hx_policy *policy, const hx_visit *visit, size_t cached_blocks)
{
    double unit = (double)policy->blocks + 1, reused = visit->reused.count / unit;
    double hits = fmin(fmax((double)cached_blocks - visit->reused.first, 0) / unit, reused);
    double lru_hits = fmin(fmax((double)policy->blocks - visit->distance_blocks, 0) / unit, reused);
    policy->lead =
        next_lead(policy->lead + hits - lru_hits, visit->blocks / unit, (visit->blocks - visit->known) / unit);
    policy->lru_hits = (policy->lru_hits + lru_hits) / (1 + reused / REUSE_MEMORY);
    policy->lru_misses = (policy->lru_misses + reused - lru_hits) / (1 + reused / REUSE_MEMORY);
    double odds = (policy->lru_hits + EVEN_ODDS) / (policy->lru_misses + EVEN_ODDS);
    policy->caution = EVEN_CAUTION * (float)(odds * exp2(-policy->lead / HALVING_LEAD));
}

/* Higher for a block that is better kept. */
static double merit(const hx_policy *policy, hx_use use)
{
    /* A block without a history has been idle for longer than anything that is remembered. */
    uint64_t age = hx_history_now(policy->history) - use.tick + (use.tick ? 0 : HX_HORIZON_TICKS);
    if (policy->rule == HX_POLICY_LRU)
        return -(double)age;
    return log2f(hx_odds_worth(hx_history_odds(policy->history), use.kind, age)) -
           policy->caution * log2f((float)age + 1);
}

hx_policy_node *hx_policy_victim(hx_policy *policy)
{
    if (policy->orphans.first)
        return policy->orphans.first;
    if (policy->victim && policy->victim_tick == hx_history_now(policy->history))
        return policy->victim;
    policy->victim = NULL;
    policy->victim_tick = hx_history_now(policy->history);
    double least = INFINITY;
    for (const hx_policy_tree *tree = policy->leaves; tree < policy->leaves + HX_COUNT(policy->leaves); tree++) {
        /* Worth rises until a kind's usual time of return and then falls, so the least is at one end. */
        hx_policy_node *ends[] = {tree->oldest, tree->youngest != tree->oldest ? tree->youngest : NULL};
        for (size_t end = 0; end < HX_COUNT(ends) && ends[end]; end++) {
            double value = merit(policy, hx_policy_last_use(ends[end]));
            if (value < least) {
                least = value;
                policy->victim = ends[end];
            }
        }
    }
    return policy->victim;
}

bool hx_policy_may_decline(const hx_policy *policy, uint64_t kept_tokens, uint64_t capacity_tokens)
{
    return policy->rule != HX_POLICY_LRU && kept_tokens > HX_MAX(capacity_tokens / ASSURED_SHARES, ASSURED_TOKENS) &&
           policy->caution < DECLINING_CAUTION;
}

bool hx_policy_prefers(const hx_policy *policy, const hx_policy_node *victim, hx_use newcomer)
{
    return !victim->orphan && merit(policy, hx_policy_last_use(victim)) > merit(policy, newcomer) + DECLINING_MARGIN;
}

void hx_policy_set_aside(hx_policy *policy, hx_policy_node *node)
{
    assert(!node->children);
    withdraw(policy, node);
    node->aside = true;
    policy->aside_count++;
    hx_policy_list_insert(&policy->aside, policy->aside.last, node);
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
