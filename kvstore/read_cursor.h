/* Reads a long range of a chain as one short lease after another, with the next ones loading meanwhile, so that a
 * context need not fit in DRAM. Each lease is a *window*. The cursor makes one pass over the blocks, or one for each
 * group of layers. It borrows the chain, and belongs to one thread at a time. */
#ifndef HX_KVSTORE_READ_CURSOR_H
#define HX_KVSTORE_READ_CURSOR_H

#include "base/metrics.h"
#include "kvstore/index/chain.h"
#include "kvstore/schema/store_options.h"
#include "kvstore/transfer/lease.h"

enum { HX_MAX_READ_WINDOWS = 2 * HX_MAX_DRIVES + 1 };

/* Only the first three are needed. */
typedef struct hx_read_options {
    const hx_chain *chain;
    hx_range blocks, layers;
    uint32_t pass_layers;       /* all */
    size_t windows;             /* leased at once, with the one being read: hx_chain_windows */
    uint32_t max_window_blocks; /* as many as suit the tier */
    /* Whether to pass over a block. */
    bool (*skips)(void *context, size_t block);
    void *context;
    bool waits_for_room; /* until the deadline, even if only leases are in the way */
    hx_counter *leases;  /* counts the cursor's leases; whoever releases a window takes that one off */
} hx_read_options;

typedef struct hx_read_window {
    hx_lease *lease;
    hx_range blocks;
    uint32_t first_layer;
} hx_read_window;

typedef struct hx_read_cursor {
    hx_read_options options;
    uint32_t next_block, next_layer; /* where the next lease starts */
    uint32_t cached_end;             /* of the blocks worth leasing: a miss lowers it */
    uint32_t intact_end;             /* of the blocks worth reading: damage lowers both */
    size_t ahead_count;
    hx_read_window ahead[HX_MAX_READ_WINDOWS]; /* leased, and not handed out yet */
} hx_read_cursor;

void hx_read_cursor_start(hx_read_cursor *cursor, const hx_read_options *options);
/* Releases the windows that it has not handed out. */
void hx_read_cursor_end(hx_read_cursor *cursor);

/* The next window of the pass that starts at `first_layer`; at the pass's end, one without a lease. The caller releases
 * the lease, and should before it asks again. HX_BUSY: there was no room for even one window. */
hx_status hx_read_cursor_next(hx_read_cursor *cursor, uint32_t first_layer, int64_t deadline_ns,
                              hx_read_window *window_out);
/* Waits for the window's layers up to `layer`. `*blocks_out` leading blocks have them. If that is not all, the next was
 * damaged, and every pass ends there. */
hx_status hx_read_cursor_wait(hx_read_cursor *cursor, const hx_read_window *window, uint32_t layer, int64_t deadline_ns,
                              size_t *blocks_out);
/* While the caller holds a window: leases ahead in room that has come free since. Never waits. */
void hx_read_cursor_refill(hx_read_cursor *cursor);
size_t hx_read_cursor_blocks_ahead(const hx_read_cursor *cursor);

#endif
