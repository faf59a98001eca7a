/* The pool's namespaces. etcd has the list, and each member's store a copy. Most are operations of hx_remote_names. */
#ifndef HX_CLUSTER_CONTEXTS_NAMESPACES_H
#define HX_CLUSTER_CONTEXTS_NAMESPACES_H

#include "cluster/state.h"

hx_status hx_namespaces_create(hx_cluster *cluster, const char *name, const hx_namespace_spec *spec,
                               int64_t deadline_ns);
hx_status hx_namespaces_delete(hx_cluster *cluster, const char *tenant, const char *name, int64_t deadline_ns);
void hx_namespaces_learn(hx_cluster *cluster);

/* Makes the store's list that of etcd, which must answer. */
hx_status hx_namespaces_sync(hx_cluster *cluster);
/* The same after a delete of the namespace that had this digest. Its blocks go even if it has been made again. */
hx_status hx_namespaces_empty(hx_cluster *cluster, const char *tenant, const hx_key *digest);
/* Does so if the mirror's list is not the one that was `*seen`. */
hx_status hx_namespaces_follow(hx_cluster *cluster, uint64_t *seen);
/* For a store that enters its first pool: adds the names that the pool lacks. */
hx_status hx_namespaces_publish(hx_cluster *cluster);
/* Adds the keys that the store's own namespaces would have in etcd. */
hx_status hx_namespaces_list_own(hx_cluster *cluster, hx_etcd_list *keys);

#endif
