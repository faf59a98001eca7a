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
/* False if the copy lies in DRAM that another tenant has lent, and so must stay evictable. */
bool hx_block_copy_may_pin(const hx_index *index, const hx_block_copy *copy);
void hx_block_copy_pin(hx_index *index, hx_block_copy *copy);
void hx_block_copy_unpin(hx_index *index, hx_block_copy *copy);
/* Makes a pinned, private copy the block's copy in its tier. */
void hx_block_copy_attach(hx_index *index, hx_block_copy *copy, hx_block *block);
void hx_block_copy_detach(hx_index *index, hx_block_copy *copy);

/* After it has lost a copy: frees the block if no tier holds it any more. */
void hx_index_prune(hx_index *index, hx_namespace *space, hx_block *block);
/* Takes the block out of every tier. */
void hx_index_delete(hx_index *index, hx_block *block);

/* The rest needs no lock, only a pin. */

/* Of a copy on devices: one part's [layer][its kv heads][plane][token][dim]. */
char *hx_block_copy_device_address(const hx_index *index, const hx_block_copy *copy, uint32_t part);
/* Of a copy in DRAM: its layers in interchange order. A range may end anywhere, even within a layer. */
hx_scatter hx_block_copy_bytes(const hx_block_copy *copy);
/* Some of them, counted from the first that the copy has. */
hx_scatter hx_block_copy_layers(const hx_block_copy *copy, hx_range layers);

/* Whether a drive can read and write its layers where they are: every range of every layer is whole pages. */
bool hx_block_copy_suits_disk(const hx_block_copy *copy);

/* One layer of a copy, and that layer in interchange order in a DRAM tier. */
typedef struct hx_layer_copy {
    const hx_block_copy *copy;
    uint32_t layer;
    hx_scatter host; /* one range, unless the copy is on devices */
} hx_layer_copy;

/* Lists the pieces of these layers that lie on one device, and returns how many: at most one for each range of a
 * `host`. */
size_t hx_block_copy_pieces(const hx_index *index, uint32_t device, const hx_layer_copy *items, size_t count,
                            hx_piece *pieces);

#endif
