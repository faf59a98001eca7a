/* The pool's deletes. Sending, logging and applying them each have a header in this folder, and take this handle. */
#ifndef HX_CLUSTER_DELETES_DELETES_H
#define HX_CLUSTER_DELETES_DELETES_H

#include "cluster/contexts/contexts.h"
#include "cluster/contexts/namespaces.h"

typedef struct hx_pool_deletes hx_pool_deletes;

/* Borrows its arguments. */
hx_status hx_pool_deletes_open(const hx_node *node, hx_members *members, hx_delete_tracker *tracker, hx_manifest_gc *gc,
                               hx_pool_contexts *contexts, hx_pool_namespaces *namespaces,
                               hx_pool_deletes **deletes_out);
/* Once no other thread uses it. Takes NULL. */
void hx_pool_deletes_close(hx_pool_deletes *deletes);
void hx_pool_deletes_add_metrics(const hx_pool_deletes *deletes, hx_metrics *metrics);

#endif
