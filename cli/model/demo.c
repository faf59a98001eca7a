/* helixkv demo: continues one long document from every tier, and shows what each cost. */
#include "base/error.h"
#include "base/log.h"
#include "base/size.h"
#include "cli/common/command.h"
#include "cli/common/output.h"
#include "cli/common/prompt.h"
#include "cli/model/demo_stage.h"

#include <fcntl.h>
#include <stdlib.h>
#include <sys/file.h>
#include <unistd.h>

static const char DEFAULT_MODEL[] = "HuggingFaceTB/SmolLM2-135M-Instruct";
/* A real document that every Debian system has. */
static const char DEFAULT_DOCUMENT[] = "/usr/share/common-licenses/GPL-3";
enum { DEFAULT_DOCUMENT_TOKENS = 4096, SHOWN_PROMPT_TOKENS = 40 };

static const char *const stage_names[HX_STAGES] = {"cold", "repeated", "evicted from device", "after kill -9",
                                                   "another layout"};

static const char *tier_of(const hx_outcome *outcome)
{
    hx_tier most = HX_DEVICE;
    for (hx_tier tier = HX_DRAM; tier < HX_TIERS; tier++)
        most = outcome->cached_tokens_at[tier] > outcome->cached_tokens_at[most] ? tier : most;
    return outcome->cached_tokens ? hx_tier_name(most) : "none";
}

static bool same_text(const hx_demo *demo, hx_demo_stage stage)
{
    const hx_demo_result *cold = &demo->results[HX_STAGE_COLD], *result = &demo->results[stage];
    return result->count == cold->count &&
           !memcmp(result->tokens, cold->tokens, result->count * sizeof *result->tokens);
}

static hx_status print_json(const hx_demo *demo, const char *text, size_t text_bytes)
{
    json_t *results = json_array();
    for (hx_demo_stage stage = HX_STAGE_COLD; stage < HX_STAGES; stage++) {
        const hx_demo_result *result = &demo->results[stage];
        json_array_append_new(results, json_pack("{ss si si ss sI sf sb}", "run", stage_names[stage], "kvp",
                                                 (int)result->layout.kvp, "tpa", (int)result->layout.tpa, "tier",
                                                 tier_of(&result->outcome), "cached_tokens",
                                                 (json_int_t)result->outcome.cached_tokens, "ttft_ms",
                                                 result->outcome.first_token_ms, "same_text", same_text(demo, stage)));
    }
    return hx_output_json(json_pack("{sI ss% ss so s{sI sI sf}}", "prompt_tokens", (json_int_t)demo->prompt_tokens,
                                    "text", text, text_bytes, "device", demo->device, "runs", results, "fetch",
                                    "matched_tokens", (json_int_t)demo->fetched_tokens, "bytes",
                                    (json_int_t)demo->context_bytes, "ms", demo->fetch_ms));
}

static void print_table(const hx_demo *demo, const char *prompt_end, const char *text)
{
    printf("\nThe prompt's %zu tokens end:\n\n...%s\n\nThe model continues:\n\n%s\n\n", demo->prompt_tokens, prompt_end,
           text);
    printf("Measured with %s on %s:\n\n", demo->model.name, demo->device);
    printf("%-21s %-10s %-7s %13s %12s %9s  %s\n", "run", "KVP x TPA", "tier", "tokens reused", "first token",
           "speed-up", "text");
    for (hx_demo_stage stage = HX_STAGE_COLD; stage < HX_STAGES; stage++) {
        const hx_demo_result *result = &demo->results[stage];
        printf("%-21s %u x %-6u %-7s %13zu %9.1f ms %8.0fx  %s\n", stage_names[stage], result->layout.kvp,
               result->layout.tpa, tier_of(&result->outcome), result->outcome.cached_tokens,
               result->outcome.first_token_ms,
               demo->results[HX_STAGE_COLD].outcome.first_token_ms / result->outcome.first_token_ms,
               stage == HX_STAGE_COLD   ? "as above"
               : same_text(demo, stage) ? "the same"
                                        : "differs");
    }
    printf(
        "\nA gRPC client then fetched the KV of %llu tokens (%s) from helixkv serve in %.0f ms; every byte matched.\n",
        (unsigned long long)demo->fetched_tokens, hx_size_format(demo->context_bytes).text, demo->fetch_ms);
}

static hx_status report(const hx_demo *demo, const hx_tokenizer *tokenizer)
{
    /* Another layout sums in another order, which may tip a close choice; nothing else may change the text. */
    for (hx_demo_stage stage = HX_STAGE_DEVICE; demo->exact && stage < HX_STAGE_RELAID; stage++)
        if (!same_text(demo, stage))
            return HX_FAIL(HX_CORRUPT, "the run '%s' gave other text than the cold one", stage_names[stage]);
    const hx_demo_result *cold = &demo->results[HX_STAGE_COLD];
    size_t shown = HX_MIN(demo->prompt_tokens, (size_t)SHOWN_PROMPT_TOKENS), text_bytes, end_bytes;
    char *text, *prompt_end = NULL;
    HX_TRY(hx_tokenizer_decode(tokenizer, cold->tokens, cold->count, &text, &text_bytes));
    hx_status status =
        hx_tokenizer_decode(tokenizer, demo->prompt + demo->prompt_tokens - shown, shown, &prompt_end, &end_bytes);
    if (status == HX_OK && hx_option_number(demo->options, HX_OPT_JSON))
        status = print_json(demo, text, text_bytes);
    else if (status == HX_OK)
        print_table(demo, prompt_end, text);
    free(prompt_end);
    free(text);
    return status;
}

static hx_status prepare(hx_demo *demo, hx_tokenizer **tokenizer_out)
{
    const char *model = hx_option_text(demo->options, HX_OPT_MODEL);
    const char *own = hx_option_text(demo->options, HX_OPT_DOCUMENT), *path = own ? own : DEFAULT_DOCUMENT;
    if (!own && access(path, R_OK) != 0)
        return HX_FAIL(HX_NOT_FOUND, "this system has no %s to continue; give --document FILE", path);
    model = model ? model : DEFAULT_MODEL;
    HX_TRY(hx_prompt_encode((hx_prompt){.path = path}, model, tokenizer_out, &demo->prompt, &demo->prompt_tokens));
    HX_TRY(hx_model_find(demo->options, model, &demo->model));
    size_t context = demo->model.config.max_positions, room = context - HX_MIN(context / 2, (size_t)HX_DEMO_TOKENS);
    size_t used = HX_MIN(demo->prompt_tokens, own ? room : HX_MIN(room, (size_t)DEFAULT_DOCUMENT_TOKENS));
    if (used < HX_DEFAULT_BLOCK_TOKENS)
        return HX_FAIL(HX_INVALID, "%s has %zu tokens, too few to fill one block of %d; give a longer document", path,
                       used, HX_DEFAULT_BLOCK_TOKENS);
    if (used < demo->prompt_tokens)
        hx_log(HX_LOG_INFO, "continuing the first %zu of the %zu tokens of %s", used, demo->prompt_tokens, path);
    demo->prompt_tokens = used;
    return HX_OK;
}

/* In the user's cache, as /tmp is often memory. One fixed name, so that an interrupted demo's files do not pile up. */
static hx_status run_in_scratch_dir(hx_demo *demo)
{
    hx_path parent;
    HX_TRY(hx_path_in_cache("helixkv/demo", &parent));
    HX_TRY(hx_path_format(&demo->data_dir, "%s/data", parent.text));
    HX_TRY(hx_dir_create(parent.text, 0700));
    int lock = open(parent.text, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    if (lock < 0)
        return hx_file_fail("open", parent.text);
    hx_status status = flock(lock, LOCK_EX | LOCK_NB) == 0
                           ? hx_dir_remove(demo->data_dir.text)
                           : HX_FAIL(HX_BUSY, "another demo is running in %s; wait for it", parent.text);
    if (status == HX_OK) {
        hx_error result;
        hx_error_save(&result, hx_demo_run_stages(demo));
        status = hx_dir_remove(demo->data_dir.text);
        status = result.status != HX_OK ? hx_error_restore(&result) : status;
    }
    close(lock);
    return status;
}

static hx_status run(const hx_options *options)
{
    hx_demo demo = {.options = options};
    hx_tokenizer *tokenizer = NULL;
    hx_status status = prepare(&demo, &tokenizer);
    if (status == HX_OK)
        status = run_in_scratch_dir(&demo);
    if (status == HX_OK)
        status = report(&demo, tokenizer);
    hx_tokenizer_close(tokenizer);
    free(demo.prompt);
    free(demo.context);
    return status;
}

const hx_command hx_demo_command = {
    .name = "demo",
    .summary = "Continue a long document cold, from each tier and after a crash, and fetch its KV over gRPC",
    .example = "demo --document report.txt",
    .options = HX_OPTION_LIST(HX_OPT_DOCUMENT, HX_OPT_MODEL, HX_OPT_DEVICE, HX_OPT_THREADS, HX_COMMON_OPTIONS),
    .run = run,
};
