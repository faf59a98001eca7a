/* Slices, and the blocks that they are still filling. Such a block is private DRAM, known by its key and write id, so
 * that the slices of different writes never mix. With the store's lock, unless a function says otherwise. */
#ifndef HX_KVSTORE_INDEX_PARTIAL_H
#define HX_KVSTORE_INDEX_PARTIAL_H

#include "kvstore/index/block.h"
#include "kvstore/index/chain.h"

/* One slice of one block. The pointers are borrowed. */
typedef struct hx_slice_write {
    const hx_chain *chain;
    size_t depth;
    const hx_slice *slice;
    uint64_t write_id;
    int64_t join_ms, deadline_ns; /* as in hx_put_options */
} hx_slice_write;

/* The steps of hx_block_copy_alloc_slice. The third takes over the copy's pin, even on failure. */
bool hx_partial_exists(const hx_slice_write *write);
hx_status hx_partial_check_room(const hx_slice_write *write);
hx_status hx_partial_add(const hx_slice_write *write, hx_block_copy *copy);
/* HX_NOT_FOUND, with no error text, if the write has no such block yet. */
hx_status hx_partial_claim(const hx_slice_write *write, hx_block_copy **copy_out);

/* The claimed slice has been written. True if that completes the block, which the caller then publishes. */
bool hx_partial_fill(const hx_slice_write *write, const hx_block_copy *copy);
/* The claimed slice will not come, so the block cannot complete. */
void hx_partial_abandon(const hx_slice_write *write, const hx_block_copy *copy);

/* When the first will expire, or INT64_MAX. */
int64_t hx_partials_due_ns(const hx_index *index);
/* Discards one whose deadline is not after `now_ns`. False if there is none. */
bool hx_partials_expire_one(hx_index *index, int64_t now_ns);
/* Discards all of those, and lets others have the lock if they are many. */
void hx_partials_expire(hx_index *index, int64_t now_ns);

#endif
