#include "engine/exec/layer_prefetch.h"

#include "base/clock.h"

#include <stdlib.h>

enum { MAX_PIECE_BLOCKS = 1024 };

static hx_status lose(const hx_layer_prefetch *feed, size_t block)
{
    hx_sequence_lose(feed->sequence, block);
    return HX_FAIL(HX_CORRUPT, "a cached block is gone or damaged");
}

static bool is_on_devices(void *sequence, size_t block)
{
    return hx_sequence_block_memory(sequence, block, 0) != NULL;
}

static void start_cursor(hx_layer_prefetch *feed)
{
    const hx_chain *chain = hx_sequence_chain(feed->sequence);
    hx_read_options options = {chain,
                               {0, (uint32_t)feed->end_block},
                               {feed->layer, 1},
                               .windows = hx_chain_windows(chain) + 1,
                               .max_window_blocks = MAX_PIECE_BLOCKS,
                               .skips = is_on_devices,
                               .context = feed->sequence};
    hx_read_cursor_start(&feed->cursor, &options);
}

static void drop_piece(hx_layer_prefetch *feed)
{
    if (feed->piece)
        hx_prefetch_release(feed->piece);
    feed->piece = NULL;
}

/* The piece that starts at `block`. */
static hx_status next_piece(hx_layer_prefetch *feed, size_t block)
{
    int64_t deadline_ns = hx_deadline_in_ms(feed->timeout_ms);
    hx_read_window window;
    size_t readable = 0;
    HX_TRY(hx_read_cursor_next(&feed->cursor, feed->layer, deadline_ns, &window));
    if (!window.lease)
        return lose(feed, block);
    hx_status status = hx_read_cursor_wait(&feed->cursor, &window, feed->layer, deadline_ns, &readable);
    if (status == HX_TIMEOUT) {
        hx_sequence_await_late(feed->sequence, window.lease, window.blocks.first);
        return HX_FAIL(HX_TIMEOUT, "a cached block is late");
    }
    bool whole = status == HX_OK && readable == window.blocks.count;
    if (!whole || !(feed->piece = malloc(sizeof *feed->piece))) {
        hx_lease_release(window.lease);
        return whole ? HX_OUT_OF_MEMORY() : lose(feed, window.blocks.first + readable);
    }
    *feed->piece = (hx_prefetched_blocks){window.lease, window.blocks, 1};
    return HX_OK;
}

hx_status hx_prefetch_get(hx_layer_prefetch *feed, size_t block, hx_prefetched_blocks **piece_out)
{
    if (!feed->cursor.options.chain)
        start_cursor(feed);
    if (feed->piece && block >= feed->piece->blocks.first + feed->piece->blocks.count)
        drop_piece(feed);
    if (feed->piece)
        hx_read_cursor_refill(&feed->cursor);
    else
        HX_TRY(next_piece(feed, block));
    *piece_out = feed->piece;
    return HX_OK;
}

void hx_prefetch_release(hx_prefetched_blocks *piece)
{
    if (--piece->holders > 0)
        return;
    hx_lease_release(piece->lease);
    free(piece);
}

void hx_prefetch_end(hx_layer_prefetch *feed)
{
    drop_piece(feed);
    hx_read_cursor_end(&feed->cursor);
}
