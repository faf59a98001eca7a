/* The options with which a server joins a pool. */
#ifndef HX_SERVER_POOL_H
#define HX_SERVER_POOL_H

#include "base/options/options.h"
#include "cluster/cluster.h"

#define HX_POOL_OPTIONS                                                                                                \
    HX_OPT_ETCD, HX_OPT_REPLICAS, HX_OPT_ADVERTISE, HX_OPT_POOL_SECRET_FILE, HX_OPT_PEER_TIMEOUT,                      \
        HX_OPT_REPAIR_BANDWIDTH, HX_OPT_TLS_CA, HX_OPT_ETCD_CA, HX_OPT_ETCD_CERT, HX_OPT_ETCD_KEY, HX_OPT_ETCD_USER,   \
        HX_OPT_ETCD_PASSWORD_FILE

/* Zeroed is no pool. */
typedef struct hx_server_pool {
    char *secret, *etcd_password;
    hx_credentials etcd_credentials, peer_credentials;
    hx_transport_settings transports; /* its owner sets these before the opening */
    hx_cluster *cluster;
} hx_server_pool;

/* Refuses options that do not go together. `listen` is resolved. */
hx_status hx_server_pool_check(const hx_options *options, const hx_address *listen);
/* Before the store opens: refuses what would evict this node's part of the named contexts. */
hx_status hx_server_pool_check_store(const hx_options *options, const hx_store_options *budgets);
/* These three do nothing without --etcd. Close it even after a failure. */
hx_status hx_server_pool_open(const hx_options *options, const hx_store_options *budgets, hx_store *store,
                              hx_server_pool *own);
hx_status hx_server_pool_join(const hx_options *options, const hx_server_pool *own, const hx_address *listening);
void hx_server_pool_close(hx_server_pool *own);

#endif
