/* Counts the reads of each block that this node passes on or directs, and has the popular ones copied to more members
 * in the background. Such a copy is ordinary cache in a share, so searches find it and deletes reach it. Any thread. */
#ifndef HX_CLUSTER_DATA_HOT_COPIES_H
#define HX_CLUSTER_DATA_HOT_COPIES_H

#include "cluster/data/holders.h"
#include "cluster/data/shard_copy.h"

typedef struct hx_hot_copies hx_hot_copies;

/* Borrows the copier. */
hx_status hx_hot_copies_open(hx_shard_copier *copier, hx_hot_copies **hot_out);
/* Once the node is stopping. Takes NULL. */
void hx_hot_copies_close(hx_hot_copies *hot);
void hx_hot_copies_add_metrics(const hx_hot_copies *hot, hx_metrics *metrics);

/* For blocks within one shard. They are copied to this node. If it has them and their reader `is_direct`, and so reads
 * from any holder, they are copied to another member. Never waits. */
void hx_hot_copies_note_read(hx_hot_copies *hot, const hx_chain *chain, const hx_holders *holders, hx_range blocks,
                             bool is_direct);

#endif
