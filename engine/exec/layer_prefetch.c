#include "engine/exec/layer_prefetch.h"

#include "base/clock.h"

#include <stdlib.h>
#include <string.h>

enum { MAX_PIECE_BLOCKS = 1024 };

static bool is_away(const hx_layer_prefetch *feed, size_t block)
{
    return !hx_sequence_block_memory(feed->sequence, block, 0);
}

/* HX_NOT_FOUND at the end, and where no tier has the next block. */
static hx_status start_piece(hx_layer_prefetch *feed, int64_t deadline_ns)
{
    while (feed->next_block < feed->end_block && !is_away(feed, feed->next_block))
        feed->next_block++;
    hx_range blocks = {(uint32_t)feed->next_block, 0};
    while (blocks.count < HX_MIN(feed->end_block - blocks.first, MAX_PIECE_BLOCKS) &&
           is_away(feed, blocks.first + blocks.count))
        blocks.count++;
    if (!blocks.count)
        return HX_NOT_FOUND;
    hx_prefetched_blocks *piece = calloc(1, sizeof *piece);
    if (!piece)
        return HX_OUT_OF_MEMORY();
    piece->holders = 1;
    hx_status status = hx_lease_start_window(hx_sequence_chain(feed->sequence), blocks, (hx_range){feed->layer, 1},
                                             deadline_ns, &piece->lease);
    if (status != HX_OK || !hx_lease_blocks(piece->lease)) {
        hx_prefetch_release(piece);
        return status == HX_OK ? HX_NOT_FOUND : status;
    }
    piece->blocks = (hx_range){blocks.first, (uint32_t)hx_lease_blocks(piece->lease)};
    feed->next_block += piece->blocks.count;
    feed->pieces[feed->count++] = piece;
    return HX_OK;
}

static void drop_first(hx_layer_prefetch *feed)
{
    hx_prefetch_release(feed->pieces[0]);
    memmove(feed->pieces, feed->pieces + 1, --feed->count * sizeof(hx_prefetched_blocks *));
}

static hx_status lose(const hx_layer_prefetch *feed, size_t block)
{
    hx_sequence_lose(feed->sequence, block);
    return HX_FAIL(HX_CORRUPT, "a cached block is gone or damaged");
}

hx_status hx_prefetch_get(hx_layer_prefetch *feed, size_t block, hx_prefetched_blocks **piece_out)
{
    int64_t deadline_ns = hx_deadline_in_ms(feed->timeout_ms);
    if (feed->count && block >= feed->pieces[0]->blocks.first + feed->pieces[0]->blocks.count)
        drop_first(feed);
    hx_status status = feed->count ? HX_OK : start_piece(feed, deadline_ns);
    if (status != HX_OK)
        return status == HX_NOT_FOUND ? lose(feed, block) : status;
    /* Those ahead take only room that is free now, since the feed's own pieces may be what holds the rest. */
    size_t depth = hx_chain_windows(hx_sequence_chain(feed->sequence)) + 1, readable = 0;
    while (feed->count < depth && start_piece(feed, 0) == HX_OK)
        continue;
    hx_prefetched_blocks *piece = feed->pieces[0];
    status = hx_lease_wait(piece->lease, deadline_ns, &readable);
    if (status == HX_TIMEOUT) {
        hx_sequence_await_late(feed->sequence, piece->lease, piece->blocks.first);
        piece->lease = NULL;
        return HX_FAIL(HX_TIMEOUT, "a cached block is late");
    }
    if (status != HX_OK || readable < piece->blocks.count)
        return lose(feed, piece->blocks.first + readable);
    *piece_out = piece;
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
    while (feed->count)
        drop_first(feed);
}
