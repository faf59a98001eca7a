#include "engine/sched/request.h"

#include "base/error.h"

hx_status hx_request_check(const hx_model_config *config, const hx_request *request, size_t *kv_tokens_out)
{
    size_t limit = HX_MIN(config->max_positions, HX_MAX_CONTEXT_TOKENS - 1);
    if (!request->prompt_tokens)
        return HX_FAIL(HX_INVALID, "the prompt is empty");
    if (request->prompt_tokens > limit)
        return HX_FAIL(HX_INVALID, "the prompt is too long: %zu tokens, where this model's context is %zu; shorten it",
                       request->prompt_tokens, limit);
    for (size_t i = 0; i < request->prompt_tokens; i++)
        if (request->prompt[i] >= config->vocab)
            return HX_FAIL(HX_INVALID, "token %zu of the prompt is %u, but this model's ids end at %u", i + 1,
                           request->prompt[i], config->vocab - 1);
    HX_TRY(hx_sampling_check(&request->sampling));
    /* The last token is chosen but never fed back. */
    size_t fed_back = request->max_tokens ? request->max_tokens - 1 : 0;
    *kv_tokens_out = request->prompt_tokens + HX_MIN(fed_back, limit - request->prompt_tokens);
    return HX_OK;
}

bool hx_request_ends_at(const hx_model_config *config, const hx_request *request, uint32_t token)
{
    bool ends = false;
    for (size_t i = 0; i < config->eos_count && !request->ignore_eos; i++)
        ends |= config->eos_tokens[i] == token;
    for (size_t i = 0; i < request->stop_tokens.count; i++)
        ends |= request->stop_tokens.ids[i] == token;
    return ends;
}
