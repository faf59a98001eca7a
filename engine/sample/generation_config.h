/* What a model's publisher wants a server to do where a request does not say. Plain values, for any thread. */
#ifndef HX_ENGINE_SAMPLE_GENERATION_CONFIG_H
#define HX_ENGINE_SAMPLE_GENERATION_CONFIG_H

#include "engine/sample/sampling.h"

typedef struct hx_generation_config {
    hx_sampling sampling; /* in OpenAI's terms, where a top_p of 0 is greedy */
    uint32_t max_tokens;  /* 0 for no limit */
    bool skips_special_tokens;
} hx_generation_config;

/* The settings that vLLM takes from generation_config.json, or without that file from config.json. One that is out of
 * range is left at OpenAI's default, with a warning. */
hx_status hx_generation_config_read(const char *model_dir, hx_generation_config *config_out);

#endif
