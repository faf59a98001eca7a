/* The writes of a rebuild; cluster/rebuild/rebuild.h decides which are due. Each transaction needs the rebuilder's key
 * as the listing has it, and fails with HX_EXISTS if that or what it replaces has changed. Repeating them does no harm.
 */
#ifndef HX_CLUSTER_REBUILD_MERGE_H
#define HX_CLUSTER_REBUILD_MERGE_H

#include "cluster/records/epoch.h"

typedef struct hx_key_merge {
    const hx_node *node;
    const hx_etcd_list *copy, *listing;
    hx_epoch epoch; /* as it is to be written */
    bool only_adds; /* what the copy lacks may exist all the same */
} hx_key_merge;

/* Starts the epoch. */
hx_status hx_merge_begin(const hx_key_merge *merge);
hx_status hx_merge_keys(const hx_key_merge *merge);

#endif
