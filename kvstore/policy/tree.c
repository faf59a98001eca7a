#include "kvstore/policy/tree.h"

#include "base/arith.h"
#include "kvstore/policy/policy.h"

static bool before(const hx_policy_node *a, const hx_policy_node *b)
{
    return a->tick != b->tick ? a->tick < b->tick : (uintptr_t)a < (uintptr_t)b;
}

static uint64_t priority(const hx_policy_node *node)
{
    return hx_mix((uintptr_t)node);
}

static hx_policy_node **towards(hx_policy_node *from, const hx_policy_node *node)
{
    return before(node, from) ? &from->older : &from->younger;
}

void hx_policy_tree_insert(hx_policy_tree *tree, hx_policy_node *node)
{
    hx_policy_node **place = &tree->root, **older = &node->older, **younger = &node->younger;
    while (*place && priority(*place) > priority(node))
        place = towards(*place, node);
    for (hx_policy_node *rest = *place; rest;) {
        if (before(rest, node)) {
            *older = rest;
            older = &rest->younger;
            rest = *older;
        } else {
            *younger = rest;
            younger = &rest->older;
            rest = *younger;
        }
    }
    *older = *younger = NULL;
    *place = node;
    if (!tree->oldest || before(node, tree->oldest))
        tree->oldest = node;
    if (!tree->youngest || before(tree->youngest, node))
        tree->youngest = node;
}

void hx_policy_tree_remove(hx_policy_tree *tree, hx_policy_node *node)
{
    hx_policy_node **place = &tree->root, *older = node->older, *younger = node->younger;
    while (*place != node)
        place = towards(*place, node);
    while (older && younger) {
        if (priority(older) > priority(younger)) {
            *place = older;
            place = &older->younger;
            older = *place;
        } else {
            *place = younger;
            place = &younger->older;
            younger = *place;
        }
    }
    *place = older ? older : younger;
    if (tree->oldest == node)
        for (tree->oldest = tree->root; tree->oldest && tree->oldest->older;)
            tree->oldest = tree->oldest->older;
    if (tree->youngest == node)
        for (tree->youngest = tree->root; tree->youngest && tree->youngest->younger;)
            tree->youngest = tree->youngest->younger;
}
