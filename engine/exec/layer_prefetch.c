#include "engine/exec/layer_prefetch.h"

#include "base/clock.h"

#include <stdlib.h>

enum { MAX_PIECE_BLOCKS = 1024 };

static hx_status lose(const hx_layer_prefetch *prefetch, size_t block)
{
    hx_sequence_lose(prefetch->sequence, block);
    return HX_FAIL(HX_CORRUPT, "a cached block is gone or damaged");
}

static bool is_on_devices(void *sequence, size_t block)
{
    return hx_sequence_block_memory(sequence, block, 0) != NULL;
}

static void start_cursor(hx_layer_prefetch *prefetch)
{
    const hx_chain *chain = hx_sequence_chain(prefetch->sequence);
    hx_read_options options = {chain,
                               {0, (uint32_t)prefetch->end_block},
                               {prefetch->layer, 1},
                               .windows = hx_chain_windows(chain) + 1,
                               .max_window_blocks = MAX_PIECE_BLOCKS,
                               .skips = is_on_devices,
                               .context = prefetch->sequence};
    hx_read_cursor_start(&prefetch->cursor, &options);
}

static void drop_piece(hx_layer_prefetch *prefetch)
{
    if (prefetch->piece)
        hx_prefetch_release(prefetch->piece);
    prefetch->piece = NULL;
}

/* The piece that starts at `block`. */
static hx_status next_piece(hx_layer_prefetch *prefetch, size_t block)
{
    int64_t deadline_ns = hx_deadline_in_ms(prefetch->timeout_ms);
    hx_read_window window;
    size_t readable = 0;
    HX_TRY(hx_read_cursor_next(&prefetch->cursor, prefetch->layer, deadline_ns, &window));
    if (!window.lease)
        return lose(prefetch, block);
    hx_status status = hx_read_cursor_wait(&prefetch->cursor, &window, prefetch->layer, deadline_ns, &readable);
    if (status == HX_TIMEOUT) {
        hx_sequence_await_late(prefetch->sequence, window.lease, window.blocks.first);
        return HX_FAIL(HX_TIMEOUT, "a cached block is late");
    }
    bool whole = status == HX_OK && readable == window.blocks.count;
    if (!whole || !(prefetch->piece = malloc(sizeof *prefetch->piece))) {
        hx_lease_release(window.lease);
        return whole ? HX_OUT_OF_MEMORY() : lose(prefetch, window.blocks.first + readable);
    }
    *prefetch->piece = (hx_prefetched_blocks){window.lease, window.blocks, 1};
    return HX_OK;
}

hx_status hx_prefetch_get(hx_layer_prefetch *prefetch, size_t block, hx_prefetched_blocks **piece_out)
{
    if (!prefetch->cursor.options.chain)
        start_cursor(prefetch);
    if (prefetch->piece && block >= prefetch->piece->blocks.first + prefetch->piece->blocks.count)
        drop_piece(prefetch);
    if (prefetch->piece)
        hx_read_cursor_refill(&prefetch->cursor);
    else
        HX_TRY(next_piece(prefetch, block));
    *piece_out = prefetch->piece;
    return HX_OK;
}

void hx_prefetch_release(hx_prefetched_blocks *piece)
{
    if (--piece->holders > 0)
        return;
    hx_lease_release(piece->lease);
    free(piece);
}

void hx_prefetch_end(hx_layer_prefetch *prefetch)
{
    drop_piece(prefetch);
    hx_read_cursor_end(&prefetch->cursor);
}
