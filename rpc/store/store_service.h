/* The methods of helixkv.v1.Store, on top of the store. One thread opens and closes it; each call has its own. */
#ifndef HX_RPC_STORE_STORE_SERVICE_H
#define HX_RPC_STORE_STORE_SERVICE_H

#include "kvstore/store.h"
#include "rpc/dataplane/memory_regions.h"
#include "rpc/server/service.h"

typedef struct hx_store_service hx_store_service;

/* Pointers are borrowed until the close. */
typedef struct hx_store_service_options {
    hx_store *store;
    hx_rpc_metrics *metrics;     /* it adds its own, and Stats reports all */
    uint32_t tenant_count;       /* 1 for a server that has none */
    int64_t join_ms;             /* how long a block waits for its other slices */
    bool in_process;             /* all its calls are, so it opens no socket */
    hx_local_file local_file;    /* the open fails if one that is advertised cannot be made */
    hx_local_calls *local_calls; /* serves the connections to that socket that are for calls */
} hx_store_service_options;

hx_status hx_store_service_open(const hx_store_service_options *options, hx_store_service **service_out);
/* It takes any method, and refuses those that it does not know, so it is the server's last. */
hx_rpc_service hx_store_service_methods(hx_store_service *service);
/* Lookups alone, which have worker pools of their own. */
hx_rpc_service hx_store_service_lookups(hx_store_service *service);
/* After the server has stopped. The store is then unused. */
void hx_store_service_close(hx_store_service *service);

#endif
