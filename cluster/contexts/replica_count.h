/* Counting the copies of the named contexts, from what each member says that it holds. The call's thread. */
#ifndef HX_CLUSTER_CONTEXTS_REPLICA_COUNT_H
#define HX_CLUSTER_CONTEXTS_REPLICA_COUNT_H

#include "cluster/contexts/local_replicas.h"
#include "cluster/membership/view.h"

/* Sends a ListPortionsResponse. */
hx_status hx_replica_count_serve(hx_local_replicas *replicas, hx_call *call,
                                 const Helixkv__Internal__ListPortionsRequest *request);
/* For each of etcd's names, the fewest copies that its manifest or one of its shards has on the members that are no
 * suspects. HX_UNSUPPORTED if one of them is of a release that cannot say. */
hx_status hx_replica_count(const hx_view *view, const hx_etcd_list *names, uint32_t *copies_out);

#endif
