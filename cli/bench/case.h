/* One case of `helixkv bench store`: what it runs, and what it found. docs/reference/performance.md gives the method.
 */
#ifndef HX_CLI_BENCH_CASE_H
#define HX_CLI_BENCH_CASE_H

#include "helixkv/client.h"
#include "kvstore/store.h"

/* In the order of the options' words. */
typedef enum hx_bench_path {
    HX_BENCH_LOCAL,
    HX_BENCH_GRPC,
    HX_BENCH_DISK,
    HX_BENCH_DEVICE,
    HX_BENCH_UCX
} hx_bench_path;
typedef enum hx_bench_workload { HX_BENCH_CONTEXTS, HX_BENCH_CONVERSATIONS } hx_bench_workload;

/* All is 0 where it was not measured. */
typedef struct hx_bench_speed {
    uint64_t bytes, requests;
    double gb_per_s, p50_ms, p99_ms;
} hx_bench_speed;

/* The time under the server's lock for each block, which no number of cores can share. */
typedef struct hx_bench_serial {
    double put_ns, lookup_ns, get_ns;
} hx_bench_serial;

typedef struct hx_bench_result {
    hx_bench_serial serial;
    hx_bench_speed get, put;
    hx_bench_speed get_limit, put_limit; /* the machine's own */
    const char *limit;                   /* what that is, or NULL */
    double served_by[HX_TIERS];          /* shares of the timed gets' bytes */
    double write_amplification;          /* 0 if nothing was written to disk */
    bool tier_full;                      /* the disk evicted during the timed puts */
} hx_bench_result;

typedef struct hx_bench_case {
    hx_bench_path path;
    hx_bench_workload workload;
    hx_client_namespace geometry;
    uint32_t clients;
    uint64_t block_bytes;
    uint64_t context_bytes; /* of one request, or of a conversation at its end */
    uint64_t total_bytes;   /* the same number of contexts for each client */
    hx_bench_result result;
} hx_bench_case;

static inline const char *hx_bench_path_name(hx_bench_path path)
{
    static const char *const names[] = {"local", "grpc", "disk", "device", "ucx"};
    return names[path];
}

/* The tier that a path is meant to measure. */
static inline hx_tier hx_bench_tier(hx_bench_path path)
{
    return path == HX_BENCH_DISK ? HX_DISK : path == HX_BENCH_DEVICE ? HX_DEVICE : HX_DRAM;
}

/* Contexts for each client. */
static inline size_t hx_bench_rounds(const hx_bench_case *job)
{
    return job->total_bytes / job->context_bytes / job->clients;
}

#endif
