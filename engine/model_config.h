/* The shape of a Llama, Qwen2 or Qwen3 model, from its config.json and generation_config.json. */
#ifndef HX_ENGINE_MODEL_CONFIG_H
#define HX_ENGINE_MODEL_CONFIG_H

#include "helixkv/status.h"

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

enum { HX_MAX_HEAD_DIM = 256, HX_MAX_EOS_TOKENS = 16 };

typedef struct hx_model_config {
    uint32_t layers;
    uint32_t hidden;
    uint32_t ffn;
    uint32_t heads; /* a multiple of kv_heads */
    uint32_t kv_heads;
    uint32_t head_dim; /* even */
    uint32_t vocab;
    uint32_t max_positions;
    float norm_epsilon;
    bool tied_embeddings;
    bool qkv_bias;
    bool output_bias;
    bool ffn_bias;
    bool qk_norm;
    float rope_frequencies[HX_MAX_HEAD_DIM / 2]; /* radians a position, scaling applied, as transformers rounds them */
    uint32_t eos_tokens[HX_MAX_EOS_TOKENS];
    size_t eos_count;
} hx_model_config;

/* Refuses, by name, whatever would change the model's output and is not implemented. */
hx_status hx_model_config_read(const char *model_dir, hx_model_config *config_out);

#endif
