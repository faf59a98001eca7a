/* The methods of helixkv.v1.Store, on top of the store. Any thread, one for each call. */
#ifndef HX_RPC_STORE_STORE_SERVICE_H
#define HX_RPC_STORE_STORE_SERVICE_H

#include "kvstore/store.h"
#include "rpc/access/tenants.h"
#include "rpc/dataplane/memory_regions.h"
#include "rpc/transport/transport.h"
#include "rpc/transport/wire.h"

typedef struct hx_store_service {
    hx_store *store;                  /* borrowed */
    hx_metrics metrics;               /* the server's own, which Stats reports after the store's */
    const hx_metrics *engine_metrics; /* borrowed, and reported last; NULL without a model */
    hx_counter leases;                /* that a Get or the transport still holds */
    hx_memory_regions *registry;      /* borrowed; NULL where buffers cannot be shared */
    int64_t join_ms;                  /* how long a block waits for its other slices */
    bool in_pool;
    hx_counter local_calls;
    hx_call_counters calls[HX_MAX_TENANTS];
} hx_store_service;

/* A call whose first request has been read. */
typedef struct hx_exchange {
    hx_store_service *service;
    hx_store *store;
    hx_call *call;
    const char *tenant;
    const hx_grant *grant;
    const void *request;
    hx_cursor data;  /* of that request */
    hx_chain *chain; /* if the request has one */
} hx_exchange;

/* Whether the grant allows the method at all. */
hx_status hx_store_service_authorize(const char *path, const hx_grant *grant);
/* For a call that was authorized: reads its requests and sends its responses. The caller finishes it. */
hx_status hx_store_service_run(hx_store_service *service, hx_call *call, const hx_grant *grant);

#endif
