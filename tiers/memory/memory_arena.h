/* Arenas in a device's memory, and in DRAM for staging buffers; the DRAM tier is in tiers/memory/dram.h. The caller
 * closes them, and the GPU outlives them. Any thread. */
#ifndef HX_TIERS_MEMORY_MEMORY_ARENA_H
#define HX_TIERS_MEMORY_MEMORY_ARENA_H

#include "tiers/common/arena.h"

/* `gpu` may be NULL. Pages are backed as they are used. */
hx_status hx_arena_open_dram(hx_gpu *gpu, int numa_node, uint64_t bytes, uint64_t alignment, hx_arena **arena_out);
hx_status hx_arena_open_device(hx_gpu *gpu, uint32_t device, uint64_t bytes, hx_arena **arena_out);

/* For a device. A mark stands for the writes submitted so far, and makes a stream of that device wait for them without
 * the host doing so. The caller numbers its marks upwards; an old one may come to stand for later writes too. */
hx_status hx_arena_mark(hx_arena *arena, uint64_t mark);
hx_status hx_arena_hold_stream(hx_arena *arena, uint64_t mark, hx_stream *stream);

#endif
