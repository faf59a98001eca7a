/* The store's read cursor, for a call: its waits end when the client leaves, and its windows last until the transport
 * has sent them. The call's thread. */
#ifndef HX_RPC_DATAPLANE_GET_CURSOR_H
#define HX_RPC_DATAPLANE_GET_CURSOR_H

#include "kvstore/read_cursor.h"
#include "rpc/transport/transport.h"

/* A lease that lasts until the transport, too, is done with its blocks. */
typedef struct hx_get_window {
    hx_refcount refs;
    hx_read_window read;
    hx_counter *leases;
} hx_get_window;

typedef struct hx_get_cursor {
    hx_call *call;
    hx_read_cursor read;
} hx_get_cursor;

/* Each pass takes `pass_layers` of `layers`. `leases` counts those that are held, which may outlast the call a little.
 */
void hx_get_cursor_start(hx_get_cursor *cursor, hx_call *call, const hx_chain *chain, hx_range blocks, hx_range layers,
                         uint32_t pass_layers, hx_counter *leases);
void hx_get_cursor_end(hx_get_cursor *cursor);

/* The next window of the pass that starts at `first_layer`, or NULL at its end. Drop its reference before asking again,
 * unless with a deadline of 0, which does not wait for room. */
hx_status hx_get_cursor_next(hx_get_cursor *cursor, uint32_t first_layer, int64_t deadline_ns,
                             hx_get_window **window_out);
/* Waits for the window's layers up to `layer`. `*blocks_out` leading blocks have them; damage ends the read there. */
hx_status hx_get_cursor_wait(hx_get_cursor *cursor, const hx_get_window *window, uint32_t layer, size_t *blocks_out);
/* Whether that would not have to wait. */
bool hx_get_window_has(const hx_get_window *window, uint32_t layer);

#endif
