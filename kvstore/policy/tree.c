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

void hx_policy_tree_insert(hx_policy_tree *tree, hx_policy_node *node)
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
    if (!tree->oldest || before(node, tree->oldest))
        tree->oldest = node;
    if (!tree->youngest || before(tree->youngest, node))
        tree->youngest = node;
}

void hx_policy_tree_remove(hx_policy_tree *tree, hx_policy_node *node)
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
    if (tree->oldest == node)
        for (tree->oldest = at(tree->root); tree->oldest && at(tree->oldest->links.older);)
            tree->oldest = at(tree->oldest->links.older);
    if (tree->youngest == node)
        for (tree->youngest = at(tree->root); tree->youngest && at(tree->youngest->links.younger);)
            tree->youngest = at(tree->youngest->links.younger);
}

hx_policy_node *hx_policy_tree_find(const hx_policy_tree *tree, uint64_t tick)
{
    hx_policy_node *node = at(tree->root);
    while (node && node->tick != tick)
        node = at(tick < node->tick ? node->links.older : node->links.younger);
    return node;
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
