/* Gives new blocks their memory and their entries, evicting for both. A writer allocates a private copy, fills it
 * without the lock, and publishes it. Nothing here waits. With the store's lock, unless a function says otherwise. */
#ifndef HX_KVSTORE_INDEX_ALLOCATOR_H
#define HX_KVSTORE_INDEX_ALLOCATOR_H

#include "kvstore/index/block.h"
#include "kvstore/index/chain.h"
#include "kvstore/index/partial.h"

/* What room is wanted for: block `depth` of a chain, which need not have a key yet. */
typedef struct hx_alloc_request {
    const hx_chain *chain;
    size_t depth;
    hx_tier tier;
    bool may_evict_ancestors; /* see hx_victim_scan */
    /* The caller pins its own copy of every ancestor, so the index's copies, which may be others, need no sparing. */
    bool holds_ancestors;
    hx_range layers;  /* none for a whole block */
    bool is_last_try; /* see hx_victim_scan */
} hx_alloc_request;

/* A private copy with one pin, evicting as needed. It never waits, but lets others have the lock while it evicts many
 * blocks. HX_BUSY if pins are in the way, HX_NO_SPACE if the block or its context is larger than the tier. */
hx_status hx_block_copy_alloc(const hx_alloc_request *alloc, hx_block_copy **copy_out);
/* Claims a slice of a block, and pins the copy to write it to, which other slices of its write share. Fails as
 * hx_block_copy_alloc does, or if the write has that part already. */
hx_status hx_block_copy_alloc_slice(const hx_alloc_request *alloc, const hx_slice_write *write,
                                    hx_block_copy **copy_out);
/* Keys a full private copy as block `depth` of the chain. HX_EXISTS if another write came first. */
hx_status hx_block_copy_publish(hx_block_copy *copy, const hx_chain *chain, size_t depth);
/* Adds a key that is absent, evicting if the index is at its cap. The caller gives the block a copy at once. */
hx_status hx_index_add(hx_index *index, hx_namespace *space, const hx_key *key, const hx_key *parent, size_t depth,
                       hx_block **block_out);

#endif
