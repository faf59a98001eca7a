/* Chooses a request's tokens from its logits, on the host. A sampler belongs to one thread at a time. */
#ifndef HX_ENGINE_SAMPLE_SAMPLING_H
#define HX_ENGINE_SAMPLE_SAMPLING_H

#include "helixkv/status.h"

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

enum { HX_MAX_TOP_LOGPROBS = 20 };

/* All zero is greedy. They apply in this order: penalties, temperature, min-p, top-k, top-p. */
typedef struct hx_sampling {
    float repetition_penalty; /* transformers': on tokens of the prompt too; 0 is off, as 1 is */
    float presence_penalty;   /* OpenAI's, on generated tokens alone */
    float frequency_penalty;
    float temperature;
    float min_p;    /* drops the tokens that are less likely than this share of the best */
    uint32_t top_k; /* 0 is off */
    float top_p;    /* 0 is off, as 1 is */
    uint64_t seed;  /* the same one gives the same tokens, whatever else is running; the caller draws one if need be */
    bool logprobs;
    uint32_t top_logprobs;
} hx_sampling;

/* A log-probability is the model's own, before penalties and temperature. */
typedef struct hx_candidate {
    uint32_t token;
    float logprob;
} hx_candidate;

typedef struct hx_choice {
    hx_candidate chosen; /* its logprob is set only if they were asked for */
    uint32_t top_count;
    hx_candidate top[HX_MAX_TOP_LOGPROBS]; /* the likeliest first */
} hx_choice;

/* Names the setting that is out of range, as OpenAI's API spells it. */
hx_status hx_sampling_check(const hx_sampling *sampling);
/* False if the best token is all that it takes. */
bool hx_sampling_needs_logits(const hx_sampling *sampling);

typedef struct hx_sampler hx_sampler;

hx_status hx_sampler_open(const hx_sampling *sampling, uint32_t vocab, const uint32_t *prompt, size_t prompt_tokens,
                          hx_sampler **sampler_out);
void hx_sampler_close(hx_sampler *sampler);
/* The largest logit is finite. */
hx_choice hx_sampler_choose(hx_sampler *sampler, const float *logits);

#endif
