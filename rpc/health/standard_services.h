/* gRPC's standard services, health and reflection. They need no credential, and each call has a thread of its own, so
 * they neither wait behind the store's calls nor take the threads of those. */
#ifndef HX_RPC_HEALTH_STANDARD_SERVICES_H
#define HX_RPC_HEALTH_STANDARD_SERVICES_H

#include "kvstore/store.h"
#include "rpc/transport/transport.h"

typedef struct hx_standard_calls {
    hx_store *store; /* borrowed */
    bool runs_model;
    hx_canceller ending; /* fires when the server stops */
    pthread_mutex_t mutex;
    pthread_cond_t call_ended;
    hx_counter watches, others; /* running */
} hx_standard_calls;

void hx_standard_calls_init(hx_standard_calls *calls, hx_store *store, bool runs_model, hx_metrics *metrics);
/* Takes the call over if it is for one of these services. Never waits. */
bool hx_standard_calls_take(hx_standard_calls *calls, hx_call *call);
/* Tells the watchers that the server is going, and waits for all calls to end, or for the deadline. */
void hx_standard_calls_stop(hx_standard_calls *calls, int64_t deadline_ns);

#endif
