/* What a put learns from the pool before it sends anything: where its shards go, and what their owners have already. A
 * shard that grows stays with the members that have its start. One that parts from several stored ones is a fork, and
 * gets owners of its own. The chain's thread. */
#ifndef HX_CLUSTER_DATA_PUT_PLAN_H
#define HX_CLUSTER_DATA_PUT_PLAN_H

#include "cluster/data/holders.h"
#include "cluster/data/shard_copy.h"

/* Sets the chain's fork steps. The puts of all its groups share one plan, until the first of them is dropped. */
hx_status hx_put_plan_make(const hx_fetch_source *source, const hx_chain *chain, bool durable);
/* The caller releases it. NULL if the put must do without. */
hx_holders *hx_put_plan_take(const hx_chain *chain);
/* Also forgets what was found for reads of the chain, which the put has made stale. */
void hx_put_plan_drop(const hx_chain *chain);

/* How many leading blocks are on all their owners. */
uint32_t hx_put_plan_count_owned(const hx_holders *plan, const hx_view *view, const hx_chain *chain, hx_range blocks);
/* For a put that starts within a shard: has its owners copy what they lack before `first_block`, as far as they can.
 * `copy` has the shard and the deadline. */
void hx_put_plan_copy_start(hx_shard_copier *copier, const hx_holders *plan, const hx_chain *chain,
                            uint32_t first_block, hx_shard_copy copy, hx_peer *const *owners, size_t owner_count);

#endif
