/* helixkv replay: the hit rate of a trace, under the store's eviction policy or on a running server. */
#include "plan/replay/replay.h"
#include "cli/bench/replay_live.h"
#include "cli/common/command.h"
#include "cli/common/output.h"
#include "cli/common/remote.h"
#include "engine/hub/hub.h"
#include "engine/model/cache/model_groups.h"

#include <inttypes.h>

static bool is_live(const hx_options *options)
{
    return options->values[HX_OPT_SERVER].source >
           HX_MAX(options->values[HX_OPT_CAPACITY_BLOCKS].source, options->values[HX_OPT_CAPACITY].source);
}

/* A model that only a variable or the file names is for other commands, unless --capacity needs one. */
static bool has_model(const hx_options *options)
{
    return options->values[HX_OPT_MODEL].source == HX_FROM_FLAG ||
           (!is_live(options) &&
            options->values[HX_OPT_CAPACITY].source > options->values[HX_OPT_CAPACITY_BLOCKS].source);
}

static hx_status read_groups(const hx_options *options, hx_group_list *groups_out)
{
    hx_path config;
    hx_model_groups model;
    HX_TRY(hx_hub_find_config(hx_option_text(options, HX_OPT_MODEL), &config));
    HX_TRY(hx_model_groups_read(config.text, (hx_dtype)hx_option_number(options, HX_OPT_KV_DTYPE),
                                (uint32_t)hx_option_number(options, HX_OPT_BLOCK_TOKENS), &model));
    *groups_out = model.list;
    return hx_replay_check_groups(groups_out);
}

static hx_status check_model(const hx_options *options, hx_option chosen)
{
    static const hx_option for_models[] = {HX_OPT_KV_DTYPE, HX_OPT_BLOCK_TOKENS, HX_OPT_EVERY_BLOCK};
    for (size_t i = 0; !has_model(options) && i < HX_COUNT(for_models); i++)
        if (options->values[for_models[i]].source == HX_FROM_FLAG)
            return HX_FAIL(HX_INVALID, "--%s is for --model", hx_option_table[for_models[i]].name);
    if (has_model(options) && !hx_option_given(options, HX_OPT_MODEL))
        return HX_FAIL(HX_INVALID, "--capacity needs --model; without one, give --capacity-blocks");
    if (has_model(options) && chosen == HX_OPT_CAPACITY_BLOCKS)
        return HX_FAIL(HX_INVALID, "with --model, give the cache's size in bytes, as --capacity");
    if (has_model(options) && options->values[HX_OPT_BLOCK_SIZE].source == HX_FROM_FLAG)
        return HX_FAIL(HX_INVALID, "give --model or --block-size, not both");
    return HX_OK;
}

static uint64_t block_bytes(const hx_options *options)
{
    return hx_option_given(options, HX_OPT_BLOCK_SIZE) ? hx_option_number(options, HX_OPT_BLOCK_SIZE)
                                                       : HX_LIVE_BLOCK_BYTES;
}

static hx_status check(const hx_options *options)
{
    hx_option chosen;
    HX_TRY(hx_options_one_of(options, HX_OPTION_LIST(HX_OPT_CAPACITY, HX_OPT_CAPACITY_BLOCKS, HX_OPT_SERVER), &chosen));
    HX_TRY(check_model(options, chosen));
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

static json_t *capacity_json(const hx_replay_tier *tier)
{
    if (!tier->groups)
        return json_pack("{sI}", "capacity_blocks", (json_int_t)tier->capacity_blocks);
    return json_pack("{sI sf sI sb}", "capacity_bytes", (json_int_t)tier->capacity_bytes, "kv_bytes_per_token",
                     hx_groups_token_bytes(tier->groups), "state_bytes",
                     (json_int_t)hx_groups_resume_bytes(tier->groups), "every_block", tier->every_block);
}

static hx_status replay_offline(const hx_options *options, const hx_trace *trace)
{
    hx_group_list groups;
    hx_replay_tier tier = {.rule = (hx_policy_rule)hx_option_number(options, HX_OPT_POLICY),
                           .capacity_blocks = hx_option_number(options, HX_OPT_CAPACITY_BLOCKS),
                           .groups = has_model(options) ? &groups : NULL,
                           .capacity_bytes = hx_option_number(options, HX_OPT_CAPACITY),
                           .every_block = hx_option_number(options, HX_OPT_EVERY_BLOCK)};
    hx_replay_totals result;
    if (tier.groups)
        HX_TRY(read_groups(options, &groups));
    HX_TRY(hx_replay(trace, tier, NULL, &result));
    json_t *details =
        hx_json_join(json_pack("{ss}", "policy", tier.rule == HX_POLICY_LRU ? "lru" : "learned"), capacity_json(&tier));
    return report(options, trace, result.hit_tokens,
                  hx_json_join(details, json_pack("{sI sI}", "distinct_blocks", (json_int_t)trace->block_count,
                                                  "evicted_blocks", (json_int_t)result.evicted_blocks)));
}

static json_t *tier_json(const hx_trace *trace, const hx_live_result *result, hx_tier tier)
{
    const hx_bench_speed *gets = &result->gets[tier];
    return json_pack("{sf sI sI so so}", "hit_rate", share(trace, result->hit_tokens[tier]), "hit_tokens",
                     (json_int_t)result->hit_tokens[tier], "gets", (json_int_t)gets->requests, "p50_ms",
                     gets->requests ? json_real(gets->p50_ms) : json_null(), "p99_ms",
                     gets->requests ? json_real(gets->p99_ms) : json_null());
}

static hx_status report_live(const hx_options *options, const hx_trace *trace, uint64_t bytes,
                             const hx_live_result *result)
{
    const uint64_t *hits = result->hit_tokens;
    HX_TRY(report(options, trace, hits[HX_DEVICE] + hits[HX_DRAM] + hits[HX_DISK],
                  json_pack("{sI s{so so so}}", "block_bytes", (json_int_t)bytes, "tiers", "device",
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
    hx_group_list groups;
    const hx_group_list *model = has_model(remote->options) ? &groups : NULL;
    if (model)
        HX_TRY(read_groups(remote->options, &groups));
    bool every_block = model && hx_option_number(remote->options, HX_OPT_EVERY_BLOCK);
    uint64_t bytes = model ? hx_replay_block_bytes(model, every_block) : block_bytes(remote->options);
    if (every_block && bytes > HX_MAX_BLOCK_BYTES)
        return HX_FAIL(HX_INVALID, "with --every-block, this model's blocks are above 64MiB; leave out --server");
    HX_TRY(read_trace(remote->options, &trace));
    hx_status status = model && !every_block ? hx_replay_live(remote->client, &trace, model, 0, &result)
                                             : hx_replay_live(remote->client, &trace, NULL,
                                                              hx_round_up(bytes, HX_LIVE_BLOCK_BYTES), &result);
    if (status == HX_OK)
        status = report_live(remote->options, &trace, bytes, &result);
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
    .options = HX_OPTION_LIST(HX_OPT_CAPACITY_BLOCKS, HX_OPT_POLICY, HX_OPT_MODEL, HX_OPT_CAPACITY, HX_OPT_KV_DTYPE,
                              HX_OPT_BLOCK_TOKENS, HX_OPT_EVERY_BLOCK, HX_OPT_TRACE_BLOCK_TOKENS, HX_CLIENT_OPTIONS,
                              HX_OPT_BLOCK_SIZE, HX_COMMON_OPTIONS),
    .check = check,
    .run = run,
};
