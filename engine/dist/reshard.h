/* Moves blocks between the processes' shards and the whole context in the leader's store, which is where clients,
 * named contexts and a pool have theirs. Every process makes the same call, on the control channel's thread. */
#ifndef HX_ENGINE_DIST_RESHARD_H
#define HX_ENGINE_DIST_RESHARD_H

#include "engine/dist/control_channel.h"
#include "engine/dist/sequence_shard.h"

typedef struct hx_reshard_range {
    hx_range blocks;   /* global; may be empty */
    uint32_t to_whole; /* or else from it */
} hx_reshard_range;

/* The most blocks of one reshard. */
uint32_t hx_reshard_capacity(const hx_namespace_spec *spec);
/* Only the leader has `whole`. Blocks that a store lacks or refuses stay behind, and only the world's failure is
 * returned. Each of the control channel's answers then has, as `known_tokens`, where that process's cached shard ends.
 */
hx_status hx_reshard(hx_control_channel *channel, const hx_sequence_shard *shard, const hx_chain *whole,
                     const hx_reshard_range *range, int64_t timeout_ms);

#endif
