/* Decides when admitted calls start. Worker pools share no thread and no place to wait, so a flood fills only its own.
 * Within one, a call that is waiting for its client counts against that client's connection alone, so a frozen client
 * holds up nobody else. A call that has waited for the store counts only by its memory. Any thread. */
#ifndef HX_RPC_SERVER_WORKER_POOL_H
#define HX_RPC_SERVER_WORKER_POOL_H

#include "rpc/server/service.h"

typedef struct hx_worker_pools hx_worker_pools;

enum { HX_MAX_WORKER_POOLS = HX_CALL_CLASSES * (HX_MAX_TENANTS + 1) };

typedef struct hx_admitted_call {
    hx_call *call; /* or else `request` */
    hx_http_request *request;
    const hx_grant *grant;
    const hx_rpc_service *service; /* of `call` */
    size_t body_bytes;
} hx_admitted_call;

typedef struct hx_worker_pool_limits {
    hx_call_quota quota;
    size_t threads;             /* that it has while none is stuck */
    uint64_t set_aside_bytes;   /* for calls that have waited for the store; without room, they keep their places */
    hx_call_counters *counters; /* borrowed; worker pools may share them */
} hx_worker_pool_limits;

typedef struct hx_worker_pools_options {
    hx_store *store;       /* borrowed; asked only whether its DRAM is short */
    hx_listener *listener; /* borrowed */
    hx_metrics *metrics;
    uint32_t tenant_count;               /* 0 for a server that has none */
    const hx_worker_pool_limits *limits; /* of each worker pool; for opening only */
    size_t count;
    /* Runs a call to its end, on a fiber if its service allows. */
    void (*run)(void *context, hx_admitted_call call);
    void *context;
} hx_worker_pools_options;

hx_status hx_worker_pools_open(const hx_worker_pools_options *options, hx_worker_pools **pools_out);
/* Never waits. After a failure the call is still the caller's. */
hx_status hx_worker_pools_add(hx_worker_pools *all, size_t index, hx_admitted_call call);
/* Takes no more calls, and waits for those that it has until the deadline. */
void hx_worker_pools_stop(hx_worker_pools *all, int64_t deadline_ns);
/* Waits for all its calls and threads. Takes NULL. */
void hx_worker_pools_close(hx_worker_pools *all);

#endif
