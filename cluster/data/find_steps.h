/* Finds which blocks of a chain's layer groups the pool has. Every member that may have one of the shards gets one
 * call, with the keys of all its steps, and the calls run side by side. Any thread. */
#ifndef HX_CLUSTER_DATA_FIND_STEPS_H
#define HX_CLUSTER_DATA_FIND_STEPS_H

#include "cluster/membership/members.h"
#include "kvstore/schema/step.h"

/* As `find_steps` of hx_remote_blocks. A member that fails to answer has nothing. */
hx_step_tiers *hx_find_steps(const hx_node *node, hx_members *members, hx_delete_tracker *tracker,
                             const hx_chain *chain, hx_range steps, bool everywhere);
/* Sends a FindStepsResponse. */
hx_status hx_find_steps_serve(hx_store *store, hx_call *call, const Helixkv__Internal__FindStepsRequest *request);

#endif
