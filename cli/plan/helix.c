/* helixkv plan helix: how to shard a model's decoding over some GPUs. */
#include "cli/common/command.h"
#include "cli/plan/plan.h"
#include "plan/cost/range.h"
#include "plan/hardware/quantity.h"
#include "plan/helix/answer.h"
#include "plan/presets/presets.h"

#include <math.h>
#include <string.h>
#include <strings.h>
#include <sys/stat.h>

static uint32_t pinned(const hx_options *options, hx_option option)
{
    return hx_option_given(options, option) ? (uint32_t)hx_option_number(options, option) : 0;
}

/* All but the model and the hardware. */
static hx_status read_search(const hx_options *options, hx_search *search_out)
{
    hx_search search = {.gpus = pinned(options, HX_OPT_GPUS),
                        .weights = (hx_precision)hx_option_number(options, HX_OPT_PRECISION),
                        .kvp = pinned(options, HX_OPT_KVP),
                        .tpa = pinned(options, HX_OPT_TPA),
                        .ep = pinned(options, HX_OPT_EP),
                        .batch = pinned(options, HX_OPT_BATCH)};
    search.kv = search.weights;
    if (hx_option_given(options, HX_OPT_KV_DTYPE))
        search.kv = hx_option_number(options, HX_OPT_KV_DTYPE) == HX_FP8 ? HX_PLAN_FP8 : HX_PLAN_BF16;
    HX_TRY(hx_plan_read_positive(options, HX_OPT_CONTEXT, HX_TOKENS, &search.load.context));
    HX_TRY(hx_plan_read_positive(options, HX_OPT_MAX_LATENCY, HX_SECONDS, &search.limit_s));
    search.load.context = round(search.load.context);
    *search_out = search;
    return HX_OK;
}

static bool compares_networks(const hx_options *options)
{
    return hx_option_given(options, HX_OPT_NETWORK) && !strcasecmp(hx_option_text(options, HX_OPT_NETWORK), "all");
}

/* NULL for the hardware's own. */
static const char *network_of(const hx_options *options)
{
    return compares_networks(options) ? NULL : hx_option_text(options, HX_OPT_NETWORK);
}

static hx_status check(const hx_options *options)
{
    if (network_of(options) && hx_hardware_use_network(&(hx_hardware){0}, network_of(options)) != HX_OK)
        return HX_FAIL(HX_INVALID, "--network: %s, all", hx_last_error());
    return read_search(options, &(hx_search){0});
}

static hx_status compare_networks(hx_search search, hx_helix_answer *answer)
{
    hx_hardware hardware = *search.load.hardware;
    search.load.hardware = &hardware;
    for (const hx_preset *each = hx_network_presets; each->name && answer->network_count < HX_MAX_NETWORKS; each++) {
        hx_search_result result;
        HX_TRY(hx_hardware_use_network(&hardware, each->name));
        HX_TRY(hx_search_run(&search, &result));
        answer->networks[answer->network_count++] =
            (hx_network_result){each->name, result.best, result.frontier.points[0]};
        hx_search_result_free(&result);
    }
    return HX_OK;
}

static hx_status give_answer(const hx_options *options, const hx_search *search, const hx_search_result *result)
{
    const char *model = hx_option_text(options, HX_OPT_MODEL);
    struct stat info;
    bool is_config = stat(model, &info) == 0 && !S_ISDIR(info.st_mode);
    hx_helix_answer answer = {.search = search,
                              .result = result,
                              .model_name = hx_plan_short_name(model),
                              .model_argument = is_config ? NULL : model,
                              .network = network_of(options),
                              .hardware_beyond = hx_hardware_beyond(search->load.hardware)};
    if (compares_networks(options))
        HX_TRY(compare_networks(*search, &answer));
    hx_report *report;
    HX_TRY(hx_helix_report(&answer, &report));
    return hx_plan_output(options, report, hx_helix_json(&answer));
}

static hx_status run(const hx_options *options)
{
    hx_search search;
    hx_hardware hardware;
    hx_model_shape model;
    HX_TRY(read_search(options, &search));
    HX_TRY(hx_hardware_read(hx_option_text(options, HX_OPT_HARDWARE), &hardware));
    if (network_of(options))
        HX_TRY(hx_hardware_use_network(&hardware, network_of(options)));
    HX_TRY(hx_model_shape_read(hx_option_text(options, HX_OPT_MODEL), search.weights, &model));
    search.load.hardware = &hardware;
    search.load.model = &model;
    hx_search_result result;
    HX_TRY(hx_search_run(&search, &result));
    hx_status status = give_answer(options, &search, &result);
    hx_search_result_free(&result);
    return status;
}

const hx_command hx_plan_helix_command = {
    .name = "plan helix",
    .summary = "Predict the best way to shard a model's decoding over GPUs",
    .example = "plan helix --model deepseek-ai/DeepSeek-R1 --hardware gb200 --context 1M --gpus 64 --max-latency 25ms",
    .options = HX_OPTION_LIST(HX_OPT_MODEL, HX_OPT_HARDWARE, HX_OPT_CONTEXT, HX_OPT_GPUS, HX_OPT_MAX_LATENCY,
                              HX_OPT_NETWORK, HX_OPT_PRECISION, HX_OPT_KV_DTYPE, HX_OPT_KVP, HX_OPT_TPA, HX_OPT_EP,
                              HX_OPT_BATCH, HX_PLAN_OUTPUT_OPTIONS),
    .required = HX_OPTION_LIST(HX_OPT_MODEL, HX_OPT_HARDWARE, HX_OPT_CONTEXT, HX_OPT_GPUS),
    .details = "Here --kv-dtype, --kvp, --tpa and --ep have no default: every value is tried unless you give one.\n"
               "--model may also be a config.json.",
    .check = check,
    .run = run,
};
