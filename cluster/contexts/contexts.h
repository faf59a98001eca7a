/* The pool's named contexts. Lookups, commits, holds and repair each have a header in this folder, and take this
 * handle. */
#ifndef HX_CLUSTER_CONTEXTS_CONTEXTS_H
#define HX_CLUSTER_CONTEXTS_CONTEXTS_H

#include "cluster/contexts/manifest_gc.h"
#include "cluster/data/throttle.h"

typedef struct hx_pool_contexts hx_pool_contexts;

/* Borrows its arguments. `intake` paces what repairs fetch. */
hx_status hx_pool_contexts_open(const hx_node *node, hx_members *members, hx_delete_tracker *tracker,
                                hx_local_replicas *replicas, hx_manifest_gc *gc, hx_throttle *intake,
                                hx_pool_contexts **contexts_out);
/* Once no other thread uses it. Takes NULL. */
void hx_pool_contexts_close(hx_pool_contexts *contexts);
void hx_pool_contexts_add_metrics(const hx_pool_contexts *contexts, hx_metrics *metrics);
/* That this node has fetched to restore or move replicas. Any thread. */
uint64_t hx_pool_contexts_restored_bytes(const hx_pool_contexts *contexts);

#endif
