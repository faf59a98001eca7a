/* The parts of one node's cluster, in the order in which they are opened. Only this folder's own files see it, and
 * they hand each call on to the part that does the work. */
#ifndef HX_CLUSTER_PARTS_H
#define HX_CLUSTER_PARTS_H

#include "cluster/cluster.h"
#include "cluster/data/replicated_put.h"
#include "cluster/deletes/deletes.h"
#include "cluster/moves/adoption.h"
#include "cluster/moves/mover.h"
#include "cluster/rebuild/rebuild.h"

struct hx_cluster {
    hx_node node;
    hx_canceller stopping;
    hx_path copy_path; /* of etcd's keys; empty without a disk tier */
    char authorization[sizeof "Bearer " + 2 * (size_t)HX_KEY_BYTES];
    hx_throttle intake; /* of repairs and moves */

    hx_delete_tracker *tracker;
    hx_members *members;
    hx_fetcher *fetcher;
    hx_replicator *replicator;
    hx_local_replicas *replicas;
    hx_manifest_gc *gc;
    hx_pool_contexts *contexts;
    hx_pool_namespaces *namespaces;
    hx_pool_deletes *deletes;
    hx_mover *mover;
    hx_adopter *adopter;
    hx_rebuilder *rebuilder;
    _Atomic(struct hx_background_tasks *) tasks; /* NULL while it opens */

    hx_remote_source source;
    hx_pool_service service;
};

/* Whether it is draining, and has handed over its named contexts and its cache. */
static inline bool hx_cluster_is_drained(hx_cluster *cluster)
{
    if (!hx_members_is_draining(cluster->members) || hx_local_replicas_count(cluster->replicas, NULL, NULL))
        return false;
    hx_view *view = hx_view_take(cluster->members);
    bool is_drained = hx_view_is_draining(view) && !hx_mover_progress(cluster->mover, view).is_moving;
    hx_view_release(view);
    return is_drained;
}

#endif
