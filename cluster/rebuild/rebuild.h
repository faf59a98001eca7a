/* Bringing back what etcd has lost. Every member keeps a copy of the pool's keys. One that finds etcd behind its copy
 * starts a new epoch, and makes etcd's keys those of the copy; one that comes later with a newer copy does the same for
 * the keys that have not changed since. A copy has only what was committed, and lacks what was deleted. */
#ifndef HX_CLUSTER_REBUILD_REBUILD_H
#define HX_CLUSTER_REBUILD_REBUILD_H

#include "cluster/contexts/local_replicas.h"
#include "cluster/membership/delete_tracker.h"

typedef struct hx_rebuilder hx_rebuilder;

/* Borrows its arguments. `copy_path` is the file with this node's copy, for an error. */
hx_status hx_rebuilder_open(const hx_node *node, hx_delete_tracker *tracker, hx_local_replicas *replicas,
                            const char *copy_path, hx_rebuilder **rebuilder_out);
/* Takes NULL. */
void hx_rebuilder_close(hx_rebuilder *rebuilder);

/* As `check_listing` of hx_etcd_options, and on its thread. */
hx_status hx_rebuild_check(hx_rebuilder *rebuilder, const hx_etcd_list *copy, const hx_etcd_list *listing);

#endif
