/* Applies each tier's policy to blocks: keeps it informed, and passes over victims that are in use. */
#ifndef HX_KVSTORE_EVICTION_H
#define HX_KVSTORE_EVICTION_H

#include "kvstore/state.h"

/* The block has just gained a copy in this tier, or is about to lose it. */
void hx_eviction_admit(hx_store *store, hx_block *block, hx_level level);
void hx_eviction_remove(hx_store *store, hx_block *block, hx_level level);
/* A use, in every tier that holds the block. Touch a context's blocks in order. */
void hx_eviction_touch(hx_store *store, hx_block *block);

/* The block to evict from a tier, to make room for a child of `parent` (NULL for none). It is not pinned there, nor an
 * ancestor of that child or of a pinned block. With `passing_through`, ancestors that are safe on disk may go.
 * HX_BUSY: there would be one if pins ended. HX_NO_SPACE: there would not. Neither sets the error text. */
hx_status hx_eviction_choose(hx_store *store, hx_level level, const hx_key *parent, bool passing_through,
                             hx_block **victim_out);
/* Takes the block's copy out of one tier. */
void hx_eviction_evict(hx_store *store, hx_block *block, hx_level level);

#endif
