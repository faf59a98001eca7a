/* Finding, listing, changing and deleting the pool's named contexts. Most are operations of hx_remote_names. */
#ifndef HX_CLUSTER_CONTEXTS_CONTEXTS_H
#define HX_CLUSTER_CONTEXTS_CONTEXTS_H

#include "cluster/contexts/manifest.h"

/* From this node, or else any other. */
hx_status hx_pool_manifest_find(hx_cluster *cluster, const hx_key *key, bool brief, hx_manifest *manifest_out);

hx_status hx_pool_context_open(hx_cluster *cluster, const char *tenant, const char *name, hx_context_info *info_out,
                               hx_chain **chain_out);
hx_status hx_pool_context_check(hx_cluster *cluster, const char *tenant, const char *name);
/* A context whose manifest is out of reach has only its name. */
size_t hx_pool_context_list(hx_cluster *cluster, const char *tenant, const char *after, size_t most,
                            hx_context_info *infos_out);
/* The same, for one who must know of a failure. The count is set in any case. */
hx_status hx_pool_context_page(hx_cluster *cluster, const char *tenant, const char *after, hx_freshness freshness,
                               size_t most, hx_context_info *infos_out, size_t *count_out);
hx_status hx_pool_context_update(hx_cluster *cluster, const char *tenant, const char *name, const hx_tier *pin,
                                 const int64_t *ttl_ms, int64_t deadline_ns);
hx_status hx_pool_context_delete(hx_cluster *cluster, const char *tenant, const char *name, bool purge,
                                 int64_t deadline_ns, size_t *deleted_out);
/* Deletes it if its time is up. */
hx_status hx_pool_context_expire(hx_cluster *cluster, const char *tenant, const char *name, int64_t deadline_ns);

#endif
