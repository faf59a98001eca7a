/* Moves blocks between the processes' stripes and the whole context in the leader's store, which is where clients,
 * named contexts and a pool have theirs. Every process makes the same call, on the relay's thread. */
#ifndef HX_ENGINE_DIST_RESHARD_H
#define HX_ENGINE_DIST_RESHARD_H

#include "engine/dist/control_channel.h"

typedef struct hx_crossing {
    hx_range blocks;   /* global; may be empty */
    uint32_t to_whole; /* or else from it */
} hx_crossing;

/* The most blocks of a crossing. */
uint32_t hx_ferry_capacity(const hx_namespace_spec *spec);
/* Only the leader has `whole`. Blocks that a store lacks or refuses stay behind, and only the world's failure is
 * returned. Each of the relay's answers then has, as `known_tokens`, where that process's cached stripe ends. */
hx_status hx_ferry(hx_relay *relay, const hx_portion *portion, const hx_chain *whole, const hx_crossing *crossing,
                   int64_t timeout_ms);

#endif
