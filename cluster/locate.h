/* Telling a client which members should have a chain's shards. The call's thread. */
#ifndef HX_CLUSTER_LOCATE_H
#define HX_CLUSTER_LOCATE_H

#include "cluster/parts.h"

hx_status hx_locate_serve(hx_cluster *cluster, hx_call *call, const hx_grant *grant,
                          const Helixkv__V1__LocateRequest *request);

#endif
