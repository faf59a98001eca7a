#include "engine/text/chat/chat_tool_list.h"

#include "base/error.h"

#include <stdlib.h>

static hx_status append(hx_buffer *text, const char *part)
{
    return hx_buffer_append(text, part, strlen(part));
}

static hx_status write_tools(const json_t *tools, hx_buffer *text)
{
    HX_TRY(append(text, "## Tools\nYou can call these tools."));
    for (size_t i = 0; i < json_array_size(tools); i++) {
        const json_t *function = hx_json_get(json_array_get(tools, i), "function");
        const json_t *parameters = hx_json_get(function, "parameters");
        HX_TRY(append(text, "\n\n### "));
        HX_TRY(append(text, hx_json_text(function, "name", "")));
        HX_TRY(append(text, "\nDescription: "));
        HX_TRY(append(text, hx_json_text(function, "description", "")));
        HX_TRY(append(text, "\n\nParameters: "));
        char *schema = parameters ? json_dumps(parameters, JSON_REAL_PRECISION(15)) : strdup("{}");
        hx_status status = schema ? append(text, schema) : HX_OUT_OF_MEMORY();
        free(schema);
        HX_TRY(status);
    }
    return HX_OK;
}

static hx_status write_pattern(const hx_call_syntax *syntax, hx_buffer *text)
{
    HX_TRY(append(text, "To call a tool, write exactly this, with its name and its arguments as a JSON object:\n"));
    HX_TRY(append(text, syntax->marker));
    HX_TRY(append(text, syntax->opening));
    for (const char *byte = syntax->call; *byte; byte++)
        HX_TRY(!hx_is_slot(*byte) ? hx_buffer_append(text, byte, 1)
                                  : append(text, *byte == HX_SLOT_NAME        ? "TOOL_NAME"
                                                 : *byte == HX_SLOT_ARGUMENTS ? "ARGUMENTS"
                                                                              : "0"));
    return append(text, syntax->closing);
}

static hx_status insert(json_t *messages, size_t place, const hx_buffer *text)
{
    json_t *message = json_pack("{ss ss%}", "role", "system", "content", (const char *)text->bytes, text->size);
    return json_array_insert_new(messages, place, message) == 0 ? HX_OK : HX_OUT_OF_MEMORY();
}

static hx_status add(json_t *variables, const hx_call_syntax *syntax, json_t *own_strings, hx_buffer *text)
{
    json_t *messages = hx_json_get(variables, "messages");
    size_t place = 0;
    while (!strcmp(hx_json_text(json_array_get(messages, place), "role", ""), "system"))
        place++;
    HX_TRY(write_tools(hx_json_get(variables, "tools"), text));
    HX_TRY(insert(messages, place++, text));
    text->size = 0;
    HX_TRY(write_pattern(syntax, text));
    HX_TRY(insert(messages, place, text));
    json_t *pattern = hx_json_get(json_array_get(messages, place), "content");
    return !own_strings || json_array_append(own_strings, pattern) == 0 ? HX_OK : HX_OUT_OF_MEMORY();
}

hx_status hx_chat_tool_list_add(json_t *variables, const hx_call_syntax *syntax, json_t *own_strings)
{
    hx_buffer text = {0};
    hx_status status = add(variables, syntax, own_strings, &text);
    free(text.bytes);
    return status;
}
