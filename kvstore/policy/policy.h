/* The eviction order of one tier. It sees nodes and their parents, and nothing of keys or bytes; the store and the
 * trace replayer both run it. Not thread-safe.
 *
 * Only leaves are candidates, so a context is evicted from its end and a shared prefix outlives every context that uses
 * it. The victim is the leaf that the history expects least of, or under LRU the one that was used longest ago. */
#ifndef HX_KVSTORE_POLICY_POLICY_H
#define HX_KVSTORE_POLICY_POLICY_H

#include "kvstore/policy/history.h"
#include "kvstore/policy/tree.h"

/* In the order of --policy's words. */
typedef enum hx_policy_rule { HX_POLICY_LEARNED, HX_POLICY_LRU } hx_policy_rule;

enum { HX_KIND_UNKNOWN = HX_KINDS, HX_CHILD_BITS = 14 };

/* One block in one tier. */
struct __attribute__((packed, aligned(4))) hx_policy_node {
    hx_policy_links links; /* of a leaf */
    uint64_t tick : 40;    /* of its last use */
    uint64_t kind : 8;
    /* Never too many, which would keep it for ever. Too few only if it overflowed or the block left before them. */
    uint64_t children : HX_CHILD_BITS;
    uint64_t orphan : 1; /* the tier lacks one of its ancestors; its parent does not count it */
    uint64_t aside : 1;
};

/* When a block was last used, and as what. Tick 0 is a block without a history. */
typedef struct hx_use {
    uint64_t tick;
    uint8_t kind;
} hx_use;

/* A node's parent is NULL for a context's first block, and also where the tier lacks it. */
typedef struct hx_policy_parent {
    hx_policy_node *parent;
    bool first;
} hx_policy_parent;

typedef struct hx_policy {
    const hx_history *history;
    hx_policy_rule rule;
    hx_policy_tree leaves[HX_KINDS + 1];
    hx_policy_list orphans, aside;
    size_t aside_count;
    uint64_t blocks;
    uint64_t unknown_blocks;     /* ever admitted without a history; it orders them */
    double lead;                 /* recent hits beyond those that LRU would have had */
    double lru_hits, lru_misses; /* of recent reuses */
    float caution;               /* how much age counts beside what has been learned */
    hx_policy_node *victim;      /* stands until the clock moves, and passes to a parent that was used with it */
    uint64_t victim_tick;
} hx_policy;

static inline hx_use hx_visit_use(const hx_visit *visit, size_t depth)
{
    return (hx_use){visit->tick, depth < visit->known ? visit->known_kind : visit->added_kind};
}

static inline hx_use hx_policy_last_use(const hx_policy_node *node)
{
    return (hx_use){node->kind == HX_KIND_UNKNOWN ? 0 : node->tick, node->kind};
}

/* The history is borrowed, and may serve several tiers. */
void hx_policy_init(hx_policy *policy, hx_policy_rule rule, const hx_history *history);
void hx_policy_admit(hx_policy *policy, hx_policy_node *node, hx_policy_parent above, hx_use use);
/* Touch a context's nodes in order from its first, which also mends the links between them. */
void hx_policy_touch(hx_policy *policy, hx_policy_node *node, hx_policy_parent above, hx_use use);
void hx_policy_remove(hx_policy *policy, hx_policy_node *node, hx_policy_node *parent);
/* Makes a node an orphan, ahead of the removal of an ancestor. Orphans are evicted first. */
void hx_policy_disown(hx_policy *policy, hx_policy_node *node, hx_policy_node *parent);

/* A new request found this many of its leading blocks in the tier. */
void hx_policy_judge(hx_policy *policy, const hx_visit *visit, size_t cached_blocks);

/* The next node to evict, or NULL. Remove it, or set it aside. */
hx_policy_node *hx_policy_victim(hx_policy *policy);
/* Whether a context that is being cached could be ended after `kept_tokens`. Never if that is short, or small beside
 * the tier, nor while LRU would do well. */
bool hx_policy_may_decline(const hx_policy *policy, uint64_t kept_tokens, uint64_t capacity_tokens);
/* If so: whether the victim is clearly better kept than a new block. */
bool hx_policy_prefers(const hx_policy *policy, const hx_policy_node *victim, hx_use newcomer);

/* Keeps a leaf that is in use, and so its ancestors, out of the way until it is brought back, touched or extended. It
 * goes behind the others that are aside, even if it was one of them. */
void hx_policy_set_aside(hx_policy *policy, hx_policy_node *node);
/* Those that are aside, in turn. NULL starts and ends the walk. */
hx_policy_node *hx_policy_next_aside(const hx_policy *policy, const hx_policy_node *after);
void hx_policy_bring_back(hx_policy *policy, hx_policy_node *node);

#endif
