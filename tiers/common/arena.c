#include "tiers/common/arena.h"

void hx_arena_close(hx_arena *arena)
{
    if (!arena)
        return;
    hx_extents_destroy(&arena->extents);
    arena->close(arena);
}

hx_piece *hx_pieces_add(hx_piece *pieces, hx_scatter host, uint64_t offset)
{
    for (struct iovec range; hx_scatter_next(&host, &range); offset += range.iov_len)
        *pieces++ = (hx_piece){range.iov_base, offset, range.iov_len};
    return pieces;
}
