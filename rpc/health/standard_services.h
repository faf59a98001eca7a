/* gRPC's standard services, health and reflection. They need no credential, and each call has a thread of its own, so
 * they neither wait behind the store's calls nor take the threads of those. */
#ifndef HX_RPC_HEALTH_STANDARD_SERVICES_H
#define HX_RPC_HEALTH_STANDARD_SERVICES_H

#include "kvstore/store.h"
#include "rpc/server/service.h"

typedef struct hx_standard_services {
    hx_store *store; /* borrowed */
    bool runs_model;
    hx_canceller ending; /* fires when the server stops */
    pthread_mutex_t mutex;
    pthread_cond_t call_ended;
    hx_counter watches, others; /* running */
} hx_standard_services;

/* `services` must outlive the server that is given the result. */
hx_open_service hx_standard_services_init(hx_standard_services *services, hx_store *store, bool runs_model,
                                          hx_metrics *metrics);

#endif
