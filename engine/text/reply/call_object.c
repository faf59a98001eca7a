#include "engine/text/reply/call_object.h"

#include "engine/text/reply/call_values.h"

bool hx_call_object_has_key(hx_text key)
{
    return hx_text_is(key, "name") || hx_text_is(key, "type") || hx_text_is(key, "parameters") ||
           hx_text_is(key, "arguments");
}

/* Takes the next key or value from what is left of a valid object. NULL at the end. */
static json_t *take_value(hx_text *rest, hx_text *text_out)
{
    while (rest->size && strchr(" \t\r\n,:", rest->bytes[0]))
        *rest = hx_text_slice(*rest, 1, rest->size);
    json_error_t report;
    json_t *value =
        json_loadb(rest->bytes, rest->size, HX_MODEL_JSON | JSON_DECODE_ANY | JSON_DISABLE_EOF_CHECK, &report);
    if (value) {
        *text_out = hx_text_slice(*rest, 0, (size_t)report.position);
        *rest = hx_text_slice(*rest, text_out->size, rest->size);
    }
    return value;
}

/* As it is written, since printing it again could change its numbers. */
static hx_text text_of_member(hx_text object, const char *wanted)
{
    hx_text rest = hx_text_slice(object, 1, object.size), found = {0}, text = {0};
    for (json_t *key; (key = take_value(&rest, &text)); json_decref(key)) {
        json_t *value = take_value(&rest, &text);
        if (value && json_is_string(key) && !strcmp(json_string_value(key), wanted))
            found = text;
        json_decref(value);
    }
    return found;
}

/* Empty if they are not an object. Some models write that object inside a string. */
static hx_text arguments_of(hx_text object, const json_t *call, bool needed)
{
    const char *key = hx_json_get(call, "arguments") ? "arguments" : "parameters";
    const json_t *arguments = hx_json_get(call, key);
    if (!arguments)
        return hx_text_from(needed ? "" : "{}");
    if (!json_is_string(arguments))
        return json_is_object(arguments) ? text_of_member(object, key) : hx_text_from("");
    hx_text text = hx_json_string(arguments);
    json_t *inner = json_loadb(text.bytes, text.size, HX_MODEL_JSON, NULL);
    text.size = json_is_object(inner) ? text.size : 0;
    json_decref(inner);
    return text;
}

json_t *hx_call_object_read(hx_text object, bool needs_arguments, hx_reply_event *call_out)
{
    json_t *call = json_loadb(object.bytes, object.size, HX_MODEL_JSON, NULL);
    hx_text name = hx_json_string(hx_json_get(call, hx_json_get(call, "name") ? "name" : "tool_name"));
    hx_text arguments = arguments_of(object, call, needs_arguments);
    if (!name.size || memchr(name.bytes, '\0', name.size) || !arguments.size) {
        json_decref(call);
        return NULL;
    }
    *call_out = (hx_reply_event){
        .kind = HX_REPLY_CALL, .text = arguments, .name = name, .id = hx_json_string(hx_json_get(call, "id"))};
    return call;
}
