/* A request's way through the scheduler, as the caller's thread sees it. */
#include "rpc/api/inference.h"

#include "base/clock.h"
#include "base/time_slice.h"
#include "kvstore/object_tier.h"
#include "kvstore/remote_source.h"

#include <stdlib.h>
#include <sys/random.h>

/* A request for many choices takes only a few of the scheduler's places at a time. */
enum { CHECK_CALLER_MS = 50, MAX_RUNNING_CHOICES = 8 };

/* One request's choices, which the caller's thread follows together. */
typedef struct reader_group {
    const hx_caller *caller;
    hx_served_prompt *prompt;
    struct token_reader *readers;
    size_t count, submitted, finished, most_running;
    bool has_started;
    pthread_mutex_t mutex; /* guards the readers' queues too */
    pthread_cond_t changed;
    bool has_news;
} reader_group;

/* Where the scheduler's thread leaves what it has made. */
typedef struct token_queue {
    hx_buffer choices;
    bool enough; /* the reader wants no more */
    bool ended;
    hx_error error;
    hx_outcome outcome;
} token_queue;

typedef struct token_reader {
    reader_group *group;
    const hx_generation *generation;
    hx_ending *ending;
    hx_request request;
    uint64_t id;
    hx_reply *reply; /* NULL without a tokenizer */
    token_queue queue;
    hx_buffer choices;
    hx_buffer all_tokens; /* the prompt's tokens, and then the reply's */
    size_t tokens, cached_tokens;
    bool started, stopped, called, has_content, ended;
} token_reader;

/* ---- The scheduler's thread */

/* The reader looks at this only after it has taken a token, under the mutex. */
static void post_start(void *context, size_t cached_tokens)
{
    ((token_reader *)context)->cached_tokens = cached_tokens;
}

static bool post_token(void *context, const hx_choice *choice, const float *logits)
{
    (void)logits;
    reader_group *group = ((token_reader *)context)->group;
    token_queue *queue = &((token_reader *)context)->queue;
    pthread_mutex_lock(&group->mutex);
    hx_status status = hx_buffer_append(&queue->choices, choice, sizeof *choice);
    if (status != HX_OK)
        hx_error_save(&queue->error, status);
    bool more = status == HX_OK && !queue->enough;
    group->has_news = true;
    pthread_mutex_unlock(&group->mutex);
    pthread_cond_signal(&group->changed);
    return more;
}

static void post_end(void *context, hx_status status, const hx_outcome *outcome)
{
    reader_group *group = ((token_reader *)context)->group;
    token_queue *queue = &((token_reader *)context)->queue;
    pthread_mutex_lock(&group->mutex);
    if (status == HX_OK)
        queue->outcome = *outcome;
    else
        hx_error_save(&queue->error, status);
    queue->ended = group->has_news = true;
    pthread_cond_signal(&group->changed); /* under the mutex, as the group goes once the reader has seen this */
    pthread_mutex_unlock(&group->mutex);
}

/* ---- The caller's thread: one choice */

static bool is_space(hx_text text)
{
    for (size_t at = 0; at < text.size;)
        if (!hx_unicode_is_space(hx_utf8_next(text, &at)))
            return false;
    return true;
}

static hx_status pass_event(void *context, const hx_reply_event *event)
{
    token_reader *own = context;
    if (own->called && own->generation->single_call)
        return HX_OK;
    if (own->generation->only_calls && event->kind == HX_REPLY_CONTENT && !own->has_content && is_space(event->text))
        return HX_OK;
    own->has_content = own->has_content || event->kind == HX_REPLY_CONTENT;
    own->called = own->called || event->kind == HX_REPLY_CALL;
    return own->generation->on_event(own->generation->context, event);
}

static hx_status read_choices(token_reader *own)
{
    const hx_generation *generation = own->generation;
    const hx_choice *choices = own->choices.bytes;
    for (size_t i = 0; i < own->choices.size / sizeof *choices && !own->stopped; i++) {
        bool ends_text = hx_request_ends_at(own->group->caller->model->config, &own->request, choices[i].chosen.token);
        if (own->reply && !ends_text)
            HX_TRY(hx_reply_add(own->reply, choices[i].chosen.token, &own->stopped));
        own->stopped = own->stopped || (own->called && generation->single_call);
        own->tokens++;
        HX_TRY(hx_buffer_append(&own->all_tokens, &choices[i].chosen.token, sizeof(uint32_t)));
        HX_TRY(generation->on_token(generation->context, &choices[i], ends_text));
    }
    return HX_OK;
}

/* Takes the tokens that have come, and learns whether they are the last. */
static void collect(token_reader *own)
{
    token_queue *queue = &own->queue;
    pthread_mutex_lock(&own->group->mutex);
    hx_buffer emptied = {own->choices.bytes, 0, own->choices.capacity};
    own->choices = queue->choices;
    queue->choices = emptied;
    own->ended = queue->ended;
    pthread_mutex_unlock(&own->group->mutex);
}

hx_status hx_caller_check(const hx_caller *caller)
{
    if (hx_now_ns() >= caller->deadline_ns)
        return HX_FAIL(HX_TIMEOUT,
                       "the request has reached its time limit; send it again, and what it computed is reused");
    return caller->check(caller->context);
}

static hx_chain_source source_of(const hx_served_prompt *prompt, const hx_buffer *tokens)
{
    return (hx_chain_source){tokens->bytes, tokens->size / sizeof(uint32_t), prompt->salt,
                             .salt_bytes = prompt->salt_bytes};
}

/* A prompt that cannot be pinned is still cached like any other. */
static void pin_prompt(const hx_caller *caller, hx_served_prompt *prompt, int64_t ttl_ms)
{
    hx_chain_source source = source_of(prompt, &prompt->tokens);
    hx_chain *chain;
    if (hx_chain_create_from(caller->model->store, caller->grant->tenant, prompt->space.name, &source, &chain) != HX_OK)
        return;
    if (hx_timed_pins_add(caller->model->pins, chain, ttl_ms) == HX_OK)
        prompt->pinned_tokens = HX_MIN(hx_chain_whole_tokens(chain), source.token_count - 1);
    hx_chain_free(chain);
}

static hx_status start(token_reader *own)
{
    reader_group *group = own->group;
    const hx_generation *generation = own->generation;
    size_t cached = own->choices.size ? own->cached_tokens : own->queue.outcome.cached_tokens;
    /* Later choices reuse what the first computed, which is no hit of the request's. */
    group->prompt->cached_tokens = group->has_started ? HX_MIN(group->prompt->cached_tokens, cached) : cached;
    if (!group->has_started && generation->pin_ms)
        pin_prompt(group->caller, group->prompt, generation->pin_ms);
    own->started = group->has_started = true;
    return generation->on_start ? generation->on_start(generation->context) : HX_OK;
}

/* Before the reply ends, since the next request may go to another server. */
static void push_to_pool(const token_reader *own)
{
    const hx_caller *caller = own->group->caller;
    const hx_served_prompt *prompt = own->group->prompt;
    hx_chain_source all_tokens = source_of(prompt, &own->all_tokens);
    hx_store_push(caller->model->store, caller->grant->tenant, prompt->space.name, &all_tokens, caller->deadline_ns);
    hx_store_push_objects(caller->model->store, caller->grant->tenant, prompt->space.name, &all_tokens);
}

static const hx_text *find_stop(const token_reader *own)
{
    for (const hx_text *stop = own->generation->stops; stop < own->generation->stops + own->generation->stop_count;
         stop++)
        if (hx_text_equal(*stop, hx_reply_stop_string(own->reply)))
            return stop;
    return NULL;
}

static hx_status finish(token_reader *own)
{
    hx_outcome outcome = own->queue.outcome;
    HX_TRY(own->reply ? hx_reply_end(own->reply, own->stopped || outcome.finish != HX_FINISH_EOS) : HX_OK);
    bool met_stop = own->reply && hx_reply_met_stop(own->reply);
    /* The scheduler may have been some tokens past a stop string. */
    outcome.generated_tokens = own->tokens;
    outcome.finish = own->stopped || met_stop ? HX_FINISH_STOPPED : outcome.finish;
    *own->ending = (hx_ending){outcome, met_stop ? find_stop(own) : NULL};
    own->group->prompt->cached_tokens = HX_MIN(own->group->prompt->cached_tokens, outcome.cached_tokens);
    push_to_pool(own);
    own->group->finished++;
    return HX_OK;
}

static hx_status advance(token_reader *own)
{
    collect(own);
    if (!own->started && (own->choices.size || (own->ended && own->queue.error.status == HX_OK)))
        HX_TRY(start(own));
    HX_TRY(read_choices(own));
    if (own->ended) {
        HX_TRY(hx_error_restore(&own->queue.error));
        return finish(own);
    }
    if (own->stopped) {
        pthread_mutex_lock(&own->group->mutex);
        own->queue.enough = true;
        pthread_mutex_unlock(&own->group->mutex);
    }
    return HX_OK;
}

static hx_status check_stops(const hx_served_model *model, const hx_generation *generation)
{
    for (const hx_text *stop = generation->stops; stop < generation->stops + generation->stop_count; stop++)
        if (stop->size > HX_MAX_STOP_BYTES || hx_utf8_valid_bytes(*stop) < stop->size)
            return HX_FAIL(HX_INVALID, "stop strings must be UTF-8, of at most %d bytes each", HX_MAX_STOP_BYTES);
    return generation->stop_count ? hx_served_model_check_text(model) : HX_OK;
}

static hx_status open_reader(token_reader *own)
{
    const hx_caller *caller = own->group->caller;
    const hx_served_model *model = caller->model;
    const hx_served_prompt *prompt = own->group->prompt;
    const hx_generation *generation = own->generation;
    own->request = (hx_request){.tenant = caller->grant->tenant,
                                .namespace_name = prompt->space.name,
                                .prompt = prompt->tokens.bytes,
                                .prompt_tokens = hx_served_prompt_tokens(prompt),
                                .salt = prompt->salt,
                                .salt_bytes = prompt->salt_bytes,
                                .max_tokens = HX_MIN(generation->max_tokens, model->config->max_positions),
                                .ignore_eos = generation->ignore_eos,
                                .stop_tokens = generation->stop_tokens,
                                .keeps_whole = generation->is_named || hx_store_has_source(model->store),
                                .pool_deadline_ns = caller->deadline_ns,
                                .sampling = generation->sampling,
                                .constraint = generation->constraint,
                                .on_start = post_start,
                                .on_token = post_token,
                                .on_end = post_end,
                                .context = own};
    hx_stop_tokens *stops = &own->request.stop_tokens;
    if (model->tokenizer && !generation->ignore_eos)
        stops->count += hx_tokenizer_eos(model->tokenizer, &stops->ids[stops->count]);
    hx_reply_options text = {.tokenizer = model->tokenizer,
                             .format = prompt->format,
                             .stops = generation->stops,
                             .stop_count = generation->stop_count,
                             .on_event = pass_event,
                             .context = own,
                             .shows_special_tokens = generation->shows_special_tokens};
    text.format.is_constrained = generation->constraint != NULL;
    HX_TRY(check_stops(model, generation));
    HX_TRY(prompt->tokens.size ? hx_buffer_append(&own->all_tokens, prompt->tokens.bytes, prompt->tokens.size) : HX_OK);
    return text.tokenizer ? hx_reply_open(&text, &own->reply) : HX_OK;
}

static void close_reader(token_reader *own)
{
    hx_reply_close(own->reply);
    free(own->all_tokens.bytes);
    free(own->choices.bytes);
    free(own->queue.choices.bytes);
    *own = (token_reader){.ended = true};
}

/* ---- The caller's thread: all choices */

/* Where the scheduler is full, the later choices wait for the earlier ones. */
static hx_status submit_more(reader_group *group)
{
    while (group->submitted < group->count && group->submitted - group->finished < group->most_running) {
        token_reader *next = &group->readers[group->submitted];
        HX_TRY(next->request.context ? HX_OK : open_reader(next));
        hx_status status = hx_scheduler_submit(group->caller->model->scheduler, &next->request, &next->id);
        if (status == HX_OK)
            group->submitted++;
        else if (status == HX_BUSY && group->submitted > group->finished)
            group->most_running = group->submitted - group->finished;
        else
            return status;
    }
    return HX_OK;
}

static void await_news(reader_group *group)
{
    pthread_mutex_lock(&group->mutex);
    if (!group->has_news)
        hx_wait_until(&group->changed, &group->mutex, hx_deadline_in_ms(CHECK_CALLER_MS));
    group->has_news = false;
    pthread_mutex_unlock(&group->mutex);
}

static hx_status follow(reader_group *group)
{
    const hx_caller *caller = group->caller;
    hx_chain_source tokens = source_of(group->prompt, &group->prompt->tokens);
    HX_TRY(hx_caller_check(caller));
    hx_store_pull_objects(caller->model->store, caller->grant->tenant, group->prompt->space.name, &tokens,
                          caller->deadline_ns);
    while (group->finished < group->count) {
        HX_TRY(submit_more(group));
        await_news(group);
        for (token_reader *reader = group->readers; reader < group->readers + group->submitted; reader++) {
            HX_TRY(reader->ended ? HX_OK : advance(reader));
            if (reader->ended)
                close_reader(reader);
        }
        HX_TRY(group->finished < group->count ? hx_caller_check(caller) : HX_OK);
    }
    return HX_OK;
}

static void cancel_all(reader_group *group)
{
    token_reader *end = group->readers + group->submitted;
    for (token_reader *reader = group->readers; reader < end; reader++)
        if (!reader->ended)
            hx_scheduler_cancel(group->caller->model->scheduler, reader->id);
    for (token_reader *reader = group->readers; reader < end; reader++) {
        while (!reader->ended) {
            collect(reader);
            if (!reader->ended)
                await_news(group);
        }
    }
}

hx_status hx_inference_generate(const hx_caller *caller, hx_served_prompt *prompt, const hx_generation *generations,
                                size_t count, hx_ending *endings_out)
{
    reader_group group = {.caller = caller,
                          .prompt = prompt,
                          .readers = calloc(count, sizeof(token_reader)),
                          .count = count,
                          .most_running = MAX_RUNNING_CHOICES,
                          .mutex = PTHREAD_MUTEX_INITIALIZER,
                          .changed = PTHREAD_COND_INITIALIZER};
    if (!group.readers)
        return HX_OUT_OF_MEMORY();
    for (size_t i = 0; i < count; i++)
        group.readers[i] = (token_reader){.group = &group, .generation = &generations[i], .ending = &endings_out[i]};
    hx_time_slice_set(HX_SLICE_SHORT_US);
    hx_error failure;
    hx_error_save(&failure, follow(&group));
    cancel_all(&group);
    prompt->is_too_long = failure.status == HX_NO_SPACE && !group.has_started;
    for (size_t i = 0; i < count; i++)
        close_reader(&group.readers[i]);
    free(group.readers);
    return hx_error_restore(&failure);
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
    hx_ending ending;
    hx_status status = hx_inference_generate(caller, prompt, &(hx_generation){.is_named = true}, 1, &ending);
    if (status != HX_OK) {
        hx_put_abort(put);
        return status;
    }
    hx_put_result result;
    HX_TRY(hx_put_finish(put, &result));
    kept_out->cached_tokens = prompt->cached_tokens;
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
