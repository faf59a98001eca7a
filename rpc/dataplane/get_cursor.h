/* Leases a chain's cached blocks one window after another, with the next ones loading meanwhile, so that a context need
 * not fit in DRAM. A walk makes one pass over the blocks, or one for each layer. The call's thread. */
#ifndef HX_RPC_DATAPLANE_GET_CURSOR_H
#define HX_RPC_DATAPLANE_GET_CURSOR_H

#include "kvstore/store.h"
#include "rpc/transport/transport.h"

/* A lease that lasts until the transport, too, is done with its blocks. */
typedef struct hx_window {
    hx_refcount refs;
    hx_link link;
    hx_lease *lease;
    hx_counter *leases;
    uint32_t first_block;
    uint32_t first_layer;
} hx_window;

typedef struct hx_get_cursor {
    hx_call *call;
    const hx_chain *chain;
    hx_counter *leases;
    uint32_t first_block, pass_layers, end_layer;
    uint32_t next_block, next_layer; /* where the next lease starts */
    uint32_t cached_end;             /* of the blocks worth leasing: a miss lowers it */
    uint32_t sound_end;              /* of the blocks worth reading: damage lowers both */
    hx_link ahead;                   /* windows that are leased and not handed out yet */
    size_t ahead_count;
} hx_get_cursor;

/* Each pass takes `pass_layers` of `layers`. `leases` counts those that are held, which may outlast the call a little.
 */
void hx_get_cursor_start(hx_get_cursor *cursor, hx_call *call, const hx_chain *chain, hx_range blocks, hx_range layers,
                         uint32_t pass_layers, hx_counter *leases);
void hx_get_cursor_end(hx_get_cursor *cursor);

/* The next window of the pass that starts at `first_layer`, or NULL at its end. Drop its loan before asking again. */
hx_status hx_get_cursor_next(hx_get_cursor *cursor, uint32_t first_layer, hx_window **window_out);
/* Waits for the window's layers up to `layer`. `*blocks_out` leading blocks have them; damage ends the walk there. */
hx_status hx_get_cursor_wait(hx_get_cursor *cursor, const hx_window *window, uint32_t layer, size_t *blocks_out);
/* Whether that would not have to wait. */
bool hx_window_has(const hx_window *window, uint32_t layer);

#endif
