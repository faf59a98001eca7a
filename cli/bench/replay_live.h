/* Plays a trace against a running server, with real bytes, one request at a time. Main thread only. */
#ifndef HX_CLI_BENCH_REPLAY_LIVE_H
#define HX_CLI_BENCH_REPLAY_LIVE_H

#include "cli/bench/case.h"
#include "helixkv/client.h"
#include "kvstore/store.h"
#include "plan/replay/trace.h"

/* One block of the trace is one block of the store, in multiples of this size. */
enum { HX_LIVE_BLOCK_BYTES = 4096 };

typedef struct hx_live_result {
    uint64_t hit_tokens[HX_TIERS];
    hx_bench_speed gets[HX_TIERS]; /* of the gets whose slowest tier this was */
} hx_live_result;

/* Works in a namespace of its own, which it deletes. That has the groups, or if they are NULL, blocks of `block_bytes`.
 * It stores resume points as plan/replay/replay.h describes. A wrong byte is HX_CORRUPT. */
hx_status hx_replay_live(hx_client *client, const hx_trace *trace, const hx_group_list *groups, uint64_t block_bytes,
                         hx_live_result *result_out);

#endif
