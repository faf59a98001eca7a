/* Keeping etcd small: the log of deletes, the marks of an epoch, and etcd's own history. One thread. */
#ifndef HX_CLUSTER_ETCD_RETENTION_H
#define HX_CLUSTER_ETCD_RETENTION_H

#include "cluster/parts.h"

/* Zeroed at the start. */
typedef struct hx_retention {
    int64_t next_ns;
    int64_t noted_revision, noted_ns; /* etcd's, and when it was that */
    int64_t compacted_revision, next_compaction_ns;
} hx_retention;

/* Does what is due. Every member tells which deletes it has applied, and the one with the lowest id does the rest. */
hx_status hx_retention_run(hx_cluster *cluster, hx_retention *state);

#endif
