/* A model at the service of callers, whichever protocol they speak. Each call blocks its own thread, which does all
 * work on text, so that the scheduler's thread only hands tokens over. An error that one field caused starts with the
 * name that it has in OpenAI's API. */
#ifndef HX_RPC_API_INFERENCE_H
#define HX_RPC_API_INFERENCE_H

#include "engine/grammar/constraint.h"
#include "engine/model/registration.h"
#include "engine/sample/generation_config.h"
#include "engine/sched/scheduler.h"
#include "engine/text/chat/chat.h"
#include "kvstore/context.h"
#include "kvstore/timed_pins.h"
#include "rpc/api/response_store.h"

/* docs/guides/serving.md states these limits. */
enum { HX_MAX_STOPS = 16, HX_MAX_STOP_BYTES = 1024, HX_MAX_CHOICES = 128, HX_MAX_MODEL_IDS = 16 };

/* All is borrowed. */
typedef struct hx_served_model {
    const char *given_name;              /* the hub id or the path */
    hx_model_name name;                  /* of its namespace */
    hx_model_name ids[HX_MAX_MODEL_IDS]; /* that clients are shown; replies have the first */
    size_t id_count;
    int64_t loaded_unix_ms;
    const hx_model_config *config;
    const hx_namespace_spec *spec;
    hx_generation_config defaults;
    hx_tokenizer *tokenizer; /* this and the next two are NULL for a model that takes only token ids */
    hx_chat *chat;
    hx_token_index *token_index;
    hx_store *store;
    hx_timed_pins *pins;
    hx_response_store *responses;
    hx_scheduler *scheduler;
    uint32_t max_requests; /* that the scheduler takes, running or waiting */
} hx_served_model;

typedef struct hx_caller {
    const hx_served_model *model;
    const hx_grant *grant;
    int64_t deadline_ns;
    hx_status (*check)(void *context); /* asked now and then during a wait; its failure cancels the work */
    void *context;
} hx_caller;

/* Fails once the caller has gone, or its deadline has passed. */
hx_status hx_caller_check(const hx_caller *caller);

/* ---- Prompts */

/* At most one of `text`, `tokens` and `conversation`. */
typedef struct hx_prompt_source {
    hx_text text;
    bool as_system_message; /* makes `text` the opening of a conversation */
    const uint32_t *tokens;
    size_t token_count;
    const hx_conversation *conversation;
    const char *context; /* a named context that comes first, or NULL */
    hx_text salt;
} hx_prompt_source;

typedef struct hx_served_prompt {
    hx_namespace_info space; /* the caller's tenant's, for this model */
    hx_buffer tokens;
    char salt[HX_MAX_SALT_BYTES];
    size_t salt_bytes;
    hx_reply_format format;
    size_t cached_tokens, pinned_tokens; /* are set before the first reply starts */
    bool is_too_long; /* is why a call failed: for the model's context, or for the budgets even when they are idle */
} hx_served_prompt;

static inline size_t hx_served_prompt_tokens(const hx_served_prompt *prompt)
{
    return prompt->tokens.size / sizeof(uint32_t);
}

/* The pinned tokens that had to be computed. */
static inline size_t hx_served_prompt_newly_pinned(const hx_served_prompt *prompt)
{
    return HX_MAX(prompt->pinned_tokens, prompt->cached_tokens) - prompt->cached_tokens;
}

/* HX_UNSUPPORTED for a model without a tokenizer. */
hx_status hx_served_model_check_text(const hx_served_model *model);
/* The most text that a prompt may be made from. More cannot fit the model's context, so it is refused unread. */
size_t hx_served_model_max_text_bytes(const hx_served_model *model);
/* The failure for a prompt that is too long. `tokens` is 0 if they were not counted. */
hx_status hx_served_model_refuse_length(const hx_served_model *model, size_t tokens);
/* `prompt` starts zeroed. Free its `tokens.bytes` even if this fails. */
hx_status hx_served_prompt_make(const hx_caller *caller, const hx_prompt_source *source, hx_served_prompt *prompt);

/* ---- Running the model. HX_BUSY: too many requests wait, or the store has no room for now. */

typedef struct hx_generation {
    size_t max_tokens;
    bool ignore_eos, shows_special_tokens;
    hx_stop_tokens stop_tokens; /* at most HX_MAX_STOP_TOKENS */
    hx_sampling sampling;
    const hx_constraint *constraint; /* or NULL */
    hx_text stops[HX_MAX_STOPS];
    size_t stop_count;
    bool is_named;    /* its prompt is becoming a named context */
    bool single_call; /* ends with the first tool call */
    bool only_calls;  /* are wanted, so white space around them is no content */
    int64_t pin_ms;   /* keeps its prompt cached for this long, if there is room */
    /* These run on the caller's thread, and may wait. The first, which may be NULL, runs once the prompt has been
     * computed. A token follows the events that it completed; the events of text that was held back until the end
     * follow the last token. */
    hx_status (*on_start)(void *context);
    hx_status (*on_event)(void *context, const hx_reply_event *event);
    hx_status (*on_token)(void *context, const hx_choice *choice, bool ends_text);
    void *context;
} hx_generation;

typedef struct hx_ending {
    hx_outcome outcome;
    const hx_text *stop_string; /* the one of its generation's that ended it, or NULL */
} hx_ending;

/* Makes `count` replies to one prompt, side by side, each with a generation and an ending. If one fails, all do. When
 * this returns, they hold nothing any more. */
hx_status hx_inference_generate(const hx_caller *caller, hx_served_prompt *prompt, const hx_generation *generations,
                                size_t count, hx_ending *endings_out);
/* Random bits, for a seed or an id. */
uint64_t hx_inference_random(void);

typedef struct hx_created_context {
    hx_context_info info;
    size_t cached_tokens; /* that were not computed */
    size_t stored_tokens; /* in whole blocks */
} hx_created_context;

/* Computes what is not cached of the prompt, and keeps it as a named context. */
hx_status hx_inference_create_context(const hx_caller *caller, hx_served_prompt *prompt,
                                      const hx_context_options *options, hx_created_context *kept_out);

#endif
