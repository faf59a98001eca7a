/* Which layers are mixtures of experts, and how they route. Defaults are those of transformers. */
#include "engine/model/config/config_section.h"

/* transformers 5 saves the count as num_local_experts. */
static hx_status read_sizes(hx_section root, const char *count_key, uint32_t least, hx_expert_config *experts)
{
    hx_routing *rule = &experts->routing;
    HX_TRY(hx_read_size(root, count_key, least, HX_KERNEL_MAX_EXPERTS, &rule->experts));
    HX_TRY(hx_read_size(root, "num_local_experts", least, HX_KERNEL_MAX_EXPERTS, &rule->experts));
    HX_TRY(hx_read_size(root, "num_experts_per_tok", 1, HX_KERNEL_MAX_EXPERTS, &rule->chosen));
    HX_TRY(hx_read_size(root, "moe_intermediate_size", 1, HX_MAX_MODEL_WIDTH, &experts->ffn));
    return hx_read_flag(root, "norm_topk_prob", &rule->normalise);
}

/* A model in which no layer routes has no experts, whatever its other keys say. */
static hx_status check_routing(hx_section root, hx_model_config *config)
{
    const hx_routing *rule = &config->experts.routing;
    bool used = false;
    for (uint32_t i = 0; i < config->layers; i++)
        used |= config->experts.in_layer[i];
    if (!used || !rule->experts) {
        config->experts = (hx_expert_config){0};
        return HX_OK;
    }
    if (rule->experts % rule->groups)
        return HX_FAIL(HX_INVALID, "%s: n_group (%u) must divide the %u experts", root.path, rule->groups,
                       rule->experts);
    uint32_t group_size = rule->experts / rule->groups;
    if (rule->chosen_groups > rule->groups)
        return HX_FAIL(HX_INVALID, "%s: topk_group (%u) must not be more than n_group (%u)", root.path,
                       rule->chosen_groups, rule->groups);
    if (rule->chosen_groups < rule->groups && group_size < 2)
        return HX_FAIL(HX_INVALID, "%s: n_group (%u) must leave at least two experts in a group", root.path,
                       rule->groups);
    if (rule->chosen > rule->chosen_groups * group_size)
        return HX_FAIL(HX_INVALID,
                       "%s: num_experts_per_tok (%u) is more than the %u experts that a token can pick from", root.path,
                       rule->chosen, rule->chosen_groups * group_size);
    return HX_OK;
}

hx_status hx_read_qwen_experts(hx_section root, hx_model_config *config)
{
    hx_expert_config *experts = &config->experts;
    *experts = (hx_expert_config){.routing = {.experts = 128, .chosen = 8, .groups = 1, .chosen_groups = 1, .scale = 1},
                                  .ffn = 768};
    uint32_t step = 1;
    HX_TRY(read_sizes(root, "num_experts", 0, experts));
    HX_TRY(hx_read_size(root, "decoder_sparse_step", 1, UINT32_MAX, &step));
    for (uint32_t i = 0; i < config->layers; i++)
        experts->in_layer[i] = (i + 1) % step == 0;
    const json_t *dense = hx_json_get(root.object, "mlp_only_layers");
    bool valid = !dense || json_is_array(dense);
    for (size_t i = 0; i < json_array_size(dense); i++) {
        uint64_t layer = 0;
        valid = valid && json_is_integer(json_array_get(dense, i));
        if (hx_json_unsigned(json_array_get(dense, i), config->layers - 1, &layer))
            experts->in_layer[layer] = false;
    }
    if (!valid)
        return HX_FAIL(HX_INVALID, "%s: mlp_only_layers must be a list of layer numbers", root.path);
    return check_routing(root, config);
}

/* transformers ignores these keys, but DeepSeek's own code does not. */
static hx_status refuse_other_routers(hx_section root)
{
    uint32_t every = 1;
    HX_TRY(hx_read_size(root, "moe_layer_freq", 0, UINT32_MAX, &every));
    if (every != 1)
        return HX_FAIL(HX_UNSUPPORTED, "%s: moe_layer_freq %u is not supported; only 1 is", root.path, every);
    HX_TRY(hx_require_text(root, "scoring_func", "sigmoid"));
    return hx_require_text(root, "topk_method", "noaux_tc");
}

hx_status hx_read_deepseek_experts(hx_section root, hx_model_config *config)
{
    hx_expert_config *experts = &config->experts;
    hx_routing *rule = &experts->routing;
    *experts =
        (hx_expert_config){.routing = {.experts = 256, .chosen = 8, .groups = 8, .chosen_groups = 4}, .ffn = 2048};
    rule->sigmoid = true;
    rule->normalise = !hx_is_null(root, "norm_topk_prob");
    uint32_t dense_layers = 3, shared = 1;
    double scale = 2.5;
    HX_TRY(refuse_other_routers(root));
    HX_TRY(read_sizes(root, "n_routed_experts", 1, experts));
    HX_TRY(hx_read_size(root, "n_group", 1, HX_KERNEL_MAX_EXPERTS, &rule->groups));
    HX_TRY(hx_read_size(root, "topk_group", 1, HX_KERNEL_MAX_EXPERTS, &rule->chosen_groups));
    HX_TRY(hx_read_size(root, "n_shared_experts", 0, HX_MAX_MODEL_WIDTH / experts->ffn, &shared));
    HX_TRY(hx_read_size(root, "first_k_dense_replace", 0, UINT32_MAX, &dense_layers));
    HX_TRY(hx_read_positive(root, "routed_scaling_factor", &scale));
    rule->scale = (float)scale;
    experts->shared_ffn = shared * experts->ffn;
    for (uint32_t i = dense_layers; i < config->layers; i++)
        experts->in_layer[i] = true;
    return check_routing(root, config);
}
