/* /metrics for Prometheus, and /health as JSON. */
#ifndef HX_RPC_HTTP_STATUS_H
#define HX_RPC_HTTP_STATUS_H

#include "rpc/http.h"
#include "rpc/store_service.h"

/* `service` must outlive the listener. */
void hx_http_add_status(hx_http *http, hx_store_service *service);

#endif
