#include "tiers/common/arena.h"

void hx_arena_close(hx_arena *arena)
{
    if (!arena)
        return;
    hx_extents_destroy(&arena->extents);
    arena->close(arena);
}
