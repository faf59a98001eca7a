/* /metrics for Prometheus, and /health as JSON. The pages are written on the HTTP listener's thread. */
#ifndef HX_RPC_HEALTH_HTTP_STATUS_H
#define HX_RPC_HEALTH_HTTP_STATUS_H

#include "kvstore/store.h"
#include "rpc/server/service.h"

/* All is borrowed. */
typedef struct hx_http_status {
    hx_store *store;
    const hx_rpc_metrics *metrics;
    const hx_tenants *guard; /* if set, /metrics and the details of /health are for these tenants' operators */
} hx_http_status;

enum { HX_STATUS_ROUTES = 2 };

/* `pages` must outlive the listener. */
void hx_http_status_routes(hx_http_status *pages, hx_http_route routes_out[HX_STATUS_ROUTES]);

#endif
