#include "plan/model/quantization.h"

#include "base/arith.h"
#include "base/text/json.h"
#include "engine/hub/hub.h"

#include <unistd.h>

/* Quantisers agree on no key. These hold a number of bits, a flag, or a format's name; the first that is there counts.
 */
static const char *const BIT_KEYS[] = {"bits", "w_bit", "num_bits", "nbits", "weight_bits"};
static const char *const NAME_KEYS[] = {"quant_algo", "dtype", "weights", "quant_type", "quant_method"};
/* These hold the settings that apply to the weights. */
static const char *const INNER_KEYS[] = {"quantization", "global_quant_config", "weight",
                                         "weights",      "quant_config",        "weight_quant_params"};
/* These hold such settings for each group of layers. */
static const char *const GROUP_KEYS[] = {"config_groups", "quantized_layers"};

static const struct {
    const char *word;
    unsigned bits;
} NAMES[] = {{"fp4", 4},    {"nf4", 4},  {"int4", 4}, {"int2", 4}, {"w4a", 4}, {"fp8", 8},
             {"float8", 8}, {"int8", 8}, {"w8a", 8},  {"eetq", 8}, {"awq", 4}, {"bitnet", 4}};

static unsigned bits_in_name(const char *name)
{
    for (size_t i = 0; i < HX_COUNT(NAMES); i++)
        if (strcasestr(name, NAMES[i].word))
            return NAMES[i].bits;
    return 0;
}

static unsigned bits_of(const json_t *settings);

/* A mixed release keeps most of its parameters, the experts, in its narrowest format. */
static unsigned fewest_bits(json_t *groups)
{
    unsigned fewest = 0;
    for (void *at = json_object_iter(groups); at; at = json_object_iter_next(groups, at)) {
        unsigned bits = bits_of(json_object_iter_value(at));
        fewest = bits && (!fewest || bits < fewest) ? bits : fewest;
    }
    return fewest;
}

/* 0 if the settings do not tell. Jansson bounds the depth. */
static unsigned bits_of(const json_t *settings)
{
    if (!json_is_object(settings))
        return 0;
    unsigned bits =
        hx_json_flag(settings, "load_in_4bit", false) ? 4 : hx_json_flag(settings, "load_in_8bit", false) * 8;
    for (size_t i = 0; !bits && i < HX_COUNT(BIT_KEYS); i++) {
        double number = json_number_value(hx_json_get(settings, BIT_KEYS[i]));
        bits = number >= 1 && number <= 32 ? (unsigned)number : 0;
    }
    for (size_t i = 0; !bits && i < HX_COUNT(GROUP_KEYS); i++)
        bits = fewest_bits(hx_json_get(settings, GROUP_KEYS[i]));
    for (size_t i = 0; !bits && i < HX_COUNT(INNER_KEYS); i++)
        bits = bits_of(hx_json_get(settings, INNER_KEYS[i]));
    for (size_t i = 0; !bits && i < HX_COUNT(NAME_KEYS); i++)
        bits = bits_in_name(hx_json_text(settings, NAME_KEYS[i], ""));
    return bits;
}

static bool quantizes_kv(const json_t *settings)
{
    const char *algorithm =
        hx_json_text(settings, "kv_cache_quant_algo", hx_json_text(settings, "kv_cache_scheme", ""));
    return bits_in_name(algorithm) || bits_of(hx_json_get(settings, "kv_cache_scheme")) ||
           json_object_size(hx_json_get(settings, "kv_cache_quant_config"));
}

typedef struct declared_formats {
    unsigned bits;
    bool quantized_kv;
    char unknown_method[64]; /* or empty */
} declared_formats;

static void examine(const json_t *settings, declared_formats *found)
{
    if (hx_json_get(settings, "quantization")) /* ModelOpt's file */
        settings = hx_json_get(settings, "quantization");
    unsigned bits = bits_of(settings);
    bool quantized_kv = quantizes_kv(settings);
    found->bits = found->bits ? found->bits : bits;
    found->quantized_kv |= quantized_kv;
    const char *algorithm = hx_json_text(settings, "quant_algo", "");
    /* A method alone may be there for the KV, or for sparsity. */
    bool other_purpose = quantized_kv || hx_json_get(settings, "sparsity_config");
    const char *method = *algorithm || other_purpose ? algorithm : hx_json_text(settings, "quant_method", "");
    if (!*method && !other_purpose && json_object_size(settings) && !json_object_get(settings, "quant_algo"))
        method = "unnamed";
    if (!bits && *method)
        snprintf(found->unknown_method, sizeof found->unknown_method, "%s", method);
}

static hx_status examine_config(const char *path, declared_formats *found)
{
    static const char *const KEYS[] = {"quantization_config", "compression_config", "quantization"};
    json_t *root;
    HX_TRY(hx_json_read(path, &root));
    for (size_t i = 0; i < HX_COUNT(KEYS); i++) {
        examine(hx_json_get(root, KEYS[i]), found);
        examine(hx_json_get(hx_json_get(root, "text_config"), KEYS[i]), found);
    }
    unsigned expert_bits = bits_in_name(hx_json_text(root, "expert_dtype", ""));
    found->bits = expert_bits && (!found->bits || expert_bits < found->bits) ? expert_bits : found->bits;
    json_decref(root);
    return HX_OK;
}

/* A config under another name may share its folder with other models'. */
static hx_status examine_siblings(const char *config_path, declared_formats *found)
{
    const char *slash = strrchr(config_path, '/'), *name = slash ? slash + 1 : config_path;
    for (const char *const *sibling = hx_quantization_files; *sibling && !strcmp(name, "config.json"); sibling++) {
        hx_path path;
        json_t *root;
        HX_TRY(hx_path_format(&path, "%.*s%s", (int)(name - config_path), config_path, *sibling));
        if (access(path.text, F_OK) != 0)
            continue;
        HX_TRY(hx_json_read(path.text, &root));
        examine(root, found);
        json_decref(root);
    }
    return HX_OK;
}

hx_status hx_quantization_read(const char *config_path, hx_quantization *quantization_out)
{
    declared_formats found = {0};
    HX_TRY(examine_config(config_path, &found));
    HX_TRY(examine_siblings(config_path, &found));
    if (!found.bits && *found.unknown_method)
        return HX_FAIL(HX_UNSUPPORTED, "%s: cannot tell how many bits the quantisation '%s' has; give --precision",
                       config_path, found.unknown_method);
    hx_precision weights = !found.bits || found.bits > 8 ? HX_PLAN_BF16 : found.bits > 4 ? HX_PLAN_FP8 : HX_PLAN_FP4;
    *quantization_out = (hx_quantization){weights, found.quantized_kv};
    return HX_OK;
}
