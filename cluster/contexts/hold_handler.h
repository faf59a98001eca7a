/* The Hold calls: a member keeps a manifest and pins some of its shards, fetching those that it lacks. Any thread. */
#ifndef HX_CLUSTER_CONTEXTS_HOLD_HANDLER_H
#define HX_CLUSTER_CONTEXTS_HOLD_HANDLER_H

#include "cluster/contexts/contexts.h"

hx_status hx_hold_serve(hx_pool_contexts *contexts, const Helixkv__Internal__HoldRequest *request,
                        Helixkv__Internal__HoldResponse *response);
/* The caller frees the response's list, even after a failure. */
hx_status hx_hold_serve_many(hx_pool_contexts *contexts, const Helixkv__Internal__HoldManyRequest *request,
                             Helixkv__Internal__HoldManyResponse *response);

#endif
