#include "plan/model/model_shape.h"

#include "engine/hub/hub.h"
#include "plan/model/quantization.h"

#include <math.h>

static double attention_parameters(const hx_model_config *config)
{
    const hx_latent_config *latent = &config->latent;
    double hidden = config->hidden, heads = config->heads, output = heads * config->value_dim * hidden;
    if (!latent->dim)
        return hidden * (heads + 2.0 * config->kv_heads) * config->head_dim + output;
    double query_width = heads * (latent->key_dim + config->rope_dim);
    double query = latent->query_dim ? latent->query_dim * (hidden + query_width) : hidden * query_width;
    return query + hidden * config->head_dim + heads * latent->dim * (latent->key_dim + config->value_dim) + output;
}

/* Of all layers, with `experts` routed experts in each that has them. */
static double layer_parameters(const hx_model_shape *shape, double experts)
{
    const hx_model_config *config = &shape->config;
    const hx_expert_config *mixture = &config->experts;
    double dense = 3.0 * config->ffn;
    double sparse = 3 * (experts * mixture->ffn + mixture->shared_ffn) + mixture->routing.experts;
    return config->layers * shape->attention_parameters +
           config->hidden * ((config->layers - shape->expert_layers) * dense + shape->expert_layers * sparse);
}

static void count(hx_model_shape *shape)
{
    const hx_model_config *config = &shape->config;
    for (uint32_t layer = 0; layer < config->layers; layer++)
        shape->expert_layers += config->experts.routing.experts && config->experts.in_layer[layer];
    double tables = (config->tied_embeddings ? 1.0 : 2.0) * config->vocab * config->hidden;
    shape->attention_parameters = attention_parameters(config);
    shape->parameters = tables + layer_parameters(shape, config->experts.routing.experts);
    shape->active_parameters = tables + layer_parameters(shape, config->experts.routing.chosen);
    shape->kv_values = (config->latent.dim ? 1.0 : 2.0) * config->layers * config->kv_heads * config->head_dim;
}

hx_status hx_model_shape_read(const char *model, hx_precision chosen, hx_model_shape *shape_out)
{
    hx_path path;
    hx_model_shape shape = {0};
    HX_TRY(hx_hub_find_config(model, &path));
    HX_TRY(hx_model_config_read_shape(path.text, &shape.config));
    hx_quantization published = {.weights = chosen};
    hx_status status = hx_quantization_read(path.text, &published);
    if (status != HX_OK && (status != HX_UNSUPPORTED || chosen == HX_PRECISIONS))
        return status;
    shape.released = published.weights;
    shape.released_with_quantized_kv = published.quantized_kv;
    count(&shape);
    *shape_out = shape;
    return HX_OK;
}

double hx_model_prefill_flops(const hx_model_shape *shape, double cached_tokens, double new_tokens)
{
    const hx_model_config *config = &shape->config;
    /* Prefill expands MLA's latents into heads, which costs far less for each pair than the absorbed form. */
    double key_dim = config->latent.dim ? config->latent.key_dim + config->rope_dim : config->head_dim;
    double pairs = new_tokens * (cached_tokens + (new_tokens + 1) / 2);
    double logits = new_tokens > 0 ? (double)config->vocab * config->hidden : 0;
    return 2 * (new_tokens * layer_parameters(shape, config->experts.routing.chosen) +
                pairs * config->layers * config->heads * (key_dim + config->value_dim) + logits);
}

double hx_model_gpus_needed(const hx_model_shape *shape, const hx_hardware *hardware, hx_precision weights,
                            double kv_bytes)
{
    return ceil((shape->parameters * hx_weight_bytes(weights) + kv_bytes) / (HX_USABLE_HBM * hardware->hbm_bytes));
}
