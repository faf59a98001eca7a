/* grpc.health.v1.Health. The call's thread; the caller finishes the call with the result. */
#ifndef HX_RPC_HEALTH_HEALTH_H
#define HX_RPC_HEALTH_HEALTH_H

#include "kvstore/remote_source.h"
#include "rpc/transport/transport.h"

hx_status hx_health_check(hx_store *store, bool runs_model, hx_call *call);
/* Until the client goes, the call's time is up, or `ending` fires. */
hx_status hx_health_watch(hx_store *store, bool runs_model, hx_call *call, hx_canceller *ending);

#endif
