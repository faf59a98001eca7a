/* The methods of helixkv.v1.Engine. Any thread, one for each call. */
#ifndef HX_RPC_API_ENGINE_SERVICE_H
#define HX_RPC_API_ENGINE_SERVICE_H

#include "rpc/api/inference.h"
#include "rpc/server/service.h"

/* Borrows `model`, which is NULL on a server that runs none. */
hx_rpc_service hx_engine_service_methods(const hx_served_model *model);

#endif
