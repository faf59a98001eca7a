/* Measures a body before it is parsed, since the parsed tree takes many times its text. */
#include "rpc/http_api/call/call.h"

/* A message of a few tokens may have this many values: its role, its parts, its calls and their fields. */
enum { VALUES_PER_TOKEN = 4, SPARE_VALUES = 1 << 16, MAX_CONTAINERS = 1 << 19 };

typedef struct measure {
    size_t text_bytes, values;
} measure;

/* Moves `*at` from a string's opening quote to its closing one, and gives the least size that it has once parsed. */
static size_t skip_string(hx_text body, size_t *at, size_t *containers)
{
    size_t size = 0;
    for (++*at; *at < body.size && body.bytes[*at] != '"'; ++*at, size++) {
        *containers += body.bytes[*at] == '{' || body.bytes[*at] == '['; /* a call's arguments are parsed too */
        if (body.bytes[*at] == '\\')
            *at += *at + 1 < body.size && body.bytes[*at + 1] == 'u' ? strlen("u0000") : 1;
    }
    return size;
}

static bool makes_the_prompt(hx_text key)
{
    return hx_text_is(key, "prompt") || hx_text_is(key, "messages") || hx_text_is(key, "tools") ||
           hx_text_is(key, "input") || hx_text_is(key, "instructions") || hx_text_is(key, "system");
}

hx_status hx_api_check_body_size(hx_api_call *call, hx_span span, const char *prompt_field)
{
    const hx_served_model *model = call->caller.model;
    hx_text body = {(const char *)span.bytes, span.size}, key = {0};
    measure most = {hx_served_model_max_text_bytes(model),
                    (size_t)model->config->max_positions * VALUES_PER_TOKEN + SPARE_VALUES};
    measure prompt = {0}, others = {0}, *field = &others;
    size_t depth = 0, containers = 0;
    for (size_t at = 0; at < body.size && field->values <= most.values && prompt.text_bytes <= most.text_bytes; at++) {
        char byte = body.bytes[at];
        if (byte == '"') {
            size_t begin = at + 1;
            field->text_bytes += skip_string(body, &at, &containers);
            key = hx_text_slice(body, begin, HX_MIN(at, body.size));
        } else if (byte == '{' || byte == '[') {
            containers++;
            depth++;
        } else if (byte == '}' || byte == ']') {
            depth--;
        } else if (depth == 1 && (byte == ':' || byte == ',')) {
            field = byte == ':' && makes_the_prompt(key) ? &prompt : &others;
        }
        field->values += byte == ',' || byte == '{' || byte == '[';
    }
    if (prompt.values > most.values || prompt.text_bytes > most.text_bytes) {
        hx_api_blame_length(call, prompt_field);
        return hx_served_model_refuse_length(model, 0);
    }
    if (containers > MAX_CONTAINERS)
        return HX_FAIL(HX_INVALID, "the body has more than %d opening braces and brackets; send less", MAX_CONTAINERS);
    if (others.values > most.values)
        return HX_FAIL(HX_INVALID, "the body has more than %zu values beside its prompt; send less", most.values);
    return HX_OK;
}
