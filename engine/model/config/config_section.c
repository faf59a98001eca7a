#include "engine/model/config/config_section.h"

#include <math.h>
#include <string.h>

hx_status hx_read_size_value(const char *path, const char *key, const json_t *value, uint32_t least, uint32_t most,
                             uint32_t *size)
{
    if (!value)
        return HX_OK;
    double number = json_number_value(value);
    if (!json_is_number(value) || number < least || number > most || number != floor(number))
        return HX_FAIL(HX_INVALID, "%s: %s must be a whole number from %u to %u", path, key, least, most);
    *size = (uint32_t)number;
    return HX_OK;
}

hx_status hx_read_size(hx_section from, const char *key, uint32_t least, uint32_t most, uint32_t *size)
{
    return hx_read_size_value(from.path, key, hx_json_get(from.object, key), least, most, size);
}

hx_status hx_read_positive(hx_section from, const char *key, double *number)
{
    const json_t *value = hx_json_get(from.object, key);
    if (value)
        *number = json_number_value(value);
    if (*number <= 0 || !isnormal((float)*number))
        return HX_FAIL(HX_INVALID, "%s: %s must be a positive number", from.path, key);
    return HX_OK;
}

hx_status hx_read_flag(hx_section from, const char *key, bool *flag)
{
    const json_t *value = hx_json_get(from.object, key);
    if (value && !json_is_boolean(value))
        return HX_FAIL(HX_INVALID, "%s: %s must be true or false", from.path, key);
    *flag = hx_json_flag(from.object, key, *flag);
    return HX_OK;
}

hx_status hx_require_text(hx_section from, const char *key, const char *only)
{
    const char *text = hx_json_get(from.object, key) ? hx_json_text(from.object, key, "of this type") : only;
    if (strcmp(text, only) != 0)
        return HX_FAIL(HX_UNSUPPORTED, "%s: %s %s is not supported; only %s is", from.path, key, text, only);
    return HX_OK;
}

bool hx_is_null(hx_section from, const char *key)
{
    return json_is_null(json_object_get(from.object, key));
}
