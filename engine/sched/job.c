#include "engine/sched/job.h"

#include "base/clock.h"
#include "base/log.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

enum { MAX_LOSSES = 4, FIRST_READ_WAIT_MS = 500 };

static hx_status open_matcher(hx_sched_job *job)
{
    const hx_stop_tokens *stops = &job->request.stop_tokens;
    uint32_t ends[HX_MAX_EOS_TOKENS + HX_COUNT(stops->ids)];
    memcpy(ends, stops->ids, stops->count * sizeof *ends);
    memcpy(ends + stops->count, job->config->eos_tokens, job->config->eos_count * sizeof *ends);
    job->request.ignore_eos = false;
    return hx_matcher_open(job->request.constraint, ends, stops->count + job->config->eos_count, &job->matcher);
}

hx_status hx_sched_job_create(hx_control_channel *channel, hx_store *store, const hx_request *request,
                              hx_sched_job **job_out)
{
    hx_sched_job *job = calloc(1, sizeof *job);
    if (!job)
        return HX_OUT_OF_MEMORY();
    job->config = hx_forward_get_options(channel->forward)->config;
    job->request = *request;
    job->request.tenant = job->request.namespace_name = job->request.salt = job->request.prompt = NULL;
    job->length = request->prompt_tokens;
    job->start_ns = hx_now_ns();
    job->read_wait_ms = FIRST_READ_WAIT_MS;
    hx_dist_prompt prompt = {request->tenant, request->namespace_name, request->prompt,          request->prompt_tokens,
                             request->salt,   request->salt_bytes,     request->pool_deadline_ns};
    hx_status status = hx_request_check(job->config, request, &job->kv_tokens);
    if (status == HX_OK && request->constraint)
        status = open_matcher(job);
    if (status == HX_OK)
        status = hx_dist_sequence_open(channel, store, &prompt, &job->sequence);
    if (status != HX_OK) {
        hx_sched_job_free(job);
        return status;
    }
    *job_out = job;
    return HX_OK;
}

void hx_sched_job_free(hx_sched_job *job)
{
    hx_dist_sequence_close(&job->sequence);
    hx_matcher_close(job->matcher);
    free(job);
}

void hx_sched_job_end(hx_sched_job *job, hx_status status)
{
    if (job->state != HX_JOB_ENDED)
        hx_error_save(&job->result, status);
    job->state = HX_JOB_ENDED;
}

void hx_sched_job_report(hx_sched_job *job)
{
    hx_request request = job->request;
    hx_outcome outcome = job->outcome;
    hx_error result = job->result;
    hx_sched_job_free(job);
    request.on_end(request.context, hx_error_restore(&result), &outcome);
}

void hx_sched_job_resume(hx_sched_job *job)
{
    /* Even a full hit computes the last token, for its logits. */
    job->done = HX_MIN(job->sequence.known_tokens, job->length - 1);
    if (job->most_done) {
        job->outcome.cached_tokens = HX_MIN(job->outcome.cached_tokens, job->done);
    } else {
        job->outcome.cached_tokens = job->done;
        for (hx_tier level = HX_DEVICE; level < HX_TIERS; level++)
            job->outcome.cached_tokens_at[level] = job->sequence.match.blocks_at[level] * HX_KERNEL_BLOCK_TOKENS;
    }
    size_t left = job->outcome.cached_tokens;
    for (size_t *at = job->outcome.cached_tokens_at; at < job->outcome.cached_tokens_at + HX_TIERS; left -= *at++)
        *at = HX_MIN(*at, left);
}

hx_status hx_sched_job_rewind(hx_sched_job *job)
{
    HX_TRY(hx_dist_sequence_rewind(&job->sequence));
    hx_sched_job_resume(job);
    job->losses = job->done > job->last_loss ? 1 : job->losses + 1;
    job->last_loss = HX_MAX(job->last_loss, job->done);
    if (job->losses > MAX_LOSSES)
        return HX_FAIL(HX_BUSY,
                       "the context is larger than --device-mem, and the lower tiers keep losing it from token %zu "
                       "on; try again, or raise that, --dram or --disk",
                       job->done);
    hx_log(HX_LOG_WARNING, "cached blocks did not load; recomputing from token %zu", job->done);
    return HX_OK;
}

bool hx_sched_job_is_sampled(const hx_sched_job *job)
{
    return job->matcher || hx_sampling_needs_logits(&job->request.sampling);
}

hx_step_item hx_sched_job_next_item(const hx_sched_job *job, size_t rows)
{
    const hx_request *request = &job->request;
    size_t count = HX_MIN(job->length - job->done, rows);
    hx_step_item item = {.tokens = {(uint32_t)job->done, (uint32_t)count}, .output = HX_NO_OUTPUT};
    if (job->done + count == job->length && request->max_tokens)
        item.output = request->wants_logits          ? HX_BEST_TOKEN_AND_LOGITS
                      : hx_sched_job_is_sampled(job) ? HX_BEST_TOKEN_AND_DEVICE_LOGITS
                                                     : HX_BEST_TOKEN;
    return item;
}

hx_sampler_request hx_sched_job_sampler_request(const hx_sched_job *job, const hx_step_item *item)
{
    size_t count;
    const uint32_t *tokens = hx_dist_sequence_tokens(&job->sequence, &count);
    return (hx_sampler_request){job->id,
                                &job->request.sampling,
                                tokens,
                                count,
                                job->request.prompt_tokens,
                                item->device_logits,
                                job->matcher ? hx_matcher_mask(job->matcher) : NULL};
}

static hx_status emit_token(hx_sched_job *job, const hx_step_item *item, const hx_choice *sampled)
{
    const hx_request *request = &job->request;
    hx_outcome *outcome = &job->outcome;
    if (!isfinite(item->best.value))
        return HX_FAIL(HX_CORRUPT, "the model's logits are not numbers; its weights are probably damaged");
    hx_choice choice = sampled ? *sampled : (hx_choice){.chosen.token = item->best.index};
    if (job->matcher)
        HX_TRY(hx_matcher_advance(job->matcher, choice.chosen.token));
    if (!outcome->generated_tokens && request->on_start)
        request->on_start(request->context, outcome->cached_tokens);
    if (outcome->generated_tokens++ == 0)
        outcome->first_token_ms = hx_ms_since(job->start_ns);
    else
        outcome->decode_ms = hx_ms_since(job->start_ns) - outcome->first_token_ms;
    if (!request->on_token(request->context, &choice, item->logits))
        outcome->finish = HX_FINISH_STOPPED;
    else if (hx_request_ends_at(job->config, request, choice.chosen.token))
        outcome->finish = HX_FINISH_EOS;
    if (outcome->finish != HX_FINISH_LENGTH || job->length == job->kv_tokens) {
        hx_sched_job_end(job, HX_OK);
        return HX_OK;
    }
    job->length++;
    return hx_dist_sequence_append(&job->sequence, choice.chosen.token);
}

void hx_sched_job_advance(hx_sched_job *job, const hx_step_item *item, const hx_choice *sampled)
{
    job->state = HX_JOB_RUNNING;
    job->done += item->tokens.count;
    job->most_done = HX_MAX(job->most_done, job->done);
    /* The token goes out first: a commit may have a whole prompt to write behind. */
    hx_status status = item->output == HX_NO_OUTPUT ? HX_OK : emit_token(job, item, sampled);
    if (status != HX_OK) {
        hx_sched_job_end(job, status);
        return;
    }
    hx_dist_sequence_commit(&job->sequence, job->done);
    if (job->done == job->length && !job->request.max_tokens) {
        job->outcome.first_token_ms = hx_ms_since(job->start_ns);
        hx_sched_job_end(job, HX_OK);
    }
}
