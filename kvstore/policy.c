#include "kvstore/policy.h"

void hx_policy_init(hx_policy *policy)
{
    hx_list_init(&policy->coldest_first);
}

void hx_policy_admit(hx_policy *policy, hx_policy_node *node, hx_policy_node *parent, bool orphan)
{
    /* An orphan goes first. That also keeps a context that is larger than the tier from flushing its own start. */
    hx_link *head = &policy->coldest_first;
    hx_list_insert_before(orphan ? head->next : parent ? &parent->link : head, &node->link);
}

void hx_policy_touch(hx_policy *policy, hx_policy_node *node, hx_policy_node *parent, bool orphan)
{
    if (orphan)
        return;
    hx_policy_remove(policy, node);
    hx_policy_admit(policy, node, parent, false);
}

void hx_policy_remove(hx_policy *policy, hx_policy_node *node)
{
    (void)policy;
    hx_list_remove(&node->link);
}

hx_policy_node *hx_policy_next_victim(const hx_policy *policy, const hx_policy_node *after)
{
    hx_link *next = after ? after->link.next : policy->coldest_first.next;
    return next == &policy->coldest_first ? NULL : HX_CONTAINER(next, hx_policy_node, link);
}
