/* Leases one layer of the blocks that a sequence has offloaded, in order, and a little ahead of their use. One thread,
 * except that any may release a piece. */
#ifndef HX_ENGINE_EXEC_LAYER_PREFETCH_H
#define HX_ENGINE_EXEC_LAYER_PREFETCH_H

#include "kvstore/read_cursor.h"
#include "kvstore/transfer/sequence.h"

/* Consecutive blocks, in host memory. It is freed when its last holder lets go. */
typedef struct hx_prefetched_blocks {
    hx_lease *lease;
    hx_range blocks;
    _Atomic uint32_t holders;
} hx_prefetched_blocks;

/* Set the first four fields, and zero the rest. */
typedef struct hx_layer_prefetch {
    hx_sequence *sequence;
    size_t end_block;
    uint32_t layer;
    int64_t timeout_ms;
    hx_read_cursor cursor;       /* from the first get on */
    hx_prefetched_blocks *piece; /* the latest, or NULL */
} hx_layer_prefetch;

/* The verified piece that has this offloaded block; blocks are asked for in order. It lasts until the next call, unless
 * the caller adds itself to the holders. HX_CORRUPT if a block is lost, and HX_TIMEOUT if one is late; the sequence is
 * told of both. */
hx_status hx_prefetch_get(hx_layer_prefetch *prefetch, size_t block, hx_prefetched_blocks **piece_out);
void hx_prefetch_release(hx_prefetched_blocks *piece);
void hx_prefetch_end(hx_layer_prefetch *prefetch);

#endif
