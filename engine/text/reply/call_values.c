#include "engine/text/reply/call_values.h"

#include "base/arith.h"
#include "base/error.h"

#include <ctype.h>
#include <stdio.h>

enum { MAX_SCHEMAS = 256 }; /* that are read for one argument, since references may form a loop */

/* ---- What a schema allows */

static unsigned type_of(const json_t *value)
{
    return 1U << (json_is_number(value) ? JSON_REAL : json_is_boolean(value) ? JSON_TRUE : json_typeof(value));
}

static unsigned type_named(const json_t *name)
{
    static const char *const NAMES[] = {
        [JSON_OBJECT] = "object", [JSON_ARRAY] = "array",  [JSON_STRING] = "string", [JSON_INTEGER] = "integer",
        [JSON_REAL] = "number",   [JSON_TRUE] = "boolean", [JSON_NULL] = "null"};
    for (unsigned type = 0; type < HX_COUNT(NAMES); type++)
        if (NAMES[type] && hx_text_is(hx_json_string(name), NAMES[type]))
            return 1U << (type == JSON_INTEGER ? JSON_REAL : type);
    return 0;
}

static const json_t *referred_to(const json_t *root, const json_t *schema)
{
    const char *path = hx_json_text(schema, "$ref", "");
    if (*path++ != '#')
        return NULL;
    for (size_t size; *path == '/'; path += size) {
        size = strcspn(++path, "/");
        root = json_object_getn(root, path, size);
    }
    return root;
}

static unsigned types_in(const json_t *root, const json_t *schema, unsigned *schemas_left)
{
    static const char *const UNIONS[] = {"anyOf", "oneOf", "allOf"};
    if (!schema || !*schemas_left)
        return 0;
    --*schemas_left;
    const json_t *type = hx_json_get(schema, "type"), *choices = hx_json_get(schema, "enum");
    unsigned types = type_named(type);
    for (size_t i = 0; i < json_array_size(type); i++)
        types |= type_named(json_array_get(type, i));
    if (types)
        return types | (hx_json_flag(schema, "nullable", false) ? 1U << JSON_NULL : 0);
    if (json_object_get(schema, "const"))
        return type_of(json_object_get(schema, "const"));
    for (size_t i = 0; i < json_array_size(choices); i++)
        types |= type_of(json_array_get(choices, i));
    for (size_t kind = 0; kind < HX_COUNT(UNIONS); kind++)
        for (size_t i = 0; i < json_array_size(hx_json_get(schema, UNIONS[kind])); i++)
            types |= types_in(root, json_array_get(hx_json_get(schema, UNIONS[kind]), i), schemas_left);
    return types | types_in(root, referred_to(root, schema), schemas_left);
}

unsigned hx_argument_types(const json_t *parameters, hx_text key)
{
    const json_t *object = hx_json_get(parameters, "properties") ? parameters : referred_to(parameters, parameters);
    const json_t *schema = json_object_getn(hx_json_get(object, "properties"), key.bytes, key.size);
    unsigned types =
        types_in(parameters, schema ? schema : hx_json_get(object, "additionalProperties"), &(unsigned){MAX_SCHEMAS});
    return types ? types : HX_NOT_STRING;
}

/* ---- Strings */

static hx_status append(hx_buffer *json, const char *text)
{
    return hx_buffer_append(json, text, strlen(text));
}

static hx_status append_escaped(hx_buffer *json, char byte)
{
    static const char SPECIAL[] = "\"\\\b\f\n\r\t", LETTERS[] = "\"\\bfnrt";
    const char *special = byte ? strchr(SPECIAL, byte) : NULL;
    char text[8] = {byte};
    if (special)
        snprintf(text, sizeof text, "\\%c", LETTERS[special - SPECIAL]);
    else if ((unsigned char)byte < ' ')
        snprintf(text, sizeof text, "\\u%04x", (unsigned char)byte);
    return append(json, text);
}

hx_status hx_value_append_string(hx_text text, hx_buffer *json)
{
    HX_TRY(append(json, "\""));
    for (size_t i = 0; i < text.size; i++)
        HX_TRY(append_escaped(json, text.bytes[i]));
    return append(json, "\"");
}

/* ---- Literals. They are rewritten a token at a time, and Jansson then judges the result. */

static void drop(hx_text *rest, size_t size)
{
    *rest = hx_text_slice(*rest, HX_MIN(size, rest->size), rest->size);
}

/* `rest` starts after a backslash. */
static hx_status take_escape(hx_text *rest, hx_buffer *json)
{
    char letter = *rest->bytes, text[16];
    size_t digits = letter == 'x' ? 2 : letter == 'U' ? 8 : 0, taken = 0;
    unsigned code = 0;
    for (int digit; taken < digits && taken + 1 < rest->size && isxdigit(digit = (uint8_t)rest->bytes[taken + 1]);
         taken++)
        code = code << 4 | (unsigned)(isdigit(digit) ? digit - '0' : tolower(digit) - 'a' + 10);
    if (taken < digits || !letter || !strchr("xU'\"\\bfnrtu", letter))
        return append_escaped(json, '\\'); /* as Python keeps it */
    drop(rest, 1 + digits);
    if (!digits)
        snprintf(text, sizeof text, letter == '\'' ? "%c" : "\\%c", letter);
    else if (code < 0x10000)
        snprintf(text, sizeof text, "\\u%04x", code);
    else
        snprintf(text, sizeof text, "\\u%04x\\u%04x", (0xd7c0 + (code >> 10)) & 0xffff, 0xdc00 + (code & 0x3ff));
    return append(json, text);
}

static hx_status take_string(hx_text *rest, hx_text quote, bool has_escapes, hx_buffer *json)
{
    drop(rest, quote.size);
    HX_TRY(append(json, "\""));
    while (rest->size && !hx_text_starts(*rest, quote)) {
        char byte = *rest->bytes;
        drop(rest, 1);
        HX_TRY(has_escapes && byte == '\\' && rest->size ? take_escape(rest, json) : append_escaped(json, byte));
    }
    bool is_closed = rest->size;
    drop(rest, quote.size);
    return append(json, is_closed ? "\"" : "");
}

static hx_status take_word(hx_text *rest, hx_value_style style, hx_buffer *json)
{
    size_t size = 1;
    while (size < rest->size && !strchr(",:[]{}()'\"", rest->bytes[size]))
        size++;
    bool is_key = size < rest->size && rest->bytes[size] == ':';
    hx_text word = hx_text_slice(*rest, 0, size);
    drop(rest, size);
    while (isspace((unsigned char)word.bytes[word.size - 1]))
        word.size--;
    if (is_key && style == HX_VALUES_GEMMA)
        return hx_value_append_string(word, json);
    const char *other = hx_text_is(word, "True")    ? "true"
                        : hx_text_is(word, "False") ? "false"
                        : hx_text_is(word, "None")  ? "null"
                                                    : NULL;
    return other ? append(json, other) : hx_buffer_append(json, word.bytes, word.size);
}

static hx_status take_token(hx_text *rest, hx_value_style style, hx_buffer *json)
{
    static const char MARKS[] = ",:[]{}()";
    static const char *const WRITTEN[] = {", ", ": ", "[", "]", "{", "}", "[", "]"};
    char byte = *rest->bytes;
    const char *mark = byte ? strchr(MARKS, byte) : NULL;
    if (style == HX_VALUES_GEMMA && hx_text_starts(*rest, hx_text_from(HX_GEMMA_QUOTE)))
        return take_string(rest, hx_text_from(HX_GEMMA_QUOTE), false, json);
    if (byte == '"' || byte == '\'')
        return take_string(rest, hx_text_slice(*rest, 0, 1), true, json);
    if (!mark && !isspace((unsigned char)byte))
        return take_word(rest, style, json);
    drop(rest, 1);
    while (rest->size && isspace((unsigned char)*rest->bytes))
        drop(rest, 1);
    bool is_trailing_comma = byte == ',' && rest->size && strchr("]})", *rest->bytes);
    return mark && !is_trailing_comma ? append(json, WRITTEN[mark - MARKS]) : HX_OK;
}

/* Appends nothing unless the text is a value of one of the types. */
static hx_status append_if_typed(hx_text text, hx_value_style style, unsigned types, hx_buffer *json, bool *valid_out)
{
    size_t begin = json->size;
    HX_TRY(append(json, ""));
    json_t *value = json_loadb(text.bytes, text.size, HX_MODEL_JSON | JSON_DECODE_ANY, NULL);
    hx_status status = value ? hx_buffer_append(json, text.bytes, text.size) : HX_OK;
    while (!value && text.size && status == HX_OK)
        status = take_token(&text, style, json);
    if (!value)
        value = json_loadb((char *)json->bytes + begin, json->size - begin, HX_MODEL_JSON | JSON_DECODE_ANY, NULL);
    *valid_out = value && (type_of(value) & types);
    json->size = *valid_out ? json->size : begin;
    json_decref(value);
    return status;
}

hx_status hx_value_append_raw(hx_text text, unsigned types, hx_buffer *json)
{
    bool is_other = false;
    if (types & HX_NOT_STRING) /* where no string is allowed, a value of the wrong type is still the nearer reading */
        HX_TRY(append_if_typed(text, HX_VALUES_PYTHON, types & HX_ONLY_STRING ? types & HX_NOT_STRING : HX_NOT_STRING,
                               json, &is_other));
    return is_other ? HX_OK : hx_value_append_string(text, json);
}

hx_status hx_value_append_literal(hx_text text, hx_value_style style, hx_buffer *json, bool *valid_out)
{
    return append_if_typed(text, style, HX_ONLY_STRING | HX_NOT_STRING, json, valid_out);
}
