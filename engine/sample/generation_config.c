#include "engine/sample/generation_config.h"

#include "base/log.h"
#include "engine/model/config/config_section.h"

static void warn_unless_ok(hx_status status)
{
    if (status != HX_OK)
        hx_log(HX_LOG_WARNING, "%s; the server ignores that default", hx_last_error());
}

/* `setting` is a field of `sampling`. */
static hx_status read_setting(hx_section from, const char *key, const hx_sampling *sampling, float *setting)
{
    const json_t *value = hx_json_get(from.object, key);
    float usual = *setting;
    if (!value)
        return HX_OK;
    if (!json_is_number(value) || (setting == &sampling->repetition_penalty && json_number_value(value) == 0))
        return HX_FAIL(HX_INVALID, "%s: %s is not a valid number", from.path, key);
    *setting = (float)json_number_value(value);
    if (hx_sampling_check(sampling) == HX_OK)
        return HX_OK;
    *setting = usual;
    return HX_FAIL(HX_INVALID, "%s: %s", from.path, hx_last_error());
}

static void read_settings(hx_section from, hx_generation_config *config)
{
    hx_sampling *sampling = &config->sampling;
    warn_unless_ok(read_setting(from, "temperature", sampling, &sampling->temperature));
    warn_unless_ok(read_setting(from, "top_p", sampling, &sampling->top_p));
    warn_unless_ok(read_setting(from, "min_p", sampling, &sampling->min_p));
    warn_unless_ok(read_setting(from, "repetition_penalty", sampling, &sampling->repetition_penalty));
    warn_unless_ok(read_setting(from, "presence_penalty", sampling, &sampling->presence_penalty));
    warn_unless_ok(read_setting(from, "frequency_penalty", sampling, &sampling->frequency_penalty));
    if (json_number_value(hx_json_get(from.object, "top_k")) != -1) /* which is off, as 0 is */
        warn_unless_ok(hx_read_size(from, "top_k", 0, UINT32_MAX, &sampling->top_k));
    warn_unless_ok(hx_read_size(from, "max_new_tokens", 1, UINT32_MAX, &config->max_tokens));
    warn_unless_ok(hx_read_flag(from, "skip_special_tokens", &config->skips_special_tokens));
}

hx_status hx_generation_config_read(const char *model_dir, hx_generation_config *config_out)
{
    const char *name = "generation_config.json";
    json_t *root = NULL;
    HX_TRY(hx_json_read_optional(model_dir, name, &root));
    if (!root)
        HX_TRY(hx_json_read_optional(model_dir, name = "config.json", &root));
    *config_out = (hx_generation_config){.sampling = {.repetition_penalty = 1, .temperature = 1, .top_p = 1},
                                         .skips_special_tokens = true};
    read_settings((hx_section){name, root}, config_out);
    json_decref(root);
    return HX_OK;
}
