/* Which manifests are still wanted. One is while a name in etcd has its key, or while its put has a pending key there,
 * which goes with the lease of the node that runs the put. So no clock decides it. Any thread. */
#ifndef HX_CLUSTER_CONTEXTS_MANIFEST_GC_H
#define HX_CLUSTER_CONTEXTS_MANIFEST_GC_H

#include "cluster/contexts/local_replicas.h"
#include "cluster/membership/members.h"
#include "cluster/records/keys.h"

typedef struct hx_manifest_gc hx_manifest_gc;

/* Borrows its arguments. */
hx_status hx_manifest_gc_open(const hx_node *node, hx_members *members, hx_delete_tracker *tracker,
                              hx_local_replicas *replicas, hx_manifest_gc **gc_out);
/* Takes NULL. */
void hx_manifest_gc_close(hx_manifest_gc *gc);
/* For one background thread: collects if anything has happened since the last time. `etcd_changes` only grows. */
hx_status hx_manifest_gc_run(hx_manifest_gc *gc, uint64_t etcd_changes);

/* Removes the pending key of a put that has failed: now, or else in the first pass that reaches etcd. */
void hx_manifest_gc_abandon(hx_manifest_gc *gc, const hx_etcd_key *pending);
/* Whether the context's name has this manifest. */
hx_status hx_replica_is_named(const hx_node *node, const hx_replica_state *state, hx_freshness freshness,
                              bool *named_out);
/* Drops the replicas that are not wanted. The mirror is not believed for the name that is given, if one is. */
hx_status hx_manifest_gc_collect(hx_manifest_gc *gc, const char *tenant, const char *name);
/* The same before a delete of that context, or of any of the tenant's if the name is NULL. A put in progress may hold
 * some of its blocks, which then go if that put fails. `with_blocks` is for a delete whose sender had no manifest. */
hx_status hx_manifest_gc_collect_deleted(hx_manifest_gc *gc, const char *tenant, const char *name, bool purge,
                                         bool with_blocks);
/* The same before missed deletes are applied. A context that has been deleted loses its blocks here, as its entry in
 * the log may list none. */
hx_status hx_manifest_gc_collect_missed(hx_manifest_gc *gc, const char *tenant, bool purge);
#endif
