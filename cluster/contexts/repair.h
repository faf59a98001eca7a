/* Bringing this node's named shards to their owners, whoever those are now. One thread. */
#ifndef HX_CLUSTER_CONTEXTS_REPAIR_H
#define HX_CLUSTER_CONTEXTS_REPAIR_H

#include "cluster/contexts/contexts.h"

/* Tries each replica that has not been settled among the present members, once they have stood still for a while.
 * After the store has found damage, and once an hour, none counts as settled. */
hx_status hx_repair_run(hx_pool_contexts *contexts);

/* ---- Any thread */

size_t hx_repair_count_unsettled(hx_pool_contexts *contexts, const hx_view *view);
/* Whether each replica has been tried among these members, or needs nothing. */
bool hx_repair_has_tried(hx_pool_contexts *contexts, const hx_view *view);
/* How many shards it has handed over and left as cache, since the start. */
uint64_t hx_repair_released_shards(const hx_pool_contexts *contexts);

#endif
