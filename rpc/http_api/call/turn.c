#include "rpc/http_api/call/turn.h"

#include <inttypes.h>
#include <stdlib.h>

hx_status hx_api_turn_open(hx_api_call *call, hx_api_body kind, hx_api_turn *turn)
{
    turn->kind = kind;
    HX_TRY(hx_api_read_body(call, kind));
    HX_TRY(hx_served_model_check_text(call->caller.model));
    return hx_api_read_generation(call, kind, &turn->generation);
}

static hx_status check_tool_choice(const hx_api_turn *turn)
{
    if (turn->tool_choice != HX_API_TOOLS_REQUIRED)
        return HX_OK;
    for (size_t i = 0; i < json_array_size(turn->tools); i++)
        if (!turn->tool_name ||
            hx_api_is(hx_json_get(json_array_get(turn->tools, i), "function"), "name", turn->tool_name))
            return HX_OK;
    if (turn->tool_name)
        return HX_FAIL(HX_INVALID, "tool_choice names '%.200s', which is not among the tools", turn->tool_name);
    return HX_FAIL(HX_INVALID, "tool_choice demands a call, but there are no tools; give some");
}

/* Reasoning is gathered as a list of strings, and a template wants one. */
static hx_status join_reasoning(json_t *message)
{
    const json_t *parts = hx_json_get(message, "reasoning_content");
    hx_buffer text = {0};
    hx_status status = HX_OK;
    for (size_t i = 0; i < json_array_size(parts) && status == HX_OK; i++) {
        hx_text part = hx_json_string(json_array_get(parts, i));
        status = hx_buffer_append(&text, "\n", i > 0);
        status = status == HX_OK ? hx_buffer_append(&text, part.bytes, part.size) : status;
    }
    if (status == HX_OK && text.size)
        status = hx_json_put(message, "reasoning_content", json_stringn(text.bytes, text.size));
    free(text.bytes);
    return status;
}

static bool demands_format(const hx_api_turn *turn)
{
    return turn->wants_json || turn->tool_choice == HX_API_TOOLS_REQUIRED;
}

/* The constraint names a tool's fields as Chat Completions has them. */
static hx_status rename_tool_field(const hx_api_turn *turn, hx_status status)
{
    static const char FUNCTION[] = "].function", PARAMETERS[] = ".parameters";
    const char *error = hx_last_error(), *bracket = strchr(error, ']');
    if (turn->kind == HX_API_CHAT || strncmp(error, "tools[", strlen("tools[")) != 0 || !bracket ||
        strncmp(bracket, FUNCTION, strlen(FUNCTION)) != 0)
        return status;
    const char *rest = bracket + strlen(FUNCTION);
    bool renames = turn->kind == HX_API_MESSAGE && !strncmp(rest, PARAMETERS, strlen(PARAMETERS));
    return HX_FAIL(status, "%.*s]%s%s", (int)(bracket - error), error, renames ? ".input_schema" : "",
                   rest + (renames ? strlen(PARAMETERS) : 0));
}

static hx_status constrain(const hx_api_call *call, hx_api_turn *turn)
{
    if (turn->continues_last && demands_format(turn))
        return HX_FAIL(HX_UNSUPPORTED, "messages cannot end with the assistant's where a format or a call is demanded");
    hx_constraint_spec spec = {.format = turn->prompt.format,
                               .json_object = turn->wants_json,
                               .schema = turn->schema,
                               .schema_path = turn->schema_path,
                               .tools = turn->tools,
                               .requires_call = turn->tool_choice == HX_API_TOOLS_REQUIRED,
                               .tool_name = turn->tool_name,
                               .single_call = turn->generation.single_call};
    hx_status status = hx_constraint_open(call->caller.model->token_index, &spec, &turn->constraint);
    turn->generation.constraint = turn->constraint;
    turn->generation.only_calls = spec.requires_call;
    return status == HX_OK ? HX_OK : rename_tool_field(turn, status);
}

hx_status hx_api_turn_prepare(hx_api_call *call, hx_api_turn *turn)
{
    bool is_plain = turn->kind == HX_API_COMPLETION;
    if (!is_plain && !json_array_size(turn->messages))
        return HX_FAIL(HX_INVALID, "%s must be an array of at least one message", hx_api_prompt_field(turn->kind));
    HX_TRY(check_tool_choice(turn));
    for (size_t i = 0; turn->kind != HX_API_CHAT && i < json_array_size(turn->messages); i++)
        HX_TRY(join_reasoning(json_array_get(turn->messages, i)));
    /* A model that is shown no tools calls none. */
    bool hides_tools = turn->tool_choice == HX_API_TOOLS_NONE && json_is_array(turn->tools);
    hx_conversation conversation = {.messages = turn->messages,
                                    .tools = hides_tools ? NULL : turn->tools,
                                    .template_kwargs = hx_json_get(call->body, "chat_template_kwargs"),
                                    .reasoning_effort = turn->reasoning_effort,
                                    .continues_last = turn->continues_last};
    HX_TRY(hx_api_make_prompt(call, is_plain ? NULL : &conversation, &turn->prompt));
    return constrain(call, turn);
}

bool hx_api_turn_was_cut(const hx_api_turn *turn, const hx_ending *ending)
{
    return ending->outcome.finish == HX_FINISH_LENGTH || (ending->stop_string && demands_format(turn));
}

void hx_api_turn_close(hx_api_call *call, hx_api_turn *turn)
{
    if (turn->prompt.is_too_long)
        hx_api_blame_length(call, hx_api_prompt_field(turn->kind));
    hx_constraint_close(turn->constraint);
    free(turn->prompt.tokens.bytes);
    json_decref(turn->messages);
    json_decref(turn->tools);
}

/* ---- Conversations */

/* Takes over the item. Makes the list if there is none. */
static hx_status append(json_t **list, json_t *item)
{
    *list = *list ? *list : json_array();
    return json_array_append_new(*list, item) == 0 ? HX_OK : HX_OUT_OF_MEMORY();
}

static hx_status check_string(const json_t *holder, const char *key)
{
    return json_is_string(hx_json_get(holder, key)) ? HX_OK : HX_FAIL(HX_INVALID, ".%s must be a string", key);
}

static bool is_system(const char *role)
{
    return !strcmp(role, "system") || !strcmp(role, "developer");
}

static json_t *last_message(const hx_api_turn *turn)
{
    return json_array_get(turn->messages, json_array_size(turn->messages) - 1);
}

json_t *hx_api_add_message(hx_api_turn *turn, const char *role, bool joins)
{
    json_t *last = last_message(turn);
    if (joins && hx_api_is(last, "role", role))
        return last;
    if (json_array_size(turn->messages) == 1 && is_system(role) && is_system(hx_json_text(last, "role", "")))
        return last;
    json_t *message = json_pack("{ss s[] s[]}", "role", role, "content", "tool_calls");
    return append(&turn->messages, message) == HX_OK ? message : NULL;
}

hx_status hx_api_add_text(json_t *message, const json_t *holder, const char *key)
{
    HX_TRY(check_string(holder, key));
    json_t *part = json_pack("{ss sO}", "type", "text", "text", hx_json_get(holder, key));
    return json_array_append_new(hx_json_get(message, "content"), part) == 0 ? HX_OK : HX_OUT_OF_MEMORY();
}

hx_status hx_api_add_reasoning(hx_api_turn *turn, const json_t *holder, const char *key)
{
    HX_TRY(check_string(holder, key));
    hx_text text = hx_json_string(hx_json_get(holder, key));
    if (!text.size)
        return HX_OK;
    /* Results must follow their calls, so reasoning between two calls stays in the message of both. */
    const json_t *last = last_message(turn);
    bool joins = json_array_size(hx_json_get(last, "tool_calls")) || !json_array_size(hx_json_get(last, "content"));
    json_t *message = hx_api_add_message(turn, "assistant", joins);
    json_t *parts = hx_json_get(message, "reasoning_content");
    if (!parts)
        HX_TRY(hx_json_put(message, "reasoning_content", parts = json_array()));
    return json_array_append(parts, hx_json_get(holder, key)) == 0 ? HX_OK : HX_OUT_OF_MEMORY();
}

hx_status hx_api_add_call(hx_api_turn *turn, const json_t *id, const json_t *name, const json_t *arguments)
{
    json_t *calls = hx_json_get(hx_api_add_message(turn, "assistant", true), "tool_calls");
    json_t *call =
        json_pack("{sO ss s{sO sO}}", "id", id, "type", "function", "function", "name", name, "arguments", arguments);
    return json_array_append_new(calls, call) == 0 ? HX_OK : HX_OUT_OF_MEMORY();
}

hx_status hx_api_add_result(hx_api_turn *turn, const json_t *holder, const char *key, json_t **message_out)
{
    HX_TRY(check_string(holder, key));
    *message_out = hx_api_add_message(turn, "tool", false);
    return hx_json_put(*message_out, "tool_call_id", json_incref(hx_json_get(holder, key)));
}

hx_status hx_api_add_tool(hx_api_turn *turn, const json_t *name, const json_t *tool, const char *schema_key)
{
    const json_t *schema = hx_json_get(tool, schema_key), *strict = hx_json_get(tool, "strict");
    if (!json_string_length(name))
        return HX_FAIL(HX_INVALID, ".name must be a string that is not empty");
    if (schema && !json_is_object(schema))
        return HX_FAIL(HX_INVALID, ".%s must be a JSON schema, which is an object", schema_key);
    if (strict && !json_is_boolean(strict))
        return HX_FAIL(HX_INVALID, ".strict must be true or false");
    HX_TRY(hx_json_get(tool, "description") ? check_string(tool, "description") : HX_OK);
    return append(&turn->tools, json_pack("{ss s{sO sO* sO* sO* sO*}}", "type", "function", "function", "name", name,
                                          "description", hx_json_get(tool, "description"), "parameters", schema,
                                          "strict", json_is_true(strict) ? strict : NULL, "input_examples",
                                          hx_json_get(tool, "input_examples")));
}

json_t *hx_api_call_id(const hx_reply_event *event, const char *prefix)
{
    return event->id.size ? json_stringn(event->id.bytes, event->id.size)
                          : json_sprintf("%s_%016" PRIx64, prefix, hx_inference_random());
}
