/* Keeps each tier's policy informed of the blocks that it holds. Whoever reads or writes a context says so through
 * kvstore/index/request_tracker.h. With the store's lock, unless a function says otherwise. */
#ifndef HX_KVSTORE_INDEX_EVICTION_H
#define HX_KVSTORE_INDEX_EVICTION_H

#include "kvstore/index/block.h"
#include "kvstore/index/chain.h"
#include "kvstore/policy/policy.h"

/* Whether its groups are evicted together. A pool's shards are not: the rest of a resume point may be elsewhere. */
static inline bool hx_eviction_joins_groups(const hx_namespace *space)
{
    return space->spec.groups.count && !space->holds_shards;
}

/* Whether its blocks are the policy's point nodes. */
static inline bool hx_eviction_has_points(const hx_namespace *space)
{
    return hx_eviction_joins_groups(space) && hx_spec_is_sparse(&space->spec);
}

/* The block has just gained a copy in this tier, or is about to lose it. For the disk that includes a dirty block, so
 * that its children find their place whichever is written first. */
void hx_eviction_admit(hx_index *index, const hx_namespace *space, hx_block *block, hx_tier tier);
void hx_eviction_remove(hx_index *index, const hx_namespace *space, hx_block *block, hx_tier tier);
/* A use, in every tier that holds the block. `parent` is NULL if there is none. Touch a context's blocks in order.
 * The parent of a point's block is the last full block under that point. */
void hx_eviction_touch(hx_index *index, const hx_namespace *space, hx_block *block, hx_block *parent, hx_use use);
/* After its `named` bits have changed. */
void hx_eviction_note_named(hx_index *index, const hx_namespace *space, hx_block *block);

/* The first of the chain's full groups, or NULL. Needs no lock. */
const hx_chain *hx_chain_first_full(const hx_chain *chain);
/* The key of the block that the chain's block at `depth` is of no use without. Needs no lock. */
const hx_key *hx_eviction_parent_key(const hx_chain *chain, size_t depth);
/* Of a full group's block: whether the tier has all that the other groups need to resume at its end. It adds the
 * blocks that it looked for to `steps`. */
bool hx_eviction_ends_at_point(const hx_index *index, const hx_block *block, hx_tier tier, size_t *steps);
/* A window's or a state's block in the tier that must go before this one, or NULL. */
hx_block *hx_eviction_dependent(const hx_index *index, const hx_block *block, hx_tier tier);

/* From 0 to 1, and higher for a block that is likelier to be used again. Cheap. */
float hx_eviction_reuse_chance(hx_index *index, const hx_block *block);

#endif
