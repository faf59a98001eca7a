#include "engine/text/reply/reply_call.h"

#include <ctype.h>

enum { PARSING = JSON_ALLOW_NUL | JSON_DECODE_INT_AS_REAL }; /* an integer may have any length */

/* `object` ends with its first string. */
static bool opens_a_call(hx_text object)
{
    const char *quote = memchr(object.bytes, '"', object.size);
    hx_text key = hx_text_slice(object, (size_t)(quote - object.bytes) + 1, object.size - 1);
    return hx_text_is(key, "name") || hx_text_is(key, "type") || hx_text_is(key, "parameters") ||
           hx_text_is(key, "arguments");
}

hx_call_progress hx_call_scan_byte(hx_call_scan *scan, hx_call_syntax syntax, hx_text object)
{
    unsigned char byte = (unsigned char)object.bytes[object.size - 1];
    if (scan->in_string) {
        scan->in_string = scan->escaped || byte != '"';
        scan->escaped = !scan->escaped && byte == '\\';
        bool ends_first_key = !scan->in_string && !scan->has_key;
        scan->has_key |= ends_first_key;
        bool is_other_json = ends_first_key && syntax == HX_CALLS_BARE && !opens_a_call(object);
        return byte < ' ' || is_other_json ? HX_CALL_BROKEN : HX_CALL_UNFINISHED;
    }
    if (!scan->depth && byte != '{')
        return HX_CALL_BROKEN;
    scan->in_string = byte == '"';
    if (byte == '{' || byte == '[')
        scan->depth++;
    else if (byte == '}' || byte == ']')
        return --scan->depth ? HX_CALL_UNFINISHED : HX_CALL_FINISHED;
    else if (!isalnum(byte) && !isspace(byte) && (!byte || !strchr("\":,.+-", byte)))
        return HX_CALL_BROKEN;
    return HX_CALL_UNFINISHED;
}

/* Takes the next key or value from what is left of a valid object. NULL at the end. */
static json_t *take_value(hx_text *rest, hx_text *text_out)
{
    while (rest->size && strchr(" \t\r\n,:", rest->bytes[0]))
        *rest = hx_text_slice(*rest, 1, rest->size);
    json_error_t report;
    json_t *value = json_loadb(rest->bytes, rest->size, PARSING | JSON_DECODE_ANY | JSON_DISABLE_EOF_CHECK, &report);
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
static hx_text arguments_of(hx_call_syntax syntax, hx_text object, const json_t *call)
{
    const char *key = hx_json_get(call, "arguments") ? "arguments" : "parameters";
    const json_t *arguments = hx_json_get(call, key);
    if (!arguments)
        return hx_text_from(syntax == HX_CALLS_TAGGED ? "{}" : "");
    if (!json_is_string(arguments))
        return json_is_object(arguments) ? text_of_member(object, key) : hx_text_from("");
    hx_text text = hx_json_string(arguments);
    json_t *inner = json_loadb(text.bytes, text.size, PARSING, NULL);
    text.size = json_is_object(inner) ? text.size : 0;
    json_decref(inner);
    return text;
}

json_t *hx_call_read(hx_call_syntax syntax, hx_text object, hx_reply_event *call_out)
{
    json_t *call = json_loadb(object.bytes, object.size, PARSING, NULL);
    hx_text name = hx_json_string(hx_json_get(call, "name")), arguments = arguments_of(syntax, object, call);
    if (!name.size || memchr(name.bytes, '\0', name.size) || !arguments.size) {
        json_decref(call);
        return NULL;
    }
    *call_out = (hx_reply_event){.kind = HX_REPLY_CALL, .text = arguments, .name = name};
    return call;
}
