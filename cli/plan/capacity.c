/* helixkv plan capacity: how much HBM, DRAM and flash a trace's traffic needs, and what it gains from them. */
#include "cli/common/command.h"
#include "cli/plan/plan.h"
#include "plan/capacity/answer.h"
#include "plan/capacity/drive_speeds.h"
#include "plan/hardware/quantity.h"

#include <math.h>

static const hx_option size_options[HX_SITE_TIERS] = {HX_OPT_DEVICE_MEM, HX_OPT_DRAM, HX_OPT_DISK, HX_OPT_POOL};

enum { ROUTING_RANDOM = 1 };

typedef struct fractions {
    double hit_rate, requests_per_s, prefill_efficiency;
} fractions;

/* One that has no value keeps `*value`. */
static hx_status read_fractions(const hx_options *options, fractions *values_out)
{
    *values_out = (fractions){.hit_rate = NAN};
    HX_TRY(hx_plan_read_positive(options, HX_OPT_HIT_RATE, HX_SHARE, &values_out->hit_rate));
    HX_TRY(hx_plan_read_positive(options, HX_OPT_REQUEST_RATE, HX_NUMBER, &values_out->requests_per_s));
    return hx_plan_read_positive(options, HX_OPT_PREFILL_EFFICIENCY, HX_SHARE, &values_out->prefill_efficiency);
}

static hx_status check(const hx_options *options)
{
    return read_fractions(options, &(fractions){0});
}

static hx_status use_benchmark(const char *path, hx_site *site, hx_warnings *warnings)
{
    hx_drive_speeds speeds;
    HX_TRY(hx_drive_speeds_read(path, &speeds));
    site->hardware.nvme_read_bytes_per_s = speeds.read_bytes_per_s;
    site->hardware.nvme_write_bytes_per_s = speeds.write_bytes_per_s;
    site->write_amplification = speeds.write_amplification;
    for (size_t i = 0; i < HX_HARDWARE_FIGURES; i++) {
        const char *key = hx_hardware_figure(&site->hardware, i).key;
        if (!strcmp(key, "nvme-read") || !strcmp(key, "nvme-write"))
            snprintf(site->hardware.sources[i], HX_HARDWARE_TEXT_BYTES, "measured: %s", hx_plan_short_name(path));
    }
    if (speeds.drives == 0)
        hx_warnings_add(warnings, "unknown_drives",
                        "The benchmark does not say how many drives its server had, so its speeds are taken as one's.");
    return HX_OK;
}

/* All but its trace. */
static hx_status describe_site(const hx_options *options, const fractions *given, hx_site *site, hx_warnings *warnings)
{
    *site = (hx_site){.trace_name = hx_plan_short_name(hx_option_text(options, HX_OPT_TRACE)),
                      .model_name = hx_plan_short_name(hx_option_text(options, HX_OPT_MODEL)),
                      .kv_dtype = (hx_dtype)hx_option_number(options, HX_OPT_KV_DTYPE),
                      .block_tokens = (uint32_t)hx_option_number(options, HX_OPT_BLOCK_TOKENS),
                      .replicas = (uint32_t)hx_option_number(options, HX_OPT_REPLICAS),
                      .random_routing = hx_option_number(options, HX_OPT_ROUTING) == ROUTING_RANDOM,
                      .prefill_efficiency = given->prefill_efficiency,
                      .write_amplification = 1,
                      .nodes = (uint32_t)hx_option_number(options, HX_OPT_NODES),
                      .model_gpus = (uint32_t)hx_option_number(options, HX_OPT_GPUS),
                      .requests_per_s = given->requests_per_s};
    HX_TRY(hx_hardware_read(hx_option_text(options, HX_OPT_HARDWARE), &site->hardware));
    hx_precision chosen = (hx_precision)hx_option_number(options, HX_OPT_PRECISION);
    HX_TRY(hx_model_shape_read(hx_option_text(options, HX_OPT_MODEL), chosen, &site->model));
    site->weights = chosen < HX_PRECISIONS ? chosen : site->model.released;
    bool narrow_kv = chosen < HX_PRECISIONS ? chosen < HX_PLAN_BF16 : site->model.released_with_quantized_kv;
    if (narrow_kv && !hx_option_given(options, HX_OPT_KV_DTYPE))
        site->kv_dtype = HX_FP8; /* the store has nothing smaller */
    const char *benchmark = hx_option_text(options, HX_OPT_BENCH);
    return benchmark ? use_benchmark(benchmark, site, warnings) : HX_OK;
}

static void check_replicas(const hx_options *options, const hx_capacity_plan *plan, hx_warnings *warnings)
{
    if (!hx_option_given(options, HX_OPT_REPLICAS))
        return;
    if (hx_option_number(options, HX_OPT_REPLICAS) > plan->site->replicas)
        hx_warnings_add(warnings, "replicas", "Each replica needs a node, so the plan has only %u; raise --nodes.",
                        plan->site->replicas);
    else if (plan->chosen.tiers[HX_SITE_POOL].size_bytes == 0 && plan->chosen.drives.count > 0 &&
             plan->site->replicas > 1)
        hx_warnings_add(
            warnings, "replicas",
            "--replicas is for a pool, and these drives are each node's own; give --pool in place of --disk.");
}

static hx_status answer(const hx_options *options, const hx_site *site, double hit_rate, const hx_prices *prices,
                        hx_warnings *warnings)
{
    hx_capacity_goal goal = {.hit_rate = hit_rate};
    for (size_t tier = 0; tier < HX_SITE_TIERS; tier++)
        goal.sizes[tier] =
            hx_option_given(options, size_options[tier]) ? (double)hx_option_number(options, size_options[tier]) : NAN;
    hx_capacity_plan plan;
    HX_TRY(hx_capacity_search(site, &goal, &plan));
    check_replicas(options, &plan, warnings);
    hx_warnings_check_plan(warnings, &plan);
    hx_bill bill = prices ? hx_bill_of(prices, site, &plan.chosen, &plan.uncached) : (hx_bill){0};
    hx_capacity_answer all = {&plan, warnings, prices ? &bill : NULL};
    hx_report *report;
    HX_TRY(hx_capacity_report(&all, &report));
    return hx_plan_output(options, report, hx_capacity_json(&all));
}

/* Without the option, a trace whose timestamps may well be in another unit is refused. */
static hx_status check_time_unit(const hx_options *options, const hx_trace *trace)
{
    double first = trace->first_timestamp;
    bool is_unix_time = (first > 1e9 && first < 4e9) || (first > 1e15 && first < 4e18); /* but not in milliseconds */
    bool is_other_format = hx_option_given(options, HX_OPT_TRACE_BLOCK_TOKENS);
    if (hx_option_given(options, HX_OPT_TRACE_TIME_UNIT) || trace->untimed_requests ||
        !(is_unix_time || is_other_format))
        return HX_OK;
    return HX_FAIL(HX_INVALID,
                   "%s: its timestamps, which start at %.0f, may not be in milliseconds; give --trace-time-unit",
                   hx_option_text(options, HX_OPT_TRACE), first);
}

static hx_status run(const hx_options *options)
{
    const char *prices_path = hx_option_text(options, HX_OPT_PRICES);
    fractions given;
    hx_site site;
    hx_prices prices;
    hx_warnings warnings = {0};
    hx_trace trace;
    HX_TRY(read_fractions(options, &given));
    HX_TRY(describe_site(options, &given, &site, &warnings));
    if (prices_path)
        HX_TRY(hx_prices_read(prices_path, &prices));
    static const double TICK_MS[] = {1e3, 1, 1e-3, 1e-6};
    hx_trace_units units = {(uint32_t)hx_option_number(options, HX_OPT_TRACE_BLOCK_TOKENS),
                            TICK_MS[hx_option_number(options, HX_OPT_TRACE_TIME_UNIT)]};
    HX_TRY(hx_trace_read(hx_option_text(options, HX_OPT_TRACE), units, &trace));
    site.trace = &trace;
    hx_status status = check_time_unit(options, &trace);
    if (status == HX_OK)
        status = hx_site_open(&site);
    if (status == HX_OK) {
        status = answer(options, &site, given.hit_rate, prices_path ? &prices : NULL, &warnings);
        hx_site_close(&site);
    }
    hx_trace_free(&trace);
    return status;
}

const hx_command hx_plan_capacity_command = {
    .name = "plan capacity",
    .summary = "Predict how much HBM, DRAM and flash a trace's traffic needs",
    .details =
        "Here --device-mem defaults to the HBM that the weights leave free, and --dram to a quarter of a node's.\n"
        "Without --disk or --pool, the plan chooses the flash: NVMe on one node, and a pool on several.\n"
        "--gpus is for one copy of the model, and defaults to the fewest that also hold the longest context.\n"
        "--precision any is the weights and the KV as published, and with fp4 the KV is fp8.",
    .example = "plan capacity --trace trace.jsonl --model Qwen/Qwen3-32B --hardware h200 --nodes 4 --report plan.html",
    .options = HX_OPTION_LIST(HX_OPT_TRACE, HX_OPT_TRACE_BLOCK_TOKENS, HX_OPT_TRACE_TIME_UNIT, HX_OPT_MODEL,
                              HX_OPT_HARDWARE, HX_OPT_HIT_RATE, HX_OPT_REQUEST_RATE, HX_OPT_NODES, HX_OPT_GPUS,
                              HX_OPT_ROUTING, HX_OPT_REPLICAS, HX_OPT_DEVICE_MEM, HX_OPT_DRAM, HX_OPT_DISK, HX_OPT_POOL,
                              HX_OPT_PRECISION, HX_OPT_KV_DTYPE, HX_OPT_BLOCK_TOKENS, HX_OPT_PREFILL_EFFICIENCY,
                              HX_OPT_BENCH, HX_OPT_PRICES, HX_PLAN_OUTPUT_OPTIONS),
    .required = HX_OPTION_LIST(HX_OPT_TRACE, HX_OPT_MODEL, HX_OPT_HARDWARE),
    .check = check,
    .run = run,
};
