/* The benchmark's results, on standard output. Main thread only. */
#ifndef HX_CLI_BENCH_REPORT_H
#define HX_CLI_BENCH_REPORT_H

#include "cli/bench/plan.h"

/* Logs which case starts, and afterwards what a reader of its figures should know. */
void hx_bench_announce(const hx_bench_plan *plan, size_t index);
void hx_bench_warn(const hx_bench_case *job);

void hx_bench_print_table(const hx_bench_plan *plan);
hx_status hx_bench_print_json(const hx_bench_plan *plan, const hx_bench_target *target);

#endif
