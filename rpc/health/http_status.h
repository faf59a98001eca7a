/* /metrics for Prometheus, and /health as JSON. */
#ifndef HX_RPC_HEALTH_HTTP_STATUS_H
#define HX_RPC_HEALTH_HTTP_STATUS_H

#include "rpc/http/http.h"
#include "rpc/store/store_service.h"

typedef struct hx_http_status {
    const hx_store_service *service;
    const hx_tenants *guard; /* if set, /metrics and the details of /health are for these tenants' operators */
} hx_http_status;

/* `status` must outlive the listener. */
void hx_http_add_status(hx_http *http, hx_http_status *status);

#endif
