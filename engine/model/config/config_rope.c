/* RoPE's frequencies and scalings. Each operation is in the precision and order that transformers has it, since a
 * frequency's last bit is multiplied by the position. */
#include "base/arith.h"
#include "engine/model/config/config_section.h"

#include <math.h>
#include <string.h>

/* Positions a radian. */
static float slowness(double theta, uint32_t pair, const hx_model_config *config)
{
    return powf((float)theta, (float)(2 * pair) / (float)config->rope_dim);
}

static hx_status read_original_context(hx_section root, hx_section rope, const hx_model_config *config, double *context)
{
    *context = config->max_positions;
    HX_TRY(hx_read_positive(rope, "original_max_position_embeddings", context));
    return hx_read_positive(root, "original_max_position_embeddings", context);
}

/* Slows the waves that are longer than the original context, keeps the short ones, and blends those between. */
static hx_status scale_like_llama3(hx_section root, hx_section rope, float factor, hx_model_config *config)
{
    double low = 0, high = 0, context = 0;
    HX_TRY(hx_read_positive(rope, "low_freq_factor", &low));
    HX_TRY(hx_read_positive(rope, "high_freq_factor", &high));
    HX_TRY(read_original_context(root, rope, config, &context));
    if (high < low)
        return HX_FAIL(HX_INVALID, "%s: high_freq_factor must not be less than low_freq_factor", root.path);
    for (uint32_t i = 0; i < config->rope_dim / 2; i++) {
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

/* For the keys where transformers takes 0 as absent. */
static hx_status read_unless_zero(hx_section from, const char *key, double *number)
{
    const json_t *value = hx_json_get(from.object, key);
    bool absent = !value || (json_is_number(value) && json_number_value(value) == 0);
    return absent ? HX_OK : hx_read_positive(from, key, number);
}

/* How much YaRN lengthens queries and keys, to keep attention as sharp over more tokens. */
static double sharpening(double factor, double strength)
{
    return factor <= 1 ? 1 : 0.1 * strength * log(factor) + 1;
}

static hx_status read_yarn_scale(hx_section rope, double factor, double on_all, hx_model_config *config)
{
    double on_rotated = 0;
    HX_TRY(read_unless_zero(rope, "mscale", &on_rotated));
    double scale = on_rotated != 0 && on_all != 0 ? sharpening(factor, on_rotated) / sharpening(factor, on_all)
                                                  : sharpening(factor, 1);
    HX_TRY(hx_read_positive(rope, "attention_factor", &scale));
    config->rope_scale = (float)scale;
    return HX_OK;
}

/* Keeps the waves that turn more than beta_fast times in the original context, slows those that turn less than
 * beta_slow times, and blends those between. */
static hx_status scale_like_yarn(hx_section rope, double theta, double factor, double context, hx_model_config *config)
{
    double fast = 32, slow = 1, dim = config->rope_dim;
    bool truncate = !hx_is_null(rope, "truncate");
    HX_TRY(read_unless_zero(rope, "beta_fast", &fast));
    HX_TRY(read_unless_zero(rope, "beta_slow", &slow));
    HX_TRY(hx_read_flag(rope, "truncate", &truncate));
    if (theta == 1)
        return HX_FAIL(HX_INVALID, "%s: YaRN needs a rope_theta other than 1", rope.path);
    double low = dim * log(context / (fast * 2 * M_PI)) / (2 * log(theta));
    double high = dim * log(context / (slow * 2 * M_PI)) / (2 * log(theta));
    low = fmax(truncate ? floor(low) : low, 0);
    high = fmin(truncate ? ceil(high) : high, dim - 1);
    high += high == low ? 0.001 : 0;
    for (uint32_t i = 0; i < config->rope_dim / 2; i++) {
        float kept = 1 - fminf(fmaxf(((float)i - (float)low) / (float)(high - low), 0), 1);
        float slowed = 1 / ((float)factor * slowness(theta, i, config));
        config->rope_frequencies[i] = slowed * (1 - kept) + config->rope_frequencies[i] * kept;
    }
    /* Qwen's instructions add YaRN and leave max_position_embeddings as it was. */
    config->max_positions = (uint32_t)fmin(fmax(config->max_positions, context * factor), HX_MAX_MODEL_POSITIONS);
    return HX_OK;
}

static hx_status scale_rope(hx_section root, hx_section rope, double theta, hx_model_config *config)
{
    const char *type = hx_json_text(rope.object, "rope_type", hx_json_text(rope.object, "type", "default"));
    if (!strcmp(type, "default"))
        return HX_OK;
    bool yarn = !strcmp(type, "yarn");
    if (!yarn && strcmp(type, "linear") != 0 && strcmp(type, "llama3") != 0)
        return HX_FAIL(HX_UNSUPPORTED, "%s: RoPE type %s is not supported; only default, linear, llama3 and yarn are",
                       root.path, type);
    double context = 0, on_all = 0;
    if (yarn)
        HX_TRY(read_original_context(root, rope, config, &context));
    double factor = yarn && hx_is_null(rope, "factor") ? config->max_positions / context : 0;
    HX_TRY(hx_read_positive(rope, "factor", &factor));
    if (yarn || config->latent.dim)
        HX_TRY(read_unless_zero(rope, "mscale_all_dim", &on_all));
    if (config->latent.dim) /* the other families leave this out of their scores */
        config->score_scale *= (float)pow(sharpening(factor, on_all), 2);
    if (yarn) {
        HX_TRY(read_yarn_scale(rope, factor, on_all, config));
        return scale_like_yarn(rope, theta, factor, context, config);
    }
    if (!strcmp(type, "llama3"))
        return scale_like_llama3(root, rope, (float)factor, config);
    for (uint32_t i = 0; i < config->rope_dim / 2; i++)
        config->rope_frequencies[i] /= (float)factor;
    return HX_OK;
}

/* transformers 4 writes rope_theta beside rope_scaling; transformers 5 writes both into rope_parameters. */
hx_status hx_read_rope(hx_section root, hx_model_config *config)
{
    const json_t *scaling = hx_json_get(root.object, "rope_scaling");
    bool old_spelling = scaling && (!json_is_object(scaling) || json_object_size(scaling));
    const char *key = old_spelling ? "rope_scaling" : "rope_parameters";
    hx_section rope = {root.path, hx_json_get(root.object, key)};
    if (rope.object && !json_is_object(rope.object))
        return HX_FAIL(HX_INVALID, "%s: %s must be an object", root.path, key);
    if (hx_json_get(rope.object, "full_attention"))
        return HX_FAIL(HX_UNSUPPORTED, "%s: %s for each layer type is not supported; give one set", root.path, key);
    double theta = 10000, rotated = 1;
    HX_TRY(hx_read_positive(root, "rope_theta", &theta));
    HX_TRY(hx_read_positive(rope, "rope_theta", &theta));
    HX_TRY(hx_read_positive(root, "partial_rotary_factor", &rotated));
    HX_TRY(hx_read_positive(rope, "partial_rotary_factor", &rotated));
    if (rotated != 1)
        return HX_FAIL(HX_UNSUPPORTED, "%s: partial_rotary_factor %g is not supported; only 1 is", root.path, rotated);
    for (uint32_t i = 0; i < config->rope_dim / 2; i++)
        config->rope_frequencies[i] = 1 / slowness(theta, i, config);
    config->rope_scale = 1;
    return scale_rope(root, rope, theta, config);
}
