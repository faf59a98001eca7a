/* The methods of helixkv.v1.Pool and helixkv.internal.Peer. Any thread, one for each call. */
#ifndef HX_CLUSTER_SERVICE_H
#define HX_CLUSTER_SERVICE_H

#include "cluster/parts.h"

/* An operation of hx_pool_service. */
hx_status hx_service_run(hx_cluster *cluster, hx_call *call, const hx_grant *grant);

#endif
