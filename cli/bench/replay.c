/* helixkv replay: the hit rate of a trace, under the store's eviction policy or on a running server. */
#include "plan/replay/replay.h"
#include "cli/bench/replay_live.h"
#include "cli/common/command.h"
#include "cli/common/output.h"
#include "cli/common/remote.h"

#include <inttypes.h>

static bool is_live(const hx_options *options)
{
    return options->values[HX_OPT_SERVER].source > options->values[HX_OPT_CAPACITY_BLOCKS].source;
}

static uint64_t block_bytes(const hx_options *options)
{
    return hx_option_given(options, HX_OPT_BLOCK_SIZE) ? hx_option_number(options, HX_OPT_BLOCK_SIZE)
                                                       : HX_LIVE_BLOCK_BYTES;
}

static hx_status check(const hx_options *options)
{
    hx_option chosen;
    HX_TRY(hx_options_one_of(options, HX_OPTION_LIST(HX_OPT_CAPACITY_BLOCKS, HX_OPT_SERVER), &chosen));
    if (!is_live(options))
        return options->values[HX_OPT_BLOCK_SIZE].source == HX_FROM_FLAG
                   ? HX_FAIL(HX_INVALID, "--block-size is for --server; without one, no bytes move")
                   : HX_OK;
    if (options->values[HX_OPT_POLICY].source == HX_FROM_FLAG)
        return HX_FAIL(HX_INVALID, "a server has its own policy; give --policy to helixkv serve");
    uint64_t bytes = block_bytes(options);
    if (!bytes || bytes % HX_LIVE_BLOCK_BYTES || bytes > HX_MAX_BLOCK_BYTES)
        return HX_FAIL(HX_INVALID, "--block-size must be a multiple of 4KiB, up to 64MiB");
    return hx_remote_check(options);
}

static double share(const hx_trace *trace, uint64_t tokens)
{
    return trace->input_tokens ? (double)tokens / (double)trace->input_tokens : 0;
}

/* Takes over `details`, which are for JSON only. */
static hx_status report(const hx_options *options, const hx_trace *trace, uint64_t hit_tokens, json_t *details)
{
    if (!hx_option_number(options, HX_OPT_JSON)) {
        json_decref(details);
        printf("hit rate %.4f: %" PRIu64 " of %" PRIu64 " input tokens in %zu requests\n", share(trace, hit_tokens),
               hit_tokens, trace->input_tokens, trace->request_count);
        return HX_OK;
    }
    json_t *all =
        json_pack("{sf sI sI sI}", "hit_rate", share(trace, hit_tokens), "hit_tokens", (json_int_t)hit_tokens,
                  "input_tokens", (json_int_t)trace->input_tokens, "requests", (json_int_t)trace->request_count);
    if (json_object_update_new(all, details) == 0)
        return hx_output_json(all);
    json_decref(all);
    return HX_OUT_OF_MEMORY();
}

static hx_status replay_offline(const hx_options *options, const hx_trace *trace)
{
    uint64_t capacity = hx_option_number(options, HX_OPT_CAPACITY_BLOCKS);
    hx_policy_rule rule = (hx_policy_rule)hx_option_number(options, HX_OPT_POLICY);
    hx_replay_totals result;
    HX_TRY(hx_replay(trace, (hx_replay_tier){.rule = rule, .capacity_blocks = capacity}, NULL, &result));
    return report(options, trace, result.hit_tokens,
                  json_pack("{ss sI sI sI}", "policy", rule == HX_POLICY_LRU ? "lru" : "learned", "capacity_blocks",
                            (json_int_t)capacity, "distinct_blocks", (json_int_t)trace->block_count, "evicted_blocks",
                            (json_int_t)result.evicted_blocks));
}

static json_t *tier_json(const hx_trace *trace, const hx_live_result *result, hx_tier tier)
{
    const hx_bench_speed *gets = &result->gets[tier];
    return json_pack("{sf sI sI so so}", "hit_rate", share(trace, result->hit_tokens[tier]), "hit_tokens",
                     (json_int_t)result->hit_tokens[tier], "gets", (json_int_t)gets->requests, "p50_ms",
                     gets->requests ? json_real(gets->p50_ms) : json_null(), "p99_ms",
                     gets->requests ? json_real(gets->p99_ms) : json_null());
}

static hx_status report_live(const hx_options *options, const hx_trace *trace, const hx_live_result *result)
{
    const uint64_t *hits = result->hit_tokens;
    HX_TRY(report(options, trace, hits[HX_DEVICE] + hits[HX_DRAM] + hits[HX_DISK],
                  json_pack("{sI s{so so so}}", "block_bytes", (json_int_t)block_bytes(options), "tiers", "device",
                            tier_json(trace, result, HX_DEVICE), "dram", tier_json(trace, result, HX_DRAM), "disk",
                            tier_json(trace, result, HX_DISK))));
    if (hx_option_number(options, HX_OPT_JSON))
        return HX_OK;
    printf("%-8s %9s %9s %9s %9s\n", "tier", "hit rate", "gets", "p50 ms", "p99 ms");
    for (hx_tier tier = HX_DEVICE; tier < HX_TIERS; tier++) {
        const hx_bench_speed *gets = &result->gets[tier];
        printf("%-8s %9.4f %9zu", hx_tier_name(tier), share(trace, hits[tier]), gets->requests);
        if (gets->requests)
            printf(" %9.3f %9.3f", gets->p50_ms, gets->p99_ms);
        putchar('\n');
    }
    return HX_OK;
}

static hx_status read_trace(const hx_options *options, hx_trace *trace_out)
{
    hx_trace_units units = {.id_tokens = (uint32_t)hx_option_number(options, HX_OPT_TRACE_BLOCK_TOKENS)};
    return hx_trace_read(options->operand, units, trace_out);
}

static hx_status replay_live(const hx_remote *remote)
{
    hx_trace trace;
    hx_live_result result;
    HX_TRY(read_trace(remote->options, &trace));
    hx_status status = hx_replay_live(remote->client, &trace, block_bytes(remote->options), &result);
    if (status == HX_OK)
        status = report_live(remote->options, &trace, &result);
    hx_trace_free(&trace);
    return status;
}

static hx_status run(const hx_options *options)
{
    if (is_live(options))
        return hx_remote_run(options, replay_live);
    hx_trace trace;
    HX_TRY(read_trace(options, &trace));
    hx_status status = replay_offline(options, &trace);
    hx_trace_free(&trace);
    return status;
}

const hx_command hx_replay_command = {
    .name = "replay",
    .operand = "TRACE",
    .summary = "Measure the hit rate of a trace, offline or on a server",
    .example = "replay trace.jsonl --capacity-blocks 3000",
    .options = HX_OPTION_LIST(HX_OPT_CAPACITY_BLOCKS, HX_OPT_POLICY, HX_OPT_TRACE_BLOCK_TOKENS, HX_CLIENT_OPTIONS,
                              HX_OPT_BLOCK_SIZE, HX_COMMON_OPTIONS),
    .check = check,
    .run = run,
};
