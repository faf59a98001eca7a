/* Asking the owners of a named context's shards, and of its manifest, to hold them. Any thread. */
#ifndef HX_CLUSTER_CONTEXTS_REPLICATE_H
#define HX_CLUSTER_CONTEXTS_REPLICATE_H

#include "cluster/contexts/manifest.h"
#include "cluster/membership/view.h"

typedef struct hx_replication {
    const hx_manifest *manifest;
    const hx_chain *chain;
    const hx_view *view;
    const bool *shards; /* one for each; NULL is all */
    /* As in a HoldRequest. Only a repair keeps to the true owners; otherwise others stand in for suspects, and there
     * must be enough of them. */
    bool fill, verify, repair;
    int64_t deadline_ns;
} hx_replication;

/* HX_NOT_FOUND: no member has some shard. HX_UNAVAILABLE: some member is a suspect now, or too few are left. */
hx_status hx_replicate(hx_delete_tracker *tracker, const hx_replication *wanted);
/* The same for several, whose manifests fit one message together. Each member gets all its repairs in one call. Unless
 * it fails as a whole, each has its own result. */
hx_status hx_replicate_many(hx_delete_tracker *tracker, const hx_replication *wanted, size_t count,
                            hx_error *errors_out);

#endif
