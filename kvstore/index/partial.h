/* Slices, and the blocks that they are still filling. Such a block is private DRAM, known by its key and write id, so
 * that the slices of different writes never mix. */
#ifndef HX_KVSTORE_INDEX_PARTIAL_H
#define HX_KVSTORE_INDEX_PARTIAL_H

#include "kvstore/index/block_copy.h"

/* These two need no lock. A slice's row is its heads in one of its layers. */
hx_status hx_slice_check(const hx_namespace_spec *spec, const hx_slice *slice);
size_t hx_slice_row_offset(const hx_namespace_spec *spec, const hx_slice *slice, size_t row);

/* Claims the put's slice of a block, and pins the copy to write it to. Fails as hx_block_copy_alloc does, or if the
 * write has that part already. */
hx_status hx_partial_claim(const hx_alloc_request *alloc, const hx_put_options *put, hx_block_copy **copy_out);

typedef struct hx_claim {
    const hx_chain *chain;
    size_t depth;
    const hx_put_options *put;
    const hx_block_copy *copy;
} hx_claim;

/* The claimed slice has been written. True if that completes the block, which the caller then publishes. */
bool hx_partial_fill(const hx_claim *claim);
/* The claimed slice will not come, so the block cannot complete. */
void hx_partial_abandon(const hx_claim *claim);
/* Discards those whose deadline is not after `now_ns`. True if there was one. */
bool hx_partials_expire(hx_store *store, int64_t now_ns);

#endif
