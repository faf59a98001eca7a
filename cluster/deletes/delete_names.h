/* Deleting a named context or a namespace from the pool. The deletes are as the operations of hx_remote_names. Any
 * thread. */
#ifndef HX_CLUSTER_DELETES_DELETE_NAMES_H
#define HX_CLUSTER_DELETES_DELETE_NAMES_H

#include "cluster/deletes/deletes.h"

/* With `only`, any other version of the name is HX_NOT_FOUND. */
hx_status hx_pool_context_delete(hx_pool_deletes *deletes, const char *tenant, const char *name,
                                 const hx_context_info *only, bool purge, int64_t deadline_ns, size_t *deleted_out);
hx_status hx_pool_namespace_delete(hx_pool_deletes *deletes, const char *tenant, const char *name, int64_t deadline_ns);
/* For one background thread: deletes the contexts of these replicas whose time is up. */
hx_status hx_pool_contexts_expire(hx_pool_deletes *deletes, hx_local_replicas *replicas);

#endif
