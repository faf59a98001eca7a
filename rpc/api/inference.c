/* One request's way through the scheduler, as the caller's thread sees it. */
#include "rpc/api/inference.h"

#include "base/clock.h"
#include "base/time_slice.h"
#include "kvstore/object_tier.h"
#include "kvstore/remote_source.h"

#include <stdlib.h>
#include <sys/random.h>

enum { CHECK_CALLER_MS = 50 };

/* Where the scheduler's thread leaves what it has made. */
typedef struct token_queue {
    pthread_mutex_t mutex;
    pthread_cond_t changed;
    hx_buffer choices;
    bool enough; /* the reader wants no more */
    bool ended;
    hx_error error;
    hx_outcome outcome;
} token_queue;

static bool post_token(void *context, const hx_choice *choice, const float *logits)
{
    (void)logits;
    token_queue *queue = context;
    pthread_mutex_lock(&queue->mutex);
    hx_status status = hx_buffer_append(&queue->choices, choice, sizeof *choice);
    if (status != HX_OK)
        hx_error_save(&queue->error, status);
    bool more = status == HX_OK && !queue->enough;
    pthread_mutex_unlock(&queue->mutex);
    pthread_cond_signal(&queue->changed);
    return more;
}

static void post_end(void *context, hx_status status, const hx_outcome *outcome)
{
    token_queue *queue = context;
    pthread_mutex_lock(&queue->mutex);
    if (status == HX_OK)
        queue->outcome = *outcome;
    else
        hx_error_save(&queue->error, status);
    queue->ended = true;
    pthread_cond_signal(&queue->changed); /* under the mutex, as the queue goes once the reader has seen this */
    pthread_mutex_unlock(&queue->mutex);
}

typedef struct token_reader {
    const hx_caller *caller;
    const hx_generation *generation;
    hx_request request;
    hx_reply *reply; /* NULL without a tokenizer */
    token_queue queue;
    hx_buffer choices;
    hx_buffer all_tokens; /* the prompt's tokens, and then the reply's */
    size_t tokens;
    bool stopped, called;
} token_reader;

static hx_status pass_event(void *context, const hx_reply_event *event)
{
    token_reader *own = context;
    if (own->called && own->generation->single_call)
        return HX_OK;
    own->called = own->called || event->kind == HX_REPLY_CALL;
    return own->generation->on_event(own->generation->context, event);
}

static hx_status read_choices(token_reader *own)
{
    const hx_generation *generation = own->generation;
    const hx_choice *choices = own->choices.bytes;
    for (size_t i = 0; i < own->choices.size / sizeof *choices && !own->stopped; i++) {
        bool ends_text = hx_request_ends_at(own->caller->model->config, &own->request, choices[i].chosen.token);
        if (own->reply && !ends_text)
            HX_TRY(hx_reply_add(own->reply, choices[i].chosen.token, &own->stopped));
        own->stopped = own->stopped || (own->called && generation->single_call);
        own->tokens++;
        HX_TRY(hx_buffer_append(&own->all_tokens, &choices[i].chosen.token, sizeof(uint32_t)));
        HX_TRY(generation->on_token(generation->context, &choices[i], ends_text));
    }
    return HX_OK;
}

/* Waits a moment for tokens, and takes them. Returns whether the request has ended. */
static bool collect(token_reader *own)
{
    token_queue *queue = &own->queue;
    pthread_mutex_lock(&queue->mutex);
    queue->enough = own->stopped;
    if (!queue->choices.size && !queue->ended)
        hx_wait_until(&queue->changed, &queue->mutex, hx_deadline_in_ms(CHECK_CALLER_MS));
    hx_buffer emptied = {own->choices.bytes, 0, own->choices.capacity};
    own->choices = queue->choices;
    queue->choices = emptied;
    bool ended = queue->ended;
    pthread_mutex_unlock(&queue->mutex);
    return ended;
}

hx_status hx_caller_check(const hx_caller *caller)
{
    if (hx_now_ns() >= caller->deadline_ns)
        return HX_FAIL(HX_TIMEOUT,
                       "the request has reached its time limit; send it again, and what it computed is reused");
    return caller->check(caller->context);
}

static hx_status follow(token_reader *own, uint64_t id)
{
    hx_status status = HX_OK;
    bool ended = false;
    while (status == HX_OK && !ended) {
        ended = collect(own);
        status = read_choices(own);
        if (status == HX_OK && !ended)
            status = hx_caller_check(own->caller);
    }
    if (status == HX_OK)
        return hx_error_restore(&own->queue.error);
    hx_error failure;
    hx_error_save(&failure, status);
    hx_scheduler_cancel(own->caller->model->scheduler, id);
    while (!collect(own))
        continue;
    return hx_error_restore(&failure);
}

/* Before the reply ends, since the next request may go to another server. */
static void push_to_pool(const token_reader *own, const hx_served_prompt *prompt)
{
    hx_chain_source all_tokens = {own->all_tokens.bytes, own->all_tokens.size / sizeof(uint32_t), prompt->salt,
                                  .salt_bytes = prompt->salt_bytes};
    hx_store_push(own->caller->model->store, own->caller->grant->tenant, prompt->space.name, &all_tokens,
                  own->caller->deadline_ns);
    hx_store_push_objects(own->caller->model->store, own->caller->grant->tenant, prompt->space.name, &all_tokens);
}

static hx_status run(token_reader *own, const hx_served_prompt *prompt)
{
    const hx_generation *generation = own->generation;
    own->request = (hx_request){.tenant = own->caller->grant->tenant,
                                .namespace_name = prompt->space.name,
                                .prompt = prompt->tokens.bytes,
                                .prompt_tokens = hx_served_prompt_tokens(prompt),
                                .salt = prompt->salt,
                                .salt_bytes = prompt->salt_bytes,
                                .max_tokens = HX_MIN(generation->max_tokens, own->caller->model->config->max_positions),
                                .ignore_eos = generation->ignore_eos,
                                .stop_tokens = generation->stop_tokens,
                                .keeps_whole = generation->is_named || hx_store_has_source(own->caller->model->store),
                                .pool_deadline_ns = own->caller->deadline_ns,
                                .sampling = generation->sampling,
                                .on_token = post_token,
                                .on_end = post_end,
                                .context = &own->queue};
    hx_stop_tokens *stops = &own->request.stop_tokens;
    if (own->caller->model->tokenizer && !generation->ignore_eos)
        stops->count += hx_tokenizer_eos(own->caller->model->tokenizer, &stops->ids[stops->count]);
    uint64_t id;
    HX_TRY(hx_caller_check(own->caller));
    if (prompt->tokens.size)
        HX_TRY(hx_buffer_append(&own->all_tokens, prompt->tokens.bytes, prompt->tokens.size));
    hx_chain_source tokens = {prompt->tokens.bytes, hx_served_prompt_tokens(prompt), prompt->salt,
                              .salt_bytes = prompt->salt_bytes};
    hx_store_pull_objects(own->caller->model->store, own->caller->grant->tenant, prompt->space.name, &tokens,
                          own->caller->deadline_ns);
    HX_TRY(hx_scheduler_submit(own->caller->model->scheduler, &own->request, &id));
    HX_TRY(follow(own, id));
    HX_TRY(own->reply ? hx_reply_end(own->reply, own->stopped || own->queue.outcome.finish != HX_FINISH_EOS) : HX_OK);
    own->stopped = own->stopped || (own->reply && hx_reply_met_stop(own->reply));
    push_to_pool(own, prompt);
    return HX_OK;
}

static hx_status check_stops(const hx_served_model *model, const hx_generation *generation)
{
    for (const hx_text *stop = generation->stops; stop < generation->stops + generation->stop_count; stop++)
        if (stop->size > HX_MAX_STOP_BYTES || hx_utf8_valid_bytes(*stop) < stop->size)
            return HX_FAIL(HX_INVALID, "stop strings must be UTF-8, of at most %d bytes each", HX_MAX_STOP_BYTES);
    return generation->stop_count ? hx_served_model_check_text(model) : HX_OK;
}

hx_status hx_inference_generate(const hx_caller *caller, hx_served_prompt *prompt, const hx_generation *generation,
                                hx_outcome *outcome_out)
{
    token_reader own = {.caller = caller,
                        .generation = generation,
                        .queue = {.mutex = PTHREAD_MUTEX_INITIALIZER, .changed = PTHREAD_COND_INITIALIZER}};
    hx_reply_options text = {.tokenizer = caller->model->tokenizer,
                             .format = prompt->format,
                             .stops = generation->stops,
                             .stop_count = generation->stop_count,
                             .on_event = pass_event,
                             .context = &own,
                             .shows_special_tokens = generation->shows_special_tokens};
    HX_TRY(check_stops(caller->model, generation));
    if (text.tokenizer)
        HX_TRY(hx_reply_open(&text, &own.reply));
    hx_time_slice_set(HX_SLICE_SHORT_US);
    hx_status status = run(&own, prompt);
    prompt->is_too_long = status == HX_NO_SPACE && !own.tokens;
    if (status == HX_OK) {
        /* The scheduler may have been some tokens past a stop string. */
        *outcome_out = own.queue.outcome;
        outcome_out->generated_tokens = own.tokens;
        outcome_out->finish = own.stopped ? HX_FINISH_STOPPED : outcome_out->finish;
    }
    hx_reply_close(own.reply);
    free(own.all_tokens.bytes);
    free(own.choices.bytes);
    free(own.queue.choices.bytes);
    return status;
}

uint64_t hx_inference_random(void)
{
    uint64_t bits;
    return getrandom(&bits, sizeof bits, 0) == sizeof bits ? bits : (uint64_t)hx_now_ns();
}

/* The put comes first: it refuses what cannot fit, and its pins keep the blocks as they appear. */
static hx_status keep_chain(const hx_caller *caller, hx_served_prompt *prompt, const hx_chain *chain,
                            const hx_context_options *options, hx_created_context *kept_out)
{
    hx_put_options named_put = {.deadline_ns = caller->deadline_ns, .first_block = SIZE_MAX, .context = options};
    hx_put *put;
    HX_TRY(hx_put_start(chain, &named_put, &put));
    hx_outcome outcome;
    hx_status status = hx_inference_generate(caller, prompt, &(hx_generation){.is_named = true}, &outcome);
    if (status != HX_OK) {
        hx_put_abort(put);
        return status;
    }
    hx_put_result result;
    HX_TRY(hx_put_finish(put, &result));
    kept_out->cached_tokens = outcome.cached_tokens;
    kept_out->stored_tokens = result.stored_blocks * prompt->space.spec.block_tokens;
    hx_chain *named = NULL;
    status = hx_context_open(caller->model->store, caller->grant->tenant, options->name, &kept_out->info, &named);
    hx_chain_free(named);
    return status;
}

hx_status hx_inference_create_context(const hx_caller *caller, hx_served_prompt *prompt,
                                      const hx_context_options *options, hx_created_context *kept_out)
{
    hx_chain *chain;
    HX_TRY(hx_grant_check_unscoped(caller->grant)); /* it would replace a context of that name in any namespace */
    HX_TRY(hx_chain_create(caller->model->store, caller->grant->tenant, prompt->space.name, prompt->tokens.bytes,
                           hx_served_prompt_tokens(prompt), prompt->salt, prompt->salt_bytes, &chain));
    hx_chain_use_remote(chain, true);
    hx_status status = keep_chain(caller, prompt, chain, options, kept_out);
    hx_chain_free(chain);
    return status;
}
