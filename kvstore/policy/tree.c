#include "kvstore/policy/tree.h"

#include "kvstore/policy/policy.h"

static hx_policy_node *at(hx_policy_link link)
{
    return hx_address_unpack(link.address);
}

static hx_policy_link link_to(const hx_policy_node *node)
{
    return (hx_policy_link){hx_address_pack(node)};
}

static bool before(const hx_policy_node *a, const hx_policy_node *b)
{
    return a->tick != b->tick ? a->tick < b->tick : (uintptr_t)a < (uintptr_t)b;
}

static uint64_t priority(const hx_policy_node *node)
{
    return hx_mix((uintptr_t)node);
}

static hx_policy_link *towards(hx_policy_node *from, const hx_policy_node *node)
{
    return before(node, from) ? &from->links.older : &from->links.younger;
}

static void treap_insert(hx_policy_tree *tree, hx_policy_node *node)
{
    hx_policy_link *place = &tree->root, *older = &node->links.older, *younger = &node->links.younger;
    while (at(*place) && priority(at(*place)) > priority(node))
        place = towards(at(*place), node);
    for (hx_policy_node *rest = at(*place); rest;) {
        if (before(rest, node)) {
            *older = link_to(rest);
            older = &rest->links.younger;
            rest = at(*older);
        } else {
            *younger = link_to(rest);
            younger = &rest->links.older;
            rest = at(*younger);
        }
    }
    *older = *younger = link_to(NULL);
    *place = link_to(node);
    if (!tree->first || before(node, tree->first))
        tree->first = node;
    if (!tree->last || before(tree->last, node))
        tree->last = node;
}

static void treap_remove(hx_policy_tree *tree, hx_policy_node *node)
{
    hx_policy_link *place = &tree->root;
    hx_policy_node *older = at(node->links.older), *younger = at(node->links.younger);
    while (at(*place) != node)
        place = towards(at(*place), node);
    while (older && younger) {
        if (priority(older) > priority(younger)) {
            *place = link_to(older);
            place = &older->links.younger;
            older = at(*place);
        } else {
            *place = link_to(younger);
            place = &younger->links.older;
            younger = at(*place);
        }
    }
    *place = link_to(older ? older : younger);
    if (tree->first == node)
        for (tree->first = at(tree->root); tree->first && at(tree->first->links.older);)
            tree->first = at(tree->first->links.older);
    if (tree->last == node)
        for (tree->last = at(tree->root); tree->last && at(tree->last->links.younger);)
            tree->last = at(tree->last->links.younger);
}

hx_policy_node *hx_policy_tree_find(const hx_policy_tree *tree, uint64_t tick)
{
    for (size_t i = 0; i < HX_RECENT_LEAVES && tree->recent[i]; i++)
        if (tree->recent[i]->tick == tick)
            return tree->recent[i];
    hx_policy_node *node = at(tree->root);
    while (node && node->tick != tick)
        node = at(tick < node->tick ? node->links.older : node->links.younger);
    return node;
}

static void extend_ends(hx_policy_tree *tree, hx_policy_node *node)
{
    if (!tree->oldest || before(node, tree->oldest))
        tree->oldest = node;
    if (!tree->youngest || before(tree->youngest, node))
        tree->youngest = node;
}

void hx_policy_tree_insert(hx_policy_tree *tree, hx_policy_node *node)
{
    extend_ends(tree, node);
    for (size_t i = 0; i < HX_RECENT_LEAVES && node; i++) {
        hx_policy_node *earlier = tree->recent[i];
        tree->recent[i] = node;
        node = earlier;
    }
    if (node)
        treap_insert(tree, node);
}

void hx_policy_tree_remove(hx_policy_tree *tree, hx_policy_node *node)
{
    size_t i = 0;
    while (i < HX_RECENT_LEAVES && tree->recent[i] != node)
        i++;
    if (i == HX_RECENT_LEAVES)
        treap_remove(tree, node);
    for (; i < HX_RECENT_LEAVES; i++)
        tree->recent[i] = i + 1 < HX_RECENT_LEAVES ? tree->recent[i + 1] : NULL;
    if (node != tree->oldest && node != tree->youngest)
        return;
    tree->oldest = tree->first;
    tree->youngest = tree->last;
    for (i = 0; i < HX_RECENT_LEAVES && tree->recent[i]; i++)
        extend_ends(tree, tree->recent[i]);
}

/* Either may be NULL, for an end of the list. */
static void join(hx_policy_list *list, hx_policy_node *earlier, hx_policy_node *later)
{
    if (earlier)
        earlier->links.younger = link_to(later);
    else
        list->first = later;
    if (later)
        later->links.older = link_to(earlier);
    else
        list->last = earlier;
}

void hx_policy_list_insert(hx_policy_list *list, hx_policy_node *after, hx_policy_node *node)
{
    join(list, node, after ? hx_policy_list_next(after) : list->first);
    join(list, after, node);
}

void hx_policy_list_remove(hx_policy_list *list, hx_policy_node *node)
{
    join(list, at(node->links.older), at(node->links.younger));
}

hx_policy_node *hx_policy_list_next(const hx_policy_node *node)
{
    return at(node->links.younger);
}
