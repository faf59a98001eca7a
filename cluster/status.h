/* The state of the pool, for an operator. The call's thread. */
#ifndef HX_CLUSTER_STATUS_H
#define HX_CLUSTER_STATUS_H

#include "cluster/parts.h"

/* Sends this member's DescribeResponse. */
hx_status hx_status_describe(hx_cluster *cluster, hx_call *call);
/* Asks every member, and sends a GetStatusResponse. */
hx_status hx_status_serve(hx_cluster *cluster, hx_call *call);

#endif
