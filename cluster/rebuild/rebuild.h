/* Bringing back what etcd has lost. Every member keeps a copy of the pool's keys. One that finds etcd behind its copy
 * starts a new epoch, and makes etcd's keys those of the copy; one that comes later with a newer copy does the same for
 * the keys that have not changed since. A copy has only what was committed, and lacks what was deleted. */
#ifndef HX_CLUSTER_REBUILD_REBUILD_H
#define HX_CLUSTER_REBUILD_REBUILD_H

#include "cluster/state.h"

/* The `check_listing` of hx_etcd_options, for a cluster. */
hx_status hx_rebuild_check(void *context, const hx_etcd_list *copy, const hx_etcd_list *listing);

#endif
