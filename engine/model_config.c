#include "engine/model_config.h"

#include "base/arith.h"
#include "base/error.h"
#include "base/file.h"
#include "engine/json.h"

#include <math.h>
#include <string.h>
#include <strings.h>
#include <unistd.h>

/* Far past any published model, and low enough that heads * head_dim and tensor sizes cannot overflow. */
enum { MAX_LAYERS = 1024, MAX_HEADS = 1024, MAX_WIDTH = 1 << 20, MAX_VOCAB = 1 << 22, MAX_POSITIONS = 1 << 24 };

typedef enum family_id { LLAMA, QWEN2, QWEN3 } family_id;

/* What transformers assumes for an absent key, where the families differ. 0 is "derived from other keys". */
static const struct family {
    const char *model_type, *architecture;
    uint32_t ffn, kv_heads, head_dim, vocab, max_positions;
} families[] = {
    [LLAMA] = {"llama", "LlamaForCausalLM", 11008, 0, 0, 32000, 2048},
    [QWEN2] = {"qwen2", "Qwen2ForCausalLM", 22016, 32, 0, 151936, 32768},
    [QWEN3] = {"qwen3", "Qwen3ForCausalLM", 22016, 32, 128, 151936, 32768},
};
enum { LLAMA_EOS_TOKEN = 2 };

/* An object in a file. The read_ functions leave their output as it is where the key is absent. */
typedef struct section {
    const char *path;
    const json_t *object;
} section;

static hx_status read_size(section from, const char *key, uint32_t least, uint32_t most, uint32_t *size)
{
    const json_t *value = hx_json_get(from.object, key);
    if (!value)
        return HX_OK;
    double number = json_number_value(value);
    if (!json_is_number(value) || number < least || number > most || number != floor(number))
        return HX_FAIL(HX_INVALID, "%s: %s must be a whole number from %u to %u", from.path, key, least, most);
    *size = (uint32_t)number;
    return HX_OK;
}

static hx_status read_positive(section from, const char *key, double *number)
{
    const json_t *value = hx_json_get(from.object, key);
    if (value)
        *number = json_number_value(value);
    if (*number <= 0 || !isnormal((float)*number))
        return HX_FAIL(HX_INVALID, "%s: %s must be a positive number", from.path, key);
    return HX_OK;
}

static hx_status read_flag(section from, const char *key, bool *flag)
{
    const json_t *value = hx_json_get(from.object, key);
    if (value && !json_is_boolean(value))
        return HX_FAIL(HX_INVALID, "%s: %s must be true or false", from.path, key);
    *flag = hx_json_flag(from.object, key, *flag);
    return HX_OK;
}

static hx_status find_family(section root, family_id *family_out)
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
                   "%s: architecture %s (model_type %s) is not supported; use a Llama, Qwen2 or Qwen3 causal model",
                   root.path, architecture ? architecture : type, type);
}

static hx_status read_heads(section root, const struct family *family, hx_model_config *config)
{
    /* In transformers a null here means one KV head a query head, whatever the family's default. */
    bool derived = !family->kv_heads || json_object_get(root.object, "num_key_value_heads");
    config->kv_heads = derived ? config->heads : family->kv_heads;
    config->head_dim = family->head_dim ? family->head_dim : config->hidden / config->heads;
    HX_TRY(read_size(root, "num_key_value_heads", 1, MAX_HEADS, &config->kv_heads));
    HX_TRY(read_size(root, "head_dim", 1, MAX_WIDTH, &config->head_dim));
    if (config->heads % config->kv_heads)
        return HX_FAIL(HX_INVALID, "%s: num_attention_heads (%u) must be a multiple of num_key_value_heads (%u)",
                       root.path, config->heads, config->kv_heads);
    if (!config->head_dim || config->head_dim % 2 || config->head_dim > HX_MAX_HEAD_DIM)
        return HX_FAIL(HX_UNSUPPORTED, "%s: head_dim %u is not supported; it must be even, from 2 to %d", root.path,
                       config->head_dim, HX_MAX_HEAD_DIM);
    return HX_OK;
}

static hx_status read_shape(section root, const struct family *family, hx_model_config *config)
{
    *config = (hx_model_config){.layers = 32,
                                .hidden = 4096,
                                .heads = 32,
                                .ffn = family->ffn,
                                .vocab = family->vocab,
                                .max_positions = family->max_positions};
    HX_TRY(read_size(root, "num_hidden_layers", 1, MAX_LAYERS, &config->layers));
    HX_TRY(read_size(root, "hidden_size", 1, MAX_WIDTH, &config->hidden));
    HX_TRY(read_size(root, "intermediate_size", 1, MAX_WIDTH, &config->ffn));
    HX_TRY(read_size(root, "num_attention_heads", 1, MAX_HEADS, &config->heads));
    HX_TRY(read_size(root, "vocab_size", 1, MAX_VOCAB, &config->vocab));
    HX_TRY(read_size(root, "max_position_embeddings", 1, MAX_POSITIONS, &config->max_positions));
    return read_heads(root, family, config);
}

static hx_status read_layer_options(section root, family_id family, hx_model_config *config)
{
    double epsilon = 1e-6;
    HX_TRY(read_positive(root, "rms_norm_eps", &epsilon));
    config->norm_epsilon = (float)epsilon;
    HX_TRY(read_flag(root, "tie_word_embeddings", &config->tied_embeddings));
    if (family != QWEN2)
        HX_TRY(read_flag(root, "attention_bias", &config->output_bias));
    if (family == LLAMA)
        HX_TRY(read_flag(root, "mlp_bias", &config->ffn_bias));
    config->qkv_bias = family == QWEN2 || config->output_bias;
    config->qk_norm = family == QWEN3;
    return HX_OK;
}

static hx_status refuse_variants(section root)
{
    const json_t *quantization = hx_json_get(root.object, "quantization_config");
    if (quantization)
        return HX_FAIL(HX_UNSUPPORTED,
                       "%s: quantization_config (%s) is not supported; use the model's bf16, fp16 or fp32 release",
                       root.path, hx_json_text(quantization, "quant_method", "unnamed"));
    const char *activation = hx_json_text(root.object, "hidden_act", "silu");
    if (strcmp(activation, "silu") != 0 && strcmp(activation, "swish") != 0)
        return HX_FAIL(HX_UNSUPPORTED, "%s: hidden_act %s is not supported; only silu is", root.path, activation);
    if (!hx_json_flag(root.object, "is_causal", true))
        return HX_FAIL(HX_UNSUPPORTED, "%s: is_causal false is not supported; use a causal model", root.path);
    return HX_OK;
}

/* Qwen configs often name a window that no layer uses, or one as long as the whole context. */
static hx_status refuse_sliding_window(section root, const hx_model_config *config)
{
    bool enabled = false;
    HX_TRY(read_flag(root, "use_sliding_window", &enabled));
    const json_t *window_value = json_object_get(root.object, "sliding_window");
    if (!enabled || json_is_null(window_value))
        return HX_OK;
    uint32_t window = 4096, full_layers = 28;
    HX_TRY(read_size(root, "sliding_window", 1, UINT32_MAX, &window));
    HX_TRY(read_size(root, "max_window_layers", 0, UINT32_MAX, &full_layers));
    const json_t *types = hx_json_get(root.object, "layer_types");
    bool used = !types && full_layers < config->layers;
    for (size_t i = 0; i < json_array_size(types); i++) {
        const char *type = json_string_value(json_array_get(types, i));
        used |= !type || strcmp(type, "full_attention") != 0;
    }
    if (used && window < config->max_positions)
        return HX_FAIL(HX_UNSUPPORTED,
                       "%s: a sliding window (%u tokens) is not supported; use a model with full attention", root.path,
                       window);
    return HX_OK;
}

/* Slows the waves that are longer than the original context, keeps the short ones, and blends those between. */
static hx_status scale_like_llama3(section root, section rope, float factor, hx_model_config *config)
{
    double low = 0, high = 0, context = config->max_positions;
    HX_TRY(read_positive(rope, "low_freq_factor", &low));
    HX_TRY(read_positive(rope, "high_freq_factor", &high));
    HX_TRY(read_positive(rope, "original_max_position_embeddings", &context));
    HX_TRY(read_positive(root, "original_max_position_embeddings", &context));
    if (high < low)
        return HX_FAIL(HX_INVALID, "%s: high_freq_factor must not be less than low_freq_factor", root.path);
    for (uint32_t i = 0; i < config->head_dim / 2; i++) {
        float *frequency = &config->rope_frequencies[i];
        /* torch divides a number by a tensor through the reciprocal. */
        float wavelength = 1 / *frequency * (float)(2 * M_PI);
        if (wavelength > (float)(context / low)) {
            *frequency /= factor;
        } else if (wavelength >= (float)(context / high) && high > low) {
            float kept = (1 / wavelength * (float)context - (float)low) / (float)(high - low);
            *frequency = (1 - kept) * *frequency / factor + kept * *frequency;
        }
    }
    return HX_OK;
}

static hx_status scale_rope(section root, section rope, hx_model_config *config)
{
    const char *type = hx_json_text(rope.object, "rope_type", hx_json_text(rope.object, "type", "default"));
    if (!strcmp(type, "default"))
        return HX_OK;
    if (strcmp(type, "linear") != 0 && strcmp(type, "llama3") != 0)
        return HX_FAIL(HX_UNSUPPORTED, "%s: RoPE type %s is not supported; only default, linear and llama3 are",
                       root.path, type);
    double factor = 0;
    HX_TRY(read_positive(rope, "factor", &factor));
    if (!strcmp(type, "llama3"))
        return scale_like_llama3(root, rope, (float)factor, config);
    for (uint32_t i = 0; i < config->head_dim / 2; i++)
        config->rope_frequencies[i] /= (float)factor;
    return HX_OK;
}

/* transformers 4 writes rope_theta beside rope_scaling; transformers 5 writes both into rope_parameters. */
static hx_status read_rope(section root, hx_model_config *config)
{
    const json_t *scaling = hx_json_get(root.object, "rope_scaling");
    bool old_spelling = scaling && (!json_is_object(scaling) || json_object_size(scaling));
    const char *key = old_spelling ? "rope_scaling" : "rope_parameters";
    section rope = {root.path, hx_json_get(root.object, key)};
    if (rope.object && !json_is_object(rope.object))
        return HX_FAIL(HX_INVALID, "%s: %s must be an object", root.path, key);
    if (hx_json_get(rope.object, "full_attention"))
        return HX_FAIL(HX_UNSUPPORTED, "%s: %s for each layer type is not supported; give one set", root.path, key);
    double theta = 10000, rotated = 1;
    HX_TRY(read_positive(root, "rope_theta", &theta));
    HX_TRY(read_positive(rope, "rope_theta", &theta));
    HX_TRY(read_positive(root, "partial_rotary_factor", &rotated));
    HX_TRY(read_positive(rope, "partial_rotary_factor", &rotated));
    if (rotated != 1)
        return HX_FAIL(HX_UNSUPPORTED, "%s: partial_rotary_factor %g is not supported; only 1 is", root.path, rotated);
    for (uint32_t i = 0; i < config->head_dim / 2; i++)
        config->rope_frequencies[i] = 1 / powf((float)theta, (float)(2 * i) / (float)config->head_dim);
    return scale_rope(root, rope, config);
}

static hx_status read_eos_tokens(section from, hx_model_config *config)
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

static hx_status read_model(section root, hx_model_config *config)
{
    family_id family = LLAMA;
    HX_TRY(find_family(root, &family));
    HX_TRY(refuse_variants(root));
    HX_TRY(read_shape(root, &families[family], config));
    HX_TRY(read_layer_options(root, family, config));
    HX_TRY(read_rope(root, config));
    if (family != LLAMA)
        HX_TRY(refuse_sliding_window(root, config));
    else if (!json_object_get(root.object, "eos_token_id"))
        config->eos_tokens[config->eos_count++] = LLAMA_EOS_TOKEN;
    return read_eos_tokens(root, config);
}

static hx_status read_file(const char *path, hx_status (*reader)(section, hx_model_config *), hx_model_config *config)
{
    json_t *root = NULL;
    HX_TRY(hx_json_read(path, &root));
    hx_status status = reader((section){path, root}, config);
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
