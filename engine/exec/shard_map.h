/* Which tokens of a context one process holds: those of its KVP ranks' blocks. Its store sees them as one shorter
 * context, of *own* tokens. A process on its own holds every token. Plain values, for any thread. */
#ifndef HX_ENGINE_EXEC_SHARD_MAP_H
#define HX_ENGINE_EXEC_SHARD_MAP_H

#include "gpu/device/device.h"

typedef struct hx_shard_map {
    uint32_t kvp;   /* over all processes */
    hx_range ranks; /* this one's KVP ranks */
} hx_shard_map;

static inline hx_shard_map hx_shard_map_of(uint32_t kvp, const hx_world *world)
{
    return (hx_shard_map){kvp, hx_split(kvp, hx_world_count(world), hx_world_index(world))};
}

static inline bool hx_shard_map_is_whole(hx_shard_map shard_map)
{
    return shard_map.ranks.count == shard_map.kvp;
}

/* How many of a context's first tokens it holds. */
static inline size_t hx_shard_map_own_tokens(hx_shard_map shard_map, size_t global_tokens)
{
    size_t round_tokens = (size_t)shard_map.kvp * HX_KERNEL_BLOCK_TOKENS, rest = global_tokens % round_tokens;
    hx_range own = hx_scaled(shard_map.ranks, HX_KERNEL_BLOCK_TOKENS);
    return global_tokens / round_tokens * own.count + HX_MIN(rest - HX_MIN(rest, own.first), own.count);
}

static inline size_t hx_shard_map_own_blocks(hx_shard_map shard_map, size_t global_tokens)
{
    return hx_div_up(hx_shard_map_own_tokens(shard_map, global_tokens), HX_KERNEL_BLOCK_TOKENS);
}

/* The global position of one of its own tokens. */
static inline size_t hx_shard_map_position(hx_shard_map shard_map, size_t own_token)
{
    hx_range own = hx_scaled(shard_map.ranks, HX_KERNEL_BLOCK_TOKENS);
    return own_token / own.count * shard_map.kvp * HX_KERNEL_BLOCK_TOKENS + own.first + own_token % own.count;
}

#endif
