/* The server that is measured: the user's, or a child process with scratch directories of its own. Main thread only. */
#ifndef HX_CLI_BENCH_TARGET_H
#define HX_CLI_BENCH_TARGET_H

#include "base/file.h"
#include "base/options/options.h"
#include "cli/common/child.h"
#include "helixkv/client.h"
#include "kvstore/store.h"

typedef struct hx_bench_target {
    const hx_options *options;
    bool own;
    const char *ucx; /* or NULL */
    hx_child server;
    hx_address_text address;
    hx_path scratch[HX_MAX_DRIVES]; /* a new directory in each --data-dir */
    uint32_t drives;
    uint64_t free_bytes; /* what can be striped over them */
} hx_bench_target;

/* The server's counters that matter here. */
typedef struct hx_bench_stats {
    uint64_t capacity_bytes[HX_TIERS], hit_blocks[HX_TIERS], evicted_blocks[HX_TIERS];
    uint64_t disk_read_bytes, disk_written_bytes, disk_admitted_bytes, lock_held_ns;
} hx_bench_stats;

/* Close the target even if this fails. */
hx_status hx_bench_target_open(const hx_options *options, bool with_scratch, hx_bench_target *target);
/* Stops its own server and removes the scratch directories. */
void hx_bench_target_close(hx_bench_target *target);

/* Starts its own server with these budgets, or restarts it with the same data. It leaves the user's as it is. */
hx_status hx_bench_target_serve(hx_bench_target *target, const uint64_t budget_bytes[HX_TIERS]);
/* Stops its own server and discards the data. */
hx_status hx_bench_target_reset(hx_bench_target *target);

hx_status hx_bench_connect(const hx_bench_target *target, bool grpc_only, hx_client **client_out);
hx_status hx_bench_stats_read(hx_client *client, hx_bench_stats *stats_out);

#endif
