/* A rank's share of the weights of a layer's attention. */
#include "engine/model/weights/weight_loader.h"

static hx_status load_qkv(hx_loader *loader, const hx_share *share, hx_layer_weights *layer)
{
    const hx_model_config *config = loader->config;
    uint32_t dim = config->head_dim;
    hx_range kv_rows = hx_scaled(share->kv_heads, dim);
    hx_recipe qkv = {.parts = {{"self_attn.q_proj", config->heads * dim,
                                hx_scaled(kv_rows, config->heads / config->kv_heads), false},
                               {"self_attn.k_proj", config->kv_heads * dim, kv_rows, false},
                               {"self_attn.v_proj", config->kv_heads * dim, kv_rows, false}},
                     .columns = config->hidden,
                     .inputs = {0, config->hidden},
                     .has_bias = config->qkv_bias};
    if (config->qk_norm) {
        HX_TRY(hx_load_vector(loader, "self_attn.q_norm", "weight", dim, &layer->query_norm));
        HX_TRY(hx_load_vector(loader, "self_attn.k_norm", "weight", dim, &layer->key_norm));
    }
    return hx_load_linear(loader, &qkv, &layer->qkv);
}

/* Heads of `plain` values and then a rotated part. Interleaved pairs are sorted into first and second members, which
 * is the order that the kernels rotate and that transformers caches. */
static hx_recipe rotated_heads(const hx_model_config *config, const char *name, uint32_t heads, uint32_t plain,
                               uint32_t columns)
{
    uint32_t half = config->rope_dim / 2, head_rows = plain + config->rope_dim, rows = heads * head_rows;
    bool interleaved = config->latent.interleaved;
    return (hx_recipe){.parts = {{name, rows, {0, plain}, false},
                                 {name, rows, {plain, half}, interleaved},
                                 {name, rows, {plain + (interleaved ? 1 : half), half}, interleaved}},
                       .columns = columns,
                       .inputs = {0, columns},
                       .repetition = HX_BY_HEAD,
                       .repeats = {0, heads},
                       .head_rows = head_rows};
}

static hx_status load_latent_queries(hx_loader *loader, hx_latent_weights *weights)
{
    const hx_model_config *config = loader->config;
    uint32_t narrow = config->latent.query_dim;
    hx_recipe down = hx_whole_tensor("self_attn.q_a_proj", narrow, config->hidden);
    hx_recipe up = rotated_heads(config, narrow ? "self_attn.q_b_proj" : "self_attn.q_proj", config->heads,
                                 config->latent.key_dim, narrow ? narrow : config->hidden);
    down.has_bias = config->qkv_bias;
    if (narrow) {
        HX_TRY(hx_load_linear(loader, &down, &weights->query_down));
        HX_TRY(hx_load_vector(loader, "self_attn.q_a_layernorm", "weight", narrow, &weights->query_norm));
    }
    return hx_load_linear(loader, &up, &weights->query);
}

static hx_status load_latent(hx_loader *loader, hx_layer_weights *layer)
{
    const hx_model_config *config = loader->config;
    uint32_t dim = config->latent.dim, key_dim = config->latent.key_dim, head_rows = key_dim + config->value_dim;
    hx_recipe down = rotated_heads(config, "self_attn.kv_a_proj_with_mqa", 1, dim, config->hidden);
    hx_recipe up = hx_whole_tensor("self_attn.kv_b_proj", config->heads * head_rows, dim);
    down.has_bias = config->qkv_bias;
    HX_TRY(hx_load_linear(loader, &down, &layer->latent.down));
    HX_TRY(hx_load_vector(loader, "self_attn.kv_a_layernorm", "weight", dim, &layer->key_norm));
    up.repetition = HX_BY_HEAD;
    up.repeats = (hx_range){0, config->heads};
    up.head_rows = head_rows;
    up.parts[0].wanted = (hx_range){0, key_dim};
    HX_TRY(hx_load_transposed_stack(loader, &up, &layer->latent.key_up));
    up.parts[0].wanted = (hx_range){key_dim, config->value_dim};
    HX_TRY(hx_load_stack(loader, &up, &layer->latent.value_up));
    return load_latent_queries(loader, &layer->latent);
}

hx_status hx_load_attention(hx_loader *loader, const hx_share *share, const hx_layer_weights *replica,
                            hx_layer_weights *layer)
{
    const hx_model_config *config = loader->config;
    if (replica) {
        layer->query_norm = replica->query_norm;
        layer->key_norm = replica->key_norm;
        layer->qkv = replica->qkv;
        layer->latent = replica->latent;
    } else {
        HX_TRY(config->latent.dim ? load_latent(loader, layer) : load_qkv(loader, share, layer));
    }
    hx_recipe output = hx_whole_tensor("self_attn.o_proj", config->hidden, config->heads * config->value_dim);
    output.inputs = hx_scaled(share->merged_heads, config->value_dim);
    output.has_bias = hx_loader_is_first(loader) && config->output_bias;
    HX_TRY(hx_load_vector(loader, "input_layernorm", "weight", config->hidden, &layer->attention_norm));
    return hx_load_linear(loader, &output, &layer->output);
}
