#include "cluster/deletes/deletes.h"

#include "cluster/deletes/private.h"

hx_status hx_pool_deletes_open(const hx_node *node, hx_members *members, hx_delete_tracker *tracker, hx_manifest_gc *gc,
                               hx_pool_contexts *contexts, hx_pool_namespaces *namespaces,
                               hx_pool_deletes **deletes_out)
{
    hx_pool_deletes *deletes = malloc(sizeof *deletes);
    if (!deletes)
        return HX_OUT_OF_MEMORY();
    *deletes = (hx_pool_deletes){node, members, tracker, gc, contexts, namespaces, .delete_log_lock = HX_MONITOR_INIT};
    *deletes_out = deletes;
    return HX_OK;
}

void hx_pool_deletes_close(hx_pool_deletes *deletes)
{
    free(deletes);
}

void hx_pool_deletes_add_metrics(const hx_pool_deletes *deletes, hx_metrics *metrics)
{
    hx_metrics_add(metrics, HX_POOL_METRICS, "missed_deletes", HX_COUNTER, &deletes->missed_deletes,
                   "Times that it dropped a tenant's cache for deletes that were no longer in the log.");
}
