/* Who may call helixkv.v1.Pool and helixkv.internal.Peer. cluster/ runs their methods. Any thread. */
#ifndef HX_RPC_STORE_POOL_SERVICE_H
#define HX_RPC_STORE_POOL_SERVICE_H

#include "kvstore/remote_source.h"
#include "rpc/server/service.h"

/* cluster/ fills this in. */
typedef struct hx_pool_service {
    hx_cluster *cluster;
    const char *authorization; /* the header of its members */
    hx_status (*run)(hx_cluster *cluster, hx_call *call, const hx_grant *grant);
    void (*add_metrics)(hx_cluster *cluster, hx_metrics *metrics);
} hx_pool_service;

/* The methods for clients, members' lookups, and members' other methods, in the order that a server must list them. All
 * borrow `pool`; where it is NULL, they refuse every call. */
hx_rpc_service hx_pool_service_methods(const hx_pool_service *pool);
hx_rpc_service hx_pool_service_peer_lookups(const hx_pool_service *pool);
hx_rpc_service hx_pool_service_peer_methods(const hx_pool_service *pool);

#endif
