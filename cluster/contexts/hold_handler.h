/* What a member does when it is asked to hold shards of a named context. Any thread. */
#ifndef HX_CLUSTER_CONTEXTS_HOLD_HANDLER_H
#define HX_CLUSTER_CONTEXTS_HOLD_HANDLER_H

#include "cluster/state.h"

hx_status hx_hold_serve(hx_cluster *cluster, const Helixkv__Internal__HoldRequest *request,
                        Helixkv__Internal__HoldResponse *response);

#endif
