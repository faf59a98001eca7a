#include "engine/generation.h"

#include "base/clock.h"
#include "base/error.h"
#include "base/log.h"
#include "engine/workspace.h"

#include <math.h>

enum { DEFAULT_STORE_TIMEOUT_MS = 30000 };

typedef struct generation {
    hx_forward *forward;
    const hx_request *request;
    hx_sequence *sequence;
    int64_t timeout_ms;
} generation;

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
    /* The last token is chosen but never fed back. */
    *kv_tokens_out = HX_MIN(request->prompt_tokens + HX_MAX(request->max_tokens, 1) - 1, limit);
    return HX_OK;
}

static hx_step_output wanted_output(const generation *job)
{
    return job->request->wants_logits ? HX_BEST_TOKEN_AND_LOGITS : HX_BEST_TOKEN;
}

static hx_status run_step(const generation *job, hx_step_item *item)
{
    size_t end = item->tokens.first + item->tokens.count;
    item->sequence = job->sequence;
    HX_TRY(hx_sequence_reserve(job->sequence, end, hx_deadline_in_ms(job->timeout_ms)));
    return hx_forward_step(job->forward, item, 1, job->timeout_ms);
}

/* Even a full hit computes the last token, for its logits. */
static size_t reused_tokens(const generation *job)
{
    return HX_MIN(hx_sequence_match(job->sequence).blocks * HX_KERNEL_BLOCK_TOKENS, job->request->prompt_tokens - 1);
}

/* Leaves the last chunk for the caller to commit, after the first token is out. */
static hx_status prefill(const generation *job, hx_step_item *item)
{
    size_t total = job->request->prompt_tokens, done = reused_tokens(job);
    hx_progress progress = hx_progress_start("prefill", "tokens");
    hx_status status = HX_OK;
    while (status == HX_OK && done < total) {
        uint32_t count = (uint32_t)HX_MIN(total - done, job->forward->options.max_rows);
        *item = (hx_step_item){.tokens = {(uint32_t)done, count},
                               .output = done + count == total ? wanted_output(job) : HX_NO_OUTPUT};
        status = run_step(job, item);
        if (status == HX_CORRUPT && item->lost_prefix) {
            status = HX_OK;
            hx_sequence_rewind(job->sequence, hx_deadline_in_ms(job->timeout_ms));
            done = reused_tokens(job);
            hx_log(HX_LOG_WARNING, "cached blocks did not load; recomputing from token %zu", done);
        } else if (status == HX_OK) {
            done += count;
            if (done < total)
                hx_sequence_commit(job->sequence, done);
        }
        hx_progress_update(&progress, done, total);
    }
    hx_progress_end(&progress);
    return status;
}

static bool is_eos(const hx_model_config *config, uint32_t token)
{
    for (size_t i = 0; i < config->eos_count; i++)
        if (config->eos_tokens[i] == token)
            return true;
    return false;
}

static hx_status decode(const generation *job, size_t kv_tokens, hx_step_item item, int64_t start_ns,
                        hx_outcome *outcome)
{
    const hx_request *request = job->request;
    const hx_model_config *config = job->forward->options.config;
    for (size_t length = request->prompt_tokens;; length++) {
        uint32_t token = item.best.index;
        if (!isfinite(item.best.value))
            return HX_FAIL(HX_CORRUPT, "the model's logits are not numbers; its weights are probably damaged");
        if (outcome->generated_tokens++ == 0)
            outcome->first_token_ms = hx_ms_since(start_ns);
        else
            outcome->decode_ms = hx_ms_since(start_ns) - outcome->first_token_ms;
        hx_status status = request->on_token(request->context, token, item.logits);
        hx_sequence_commit(job->sequence, length);
        outcome->saw_eos = !request->ignore_eos && is_eos(config, token);
        if (status != HX_OK || outcome->saw_eos || length == kv_tokens)
            return status;
        item = (hx_step_item){.tokens = {(uint32_t)length, 1}, .output = wanted_output(job)};
        HX_TRY(hx_sequence_append(job->sequence, token));
        HX_TRY(run_step(job, &item));
    }
}

static void count_reuse(const generation *job, hx_outcome *outcome)
{
    hx_match match = hx_sequence_match(job->sequence);
    size_t left = outcome->cached_tokens = reused_tokens(job);
    for (hx_level level = HX_DEVICE; level < HX_LEVELS; level++) {
        outcome->cached_tokens_at[level] = HX_MIN(match.blocks_at[level] * HX_KERNEL_BLOCK_TOKENS, left);
        left -= outcome->cached_tokens_at[level];
    }
}

hx_status hx_generate(hx_forward *forward, hx_store *store, const char *namespace_name, const hx_request *request,
                      hx_outcome *outcome_out)
{
    int64_t start_ns = hx_now_ns();
    generation job = {forward, request, NULL,
                      request->store_timeout_ms ? request->store_timeout_ms : DEFAULT_STORE_TIMEOUT_MS};
    size_t kv_tokens;
    hx_chain *chain;
    HX_TRY(hx_request_check(forward->options.config, request, &kv_tokens));
    HX_TRY(hx_chain_create(store, HX_DEFAULT_TENANT, namespace_name, request->prompt, request->prompt_tokens,
                           request->salt, request->salt ? strlen(request->salt) : 0, &chain));
    HX_TRY(hx_sequence_open(chain, hx_deadline_in_ms(job.timeout_ms), &job.sequence));
    hx_outcome outcome = {0};
    hx_step_item last = {0};
    hx_status status = prefill(&job, &last);
    count_reuse(&job, &outcome);
    if (status == HX_OK)
        status = decode(&job, kv_tokens, last, start_ns, &outcome);
    hx_sequence_close(job.sequence);
    if (status == HX_OK)
        *outcome_out = outcome;
    return status;
}
