/* A rank's share of the weights of a layer's FFN, or of its mixture of experts. */
#include "engine/model/weights/weight_loader.h"

#include <stdio.h>

typedef struct ffn_names {
    const char *gate, *up, *down;
} ffn_names;

typedef struct ffn_recipes {
    hx_recipe gate_up, down;
} ffn_recipes;

/* For `share` of an FFN's `width` columns. */
static ffn_recipes recipes_for(const hx_model_config *config, ffn_names names, uint32_t width, hx_range share)
{
    ffn_recipes recipes = {hx_whole_tensor(names.gate, width, config->hidden),
                           hx_whole_tensor(names.down, config->hidden, width)};
    recipes.gate_up.parts[0].wanted = recipes.down.inputs = share;
    recipes.gate_up.parts[1] = (hx_tensor_rows){names.up, width, share, false};
    return recipes;
}

static hx_status load_dense(hx_loader *loader, ffn_names names, uint32_t width, hx_range share, hx_layer_weights *layer)
{
    ffn_recipes recipes = recipes_for(loader->config, names, width, share);
    recipes.gate_up.has_bias = loader->config->ffn_bias;
    recipes.down.has_bias = loader->config->ffn_bias && hx_loader_is_first(loader);
    HX_TRY(hx_load_linear(loader, &recipes.gate_up, &layer->gate_up));
    return hx_load_linear(loader, &recipes.down, &layer->down);
}

/* Models are published with tensors for each expert. transformers 5 holds them fused, and can save them so. */
static ffn_recipes expert_recipes(const hx_loader *loader, const hx_share *share)
{
    char name[96];
    snprintf(name, sizeof name, "%smlp.experts.gate_up_proj", loader->prefix);
    bool fused = hx_checkpoint_has(loader->checkpoint, name);
    uint32_t width = loader->config->experts.ffn;
    ffn_names names = {fused ? "gate_up_proj" : "gate_proj", fused ? "gate_up_proj" : "up_proj", "down_proj"};
    ffn_recipes recipes = recipes_for(loader->config, names, width, share->expert_ffn);
    if (fused) {
        recipes.gate_up.parts[0].rows = recipes.gate_up.parts[1].rows = 2 * width;
        recipes.gate_up.parts[1].wanted.first += width;
    }
    recipes.gate_up.repetition = recipes.down.repetition = fused ? HX_BY_PLANE : HX_BY_EXPERT;
    recipes.gate_up.repeats = recipes.down.repeats = share->experts;
    return recipes;
}

static hx_status load_experts(hx_loader *loader, const hx_share *share, hx_expert_weights *experts)
{
    const hx_routing *rule = &loader->config->experts.routing;
    hx_recipe router = hx_whole_tensor("mlp.gate", rule->experts, loader->config->hidden);
    ffn_recipes recipes = expert_recipes(loader, share);
    HX_TRY(hx_load_linear(loader, &router, &experts->router));
    if (rule->sigmoid)
        HX_TRY(hx_load_vector(loader, "mlp.gate", "e_score_correction_bias", rule->experts, &experts->choice_bias));
    HX_TRY(hx_load_stack(loader, &recipes.gate_up, &experts->gate_up));
    return hx_load_stack(loader, &recipes.down, &experts->down);
}

hx_status hx_load_ffn(hx_loader *loader, const hx_share *share, bool has_experts, hx_layer_weights *layer)
{
    static const ffn_names dense = {"mlp.gate_proj", "mlp.up_proj", "mlp.down_proj"};
    static const ffn_names shared = {"mlp.shared_experts.gate_proj", "mlp.shared_experts.up_proj",
                                     "mlp.shared_experts.down_proj"};
    const hx_model_config *config = loader->config;
    HX_TRY(hx_load_vector(loader, "post_attention_layernorm", "weight", config->hidden, &layer->ffn_norm));
    if (!has_experts)
        return load_dense(loader, dense, config->ffn, share->ffn, layer);
    if (config->experts.shared_ffn)
        HX_TRY(load_dense(loader, shared, config->experts.shared_ffn, share->shared_ffn, layer));
    return load_experts(loader, share, &layer->experts);
}
