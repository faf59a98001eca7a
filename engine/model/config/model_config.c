#include "engine/model/config/model_config.h"

#include "base/arith.h"
#include "base/file.h"
#include "engine/model/config/config_section.h"

#include <math.h>
#include <string.h>
#include <strings.h>
#include <unistd.h>

enum { MAX_HEADS = 1024, MAX_VOCAB = 1 << 22, NO_TOKEN = -1 };

typedef enum family_id { LLAMA, QWEN2, QWEN3, QWEN3_MOE, DEEPSEEK_V3 } family_id;

/* What transformers assumes for an absent key. 0 is "derived from other keys". */
static const struct family {
    const char *model_type, *architecture;
    uint32_t layers, hidden, ffn, heads, kv_heads, head_dim, vocab, max_positions;
    int eos_token;
} families[] = {
    [LLAMA] = {"llama", "LlamaForCausalLM", 32, 4096, 11008, 32, 0, 0, 32000, 2048, 2},
    [QWEN2] = {"qwen2", "Qwen2ForCausalLM", 32, 4096, 22016, 32, 32, 0, 151936, 32768, NO_TOKEN},
    [QWEN3] = {"qwen3", "Qwen3ForCausalLM", 32, 4096, 22016, 32, 32, 128, 151936, 32768, NO_TOKEN},
    [QWEN3_MOE] = {"qwen3_moe", "Qwen3MoeForCausalLM", 24, 2048, 6144, 32, 4, 0, 151936, 32768, NO_TOKEN},
    [DEEPSEEK_V3] = {"deepseek_v3", "DeepseekV3ForCausalLM", 61, 7168, 18432, 128, 0, 0, 129280, 4096, 1},
};

static hx_status find_family(hx_section root, family_id *family_out)
{
    const char *type = hx_json_text(root.object, "model_type", NULL);
    const char *architecture = json_string_value(json_array_get(hx_json_get(root.object, "architectures"), 0));
    if (!type)
        return HX_FAIL(HX_INVALID, "%s has no model_type; is it the config of a Hugging Face model?", root.path);
    for (size_t i = 0; i < HX_COUNT(families); i++) {
        if (!strcmp(type, families[i].model_type) &&
            (!architecture || !strcasecmp(architecture, families[i].architecture))) {
            *family_out = (family_id)i;
            return HX_OK;
        }
    }
    return HX_FAIL(HX_UNSUPPORTED,
                   "%s: architecture %s (model_type %s) is not supported; use a Llama, Qwen2, Qwen3, Qwen3-MoE or "
                   "DeepSeek-V3 causal model",
                   root.path, architecture ? architecture : type, type);
}

static hx_status read_heads(hx_section root, const struct family *family, hx_model_config *config)
{
    /* In transformers a null here means one KV head a query head, whatever the family's default. */
    bool derived = !family->kv_heads || json_object_get(root.object, "num_key_value_heads");
    config->kv_heads = derived ? config->heads : family->kv_heads;
    config->head_dim = family->head_dim ? family->head_dim : config->hidden / config->heads;
    HX_TRY(hx_read_size(root, "num_key_value_heads", 1, MAX_HEADS, &config->kv_heads));
    HX_TRY(hx_read_size(root, "head_dim", 1, HX_MAX_MODEL_WIDTH, &config->head_dim));
    if (config->heads % config->kv_heads)
        return HX_FAIL(HX_INVALID, "%s: num_attention_heads (%u) must be a multiple of num_key_value_heads (%u)",
                       root.path, config->heads, config->kv_heads);
    if (!config->head_dim || config->head_dim % 2 || config->head_dim > HX_MAX_HEAD_DIM)
        return HX_FAIL(HX_UNSUPPORTED, "%s: head_dim %u is not supported; it must be even, from 2 to %d", root.path,
                       config->head_dim, HX_MAX_HEAD_DIM);
    config->rope_dim = config->value_dim = config->head_dim;
    return HX_OK;
}

/* num_key_value_heads and head_dim say nothing about the cache here. */
static hx_status read_latent_heads(hx_section root, hx_model_config *config)
{
    hx_latent_config *latent = &config->latent;
    *latent = (hx_latent_config){.dim = 512,
                                 .query_dim = hx_is_null(root, "q_lora_rank") ? 0 : 1536,
                                 .key_dim = 128,
                                 .interleaved = !hx_is_null(root, "rope_interleave")};
    config->rope_dim = 64;
    config->value_dim = 128;
    HX_TRY(hx_read_size(root, "kv_lora_rank", 2, HX_KERNEL_MAX_LATENT_DIM, &latent->dim));
    HX_TRY(hx_read_size(root, "q_lora_rank", 1, HX_MAX_MODEL_WIDTH, &latent->query_dim));
    HX_TRY(hx_read_size(root, "qk_nope_head_dim", 1, HX_MAX_HEAD_DIM, &latent->key_dim));
    HX_TRY(hx_read_size(root, "qk_rope_head_dim", 2, HX_MAX_HEAD_DIM, &config->rope_dim));
    HX_TRY(hx_read_size(root, "v_head_dim", 1, HX_MAX_HEAD_DIM, &config->value_dim));
    HX_TRY(hx_read_flag(root, "rope_interleave", &latent->interleaved));
    config->kv_heads = 1;
    config->head_dim = latent->dim + config->rope_dim;
    config->score_scale = (float)(1 / sqrt(latent->key_dim + config->rope_dim));
    if (latent->dim % 2 || config->rope_dim % 2 || config->head_dim > HX_KERNEL_MAX_LATENT_HEAD_DIM)
        return HX_FAIL(HX_UNSUPPORTED,
                       "%s: kv_lora_rank %u with qk_rope_head_dim %u is not supported; both must be even, and together "
                       "at most %d",
                       root.path, latent->dim, config->rope_dim, HX_KERNEL_MAX_LATENT_HEAD_DIM);
    return HX_OK;
}

static hx_status read_shape(hx_section root, const struct family *family, hx_model_config *config)
{
    *config = (hx_model_config){.layers = family->layers,
                                .hidden = family->hidden,
                                .heads = family->heads,
                                .ffn = family->ffn,
                                .vocab = family->vocab,
                                .max_positions = family->max_positions};
    HX_TRY(hx_read_size(root, "num_hidden_layers", 1, HX_MAX_MODEL_LAYERS, &config->layers));
    HX_TRY(hx_read_size(root, "hidden_size", 1, HX_MAX_MODEL_WIDTH, &config->hidden));
    HX_TRY(hx_read_size(root, "intermediate_size", 1, HX_MAX_MODEL_WIDTH, &config->ffn));
    HX_TRY(hx_read_size(root, "num_attention_heads", 1, MAX_HEADS, &config->heads));
    HX_TRY(hx_read_size(root, "vocab_size", 1, MAX_VOCAB, &config->vocab));
    HX_TRY(hx_read_size(root, "max_position_embeddings", 1, HX_MAX_MODEL_POSITIONS, &config->max_positions));
    return family == &families[DEEPSEEK_V3] ? read_latent_heads(root, config) : read_heads(root, family, config);
}

static hx_status read_layer_options(hx_section root, family_id family, hx_model_config *config)
{
    double epsilon = 1e-6;
    HX_TRY(hx_read_positive(root, "rms_norm_eps", &epsilon));
    config->norm_epsilon = (float)epsilon;
    HX_TRY(hx_read_flag(root, "tie_word_embeddings", &config->tied_embeddings));
    if (family != QWEN2)
        HX_TRY(hx_read_flag(root, "attention_bias", &config->output_bias));
    if (family == LLAMA)
        HX_TRY(hx_read_flag(root, "mlp_bias", &config->ffn_bias));
    config->qkv_bias = family == QWEN2 || config->output_bias;
    config->qk_norm = family == QWEN3 || family == QWEN3_MOE;
    if (family == QWEN3_MOE)
        return hx_read_qwen_experts(root, config);
    return family == DEEPSEEK_V3 ? hx_read_deepseek_experts(root, config) : HX_OK;
}

/* modules_to_not_convert is not needed: each tensor's own dtype says whether it was converted. */
static hx_status read_quantization(hx_section root, hx_model_config *config)
{
    hx_section from = {root.path, hx_json_get(root.object, "quantization_config")};
    if (!from.object)
        return HX_OK;
    const char *method = hx_json_text(from.object, "quant_method", "unnamed");
    if (strcmp(method, "fp8") != 0)
        return HX_FAIL(HX_UNSUPPORTED,
                       "%s: quantization_config (%s) is not supported; use the model's bf16, fp16, fp32 or "
                       "block-scaled fp8 release",
                       root.path, method);
    HX_TRY(hx_require_text(from, "fmt", "e4m3"));
    HX_TRY(hx_require_text(from, "activation_scheme", "dynamic"));
    HX_TRY(hx_require_text(from, "expert_dtype", "fp8"));
    const json_t *block = json_object_get(from.object, "weight_block_size");
    uint64_t rows = 128, columns = 128;
    if (block && (json_array_size(block) != 2 || !hx_json_unsigned(json_array_get(block, 0), MAX_VOCAB, &rows) ||
                  !hx_json_unsigned(json_array_get(block, 1), MAX_VOCAB, &columns) || !rows || !columns))
        return HX_FAIL(HX_UNSUPPORTED, "%s: weight_block_size must be two positive numbers, such as [128, 128]",
                       root.path);
    config->fp8_block = (hx_scale_block){(uint32_t)rows, (uint32_t)columns};
    return HX_OK;
}

static hx_status refuse_variants(hx_section root)
{
    const char *activation = hx_json_text(root.object, "hidden_act", "silu");
    if (strcmp(activation, "silu") != 0 && strcmp(activation, "swish") != 0)
        return HX_FAIL(HX_UNSUPPORTED, "%s: hidden_act %s is not supported; only silu is", root.path, activation);
    if (!hx_json_flag(root.object, "is_causal", true))
        return HX_FAIL(HX_UNSUPPORTED, "%s: is_causal false is not supported; use a causal model", root.path);
    return HX_OK;
}

/* Qwen configs often name a window that no layer uses, or one as long as the whole context. */
static hx_status refuse_sliding_window(hx_section root, family_id family, const hx_model_config *config)
{
    if (family == LLAMA || family == DEEPSEEK_V3)
        return HX_OK;
    bool enabled = false;
    HX_TRY(hx_read_flag(root, "use_sliding_window", &enabled));
    const json_t *window_value = json_object_get(root.object, "sliding_window");
    if (!enabled || json_is_null(window_value))
        return HX_OK;
    uint32_t window = 4096, full_layers = 28;
    HX_TRY(hx_read_size(root, "sliding_window", 1, UINT32_MAX, &window));
    HX_TRY(hx_read_size(root, "max_window_layers", 0, UINT32_MAX, &full_layers));
    const json_t *types = hx_json_get(root.object, "layer_types");
    bool used = !types && full_layers < config->layers;
    for (size_t i = 0; i < json_array_size(types); i++) {
        const char *type = json_string_value(json_array_get(types, i));
        used |= !type || strcmp(type, "full_attention") != 0;
    }
    used |= family == QWEN3_MOE; /* in all its layers */
    if (used && window < config->max_positions)
        return HX_FAIL(HX_UNSUPPORTED,
                       "%s: a sliding window (%u tokens) is not supported; use a model with full attention", root.path,
                       window);
    return HX_OK;
}

static hx_status read_eos_tokens(hx_section from, hx_model_config *config)
{
    const json_t *value = hx_json_get(from.object, "eos_token_id");
    if (!value)
        return HX_OK;
    size_t count = json_is_array(value) ? json_array_size(value) : 1;
    if (count > HX_MAX_EOS_TOKENS)
        return HX_FAIL(HX_UNSUPPORTED, "%s: eos_token_id lists %zu ids; keep at most %d", from.path, count,
                       HX_MAX_EOS_TOKENS);
    config->eos_count = 0;
    for (size_t i = 0; i < count; i++) {
        const json_t *id = json_is_array(value) ? json_array_get(value, i) : value;
        if (!json_is_integer(id))
            return HX_FAIL(HX_INVALID, "%s: eos_token_id must be a token id or a list of them", from.path);
        uint64_t token = 0;
        if (hx_json_unsigned(id, config->vocab - 1, &token)) /* any other id is never generated */
            config->eos_tokens[config->eos_count++] = (uint32_t)token;
    }
    return HX_OK;
}

static hx_status read_layers(hx_section root, family_id family, hx_model_config *config)
{
    HX_TRY(refuse_variants(root));
    HX_TRY(read_shape(root, &families[family], config));
    return read_layer_options(root, family, config);
}

static hx_status read_model_shape(hx_section root, hx_model_config *config)
{
    family_id family = LLAMA;
    HX_TRY(find_family(root, &family));
    HX_TRY(read_layers(root, family, config));
    return refuse_sliding_window(root, family, config);
}

static hx_status read_model(hx_section root, hx_model_config *config)
{
    family_id family = LLAMA;
    HX_TRY(find_family(root, &family));
    HX_TRY(read_layers(root, family, config));
    HX_TRY(read_quantization(root, config));
    HX_TRY(hx_read_rope(root, config));
    HX_TRY(refuse_sliding_window(root, family, config));
    if (families[family].eos_token != NO_TOKEN && !json_object_get(root.object, "eos_token_id"))
        config->eos_tokens[config->eos_count++] = (uint32_t)families[family].eos_token;
    return read_eos_tokens(root, config);
}

static hx_status read_file(const char *path, hx_status (*reader)(hx_section, hx_model_config *),
                           hx_model_config *config)
{
    json_t *root = NULL;
    HX_TRY(hx_json_read(path, &root));
    hx_status status = reader((hx_section){path, root}, config);
    json_decref(root);
    return status;
}

hx_status hx_model_config_read(const char *model_dir, hx_model_config *config_out)
{
    hx_path path;
    hx_model_config config = {0};
    HX_TRY(hx_path_format(&path, "%s/config.json", model_dir));
    HX_TRY(read_file(path.text, read_model, &config));
    HX_TRY(hx_path_format(&path, "%s/generation_config.json", model_dir));
    if (access(path.text, F_OK) == 0)
        HX_TRY(read_file(path.text, read_eos_tokens, &config));
    *config_out = config;
    return HX_OK;
}

hx_status hx_model_config_read_shape(const char *config_path, hx_model_config *config_out)
{
    hx_model_config config = {0};
    HX_TRY(read_file(config_path, read_model_shape, &config));
    *config_out = config;
    return HX_OK;
}
