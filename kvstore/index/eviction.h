/* Keeps each tier's policy informed of the blocks that it holds. Whoever reads or writes a context says so through
 * kvstore/index/request_tracker.h. With the store's lock, unless a function says otherwise. */
#ifndef HX_KVSTORE_INDEX_EVICTION_H
#define HX_KVSTORE_INDEX_EVICTION_H

#include "kvstore/index/block.h"
#include "kvstore/policy/policy.h"

/* The block has just gained a copy in this tier, or is about to lose it. For the disk that includes a dirty block, so
 * that its children find their place whichever is written first. */
void hx_eviction_admit(hx_index *index, const hx_namespace *space, hx_block *block, hx_tier tier);
void hx_eviction_remove(hx_index *index, const hx_namespace *space, hx_block *block, hx_tier tier);
/* A use, in every tier that holds the block. `parent` is NULL if there is none. Touch a context's blocks in order. */
void hx_eviction_touch(hx_index *index, const hx_namespace *space, hx_block *block, hx_block *parent, hx_use use);

/* From 0 to 1, and higher for a block that is likelier to be used again. Cheap. */
float hx_eviction_reuse_chance(hx_index *index, const hx_block *block);

#endif
