/* Accepts gRPC calls and HTTP requests, checks who sent them, and has a service run each on one of a bounded set of
 * threads. One thread starts and stops it. */
#ifndef HX_RPC_SERVER_SERVER_H
#define HX_RPC_SERVER_SERVER_H

#include "rpc/server/service.h"
#include "rpc/transport/local/calls.h"

typedef struct hx_rpc_server hx_rpc_server;

enum { HX_MAX_RPC_SERVICES = 8 };

/* Pointers are borrowed until the stop, but for `http` and `http_routes`, which only the start reads. */
typedef struct hx_rpc_server_options {
    hx_address address;                /* resolved; whether it is safe to listen there is for the caller to judge */
    int64_t stall_ms;                  /* a call that makes no progress for this long is ended */
    const hx_credentials *credentials; /* may be NULL */
    struct hx_ucx *ucx;                /* may be NULL */
    const hx_tenants *tenants;         /* NULL serves everybody, as the default tenant */
    const char *member_authorization;  /* the header of the pool's members, or NULL */
    hx_call_quota long_calls;          /* for a server without tenants; zeroed, a tenant's calls all count as short */
    hx_store *store;                   /* a frozen client loses its calls when this needs their DRAM */
    hx_rpc_metrics *metrics;
    hx_local_calls *local_calls; /* it takes these as it does gRPC's */

    hx_open_service open_service;
    hx_rpc_service services[HX_MAX_RPC_SERVICES]; /* the first that has a method gets it; the last takes all */

    const hx_http_options *http; /* or NULL */
    const hx_http_route *http_routes;
    size_t http_route_count;
    hx_http_service http_service; /* for all other paths; may be zeroed */
} hx_rpc_server_options;

hx_status hx_rpc_server_start(const hx_rpc_server_options *options, hx_rpc_server **server_out);
/* With the real port. Lives as long as the server. */
const hx_address *hx_rpc_server_address(const hx_rpc_server *server);
/* The same for HTTP; NULL if that is off. */
const hx_address *hx_rpc_server_http_address(const hx_rpc_server *server);
/* Gives running calls a moment, cancels the rest and frees the server. No service is called after it. */
void hx_rpc_server_stop(hx_rpc_server *server);

#endif
