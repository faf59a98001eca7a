/* One node's part in a pool. docs/guides/pool.md has the design. Opening it makes the pool the store's remote source.
 */
#ifndef HX_CLUSTER_CLUSTER_H
#define HX_CLUSTER_CLUSTER_H

#include "kvstore/remote_source.h"
#include "rpc/store/pool_service.h"

/* All is borrowed until the close. */
typedef struct hx_cluster_options {
    const char *etcd;
    const hx_credentials *etcd_credentials;
    const char *etcd_user, *etcd_password;  /* or NULL */
    const hx_credentials *peer_credentials; /* for TLS alone */
    const char *secret;                     /* may be empty */
    bool stays_local;   /* no member beyond loopback is dialled, as the secret would go there in the clear */
    hx_address address; /* that it will join with, if that has a port yet */
    uint32_t replicas;
    bool insists_on_replicas; /* or else a pool that exists keeps its own number */
    int64_t timeout_ms;       /* for a silent peer */
    const char *data_dir;     /* NULL without a disk tier, and then the node takes no share */
    uint64_t disk_bytes;
    uint64_t repair_bytes_per_s; /* 0 is no limit */
    uint32_t tenant_count;
    hx_transport_settings transports;
} hx_cluster_options;

/* Whether the directory has replicas of a pool's named contexts, which only a member keeps from eviction. */
bool hx_cluster_has_replicas(const char *data_dir);

/* Returns once the store has caught up with the deletes that it missed. Nothing else may be using the store. */
hx_status hx_cluster_open(hx_store *store, const hx_cluster_options *options, hx_cluster **cluster_out);
/* For the server's options. */
const hx_pool_service *hx_cluster_service(const hx_cluster *cluster);
/* Once the server listens: becomes a member, which others reach at `address`. */
hx_status hx_cluster_join(hx_cluster *cluster, const hx_address *address);
/* Before the server stops: ends its background work and its calls to peers. */
void hx_cluster_leave(hx_cluster *cluster);
/* Once nothing else uses the store: gives up its membership. Both take NULL. */
void hx_cluster_close(hx_cluster *cluster);

#endif
