/* What a plan needs to know of a model, from its config files alone. Plain values, for any thread. */
#ifndef HX_PLAN_MODEL_MODEL_SHAPE_H
#define HX_PLAN_MODEL_MODEL_SHAPE_H

#include "engine/model/config/model_config.h"
#include "plan/hardware/hardware.h"

/* The share of HBM that weights and KV may take; the rest is for activations, graphs and NCCL. */
#define HX_USABLE_HBM 0.9

/* Parameters are those of the matrices. Norms, biases and multi-token prediction layers are left out. */
typedef struct hx_model_shape {
    hx_model_config config; /* without RoPE */
    hx_precision released;  /* the format of the published weights; BF16 stands for any unquantised one */
    bool released_with_quantized_kv;
    uint32_t expert_layers;
    double attention_parameters; /* of one layer */
    double parameters;
    double active_parameters; /* that one token uses, the embedding table included */
    double kv_values;         /* cached for one token, over all layers */
} hx_model_shape;

/* `model` is a config file, a directory with config.json, or a hub id, of which no weights are fetched. `chosen` is
 * the format that the user gave, or HX_PRECISIONS; it stands in for a published one that cannot be told. */
hx_status hx_model_shape_read(const char *model, hx_precision chosen, hx_model_shape *shape_out);

/* Without the scales that the store keeps beside fp8. */
static inline double hx_model_kv_bytes_per_token(const hx_model_shape *shape, hx_precision precision)
{
    return shape->kv_values * hx_precision_bytes(precision);
}

/* To compute `new_tokens` of a prompt after `cached_tokens`, with causal attention and logits for the last. */
double hx_model_prefill_flops(const hx_model_shape *shape, double cached_tokens, double new_tokens);

/* The fewest GPUs whose usable HBM holds the weights and `kv_bytes`, split evenly. */
double hx_model_gpus_needed(const hx_model_shape *shape, const hx_hardware *hardware, hx_precision weights,
                            double kv_bytes);

#endif
