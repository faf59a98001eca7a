/* Finding and listing the pool's named contexts: the name in etcd, and then the manifest on some member. Any thread. */
#ifndef HX_CLUSTER_CONTEXTS_CONTEXT_LOOKUP_H
#define HX_CLUSTER_CONTEXTS_CONTEXT_LOOKUP_H

#include "cluster/contexts/contexts.h"

/* From this node, or else any other. */
hx_status hx_pool_manifest_find(hx_pool_contexts *contexts, const hx_key *key, bool brief, hx_manifest *manifest_out);

/* These three are as the operations of hx_remote_names. */
hx_status hx_pool_context_open(hx_pool_contexts *contexts, const char *tenant, const char *name,
                               hx_context_info *info_out, hx_chain **chain_out);
hx_status hx_pool_context_check(hx_pool_contexts *contexts, const char *tenant, const char *name);
/* A context whose manifest is out of reach has only its name. */
size_t hx_pool_context_list(hx_pool_contexts *contexts, const char *tenant, const char *after, size_t most,
                            hx_context_info *infos_out);
/* The same, for one who must know of a failure. The count is set in any case. */
hx_status hx_pool_context_page(hx_pool_contexts *contexts, const char *tenant, const char *after,
                               hx_freshness freshness, size_t most, hx_context_info *infos_out, size_t *count_out);

/* ---- For those who change or delete a context */

/* Another change may come between the read of a name and its use. */
enum { HX_CONTEXT_ATTEMPTS = 8 };

typedef struct hx_found_context {
    hx_etcd_key key;
    int64_t revision;
    hx_context_info info;
    hx_chain *chain;
} hx_found_context;

/* The caller frees the chain. `change` is as for hx_keys_read, or NULL for a read, which goes on without etcd. After a
 * failure, a revision means that the name exists and has no usable manifest. */
hx_status hx_pool_context_find(hx_pool_contexts *contexts, const char *tenant, const char *name, const char *change,
                               hx_found_context *found);
/* The same, but one whose time is up is not found. */
hx_status hx_pool_context_find_unexpired(hx_pool_contexts *contexts, const char *tenant, const char *name,
                                         const char *change, hx_found_context *found);
bool hx_pool_context_has_expired(const hx_context_info *info);
hx_status hx_pool_context_fail_missing(const char *name);
/* After all attempts. */
hx_status hx_pool_context_fail_contended(const char *name);

#endif
