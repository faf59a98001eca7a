/* helixkv generate: continues a raw prompt greedily, over an embedded store. */
#include "base/error.h"
#include "base/log.h"
#include "cli/common/command.h"
#include "cli/common/output.h"
#include "cli/common/output_file.h"
#include "cli/common/prompt.h"
#include "cli/common/token_file.h"
#include "engine/hub/hub.h"
#include "engine/sched/generation.h"
#include "engine/text/tokenizer/tokenizer.h"
#include "server/processes.h"
#include "server/runtime.h"
#include "server/store_options.h"

#include <stdlib.h>

typedef struct generate_state {
    const hx_options *options;
    hx_tokenizer *tokenizer; /* NULL only with --prompt-ids */
    hx_model model;
    hx_runtime runtime;
    uint32_t *prompt;
    size_t prompt_tokens;
    uint32_t *tokens;
    size_t count;
    hx_output_file logits;
    hx_error output_error;
} generate_state;

static hx_status choose_source(const hx_options *options, hx_option *source_out)
{
    return hx_options_one_of(options, HX_OPTION_LIST(HX_OPT_PROMPT, HX_OPT_PROMPT_FILE, HX_OPT_PROMPT_IDS), source_out);
}

static hx_status check(const hx_options *options)
{
    hx_option source;
    return choose_source(options, &source);
}

/* Before the weights are fetched, so that a bad prompt or tokenizer costs no download. */
static hx_status read_prompt(generate_state *own)
{
    const char *model = hx_option_text(own->options, HX_OPT_MODEL);
    hx_option source;
    HX_TRY(choose_source(own->options, &source));
    if (source != HX_OPT_PROMPT_IDS)
        return hx_prompt_encode(hx_prompt_from(own->options, source), model, &own->tokenizer, &own->prompt,
                                &own->prompt_tokens);
    HX_TRY(hx_token_file_read(hx_option_text(own->options, source), &own->prompt, &own->prompt_tokens));
    hx_path dir;
    HX_TRY(hx_hub_resolve(model, HX_ALL_MODEL_FILES, &dir));
    if (hx_tokenizer_open(dir.text, &own->tokenizer) != HX_OK) /* ids need none */
        hx_log(HX_LOG_DEBUG, "the output will have no text: %s", hx_last_error());
    return HX_OK;
}

/* Under mpirun, the first process's `kv_tokens` count. */
static hx_status choose_budgets(const generate_state *own, uint64_t kv_tokens, hx_path *data_dir_out,
                                hx_store_options *budgets_out)
{
    const hx_options *options = own->options;
    HX_TRY(hx_processes_share(&kv_tokens));
    /* One request needs room for itself, and can only be reused from a disk that the user has named. */
    bool wants_disk = hx_option_given(options, HX_OPT_DATA_DIR) || hx_option_given(options, HX_OPT_DISK);
    HX_TRY(hx_store_options_from(options, data_dir_out, budgets_out));
    if (!wants_disk)
        budgets_out->disk_bytes = 0;
    if (!hx_option_given(options, HX_OPT_DRAM))
        budgets_out->dram_bytes = 0;
    if (!hx_option_given(options, HX_OPT_DEVICE_MEM))
        budgets_out->device_bytes = hx_model_device_bytes(&own->model, budgets_out->layout, kv_tokens);
    hx_shard_map shard_map = hx_shard_map_of((uint32_t)hx_option_number(options, HX_OPT_KVP), hx_processes_world());
    return hx_sequence_check_fit(&own->model.spec, budgets_out, hx_shard_map_own_tokens(shard_map, kv_tokens));
}

static hx_status write_token(generate_state *own, uint32_t token, const float *logits)
{
    own->tokens[own->count++] = token;
    if (own->logits.stream)
        HX_TRY(hx_output_file_write(&own->logits, logits, own->model.config.vocab * sizeof *logits));
    if (hx_option_number(own->options, HX_OPT_JSON))
        return HX_OK;
    if (own->tokenizer) {
        size_t bytes;
        const char *piece = hx_tokenizer_piece(own->tokenizer, token, &bytes);
        if (bytes)
            fwrite(piece, 1, bytes, stdout);
    } else {
        printf("%u ", token);
    }
    return hx_output_flush();
}

static bool on_token(void *context, const hx_choice *choice, const float *logits)
{
    generate_state *own = context;
    hx_error_save(&own->output_error, write_token(own, choice->chosen.token, logits));
    return own->output_error.status == HX_OK;
}

static double per_second(size_t count, double ms)
{
    return ms > 0 ? 1000 * (double)count / ms : 0;
}

static hx_status report(const generate_state *own, const hx_outcome *outcome)
{
    double prefill_rate = per_second(own->prompt_tokens - outcome->cached_tokens, outcome->first_token_ms);
    double decode_rate = per_second(own->count - 1, outcome->decode_ms);
    const size_t *cached = outcome->cached_tokens_at;
    if (!hx_option_number(own->options, HX_OPT_JSON)) {
        putchar('\n');
        HX_TRY(hx_output_flush());
        hx_log(HX_LOG_INFO, "reused %zu of %zu prompt tokens; first token in %.1f ms, then %.1f tokens/s",
               outcome->cached_tokens, own->prompt_tokens, outcome->first_token_ms, decode_rate);
        return HX_OK;
    }
    char *text = NULL;
    size_t text_bytes = 0;
    if (own->tokenizer)
        HX_TRY(hx_tokenizer_decode(own->tokenizer, own->tokens, own->count, &text, &text_bytes));
    json_t *ids = json_array();
    for (size_t i = 0; i < own->count; i++)
        json_array_append_new(ids, json_integer(own->tokens[i]));
    json_t *object = json_pack(
        "{sI sI s{sI sI sI} so ss% ss sf sf sf ss ss}", "prompt_tokens", (json_int_t)own->prompt_tokens,
        "cached_tokens", (json_int_t)outcome->cached_tokens, "cached_by_tier", "device", (json_int_t)cached[HX_DEVICE],
        "dram", (json_int_t)cached[HX_DRAM], "disk", (json_int_t)cached[HX_DISK], "token_ids", ids, "text",
        text ? text : "", text_bytes, "finish_reason", outcome->finish == HX_FINISH_EOS ? "stop" : "length", "ttft_ms",
        outcome->first_token_ms, "prefill_tokens_per_s", prefill_rate, "decode_tokens_per_s", decode_rate, "namespace",
        own->runtime.space.name, "device", hx_gpu_describe(own->runtime.gpu));
    free(text);
    return hx_output_json(object);
}

static hx_status generate(generate_state *own, hx_outcome *outcome_out)
{
    const hx_options *options = own->options;
    HX_TRY(read_prompt(own));
    HX_TRY(hx_model_find(options, hx_option_text(options, HX_OPT_MODEL), &own->model));
    const char *salt = hx_option_text(options, HX_OPT_SALT);
    hx_request request = {.tenant = HX_DEFAULT_TENANT,
                          .namespace_name = own->runtime.space.name,
                          .prompt = own->prompt,
                          .prompt_tokens = own->prompt_tokens,
                          .salt = salt,
                          .salt_bytes = salt ? strlen(salt) : 0,
                          .max_tokens = hx_option_number(options, HX_OPT_MAX_TOKENS),
                          .ignore_eos = hx_option_number(options, HX_OPT_IGNORE_EOS),
                          .wants_logits = hx_option_given(options, HX_OPT_LOGITS),
                          .on_token = on_token,
                          .context = own};
    if (own->tokenizer && !request.ignore_eos)
        request.stop_tokens.count = hx_tokenizer_eos(own->tokenizer, request.stop_tokens.ids);
    size_t kv_tokens;
    HX_TRY(hx_request_check(&own->model.config, &request, &kv_tokens));
    size_t most_tokens = kv_tokens - own->prompt_tokens + 1;
    own->tokens = malloc(most_tokens * sizeof *own->tokens);
    if (!own->tokens)
        return HX_OUT_OF_MEMORY();
    hx_path data_dir;
    hx_store_options budgets;
    HX_TRY(choose_budgets(own, kv_tokens, &data_dir, &budgets));
    if (request.wants_logits)
        HX_TRY(hx_output_file_open(hx_option_text(options, HX_OPT_LOGITS), &own->logits));
    HX_TRY(hx_runtime_open(options, &own->model, &budgets, &own->runtime));
    HX_TRY(hx_runtime_load(options, &own->model, &budgets, false, &own->runtime));
    hx_log(HX_LOG_DEBUG, "%s; %s", hx_gpu_describe(own->runtime.gpu), hx_store_describe(own->runtime.store));
    HX_TRY(hx_generate(own->runtime.scheduler, &request, outcome_out));
    HX_TRY(hx_error_restore(&own->output_error));
    if (outcome_out->finish == HX_FINISH_LENGTH && own->count < request.max_tokens)
        hx_log(HX_LOG_WARNING, "stopped after %zu tokens, at the end of the model's context", own->count);
    return HX_OK;
}

static hx_status lead(const hx_options *options)
{
    generate_state state = {.options = options};
    hx_outcome outcome = {0};
    hx_status status = generate(&state, &outcome);
    if (state.logits.stream)
        status = hx_output_file_close(&state.logits, status);
    if (status == HX_OK)
        status = report(&state, &outcome);
    hx_error result;
    hx_error_save(&result, status);
    hx_runtime_close(&state.runtime);
    hx_tokenizer_close(state.tokenizer);
    free(state.prompt);
    free(state.tokens);
    return hx_error_restore(&result);
}

static hx_status follow(const hx_options *options)
{
    generate_state state = {.options = options};
    hx_path data_dir;
    hx_store_options budgets;
    HX_TRY(hx_model_find(options, hx_option_text(options, HX_OPT_MODEL), &state.model));
    HX_TRY(choose_budgets(&state, 0, &data_dir, &budgets));
    return hx_runtime_follow(options, &state.model, &budgets, false);
}

static hx_status run(const hx_options *options)
{
    hx_status status = hx_processes_join(options, false);
    if (status == HX_OK)
        status = hx_processes_is_follower() ? follow(options) : lead(options);
    return hx_processes_leave(status);
}

const hx_command hx_generate_command = {
    .name = "generate",
    .summary = "Continue a prompt, reusing the KV that --data-dir holds for it",
    .example = "generate --model HuggingFaceTB/SmolLM2-135M-Instruct --prompt-file report.txt --data-dir kv",
    .options = HX_OPTION_LIST(HX_OPT_PROMPT, HX_OPT_PROMPT_FILE, HX_OPT_PROMPT_IDS, HX_OPT_MAX_TOKENS,
                              HX_OPT_IGNORE_EOS, HX_OPT_LOGITS, HX_OPT_SALT, HX_ENGINE_OPTIONS, HX_OPT_PROCESS_TIMEOUT,
                              HX_STORE_OPTIONS, HX_COMMON_OPTIONS),
    .required = HX_OPTION_LIST(HX_OPT_MODEL),
    .check = check,
    .run = run,
};
