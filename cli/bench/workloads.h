/* The traffic of one case. Main thread only. */
#ifndef HX_CLI_BENCH_WORKLOADS_H
#define HX_CLI_BENCH_WORKLOADS_H

#include "cli/bench/case.h"
#include "cli/bench/target.h"

/* Fills in the case's result, all but its limits, and leaves nothing on the server. A wrong byte is HX_CORRUPT. */
hx_status hx_bench_measure_store(hx_bench_target *target, hx_bench_case *job);

#endif
