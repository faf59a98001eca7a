/* The state that this folder's files share, and the names of the pool's keys in etcd. */
#ifndef HX_CLUSTER_STATE_H
#define HX_CLUSTER_STATE_H

#include "base/clock.h"
#include "base/error.h"
#include "base/file.h"
#include "cluster/cluster.h"
#include "cluster/etcd.h"
#include "helixkv/internal/peer.pb-c.h"
#include "rpc/transport/message.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

#define HX_PEER_METHOD(name) "/helixkv.internal.Peer/" name

typedef struct hx_view hx_view;
typedef struct hx_fetcher hx_fetcher;
typedef struct hx_delete_tracker hx_delete_tracker;
typedef struct hx_local_replicas hx_local_replicas;
typedef struct hx_background_tasks hx_background_tasks;

struct hx_cluster {
    hx_store *store;
    hx_cluster_options options;
    hx_path dir, copy_path; /* empty without a disk tier */
    uint64_t id;
    _Atomic uint64_t pool_id;
    uint64_t merged_epoch; /* into which this node has merged its manifests; only the listing's check uses it */
    atomic_bool draining;
    hx_credentials credentials; /* borrows all but its header */
    char authorization[sizeof "Bearer " + 2 * (size_t)HX_KEY_BYTES];
    hx_etcd *etcd;
    hx_remote_source source;
    hx_pool_service service;
    hx_canceller leaving;
    hx_counter repairs; /* that it is serving */
    hx_counter changes; /* in etcd, or to the portions: background work may be due */

    hx_fetcher *fetcher;
    hx_delete_tracker *tracker;
    hx_local_replicas *portions;
    _Atomic(hx_background_tasks *) chores; /* set last */

    _Atomic(struct hx_abandoned *) abandoned; /* pending keys that could not be removed yet */

    pthread_mutex_t delete_log_mutex; /* held while a delete is numbered, so that this node's own do not compete */
    pthread_mutex_t namespaces_mutex; /* held while they are changed to match etcd's */
    pthread_mutex_t members_mutex;    /* held while a view is made or this node's record written; guards the next */
    hx_address_text address;          /* empty until it has joined */
    pthread_mutex_t view_mutex;       /* guards the pointer */
    hx_view *view;

    hx_counter members, hit_blocks, hit_bytes, sent_bytes, restored_bytes, peer_failures, checksum_failures;
    hx_counter etcd_up, unsettled_contexts, missed_deletes, dead_members;
};

#define HX_POOL_KEY "pool"
#define HX_MEMBER_KEYS "members/"
#define HX_PENDING_KEYS "pending/"
#define HX_NAMESPACE_KEYS "namespaces/"
#define HX_CONTEXT_KEYS "contexts/"
#define HX_NAMING_KEYS "namings/" /* a tenant's key changes whenever a context or namespace gets a name */
#define HX_DELETE_KEYS "deletes/"
#define HX_PURGE_KEYS "purges/"
#define HX_LOG_KEYS "log/"
#define HX_ROSTER_KEYS "roster/"
#define HX_APPLIED_KEYS "applied/"
#define HX_EPOCH_KEY "epoch"
#define HX_CHANGED_KEYS "changed/"
#define HX_REBUILDER_KEY "rebuilder"
/* Between a tenant and a name, neither of which can hold it. */
enum { HX_NAME_SEPARATOR = '|' };

typedef struct hx_etcd_key {
    char text[64 + HX_MAX_TENANT_BYTES + HX_MAX_NAME_BYTES];
} hx_etcd_key;

static inline hx_etcd_key hx_etcd_key_of(const char *kind, const char *tenant, const char *name)
{
    hx_etcd_key key;
    snprintf(key.text, sizeof key.text, "%.16s%.*s%c%.*s", kind, HX_MAX_TENANT_BYTES, tenant, HX_NAME_SEPARATOR,
             HX_MAX_NAME_BYTES, name);
    return key;
}

static inline hx_etcd_key hx_etcd_key_of_member(const char *kind, uint64_t id)
{
    hx_etcd_key key;
    snprintf(key.text, sizeof key.text, "%.16s%016" PRIx64, kind, id);
    return key;
}

static inline bool hx_etcd_key_is(const char *kind, const char *key)
{
    return !strncmp(key, kind, strlen(kind));
}

/* The tenant in a key of that kind. */
static inline hx_etcd_key hx_etcd_tenant_of(const char *kind, const char *key)
{
    hx_etcd_key tenant = {{0}};
    const char *start = key + strlen(kind);
    size_t length = (size_t)(strchrnul(start, HX_NAME_SEPARATOR) - start);
    memcpy(tenant.text, start, HX_MIN(length, HX_MAX_TENANT_BYTES));
    return tenant;
}

static inline int64_t hx_cluster_lease_ms(const hx_cluster *cluster)
{
    return 2 * cluster->options.timeout_ms;
}

#endif
