/* Blocks' copies in memory: their pins, how their heads map to devices, and the end of a block that loses its last.
 * With the store's lock, unless a function says otherwise. */
#ifndef HX_KVSTORE_INDEX_BLOCK_COPY_H
#define HX_KVSTORE_INDEX_BLOCK_COPY_H

#include "kvstore/index/block.h"
#include "tiers/common/arena.h"

/* When the store opens. */
void hx_block_copies_init(hx_index *index);

/* Writes and prefetches leave a share of DRAM to the reads that somebody is waiting for. */
bool hx_background_may_pin(const hx_index *index, uint64_t held_bytes, uint64_t bytes);
void hx_block_copy_pin(hx_index *index, hx_block_copy *copy);
void hx_block_copy_unpin(hx_index *index, hx_block_copy *copy);
/* Makes a pinned, private copy the block's copy in its tier. */
void hx_block_copy_attach(hx_index *index, hx_block_copy *copy, hx_block *block);
void hx_block_copy_detach(hx_index *index, hx_block_copy *copy);

/* After it has lost a copy: frees the block if no tier holds it any more. */
void hx_index_prune(hx_index *index, hx_namespace *space, hx_block *block);
/* Takes the block out of every tier. */
void hx_index_delete(hx_index *index, hx_block *block);
/* NULL is every namespace. */
void hx_index_delete_namespace(hx_index *index, const hx_namespace *space);

/* The rest needs no lock, only a pin. */

/* One part's [layer][its kv heads][plane][token][dim], on the host or a device. */
char *hx_block_copy_address(const hx_index *index, const hx_block_copy *copy, uint32_t part);

/* Whether a drive can read and write its layers where they are. */
bool hx_block_copy_suits_disk(const hx_index *index, const hx_block_copy *copy);

/* One layer of a copy, and that layer in interchange order in a DRAM tier. */
typedef struct hx_layer_copy {
    const hx_block_copy *copy;
    uint32_t layer;
    char *host;
} hx_layer_copy;

/* Lists the pieces of these layers that lie in one of hx_index_arenas, at most one for each, and returns how many. */
size_t hx_block_copy_pieces(const hx_index *index, uint32_t memory, const hx_layer_copy *items, size_t count,
                            hx_piece *pieces);

#endif
