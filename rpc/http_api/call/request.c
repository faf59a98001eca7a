/* What a body asks for, in the engine's terms. */
#include "rpc/http_api/call/call.h"

#include <float.h>
#include <stdlib.h>

enum { DEFAULT_COMPLETION_TOKENS = 16 }; /* OpenAI's */

/* ---- Prompts */

static hx_status read_token_ids(const json_t *list, uint32_t vocab, hx_buffer *ids)
{
    for (size_t i = 0; i < json_array_size(list); i++) {
        uint64_t id;
        if (!hx_json_unsigned(json_array_get(list, i), vocab - 1, &id))
            return HX_FAIL(HX_INVALID, "prompt[%zu] must be a token id, from 0 to %u", i, vocab - 1);
        HX_TRY(hx_buffer_append(ids, &(uint32_t){(uint32_t)id}, sizeof(uint32_t)));
    }
    return HX_OK;
}

static hx_status read_prompt(const hx_api_call *call, hx_prompt_source *source, hx_buffer *ids)
{
    const json_t *prompt = hx_json_get(call->body, "prompt"), *first = json_array_get(prompt, 0);
    if (json_is_string(first) || json_is_array(first)) {
        if (json_array_size(prompt) > 1)
            return HX_FAIL(HX_UNSUPPORTED, "prompt holds several prompts; send a request for each, at the same time");
        prompt = first;
    }
    if (!json_is_string(prompt) && !json_is_array(prompt) && (prompt || !source->context))
        return HX_FAIL(HX_INVALID, "prompt must be a string, or an array of token ids");
    HX_TRY(read_token_ids(prompt, call->caller.model->config->vocab, ids));
    source->text = hx_json_string(prompt);
    source->tokens = ids->bytes;
    source->token_count = ids->size / sizeof(uint32_t);
    return HX_OK;
}

hx_status hx_api_make_prompt(hx_api_call *call, const hx_conversation *conversation, hx_served_prompt *prompt)
{
    hx_prompt_source source = {.as_system_message = hx_json_flag(call->body, "chat", false),
                               .conversation = conversation,
                               .context = hx_json_text(call->body, "context", NULL),
                               .salt = hx_json_string(hx_json_get(call->body, "cache_salt"))};
    hx_buffer ids = {0};
    hx_status status = conversation ? HX_OK : read_prompt(call, &source, &ids);
    if (status == HX_OK)
        status = hx_served_prompt_make(&call->caller, &source, prompt);
    free(ids.bytes);
    return status;
}

/* ---- Generation */

static float read_float(const hx_api_call *call, const char *name, double fallback)
{
    double value = hx_api_number(call, name, fallback);
    return (float)HX_MAX(HX_MIN(value, FLT_MAX), -FLT_MAX);
}

static hx_status read_logprobs(const hx_api_call *call, hx_api_body kind, hx_sampling *sampling)
{
    const json_t *logprobs = hx_json_get(call->body, "logprobs");
    int64_t top = 0;
    sampling->logprobs = logprobs && !json_is_false(logprobs);
    if (kind == HX_API_CHAT || sampling->logprobs)
        HX_TRY(hx_api_count(call, kind == HX_API_CHAT ? "top_logprobs" : "logprobs", 0, HX_MAX_TOP_LOGPROBS, &top));
    sampling->top_logprobs = (uint32_t)top;
    return top && !sampling->logprobs ? HX_FAIL(HX_INVALID, "top_logprobs needs logprobs to be true") : HX_OK;
}

static hx_status read_sampling(const hx_api_call *call, hx_api_body kind, hx_sampling *sampling)
{
    const hx_sampling *usual = &call->caller.model->defaults.sampling;
    int64_t top_k = usual->top_k, seed = (int64_t)(hx_inference_random() >> 1);
    HX_TRY(hx_api_count(call, "top_k", -1, INT64_MAX, &top_k));
    HX_TRY(hx_api_count(call, "seed", INT64_MIN, INT64_MAX, &seed));
    *sampling = (hx_sampling){.repetition_penalty = read_float(call, "repetition_penalty", usual->repetition_penalty),
                              .presence_penalty = read_float(call, "presence_penalty", usual->presence_penalty),
                              .frequency_penalty = read_float(call, "frequency_penalty", usual->frequency_penalty),
                              .temperature = read_float(call, "temperature", usual->temperature),
                              .min_p = read_float(call, "min_p", usual->min_p),
                              .top_k = top_k > 0 && top_k < call->caller.model->config->vocab ? (uint32_t)top_k : 0,
                              .top_p = read_float(call, "top_p", usual->top_p),
                              .seed = (uint64_t)seed};
    /* To the sampler, 0 would turn these two off. */
    if (sampling->top_p == 0)
        sampling->top_k = 1;
    if (sampling->repetition_penalty == 0)
        return HX_FAIL(HX_INVALID, "repetition_penalty must be above 0; 1 turns it off");
    HX_TRY(read_logprobs(call, kind, sampling));
    return hx_sampling_check(sampling);
}

static hx_status read_stops(const json_t *body, const char *name, hx_generation *generation)
{
    const json_t *given = hx_json_get(body, name);
    bool is_list = json_is_array(given);
    size_t count = is_list ? json_array_size(given) : given != NULL;
    for (size_t i = 0; i < count; i++) {
        const json_t *stop = is_list ? json_array_get(given, i) : given;
        if (!json_is_string(stop) || i == HX_MAX_STOPS)
            return HX_FAIL(HX_INVALID, "%s must be a string, or an array of at most %d strings", name, HX_MAX_STOPS);
        generation->stops[generation->stop_count++] = hx_json_string(stop);
    }
    return HX_OK;
}

static hx_status read_stop_tokens(const json_t *given, uint32_t vocab, hx_stop_tokens *stops)
{
    bool valid = !given || (json_is_array(given) && json_array_size(given) <= HX_MAX_STOP_TOKENS);
    for (uint64_t id = 0; valid && stops->count < json_array_size(given); stops->ids[stops->count++] = (uint32_t)id)
        valid = hx_json_unsigned(json_array_get(given, stops->count), vocab - 1, &id);
    return valid ? HX_OK
                 : HX_FAIL(HX_INVALID, "stop_token_ids must be an array of at most %d token ids, from 0 to %u",
                           HX_MAX_STOP_TOKENS, vocab - 1);
}

hx_status hx_api_read_generation(const hx_api_call *call, hx_api_body kind, hx_generation *generation)
{
    const hx_served_model *model = call->caller.model;
    int64_t chat_tokens = model->defaults.max_tokens ? model->defaults.max_tokens : INT64_MAX;
    int64_t most = kind == HX_API_COMPLETION ? DEFAULT_COMPLETION_TOKENS : chat_tokens;
    HX_TRY(hx_api_count(call, "max_tokens", kind == HX_API_CHAT, INT64_MAX, &most));
    HX_TRY(hx_api_count(call, "max_completion_tokens", 1, INT64_MAX, &most));
    HX_TRY(hx_api_count(call, "max_output_tokens", 1, INT64_MAX, &most));
    generation->max_tokens = (size_t)most;
    generation->ignore_eos = hx_json_flag(call->body, "ignore_eos", false);
    generation->shows_special_tokens =
        !hx_json_flag(call->body, "skip_special_tokens", model->defaults.skips_special_tokens);
    HX_TRY(read_stop_tokens(hx_json_get(call->body, "stop_token_ids"), model->config->vocab, &generation->stop_tokens));
    HX_TRY(read_stops(call->body, kind == HX_API_MESSAGE ? "stop_sequences" : "stop", generation));
    return read_sampling(call, kind, &generation->sampling);
}
