/* Registers the store, the engine, the HTTP APIs, the pool and health with one RPC server, and starts it. One thread
 * starts and stops them. */
#ifndef HX_SERVER_SERVICES_H
#define HX_SERVER_SERVICES_H

#include "rpc/api/inference.h"
#include "rpc/store/pool_service.h"

typedef struct hx_services hx_services;

/* Pointers are borrowed until the stop. */
typedef struct hx_services_options {
    hx_address address;                /* resolved; whether it is safe to listen there is for the caller to judge */
    unsigned socket_mode;              /* if that is a Unix socket; 0 leaves it private */
    const char *local_socket;          /* for shared memory; NULL puts it beside a Unix socket */
    int64_t stall_ms;                  /* a call that makes no progress for this long is ended */
    const hx_address *http;            /* likewise resolved, for /metrics, /health and a model; or NULL */
    bool guard_status;                 /* only operators may see /metrics, and the details of /health */
    const hx_served_model *model;      /* may be NULL */
    const hx_tenants *tenants;         /* NULL serves everybody, as the default tenant */
    const hx_credentials *credentials; /* may be NULL */
    const hx_pool_service *pool;       /* may be NULL */
    struct hx_ucx *ucx;                /* may be NULL */
} hx_services_options;

/* Serves `store`, which it borrows, on threads of its own. */
hx_status hx_services_start(hx_store *store, const hx_services_options *options, hx_services **services_out);
/* With the real port. Lives until the stop. */
const hx_address *hx_services_address(const hx_services *services);
/* The same for HTTP; NULL if that is off. */
const hx_address *hx_services_http_address(const hx_services *services);
/* Gives running calls a moment, cancels the rest and frees all. The store is then unused. */
void hx_services_stop(hx_services *services);

#endif
