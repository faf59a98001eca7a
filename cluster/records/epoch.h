/* The epoch that began with the last rebuild of etcd's keys; see cluster/rebuild/rebuild.h. While it is open, each
 * change of a name leaves a mark in etcd, so that a copy which is merged late undoes none of them. Any thread. */
#ifndef HX_CLUSTER_RECORDS_EPOCH_H
#define HX_CLUSTER_RECORDS_EPOCH_H

#include "cluster/records/keys.h"
#include "cluster/records/node.h"

/* As an EpochRecord. Zeroed is a pool that was never rebuilt. */
typedef struct hx_epoch {
    uint64_t id, source_epoch, source_progress;
    bool is_rebuilt, is_open;
} hx_epoch;

hx_epoch hx_epoch_of(const hx_etcd_list *keys);
/* By the mirror. */
hx_epoch hx_epoch_now(const hx_node *node);
/* The caller frees the bytes. */
hx_status hx_epoch_pack(hx_epoch epoch, hx_span *bytes_out);
/* Whether a rebuild makes this key as a copy has it, unless it is marked. */
bool hx_epoch_merges(const char *key);
/* The mark of a count of deletes holds the count from before the epoch's first. */
hx_etcd_key hx_epoch_mark_of(hx_epoch epoch, const char *key);
#endif
