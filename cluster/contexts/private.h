/* What the files of this folder share. Nothing outside it includes this. */
#ifndef HX_CLUSTER_CONTEXTS_PRIVATE_H
#define HX_CLUSTER_CONTEXTS_PRIVATE_H

#include "cluster/contexts/contexts.h"

/* In one call. */
enum { HX_MAX_HOLDS = 1024 };

struct hx_pool_contexts {
    const hx_node *node;
    hx_members *members;
    hx_delete_tracker *tracker;
    hx_local_replicas *replicas;
    hx_manifest_gc *gc;
    hx_throttle *intake;
    hx_counter restored_bytes, unsettled_contexts;
    hx_counter released_shards, tried_generation;
    hx_counter repair_calls; /* that are being served */

    /* The repair thread's: when it last had every replica looked at, and how much damage the store had found then */
    int64_t reviewed_ns;
    uint64_t reviewed_damage;
};

#endif
