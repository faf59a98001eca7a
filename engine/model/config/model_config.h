/* The shape of a model, from its config.json and generation_config.json. Plain values, for any thread. */
#ifndef HX_ENGINE_MODEL_CONFIG_MODEL_CONFIG_H
#define HX_ENGINE_MODEL_CONFIG_MODEL_CONFIG_H

#include "gpu/device/kernel.h"

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

enum { HX_MAX_HEAD_DIM = 256, HX_MAX_EOS_TOKENS = 16, HX_MAX_MODEL_LAYERS = 1024 };

#define HX_LATENT_NORM_EPSILON 1e-6F /* transformers does not use rms_norm_eps for MLA's latents */

/* MLA. The cache then has one head, of a latent and a rotated key, which every query head reads. */
typedef struct hx_latent_config {
    uint32_t dim;       /* 0 for a model with K and V */
    uint32_t query_dim; /* of the queries' own latent; 0 where they come straight from the input */
    uint32_t key_dim;   /* the part of a head's query and key that is not rotated */
    bool interleaved;   /* in the weights, a rotated pair is two neighbours */
} hx_latent_config;

typedef struct hx_expert_config {
    hx_routing routing; /* 0 experts for a dense model */
    uint32_t ffn;
    uint32_t shared_ffn; /* of the experts that every token takes, side by side; may be 0 */
    bool in_layer[HX_MAX_MODEL_LAYERS];
} hx_expert_config;

/* The weights that share a scale. */
typedef struct hx_scale_block {
    uint32_t rows, columns;
} hx_scale_block;

typedef struct hx_model_config {
    uint32_t layers;
    uint32_t hidden;
    uint32_t ffn;
    uint32_t heads; /* a multiple of kv_heads */
    uint32_t kv_heads;
    uint32_t head_dim;  /* as cached; even */
    uint32_t rope_dim;  /* the values at its end that are rotated */
    uint32_t value_dim; /* of a head's output */
    uint32_t vocab;
    uint32_t max_positions;
    float norm_epsilon;
    bool tied_embeddings;
    bool qkv_bias;
    bool output_bias;
    bool ffn_bias;
    bool qk_norm;
    float rope_frequencies[HX_MAX_HEAD_DIM / 2]; /* radians a position, scaling applied, as transformers rounds them */
    float rope_scale;                            /* of the cosines and sines */
    float score_scale;                           /* 0 for 1 / sqrt(head_dim) */
    hx_latent_config latent;
    hx_expert_config experts;
    hx_scale_block fp8_block; /* zeros unless the checkpoint is quantised */
    uint32_t eos_tokens[HX_MAX_EOS_TOKENS];
    size_t eos_count;
} hx_model_config;

/* Refuses, by name, whatever would change the model's output and is not implemented. */
hx_status hx_model_config_read(const char *model_dir, hx_model_config *config_out);
/* For planning: reads one config file, and leaves out what changes no shape, which is RoPE and quantisation. */
hx_status hx_model_config_read_shape(const char *config_path, hx_model_config *config_out);

#endif
