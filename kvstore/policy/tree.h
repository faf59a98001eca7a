/* Nodes in order of their tick: a treap, so that one can be put in at any age with no memory but its two links. */
#ifndef HX_KVSTORE_POLICY_TREE_H
#define HX_KVSTORE_POLICY_TREE_H

typedef struct hx_policy_node hx_policy_node;

/* All NULL when empty. */
typedef struct hx_policy_tree {
    hx_policy_node *root, *oldest, *youngest;
} hx_policy_tree;

/* A node's tick must not change while it is in a tree. */
void hx_policy_tree_insert(hx_policy_tree *tree, hx_policy_node *node);
void hx_policy_tree_remove(hx_policy_tree *tree, hx_policy_node *node);

#endif
