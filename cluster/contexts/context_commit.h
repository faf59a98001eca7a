/* Making a named context: its owners reserve room, the bytes go to them, they make them durable, and only then does
 * etcd get the name. One thread at a time. */
#ifndef HX_CLUSTER_CONTEXTS_CONTEXT_COMMIT_H
#define HX_CLUSTER_CONTEXTS_CONTEXT_COMMIT_H

#include "cluster/contexts/contexts.h"

typedef struct hx_pending_context hx_pending_context;

/* Borrows the chain. */
hx_status hx_context_commit_start(hx_pool_contexts *contexts, const hx_chain *chain, const hx_context_options *options,
                                  int64_t deadline_ns, hx_pending_context **commit_out);
hx_status hx_context_commit_finish(hx_pending_context *commit);
/* Takes NULL. Without a finish, the owners let go of what they reserved. */
void hx_context_commit_free(hx_pending_context *commit);

/* Commits a new manifest with other settings, as the operation of hx_remote_names. Any thread. */
hx_status hx_pool_context_update(hx_pool_contexts *contexts, const char *tenant, const char *name, const hx_tier *pin,
                                 const int64_t *ttl_ms, int64_t deadline_ns);

#endif
