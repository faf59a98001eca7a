/* The methods of helixkv.v1.Engine. Any thread, one for each call. */
#ifndef HX_RPC_API_ENGINE_SERVICE_H
#define HX_RPC_API_ENGINE_SERVICE_H

#include "rpc/api/inference.h"
#include "rpc/transport/transport.h"

bool hx_engine_service_has(const char *path);
/* For a call whose grant may write: reads its request and sends its responses. The caller finishes it. `model` is NULL
 * on a server that runs none. */
hx_status hx_engine_service_run(const hx_served_model *model, hx_call *call, const hx_grant *grant);

#endif
