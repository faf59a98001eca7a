/* What a caller asks the scheduler for, and how that ended. Plain values, for any thread. */
#ifndef HX_ENGINE_SCHED_REQUEST_H
#define HX_ENGINE_SCHED_REQUEST_H

#include "engine/exec/forward.h"
#include "engine/grammar/matcher.h"
#include "engine/sample/sampling.h"

typedef enum hx_finish { HX_FINISH_LENGTH, HX_FINISH_EOS, HX_FINISH_STOPPED } hx_finish;

typedef struct hx_outcome {
    size_t cached_tokens; /* of the prompt, that were not computed */
    size_t cached_tokens_at[HX_TIERS];
    size_t generated_tokens;
    hx_finish finish;
    double first_token_ms; /* hashing, queueing, loads and prefill */
    double decode_ms;      /* from then to the last token */
} hx_outcome;

enum { HX_MAX_STOP_TOKENS = 16 };

/* Tokens that end a reply, as those of the model's config do. */
typedef struct hx_stop_tokens {
    uint32_t ids[HX_MAX_STOP_TOKENS + 1]; /* a caller's, and the tokenizer's eos_token */
    size_t count;
} hx_stop_tokens;

/* Only `context` and `constraint` must outlive the submission. */
typedef struct hx_request {
    const char *tenant;
    const char *namespace_name; /* that tenant's, for this model */
    const uint32_t *prompt;
    size_t prompt_tokens;
    const void *salt;
    size_t salt_bytes;
    size_t max_tokens; /* 0 only prefills; generation also stops at the end of the model's context */
    bool ignore_eos;   /* of the model's config */
    hx_stop_tokens stop_tokens;
    bool wants_logits;
    bool keeps_whole; /* across processes, the leader's store also gets all its blocks, under `namespace_name` */
    int64_t pool_deadline_ns; /* unless 0, the prefix may come from a pool, which the submission may wait for */
    hx_sampling sampling;
    const hx_constraint *constraint; /* or NULL. A reply that it holds ends with its end token, despite `ignore_eos`. */
    /* Both run on the scheduler's thread, so they must not wait; they may submit and cancel. The first gets each token,
     * an end-of-text token too, and `logits` if wanted. It returns false to end the request as HX_FINISH_STOPPED. */
    bool (*on_token)(void *context, const hx_choice *choice, const float *logits);
    /* May be NULL. Once, just before the first token and on the same thread. */
    void (*on_start)(void *context, size_t cached_tokens);
    /* Once, last, when the request's blocks have been let go of. On a failure hx_last_error() holds the cause. */
    void (*on_end)(void *context, hx_status status, const hx_outcome *outcome);
    void *context;
} hx_request;

/* Needs no weights, so it can come first. Gives the most tokens whose K and V the request will hold. */
hx_status hx_request_check(const hx_model_config *config, const hx_request *request, size_t *kv_tokens_out);
bool hx_request_ends_at(const hx_model_config *config, const hx_request *request, uint32_t token);

#endif
