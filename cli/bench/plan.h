/* Chooses the benchmark's cases. An option that is given fixes that side of every case; the others are swept, one at a
 * time, around 1 MiB blocks, one client and a large working set. Main thread only. */
#ifndef HX_CLI_BENCH_PLAN_H
#define HX_CLI_BENCH_PLAN_H

#include "cli/bench/case.h"
#include "cli/bench/target.h"

enum { HX_BENCH_MAX_CASES = 32 };

typedef struct hx_bench_plan {
    hx_bench_case cases[HX_BENCH_MAX_CASES];
    size_t count;
} hx_bench_plan;

/* The usage check. */
hx_status hx_bench_plan_check(const hx_options *options);
/* Fails if the host or the server cannot hold a case that the user asked for. */
hx_status hx_bench_plan_make(const hx_bench_target *target, hx_bench_plan *plan);
/* Leaves out this case and the rest of its path, for the reason in hx_last_error(). False if none would remain. */
bool hx_bench_plan_drop_path(hx_bench_plan *plan, size_t index);
/* What a server of our own needs for the case. */
void hx_bench_budgets(const hx_bench_case *job, uint64_t bytes_out[HX_TIERS]);

#endif
