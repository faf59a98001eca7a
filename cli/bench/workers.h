/* Runs one step on several threads and times it. The store and the machine's limits are timed by this same code. */
#ifndef HX_CLI_BENCH_WORKERS_H
#define HX_CLI_BENCH_WORKERS_H

#include "cli/bench/case.h"

/* One thread's part of one round. */
typedef struct hx_bench_request {
    void *user;
    uint32_t worker;
    size_t round;
    uint64_t moved_bytes; /* set by the timed action; a request that moved nothing has no latency */
} hx_bench_request;

typedef hx_status hx_bench_action(hx_bench_request *request);

/* Workers go through a round together, and the clock runs from the first start of `timed` to its last end. So nothing
 * moves while `before` and `after`, which may be NULL, prepare and check the bytes. */
typedef struct hx_bench_step {
    hx_bench_action *before, *timed, *after;
    void *user;
    uint32_t workers;
    size_t rounds;
    /* Workers do not wait for each other and the clock never stops: for work that would go on in a pause. */
    bool continuous;
} hx_bench_step;

/* The sum of some steps. Zeroed is empty. */
typedef struct hx_bench_timing {
    uint64_t bytes;
    int64_t elapsed_ns;
    int64_t *latencies_ns;
    size_t requests;
} hx_bench_timing;

/* Adds to `timing`, which is NULL for a warm-up. */
hx_status hx_bench_run(const hx_bench_step *step, hx_bench_timing *timing);
/* Whether a step that can be repeated has been timed for long enough. */
bool hx_bench_enough(const hx_bench_timing *timing, int64_t started_ns);
/* Frees what the timing holds. */
hx_bench_speed hx_bench_finish(hx_bench_timing *timing);

/* From now on SIGINT, SIGTERM and SIGHUP make steps fail, so that their callers clean up. A second one kills. */
void hx_bench_catch_signals(void);
hx_status hx_bench_check_signals(void);

#endif
