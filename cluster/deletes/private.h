/* What the files of this folder share. Nothing outside it includes this. */
#ifndef HX_CLUSTER_DELETES_PRIVATE_H
#define HX_CLUSTER_DELETES_PRIVATE_H

#include "base/monitor.h"
#include "cluster/deletes/deletes.h"

struct hx_pool_deletes {
    const hx_node *node;
    hx_members *members;
    hx_delete_tracker *tracker;
    hx_manifest_gc *gc;
    hx_pool_contexts *contexts;
    hx_pool_namespaces *namespaces;
    hx_monitor delete_log_lock;
    bool is_appending; /* while a delete is numbered, so that this node's own do not compete */
    hx_counter missed_deletes;
};

#endif
