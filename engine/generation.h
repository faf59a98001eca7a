/* Continues one prompt greedily: reuses its cached prefix, prefills the rest in chunks, and decodes. Everything that
 * it computes is left in the store. One thread at a time for each forward pass. */
#ifndef HX_ENGINE_GENERATION_H
#define HX_ENGINE_GENERATION_H

#include "engine/forward.h"

typedef struct hx_request {
    const uint32_t *prompt;
    size_t prompt_tokens;
    const char *salt; /* may be NULL */
    size_t max_tokens;
    bool ignore_eos;
    bool wants_logits;
    /* How long a load or a reservation may stall before the engine recomputes or gives up; 0 is 30 seconds. */
    int64_t store_timeout_ms;
    /* Gets each token as it is chosen, an end-of-text token too, with its logits if wanted. A failure stops it. */
    hx_status (*on_token)(void *context, uint32_t token, const float *logits);
    void *context;
} hx_request;

typedef struct hx_outcome {
    size_t cached_tokens; /* of the prompt, that were not computed */
    size_t cached_tokens_at[HX_LEVELS];
    size_t generated_tokens;
    bool saw_eos;
    double first_token_ms; /* hashing, lookup, loads and prefill */
    double decode_ms;      /* from then to the last token */
} hx_outcome;

/* Needs no weights, so it can come first. Gives the most tokens whose K and V the request will hold: generation stops
 * at the end of the model's context. */
hx_status hx_request_check(const hx_model_config *config, const hx_request *request, size_t *kv_tokens_out);

/* The store has the forward pass's layout, and the namespace is its model's. */
hx_status hx_generate(hx_forward *forward, hx_store *store, const char *namespace_name, const hx_request *request,
                      hx_outcome *outcome_out);

#endif
