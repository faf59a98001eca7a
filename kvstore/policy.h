/* The eviction order of one tier: least recently used, leaves first. It sees nodes and their parents, and nothing of
 * keys or bytes. Not thread-safe.
 *
 * A node always sits just behind its parent, so a context is evicted from its end and a shared prefix outlives every
 * context that uses it. For that, a context's nodes must be used in order from its first. */
#ifndef HX_KVSTORE_POLICY_H
#define HX_KVSTORE_POLICY_H

#include "base/list.h"

typedef struct hx_policy_node {
    hx_link link;
} hx_policy_node;

typedef struct hx_policy {
    hx_link coldest_first;
} hx_policy;

void hx_policy_init(hx_policy *policy);
/* `parent` is NULL for a context's first block, and for an orphan: one whose parent is not in this tier. */
void hx_policy_admit(hx_policy *policy, hx_policy_node *node, hx_policy_node *parent, bool orphan);
void hx_policy_touch(hx_policy *policy, hx_policy_node *node, hx_policy_node *parent, bool orphan);
void hx_policy_remove(hx_policy *policy, hx_policy_node *node);
/* The candidates for eviction in turn, children before their parents. NULL starts and ends the walk. */
hx_policy_node *hx_policy_next_victim(const hx_policy *policy, const hx_policy_node *after);

#endif
