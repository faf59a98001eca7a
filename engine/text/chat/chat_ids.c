#include "engine/text/chat/chat_ids.h"

#include "base/error.h"

#include <stdio.h>

enum { SHORT_ID_BYTES = 9 };
static const char ALPHABET[] = "0123456789ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz";

static json_t *short_id(const char *id, size_t number)
{
    char text[32];
    if (strlen(id) == SHORT_ID_BYTES && strspn(id, ALPHABET) == SHORT_ID_BYTES)
        return json_string(id);
    snprintf(text, sizeof text, "call%05zu", number % 100000);
    return json_string(text);
}

static json_t *named_id(const char *id, const char *name, size_t number)
{
    json_t *start = json_sprintf(HX_ID_PREFIX "%s:", name);
    bool fits = start && hx_text_starts(hx_text_from(id), hx_json_string(start));
    json_decref(start);
    return fits ? json_string(id) : json_sprintf(HX_ID_PREFIX "%s:%zu", name, number);
}

/* `new_ids` maps each old id to that of the last call which had it. */
static hx_status convert_message(json_t *message, hx_id_style style, json_t *new_ids, size_t *call_count)
{
    const json_t *calls = hx_json_get(message, "tool_calls");
    for (size_t i = 0; i < json_array_size(calls); i++, ++*call_count) {
        json_t *call = json_array_get(calls, i);
        const char *id = hx_json_text(call, "id", ""), *name = hx_json_text(hx_json_get(call, "function"), "name", "");
        json_t *made = style == HX_IDS_NINE_CHARACTERS ? short_id(id, *call_count) : named_id(id, name, *call_count);
        HX_TRY(hx_json_put(new_ids, id, made));
        HX_TRY(hx_json_put(call, "id", json_incref(made)));
    }
    bool is_result = !strcmp(hx_json_text(message, "role", ""), "tool");
    json_t *answered = is_result ? hx_json_get(new_ids, hx_json_text(message, "tool_call_id", "")) : NULL;
    return answered ? hx_json_put(message, "tool_call_id", json_incref(answered)) : HX_OK;
}

hx_status hx_chat_ids_convert(json_t *messages, hx_id_style style)
{
    if (style == HX_IDS_ANY)
        return HX_OK;
    json_t *new_ids = json_object();
    hx_status status = new_ids ? HX_OK : HX_OUT_OF_MEMORY();
    for (size_t i = 0, call_count = 0; i < json_array_size(messages) && status == HX_OK; i++)
        status = convert_message(json_array_get(messages, i), style, new_ids, &call_count);
    json_decref(new_ids);
    return status;
}
