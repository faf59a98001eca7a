/* This server as the pool's parts know it: its settings and ids, and the store and etcd that it works on. It holds no
 * part's state. The cluster owns it and fills it in while it opens; after that any thread may read it. */
#ifndef HX_CLUSTER_RECORDS_NODE_H
#define HX_CLUSTER_RECORDS_NODE_H

#include "base/clock.h"
#include "base/error.h"
#include "base/file.h"
#include "cluster/etcd/etcd.h"
#include "kvstore/store.h"
#include "rpc/transport/transport.h"

#include <stdlib.h>

#define HX_POOL_METRICS ((hx_metric_group){.name = "pool"})

typedef struct hx_node {
    hx_store *store;
    hx_etcd *etcd;
    hx_canceller *stopping; /* fires when the server begins to stop */

    uint64_t id;
    _Atomic uint64_t pool_id; /* 0 until it has been in a pool */
    const char *secret;       /* may be empty */
    const char *etcd_endpoints;
    uint32_t replicas;
    bool insists_on_replicas; /* or else a pool that exists keeps its own number */
    int64_t timeout_ms;       /* for a silent peer */

    const char *data_dir; /* NULL without a disk tier */
    hx_path dir;          /* pool/ in that, or empty */
    uint64_t disk_bytes;
} hx_node;

static inline int64_t hx_node_lease_ms(const hx_node *node)
{
    return 2 * node->timeout_ms;
}

/* HX_CANCELLED once the server is stopping. */
static inline hx_status hx_node_check_running(const hx_node *node)
{
    return hx_canceller_pause(node->stopping, 0);
}

#endif
