/* Whether etcd's history has parted from that of a member's copy, and where. After a restore, members whose copies are
 * older than the snapshot see nothing amiss and go on making changes, so etcd can be both behind a copy and ahead of
 * it. Any thread. */
#ifndef HX_CLUSTER_REBUILD_DIVERGENCE_H
#define HX_CLUSTER_REBUILD_DIVERGENCE_H

#include "cluster/records/node.h"

/* For a copy and a listing of one epoch: whether etcd has lost a change that the copy has. */
hx_status hx_divergence_detect(const hx_node *node, const hx_etcd_list *copy, const hx_etcd_list *listing,
                               bool *has_lost_out);
/* The revision from which on the listing's changes were made after the restore, or INT64_MAX. */
int64_t hx_divergence_revision(const hx_etcd_list *copy, const hx_etcd_list *listing);

#endif
