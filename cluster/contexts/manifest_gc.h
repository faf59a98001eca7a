/* Which manifests are still wanted. One is while a name in etcd has its key, or while its put has a pending key there,
 * which goes with the lease of the node that runs the put. So no clock decides it. Any thread. */
#ifndef HX_CLUSTER_CONTEXTS_MANIFEST_GC_H
#define HX_CLUSTER_CONTEXTS_MANIFEST_GC_H

#include "cluster/contexts/local_replicas.h"

#define HX_POOL_LOST "etcd has lost the pool's keys; try again when the members have rebuilt them"

hx_etcd_key hx_pending_key(const hx_key *manifest_key);
/* Removes a pending key: now, or else in the first hx_manifest_gc_retry that reaches etcd. */
void hx_manifest_gc_give_up(hx_cluster *cluster, const hx_etcd_key *pending);
/* Unless it `tries`, it only frees the list. */
void hx_manifest_gc_retry(hx_cluster *cluster, bool tries);
/* Whether the context's name has this manifest. */
hx_status hx_manifest_gc_is_named(hx_cluster *cluster, const hx_replica_state *state, hx_freshness freshness,
                                  bool *named_out);
/* Drops the portions that are not wanted. The mirror is not believed for the name that is given, if one is. */
hx_status hx_manifest_gc_collect(hx_cluster *cluster, const char *tenant, const char *name);
/* The same before a delete of that context, or of any of the tenant's if the name is NULL. A put in progress may hold
 * some of its blocks, which then go if that put fails. `with_blocks` is for a delete whose sender had no manifest. */
hx_status hx_manifest_gc_collect_deleted(hx_cluster *cluster, const char *tenant, const char *name, bool purge,
                                         bool with_blocks);
/* The same before missed deletes are applied. A context that has been deleted loses its blocks here, as its entry in
 * the log may list none. */
hx_status hx_manifest_gc_collect_missed(hx_cluster *cluster, const char *tenant, bool purge);
/* Fails unless etcd still holds this node's pool. One that was emptied would make all data look deleted. */
hx_status hx_manifest_gc_check_pool(hx_cluster *cluster);

#endif
