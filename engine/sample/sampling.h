/* How a request's tokens are to be chosen. Plain values, for any thread. */
#ifndef HX_ENGINE_SAMPLE_SAMPLING_H
#define HX_ENGINE_SAMPLE_SAMPLING_H

#include "gpu/device/kernel_sampling.h"
#include "helixkv/status.h"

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

/* Names the setting that is out of range, as OpenAI's API spells it. */
hx_status hx_sampling_check(const hx_sampling *sampling);
bool hx_sampling_has_penalties(const hx_sampling *sampling);
bool hx_sampling_is_greedy(const hx_sampling *sampling);
/* False if the best token is all that it takes. */
bool hx_sampling_needs_logits(const hx_sampling *sampling);

#endif
