/* The two ways to keep leaves, with no memory but each one's two links: a treap in order of their tick, so that one can
 * be put in at any age, and a list. A node is in at most one of them. Not thread-safe. */
#ifndef HX_KVSTORE_POLICY_TREE_H
#define HX_KVSTORE_POLICY_TREE_H

#include "base/arith.h"

typedef struct hx_policy_node hx_policy_node;

typedef struct __attribute__((packed)) hx_policy_link {
    uint64_t address : HX_ADDRESS_BITS;
} hx_policy_link;

typedef struct hx_policy_links {
    hx_policy_link older, younger;
} hx_policy_links;

enum { HX_RECENT_LEAVES = 4 };

/* Zeroed is empty, for both. */
typedef struct hx_policy_tree {
    hx_policy_node *oldest, *youngest;
    /* The last to come stay out of the treap, the latest first. As a context grows or is evicted, its leaf is the next
     * to go too, and a put does both by turns. */
    hx_policy_node *recent[HX_RECENT_LEAVES];
    hx_policy_link root;
    hx_policy_node *first, *last; /* in the treap */
} hx_policy_tree;

typedef struct hx_policy_list {
    hx_policy_node *first, *last;
} hx_policy_list;

/* A node's tick must not change while it is in a tree. */
void hx_policy_tree_insert(hx_policy_tree *tree, hx_policy_node *node);
void hx_policy_tree_remove(hx_policy_tree *tree, hx_policy_node *node);
/* Any node with this tick, or NULL. */
hx_policy_node *hx_policy_tree_find(const hx_policy_tree *tree, uint64_t tick);

/* At the front if `after` is NULL. */
void hx_policy_list_insert(hx_policy_list *list, hx_policy_node *after, hx_policy_node *node);
void hx_policy_list_remove(hx_policy_list *list, hx_policy_node *node);
hx_policy_node *hx_policy_list_next(const hx_policy_node *node);

#endif
