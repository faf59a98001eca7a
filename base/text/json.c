#include "base/text/json.h"

#include "base/arith.h"
#include "base/error.h"
#include "base/file.h"

#include <stdlib.h>
#include <string.h>
#include <unistd.h>

/* The largest published tokenizer.json files are about 35 MiB. */
#define MAX_FILE_BYTES (128 * HX_MIB)

/* Python writes Infinity and NaN, which are not JSON. Each becomes an empty text, which no reader takes for a number.
 */
static void blank_non_finite(char *text)
{
    for (bool quoted = false; *text; text++) {
        size_t sign = *text == '-';
        if (quoted && *text == '\\' && text[1])
            text++;
        else if (*text == '"')
            quoted = !quoted;
        else if (!quoted && (!strncmp(text + sign, "Infinity", 8) || !strncmp(text, "NaN", 3))) {
            memset(text, ' ', *text == 'N' ? 3 : sign + 8);
            memset(text++, '"', 2);
        }
    }
}

hx_status hx_json_read(const char *path, json_t **object_out)
{
    char *text = NULL;
    size_t size = 0;
    HX_TRY(hx_file_read(path, MAX_FILE_BYTES, &text, &size));
    size_t mark_bytes = strncmp(text, "\xef\xbb\xbf", 3) == 0 ? 3 : 0; /* as some Windows editors save */
    json_error_t error;
    json_t *object = json_loadb(text + mark_bytes, size - mark_bytes, JSON_ALLOW_NUL, &error);
    if (!object) {
        blank_non_finite(text);
        object = json_loadb(text + mark_bytes, size - mark_bytes, JSON_ALLOW_NUL, &error);
    }
    free(text);
    if (!object)
        return HX_FAIL(HX_INVALID, "%s is not valid JSON (line %d: %s); fix it or download it again", path, error.line,
                       error.text);
    if (!json_is_object(object)) {
        json_decref(object);
        return HX_FAIL(HX_INVALID, "%s does not hold a JSON object; fix it or download it again", path);
    }
    *object_out = object;
    return HX_OK;
}

hx_status hx_json_read_optional(const char *directory, const char *name, json_t **object_out)
{
    hx_path path;
    HX_TRY(hx_path_format(&path, "%s/%s", directory, name));
    return access(path.text, F_OK) == 0 ? hx_json_read(path.text, object_out) : HX_OK;
}

json_t *hx_json_get(const json_t *object, const char *key)
{
    json_t *value = json_object_get(object, key);
    return json_is_null(value) ? NULL : value;
}

const char *hx_json_text(const json_t *object, const char *key, const char *fallback)
{
    const char *text = json_string_value(json_object_get(object, key));
    return text ? text : fallback;
}

bool hx_json_flag(const json_t *object, const char *key, bool fallback)
{
    const json_t *value = json_object_get(object, key);
    return json_is_boolean(value) ? json_is_true(value) : fallback;
}

hx_text hx_json_string(const json_t *value)
{
    return json_is_string(value) ? (hx_text){json_string_value(value), json_string_length(value)} : hx_text_from("");
}

hx_status hx_json_put(json_t *object, const char *key, json_t *value)
{
    return json_object_set_new(object, key, value) == 0 ? HX_OK : HX_OUT_OF_MEMORY();
}

bool hx_json_unsigned(const json_t *value, uint64_t most, uint64_t *number_out)
{
    json_int_t number = json_integer_value(value);
    if (!json_is_integer(value) || number < 0 || (uint64_t)number > most)
        return false;
    *number_out = (uint64_t)number;
    return true;
}
