/* grpc.reflection's ServerReflectionInfo, v1 and v1alpha alike, over the schemas of proto/descriptors.h. */
#ifndef HX_RPC_HEALTH_REFLECTION_H
#define HX_RPC_HEALTH_REFLECTION_H

#include "rpc/transport/transport.h"

/* On the call's thread. The caller finishes the call with the result. */
hx_status hx_reflection_serve(hx_call *call, bool runs_model);

#endif
