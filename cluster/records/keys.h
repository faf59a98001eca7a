/* The names of the pool's keys in etcd, without the root. Pure functions; any thread. */
#ifndef HX_CLUSTER_RECORDS_KEYS_H
#define HX_CLUSTER_RECORDS_KEYS_H

#include "cluster/etcd/etcd.h"
#include "kvstore/store.h"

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

/* `kind` is one of the prefixes above. */
hx_etcd_key hx_etcd_key_of(const char *kind, const char *tenant, const char *name);
hx_etcd_key hx_etcd_key_of_member(const char *kind, uint64_t id);
bool hx_etcd_key_is(const char *kind, const char *key);
hx_etcd_key hx_etcd_tenant_of(const char *kind, const char *key);

/* The note of a put that is making this manifest. */
hx_etcd_key hx_pending_key(const hx_key *manifest_key);

/* The key that counts a tenant's deletes, or its purges. */
hx_etcd_key hx_delete_count_key(const char *tenant, bool purges);
bool hx_is_delete_count_key(const char *key);
/* Whether it counts namings or deletes. Every change of a name raises one of those counts. */
bool hx_is_progress_key(const char *key);
/* The key of an entry of the delete log, from that of its count. With 0, the prefix of all its entries. */
hx_etcd_key hx_delete_log_key(const char *count_key, uint64_t number);
uint64_t hx_delete_log_number(const hx_etcd_entry *entry);

#endif
