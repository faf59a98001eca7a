/* What the machine does with no store in the way: memcpy, a loopback socket or the bare drives. Main thread only. */
#ifndef HX_CLI_BENCH_LIMITS_H
#define HX_CLI_BENCH_LIMITS_H

#include "cli/bench/case.h"
#include "cli/bench/target.h"

/* Fills in the limits of the case's result, where its path has one. Call it once our own server has stopped. */
hx_status hx_bench_measure_limits(const hx_bench_target *target, hx_bench_case *job);

#endif
