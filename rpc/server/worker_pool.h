/* Gives admitted calls their threads. Lanes share no thread and no place to wait, so a flood fills only its own. Within
 * a lane, a call that is waiting for its client counts against that client's connection alone, so a frozen client holds
 * up nobody else. Any thread. */
#ifndef HX_RPC_SERVER_WORKER_POOL_H
#define HX_RPC_SERVER_WORKER_POOL_H

#include "rpc/access/tenants.h"
#include "rpc/http/http.h"
#include "rpc/transport/transport.h"

typedef struct hx_call_queue hx_call_queue;

typedef struct hx_admitted_call {
    hx_call *call; /* or else `request` */
    hx_http_request *request;
    const hx_grant *grant;
    size_t body_bytes;
} hx_admitted_call;

typedef struct hx_lane_options {
    hx_call_quota quota;
    hx_call_counters *counters; /* borrowed; lanes may share them */
} hx_lane_options;

typedef struct hx_call_queue_options {
    hx_store *store; /* borrowed */
    hx_metrics *metrics;
    uint32_t tenant_count; /* 0 for a server that has none */
    const hx_lane_options *lanes;
    size_t lane_count;
    /* Runs a call to its end, on one of the lane's threads. */
    void (*run)(void *context, hx_admitted_call call);
    void *context;
} hx_call_queue_options;

hx_status hx_call_queue_open(const hx_call_queue_options *options, hx_call_queue **queue_out);
/* Never waits. After a failure the call is still the caller's. */
hx_status hx_call_queue_add(hx_call_queue *queue, size_t lane, hx_admitted_call call);
/* Takes no more calls, and waits for those that it has until the deadline. */
void hx_call_queue_stop(hx_call_queue *queue, int64_t deadline_ns);
/* Waits for all its calls and threads. Takes NULL. */
void hx_call_queue_close(hx_call_queue *queue);

#endif
