/* The pool's namespaces. etcd has the list, and each member's store a copy. Any thread. */
#ifndef HX_CLUSTER_CONTEXTS_NAMESPACES_H
#define HX_CLUSTER_CONTEXTS_NAMESPACES_H

#include "cluster/contexts/local_replicas.h"
#include "cluster/membership/members.h"

typedef struct hx_pool_namespaces hx_pool_namespaces;

/* Borrows its arguments. */
hx_status hx_namespaces_open(const hx_node *node, hx_members *members, hx_local_replicas *replicas,
                             hx_pool_namespaces **namespaces_out);
/* Takes NULL. */
void hx_namespaces_close(hx_pool_namespaces *namespaces);

/* These two are as the operations of hx_remote_names. */
hx_status hx_namespaces_create(hx_pool_namespaces *namespaces, const char *name, const hx_namespace_spec *spec,
                               int64_t deadline_ns);
void hx_namespaces_learn(hx_pool_namespaces *namespaces);

/* Makes the store's list that of etcd, which must answer. */
hx_status hx_namespaces_sync(hx_pool_namespaces *namespaces);
/* The same after a delete of the namespace that had this digest. Its blocks go even if it has been made again. */
hx_status hx_namespaces_empty(hx_pool_namespaces *namespaces, const char *tenant, const hx_key *digest);
/* For one background thread: syncs if the mirror's list has changed. */
hx_status hx_namespaces_follow(hx_pool_namespaces *namespaces);
/* For a store that enters its first pool: adds the names that the pool lacks. */
hx_status hx_namespaces_publish(hx_pool_namespaces *namespaces);
/* Adds the keys that the store's own namespaces would have in etcd. */
hx_status hx_namespaces_list_own(hx_store *store, hx_etcd_list *keys);
/* The spec in one of those keys. */
hx_status hx_namespace_entry_read(const hx_etcd_entry *entry, hx_namespace_spec *spec_out);

#endif
