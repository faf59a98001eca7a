/* The body of a request to /v1/responses, as a turn. */
#include "rpc/http_api/openai/openai.h"

/* Templates know no namespaces, so the model sees a function in one as NAMESPACE__NAME. */
static json_t *full_name(const json_t *space, json_t *name)
{
    if (!json_string_length(space) || !json_string_length(name))
        return json_incref(name);
    return json_sprintf("%s__%s", json_string_value(space), json_string_value(name));
}

json_t *hx_api_with_function(const hx_api_call *call, json_t *item, json_t *name)
{
    const json_t *tools = hx_json_get(call->body, "tools");
    for (size_t i = 0; i < json_array_size(tools); i++) {
        json_t *space = hx_json_get(json_array_get(tools, i), "name");
        const json_t *members = hx_json_get(json_array_get(tools, i), "tools");
        for (size_t j = 0; j < json_array_size(members); j++) {
            json_t *own = hx_json_get(json_array_get(members, j), "name"), *full = full_name(space, own);
            bool found = json_equal(full, name);
            json_decref(full);
            if (found)
                return hx_api_with(hx_api_with(item, "name", json_incref(own)), "namespace", json_incref(space));
        }
    }
    return hx_api_with(item, "name", json_incref(name));
}

/* ---- Items */

static hx_status add_part(json_t *message, const json_t *part)
{
    if (!json_is_string(hx_json_get(part, "type")))
        return HX_FAIL(HX_INVALID, " must be an object with a type");
    HX_TRY(hx_api_check_word(part, "", ".type", "input_text|output_text|text|refusal"));
    return hx_api_add_text(message, part, hx_api_is(part, "type", "refusal") ? "refusal" : "text");
}

/* `path` is the key, after a dot. */
static hx_status add_content(json_t *message, const json_t *item, const char *path)
{
    const json_t *content = hx_json_get(item, path + 1);
    if (json_is_string(content))
        return hx_api_add_text(message, item, path + 1);
    if (!json_is_array(content))
        return HX_FAIL(HX_INVALID, "%s must be a string or an array of text parts", path);
    for (size_t i = 0; i < json_array_size(content); i++)
        HX_TRY(hx_api_within(add_part(message, json_array_get(content, i)), path, i));
    return HX_OK;
}

static hx_status add_message(hx_api_turn *turn, const json_t *item)
{
    if (!hx_json_get(item, "role"))
        return HX_FAIL(HX_INVALID, " must be an object with a role or a type");
    HX_TRY(hx_api_check_word(item, "", ".role", "user|assistant|system|developer"));
    const char *role = hx_json_text(item, "role", "");
    return add_content(hx_api_add_message(turn, role, !strcmp(role, "assistant")), item, ".content");
}

/* Some clients keep only a summary. Encrypted content is another server's, and is of no use here. */
static hx_status add_reasoning(hx_api_turn *turn, const json_t *item)
{
    const char *path = json_array_size(hx_json_get(item, "content")) ? ".content" : ".summary";
    const json_t *parts = hx_json_get(item, path + 1);
    for (size_t i = 0; i < json_array_size(parts); i++)
        HX_TRY(hx_api_within(hx_api_add_reasoning(turn, json_array_get(parts, i), "text"), path, i));
    return HX_OK;
}

static hx_status add_call(hx_api_turn *turn, const json_t *item)
{
    const json_t *id = hx_json_get(item, "call_id"), *arguments = hx_json_get(item, "arguments");
    if (!json_is_string(id) || !json_string_length(hx_json_get(item, "name")) || !json_is_string(arguments))
        return HX_FAIL(HX_INVALID, " must have a call_id, a name and arguments, as strings");
    json_t *name = full_name(hx_json_get(item, "namespace"), hx_json_get(item, "name"));
    hx_status status = hx_api_add_call(turn, id, name, arguments);
    json_decref(name);
    return status;
}

static hx_status add_item(hx_api_turn *turn, const json_t *item)
{
    HX_TRY(hx_api_check_word(item, "", ".type", "message|reasoning|function_call|function_call_output"));
    if (hx_api_is(item, "type", "reasoning"))
        return add_reasoning(turn, item);
    if (hx_api_is(item, "type", "function_call"))
        return add_call(turn, item);
    if (!hx_api_is(item, "type", "function_call_output"))
        return add_message(turn, item);
    json_t *message;
    HX_TRY(hx_api_add_result(turn, item, "call_id", &message));
    return add_content(message, item, ".output");
}

static hx_status add_items(hx_api_turn *turn, const json_t *items, const char *path)
{
    for (size_t i = 0; i < json_array_size(items); i++)
        HX_TRY(hx_api_within(add_item(turn, json_array_get(items, i)), path, i));
    return HX_OK;
}

static hx_status read_input(const json_t *body, const json_t *earlier, hx_api_turn *turn)
{
    const json_t *input = hx_json_get(body, "input");
    if (input ? !json_is_string(input) && !json_is_array(input) : !earlier)
        return HX_FAIL(HX_INVALID, "input must be a string or an array of items");
    if (json_string_length(hx_json_get(body, "instructions")))
        HX_TRY(hx_api_add_text(hx_api_add_message(turn, "system", false), body, "instructions"));
    HX_TRY(add_items(turn, earlier, "previous_response_id"));
    if (json_is_string(input))
        return hx_api_add_text(hx_api_add_message(turn, "user", false), body, "input");
    return add_items(turn, input, "input");
}

/* ---- Tools. The server runs none itself, so it refuses those of other types. */

static hx_status add_tool(hx_api_turn *turn, const json_t *space, const json_t *tool)
{
    if (!json_is_string(hx_json_get(tool, "type")))
        return HX_FAIL(HX_INVALID, " must be an object with a type");
    HX_TRY(hx_api_check_word(tool, "", ".type", space ? "function" : "function|namespace"));
    json_t *name = full_name(space, hx_json_get(tool, "name"));
    hx_status status = hx_api_add_tool(turn, name, tool, "parameters");
    json_decref(name);
    return status;
}

static hx_status add_namespace(hx_api_turn *turn, const json_t *group)
{
    const json_t *space = hx_json_get(group, "name"), *tools = hx_json_get(group, "tools");
    if (!json_string_length(space) || !json_is_array(tools))
        return HX_FAIL(HX_INVALID, " must have a name and an array of tools");
    for (size_t i = 0; i < json_array_size(tools); i++)
        HX_TRY(hx_api_within(add_tool(turn, space, json_array_get(tools, i)), ".tools", i));
    return HX_OK;
}

static hx_status read_tools(const json_t *tools, hx_api_turn *turn)
{
    for (size_t i = 0; i < json_array_size(tools); i++) {
        const json_t *tool = json_array_get(tools, i);
        HX_TRY(hx_api_within(
            hx_api_is(tool, "type", "namespace") ? add_namespace(turn, tool) : add_tool(turn, NULL, tool), "tools", i));
    }
    return HX_OK;
}

/* ---- The rest */

/* The others ask for more of what no reply here has, such as the results of a search. */
static hx_status check_include(const json_t *include)
{
    for (size_t i = 0; i < json_array_size(include); i++)
        if (hx_text_is(hx_json_string(json_array_get(include, i)), "message.output_text.logprobs"))
            return HX_FAIL(HX_UNSUPPORTED, "include[%zu] is not supported; use /v1/chat/completions for logprobs", i);
    return HX_OK;
}

hx_status hx_api_read_response_request(const hx_api_call *call, const json_t *earlier, hx_api_turn *turn)
{
    const json_t *reasoning = hx_json_get(call->body, "reasoning"), *text = hx_json_get(call->body, "text");
    HX_TRY(hx_api_check_keys(reasoning, "reasoning", "effort|summary|generate_summary|context"));
    HX_TRY(hx_api_check_word(reasoning, "reasoning", "effort", HX_API_EFFORTS));
    HX_TRY(hx_api_check_word(reasoning, "reasoning", "context", "auto"));
    HX_TRY(hx_api_check_keys(text, "text", "format|verbosity"));
    HX_TRY(hx_api_check_word(text, "text", "verbosity", "medium"));
    HX_TRY(check_include(hx_json_get(call->body, "include")));
    turn->reasoning_effort = hx_json_text(reasoning, "effort", NULL);
    HX_TRY(read_input(call->body, earlier, turn));
    HX_TRY(read_tools(hx_json_get(call->body, "tools"), turn));
    return hx_api_read_options(call, hx_json_get(text, "format"), "text.format", turn);
}
