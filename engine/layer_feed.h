/* Leases one layer of the blocks that a sequence has away, in order, and a little ahead of their use. One thread,
 * except that any may release a piece. */
#ifndef HX_ENGINE_LAYER_FEED_H
#define HX_ENGINE_LAYER_FEED_H

#include "kvstore/sequence.h"

enum { HX_FEED_DEPTH = HX_MAX_DRIVES + 2 };

/* Consecutive blocks, in host memory. It is freed when its last holder lets go. */
typedef struct hx_feed_piece {
    hx_lease *lease;
    hx_range blocks;
    _Atomic uint32_t holders;
} hx_feed_piece;

/* Set the first four fields, and zero the rest. */
typedef struct hx_layer_feed {
    hx_sequence *sequence;
    size_t end_block;
    uint32_t layer;
    int64_t timeout_ms;
    size_t next_block; /* that no piece has reached */
    size_t count;
    hx_feed_piece *pieces[HX_FEED_DEPTH];
} hx_layer_feed;

/* The verified piece that has this away block; blocks are asked for in order. It lasts until the next call, unless the
 * caller adds itself to the holders. HX_CORRUPT if a block is lost, and HX_TIMEOUT if one is late; the sequence is told
 * of both. */
hx_status hx_feed_get(hx_layer_feed *feed, size_t block, hx_feed_piece **piece_out);
void hx_feed_release(hx_feed_piece *piece);
void hx_feed_end(hx_layer_feed *feed);

#endif
