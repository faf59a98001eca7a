/* The server: accepts gRPC calls and HTTP requests, and runs each on one of a bounded set of threads. */
#ifndef HX_RPC_SERVER_SERVER_H
#define HX_RPC_SERVER_SERVER_H

#include "kvstore/remote_source.h"
#include "rpc/access/tenants.h"
#include "rpc/transport/transport.h"

typedef struct hx_rpc_server hx_rpc_server;
typedef struct hx_served_model hx_served_model;

/* The services of a pool, which cluster/ fills in. */
typedef struct hx_pool_service {
    hx_cluster *cluster;
    const char *authorization; /* the header of its members */
    hx_status (*run)(hx_cluster *cluster, hx_call *call, const hx_grant *grant);
    void (*add_metrics)(hx_cluster *cluster, hx_metrics *metrics);
} hx_pool_service;

typedef struct hx_rpc_server_options {
    hx_address address;                /* resolved; whether it is safe to listen there is for the caller to judge */
    int64_t stall_ms;                  /* a call that makes no progress for this long is ended */
    const hx_address *http;            /* likewise resolved, for /metrics, /health and a model; or NULL */
    bool guard_status;                 /* only operators may see /metrics, and the details of /health */
    const hx_served_model *model;      /* borrowed; may be NULL */
    const hx_tenants *tenants;         /* borrowed; NULL serves everybody, as the default tenant */
    const hx_credentials *credentials; /* may be NULL */
    const hx_pool_service *pool;       /* borrowed; may be NULL */
} hx_rpc_server_options;

/* Serves `store`, which it borrows, on threads of its own. */
hx_status hx_rpc_server_start(hx_store *store, const hx_rpc_server_options *options, hx_rpc_server **server_out);
/* With the real port. Lives as long as the server. */
const hx_address *hx_rpc_server_address(const hx_rpc_server *server);
/* The same for HTTP; NULL if that is off. */
const hx_address *hx_rpc_server_http_address(const hx_rpc_server *server);
/* Gives running calls a moment, cancels the rest and frees the server. The store is then unused. */
void hx_rpc_server_stop(hx_rpc_server *server);

#endif
