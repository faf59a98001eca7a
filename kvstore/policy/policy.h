/* The eviction order of one tier. It sees nodes and their parents, and nothing of keys or bytes; the store and the
 * trace replayer both run it. Not thread-safe.
 *
 * Only leaves are candidates, so a context is evicted from its end and a shared prefix outlives every context that uses
 * it. The victim is the leaf that the history expects least of, or under LRU the one that was used longest ago.
 *
 * With layer groups, the blocks of windows and snapshots are *point* nodes. They have no parents or children. Each is
 * worth the chance of resuming exactly there, times the bytes that its point unlocks for each that it takes. The blocks
 * of full groups are *bare* until their owner confirms that they end at a resume point, and a bare leaf goes first. */
#ifndef HX_KVSTORE_POLICY_POLICY_H
#define HX_KVSTORE_POLICY_POLICY_H

#include "kvstore/policy/history.h"
#include "kvstore/policy/tree.h"

/* In the order of --policy's words. */
typedef enum hx_policy_rule { HX_POLICY_LEARNED, HX_POLICY_LRU } hx_policy_rule;

enum { HX_KIND_UNKNOWN = HX_KINDS, HX_CHILD_BITS = 14, HX_YIELDS = 8 };
enum { HX_LEAF_TREES = (HX_KINDS + 1) * (1 + HX_YIELDS) }; /* for each kind: blocks, and points of each yield */

/* One block in one tier. */
struct __attribute__((packed, aligned(4))) hx_policy_node {
    hx_policy_links links; /* of a leaf */
    uint64_t tick : 39;    /* of its last use */
    uint64_t kind : 7;
    uint64_t point : 1;
    uint64_t bare : 1;
    /* Never too many, which would keep it for ever. Too few only if it overflowed or the block left before them. A
     * point keeps its yield here. */
    uint64_t children : HX_CHILD_BITS;
    uint64_t orphan : 1; /* the tier lacks one of its ancestors; its parent does not count it */
    uint64_t aside : 1;
};

/* When a block was last used, and as what. Tick 0 is a block without a history. */
typedef struct hx_use {
    uint64_t tick;
    uint8_t kind;
    uint8_t yield; /* of a point: it unlocks about 4^(yield - 2) times its own bytes */
} hx_use;

/* A node's parent is NULL for a context's first block, and also where the tier lacks it. */
typedef struct hx_policy_parent {
    hx_policy_node *parent;
    bool first;
    bool point, bare; /* what a new node is. A point is `first`, unless the tier is known to lack what it rests on. */
} hx_policy_parent;

typedef struct hx_policy {
    const hx_history *history;
    hx_policy_rule rule;
    hx_policy_tree leaves[HX_LEAF_TREES];
    uint64_t trees_in_use[HX_LEAF_TREES / 64 + 1];
    hx_policy_list useless, aside; /* the first has orphans and bare leaves */
    size_t aside_count;
    uint64_t blocks, point_blocks;
    uint64_t unknown_blocks;     /* ever admitted without a history; it orders them */
    double lead;                 /* recent hits beyond those that LRU would have had */
    double lru_hits, lru_misses; /* of recent reuses */
    float caution;               /* how much age counts beside what has been learned */
    hx_policy_node *victim;      /* stands until the clock moves, and passes to a parent that was used with it */
    uint64_t victim_tick;
    /* A point that has lost a node. The rest of it goes next, however much later that is. */
    hx_policy_tree *broken_tree;
    uint64_t broken_tick;
} hx_policy;

static inline hx_use hx_visit_use(const hx_visit *visit, size_t depth)
{
    return (hx_use){visit->tick, depth < visit->known ? visit->known_kind : visit->added_kind, 0};
}

/* How many blocks of the full groups a resume point is as large as. Without any, it is compared with a typical window.
 */
static inline double hx_point_blocks(double point_bytes, double token_bytes, uint32_t block_tokens)
{
    return (token_bytes > 0 ? point_bytes / token_bytes : 4096) / block_tokens;
}

/* Of the resume point after `blocks`. */
hx_use hx_visit_point_use(const hx_visit *visit, size_t blocks, double point_blocks);

static inline hx_use hx_policy_last_use(const hx_policy_node *node)
{
    return (hx_use){node->kind == HX_KIND_UNKNOWN ? 0 : node->tick, node->kind, node->point ? node->children : 0};
}

/* The history is borrowed, and may serve several tiers. */
void hx_policy_init(hx_policy *policy, hx_policy_rule rule, const hx_history *history);
void hx_policy_admit(hx_policy *policy, hx_policy_node *node, hx_policy_parent above, hx_use use);
/* Touch a context's nodes in order from its first, which also mends the links between them. */
void hx_policy_touch(hx_policy *policy, hx_policy_node *node, hx_policy_parent above, hx_use use);
void hx_policy_remove(hx_policy *policy, hx_policy_node *node, hx_policy_node *parent);
/* Makes a node an orphan, ahead of the removal of an ancestor. Orphans are evicted first. */
void hx_policy_disown(hx_policy *policy, hx_policy_node *node, hx_policy_node *parent);

/* Whether a full group's block ends at a resume point that the tier has. */
void hx_policy_set_bare(hx_policy *policy, hx_policy_node *node, bool bare);

/* A new request found this many of its leading blocks in the tier. Each of its blocks is `nodes_per_block` nodes. */
void hx_policy_judge(hx_policy *policy, const hx_visit *visit, size_t cached_blocks, size_t nodes_per_block);

/* Higher for a node that is better kept. */
double hx_policy_merit(const hx_policy *policy, const hx_policy_node *node);
/* The next node to evict, or NULL. Remove it, set it aside, or say that it is not bare. Before a block goes, so must
 * the point nodes that rest on it. */
hx_policy_node *hx_policy_victim(hx_policy *policy);
/* The same, but never an orphan or a bare leaf. */
hx_policy_node *hx_policy_least_worth(hx_policy *policy);
/* Whether a context that is being cached could be ended after `kept_tokens`. Never if that is short, or small beside
 * the tier, nor while LRU would do well. */
bool hx_policy_may_decline(const hx_policy *policy, uint64_t kept_tokens, uint64_t capacity_tokens);
/* If so: whether the victim is clearly better kept than a new block. */
bool hx_policy_prefers(const hx_policy *policy, const hx_policy_node *victim, hx_use newcomer);

/* Keeps a leaf that is in use, and so its ancestors, out of the way until it is brought back, touched or extended. It
 * goes behind the others that are aside, even if it was one of them. */
void hx_policy_set_aside(hx_policy *policy, hx_policy_node *node);
/* The same, but no walk meets it. It does nothing to a node with children. */
void hx_policy_park(hx_policy *policy, hx_policy_node *node);
/* Those that are aside, in turn. NULL starts and ends the walk. */
hx_policy_node *hx_policy_next_aside(const hx_policy *policy, const hx_policy_node *after);
void hx_policy_bring_back(hx_policy *policy, hx_policy_node *node);

#endif
