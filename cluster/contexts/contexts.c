#include "cluster/contexts/contexts.h"

#include "cluster/contexts/private.h"

hx_status hx_pool_contexts_open(const hx_node *node, hx_members *members, hx_delete_tracker *tracker,
                                hx_local_replicas *replicas, hx_manifest_gc *gc, hx_throttle *intake,
                                hx_pool_contexts **contexts_out)
{
    hx_pool_contexts *contexts = malloc(sizeof *contexts);
    if (!contexts)
        return HX_OUT_OF_MEMORY();
    *contexts = (hx_pool_contexts){.node = node,
                                   .members = members,
                                   .tracker = tracker,
                                   .replicas = replicas,
                                   .gc = gc,
                                   .intake = intake,
                                   .reviewed_ns = hx_now_ns()};
    *contexts_out = contexts;
    return HX_OK;
}

void hx_pool_contexts_close(hx_pool_contexts *contexts)
{
    free(contexts);
}

void hx_pool_contexts_add_metrics(const hx_pool_contexts *contexts, hx_metrics *metrics)
{
    hx_metrics_add(metrics, HX_POOL_METRICS, "restored_bytes", HX_COUNTER, &contexts->restored_bytes,
                   "Bytes fetched to restore or move replicas.");
    hx_metrics_add(metrics, HX_POOL_METRICS, "unsettled_contexts", HX_GAUGE, &contexts->unsettled_contexts,
                   "Named contexts here that may lack replicas.");
}

uint64_t hx_pool_contexts_restored_bytes(const hx_pool_contexts *contexts)
{
    return contexts->restored_bytes;
}
