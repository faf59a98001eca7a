/* helixkv bench store: measures each tier and path, beside the machine's own limits. */
#include "base/log.h"
#include "cli/bench/limits.h"
#include "cli/bench/report.h"
#include "cli/bench/workers.h"
#include "cli/bench/workloads.h"
#include "cli/common/command.h"

#include <stdlib.h>

static hx_status measure(hx_bench_target *target, hx_bench_plan *plan)
{
    const hx_options *options = target->options;
    HX_TRY(hx_bench_plan_make(target, plan));
    if (!target->own)
        hx_log(HX_LOG_INFO, "measuring the server at %s, where the benchmark's blocks may evict others",
               target->address.text);
    for (size_t i = 0; i < plan->count;) {
        hx_bench_announce(plan, i);
        hx_status status = hx_bench_measure_store(target, &plan->cases[i]);
        if (status == HX_UNSUPPORTED && !hx_option_given(options, HX_OPT_PATH) && hx_bench_plan_drop_path(plan, i))
            continue;
        HX_TRY(status);
        HX_TRY(hx_bench_measure_limits(target, &plan->cases[i]));
        hx_bench_warn(&plan->cases[i++]);
    }
    if (hx_option_number(options, HX_OPT_JSON))
        return hx_bench_print_json(plan, target);
    hx_bench_print_table(plan);
    return HX_OK;
}

static hx_status run(const hx_options *options)
{
    hx_bench_plan plan = {0};
    hx_bench_target *target = calloc(1, sizeof *target);
    if (!target)
        return HX_OUT_OF_MEMORY();
    hx_bench_catch_signals();
    bool uses_disk = hx_option_given(options, HX_OPT_PATH) ? hx_option_number(options, HX_OPT_PATH) == HX_BENCH_DISK
                                                           : !hx_option_given(options, HX_OPT_UCX);
    hx_status status = hx_bench_target_open(options, uses_disk, target);
    if (status == HX_OK)
        status = measure(target, &plan);
    if (status != HX_OK) /* Ctrl-C reaches our server too, and the failures that follow are not the news */
        hx_bench_check_signals();
    hx_error result;
    hx_error_save(&result, status);
    hx_bench_target_close(target);
    free(target);
    return hx_error_restore(&result);
}

const hx_command hx_bench_store_command = {
    .name = "bench store",
    .summary = "Measure each tier and path, on a server of its own unless --server is given",
    .example = "bench store --path disk --block-size 1MiB --total 8GiB --data-dir /mnt/nvme",
    .options = HX_OPTION_LIST(HX_OPT_PATH, HX_OPT_BLOCK_SIZE, HX_OPT_TOTAL, HX_OPT_CLIENTS, HX_OPT_WORKLOAD,
                              HX_OPT_DATA_DIR, HX_OPT_IO, HX_OPT_DEVICE, HX_OPT_RELAY_ONLY, HX_TRANSPORT_OPTIONS,
                              HX_CLIENT_OPTIONS, HX_COMMON_OPTIONS),
    .check = hx_bench_plan_check,
    .run = run,
};
