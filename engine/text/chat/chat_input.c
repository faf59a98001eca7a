#include "engine/text/chat/chat_input.h"

#include "base/arith.h"
#include "base/error.h"
#include "engine/text/chat/chat_ids.h"

#include <stdlib.h>

/* Says where in a list the failure was; its text starts with the rest of the path. */
static hx_status within(hx_status status, const char *list, size_t index)
{
    return status == HX_OK || status == HX_NO_MEMORY ? status
                                                     : HX_FAIL(status, "%s[%zu]%s", list, index, hx_last_error());
}

static bool is_given(const json_t *value)
{
    return value && !json_is_null(value);
}

static hx_status append_part(const json_t *part, bool first, hx_buffer *text)
{
    const char *type = hx_json_text(part, "type", NULL);
    if (!type && !json_is_string(part))
        return HX_FAIL(HX_INVALID, " must be an object with a type");
    if (type && strcmp(type, "text") != 0 && strcmp(type, "refusal") != 0)
        return HX_FAIL(HX_UNSUPPORTED, ".type '%.60s' is not supported; send only text", type);
    const json_t *words = type ? hx_json_get(part, type) : part;
    if (!json_is_string(words))
        return HX_FAIL(HX_INVALID, ".%s must be a string", type);
    HX_TRY(hx_buffer_append(text, "\n", !first));
    return hx_buffer_append(text, json_string_value(words), json_string_length(words));
}

static hx_status flatten_content(json_t *message, bool needed)
{
    const json_t *content = hx_json_get(message, "content");
    if (json_is_string(content))
        return HX_OK;
    if (content ? !json_is_array(content) : needed)
        return HX_FAIL(HX_INVALID, ".content must be a string or a list of text parts");
    hx_buffer text = {0};
    hx_status status = hx_buffer_append(&text, "", 0);
    for (size_t i = 0; i < json_array_size(content) && status == HX_OK; i++)
        status = within(append_part(json_array_get(content, i), !i, &text), ".content", i);
    status = status == HX_OK ? hx_json_put(message, "content", json_stringn(text.bytes, text.size)) : status;
    free(text.bytes);
    return status;
}

/* A tool and a call of one have the same outline. */
static hx_status check_function(const json_t *holder)
{
    if (!json_is_object(holder))
        return HX_FAIL(HX_INVALID, " must be an object");
    if (hx_json_get(holder, "type") && strcmp(hx_json_text(holder, "type", ""), "function") != 0)
        return HX_FAIL(HX_UNSUPPORTED, ".type '%.60s' is not supported; use 'function'",
                       hx_json_text(holder, "type", ""));
    if (!*hx_json_text(hx_json_get(holder, "function"), "name", ""))
        return HX_FAIL(HX_INVALID, ".function.name must be a string that is not empty");
    return HX_OK;
}

static hx_status check_tool(const json_t *tool)
{
    HX_TRY(check_function(tool));
    const json_t *parameters = hx_json_get(hx_json_get(tool, "function"), "parameters");
    if (parameters && !json_is_object(parameters))
        return HX_FAIL(HX_INVALID, ".function.parameters must be a JSON schema, which is an object");
    return HX_OK;
}

static hx_status print_arguments(json_t *function)
{
    char *text = json_dumps(hx_json_get(function, "arguments"), JSON_REAL_PRECISION(15));
    hx_status status = hx_json_put(function, "arguments", text ? json_string(text) : NULL);
    free(text);
    return status;
}

/* A template that takes text gets the very text that the model wrote. */
static hx_status convert_arguments(json_t *function, bool as_text)
{
    const json_t *given = hx_json_get(function, "arguments");
    hx_text text = hx_json_string(given);
    if (json_is_object(given))
        return as_text ? print_arguments(function) : HX_OK;
    if (given && !json_is_string(given))
        return HX_FAIL(HX_INVALID, ".function.arguments must be a string that holds JSON");
    json_error_t error;
    json_t *parsed =
        text.size ? json_loadb(text.bytes, text.size, JSON_ALLOW_NUL | JSON_DECODE_ANY, &error) : json_object();
    if (as_text && parsed) {
        json_decref(parsed);
        return text.size ? HX_OK : hx_json_put(function, "arguments", json_string("{}"));
    }
    if (parsed || !text.size)
        return hx_json_put(function, "arguments", parsed);
    if (json_error_code(&error) == json_error_numeric_overflow) /* valid, so the template gets it as it is */
        return HX_OK;
    return HX_FAIL(HX_INVALID, ".function.arguments is not valid JSON at byte %d", error.position);
}

static hx_status convert_calls(json_t *message, const hx_chat_traits *traits)
{
    const json_t *given = hx_json_get(message, "tool_calls");
    if (given && !json_is_array(given))
        return HX_FAIL(HX_INVALID, ".tool_calls must be a list");
    if (!json_array_size(given)) { /* templates ask only whether the key is there */
        json_object_del(message, "tool_calls");
        return HX_OK;
    }
    json_t *calls = json_deep_copy(given);
    HX_TRY(hx_json_put(message, "tool_calls", calls));
    for (size_t i = 0; i < json_array_size(calls); i++) {
        HX_TRY(within(check_function(json_array_get(calls, i)), ".tool_calls", i));
        json_t *function = hx_json_get(json_array_get(calls, i), "function");
        HX_TRY(within(convert_arguments(function, traits->needs_text_arguments), ".tool_calls", i));
    }
    hx_text content = hx_json_string(hx_json_get(message, "content"));
    hx_text reasoning = hx_json_string(hx_json_get(message, "thinking"));
    if (traits->refuses_content_with_reasoning && content.size && reasoning.size) {
        HX_TRY(hx_json_put(
            message, "thinking",
            json_pack("s%+%+%", reasoning.bytes, reasoning.size, "\n\n", (size_t)2, content.bytes, content.size)));
        return hx_json_put(message, "content", json_string(""));
    }
    return traits->needs_null_content && !content.size ? hx_json_put(message, "content", json_null()) : HX_OK;
}

/* Clients and templates differ on its name. */
static hx_status alias_reasoning(json_t *message)
{
    static const char *const NAMES[] = {"reasoning_content", "thinking", "reasoning"};
    for (size_t i = 0; i < HX_COUNT(NAMES); i++) {
        json_t *reasoning = hx_json_get(message, NAMES[i]);
        if (reasoning && !json_is_string(reasoning))
            return HX_FAIL(HX_INVALID, ".%s must be a string", NAMES[i]);
        if (reasoning && !hx_json_get(message, "thinking"))
            HX_TRY(hx_json_put(message, "thinking", json_incref(reasoning)));
        if (reasoning)
            return hx_json_put(message, "reasoning_content", json_incref(reasoning));
    }
    return HX_OK;
}

static hx_status check_fields(const json_t *message)
{
    static const char *const TEXTS[] = {"name", "tool_call_id", "refusal"};
    static const char *const ROLES[] = {"system", "developer", "user", "assistant", "tool"};
    bool known = false;
    if (!json_is_object(message))
        return HX_FAIL(HX_INVALID, " must be an object with a role and content");
    for (size_t i = 0; i < HX_COUNT(ROLES); i++)
        known |= hx_text_is(hx_json_string(hx_json_get(message, "role")), ROLES[i]);
    if (!known)
        return HX_FAIL(HX_INVALID, ".role must be system, developer, user, assistant or tool");
    for (size_t i = 0; i < HX_COUNT(TEXTS); i++) {
        if (hx_json_get(message, TEXTS[i]) && !json_is_string(hx_json_get(message, TEXTS[i])))
            return HX_FAIL(HX_INVALID, ".%s must be a string", TEXTS[i]);
    }
    if (hx_json_get(message, "function_call"))
        return HX_FAIL(HX_UNSUPPORTED, ".function_call is not supported; use tool_calls");
    return hx_json_get(message, "audio") ? HX_FAIL(HX_UNSUPPORTED, ".audio is not supported; send only text") : HX_OK;
}

/* Fields that are null are left out, and those that OpenAI lacks are the template's to read. */
static hx_status convert_message(json_t *given, const hx_chat_traits *traits, json_t *message)
{
    HX_TRY(check_fields(given));
    for (void *item = json_object_iter(given); item; item = json_object_iter_next(given, item)) {
        if (is_given(json_object_iter_value(item)))
            HX_TRY(hx_json_put(message, json_object_iter_key(item), json_incref(json_object_iter_value(item))));
    }
    const char *role = hx_json_text(given, "role", "");
    bool assistant = !strcmp(role, "assistant");
    if (!strcmp(role, "developer") && !traits->knows_developer)
        HX_TRY(hx_json_put(message, "role", json_string("system")));
    if (!assistant && json_array_size(hx_json_get(given, "tool_calls")))
        return HX_FAIL(HX_INVALID, ".tool_calls belongs in a message from the assistant");
    if (!hx_json_get(given, "content") && hx_json_get(given, "refusal"))
        HX_TRY(hx_json_put(message, "content", json_incref(hx_json_get(given, "refusal"))));
    HX_TRY(flatten_content(message, !assistant && strcmp(role, "tool") != 0));
    HX_TRY(alias_reasoning(message));
    if (assistant && traits->needs_reasoning && !hx_json_get(message, "reasoning_content"))
        HX_TRY(hx_json_put(message, "reasoning_content", json_string("")));
    return convert_calls(message, traits);
}

static hx_status add_messages(const json_t *given, const hx_chat_traits *traits, json_t *variables)
{
    if (!json_array_size(given))
        return HX_FAIL(HX_INVALID, "messages must be a list of at least one message");
    json_t *messages = json_array();
    HX_TRY(hx_json_put(variables, "messages", messages));
    for (size_t i = 0; i < json_array_size(given); i++) {
        json_t *message = json_object();
        if (json_array_append_new(messages, message) != 0)
            return HX_OUT_OF_MEMORY();
        HX_TRY(within(convert_message(json_array_get(given, i), traits, message), "messages", i));
    }
    return hx_chat_ids_convert(messages, traits->ids);
}

static hx_status complete_tool(json_t *function)
{
    if (!hx_json_get(function, "description"))
        HX_TRY(hx_json_put(function, "description", json_string("")));
    if (!hx_json_get(function, "parameters"))
        HX_TRY(hx_json_put(function, "parameters", json_pack("{ss s{}}", "type", "object", "properties")));
    return HX_OK;
}

static hx_status add_tools(const json_t *tools, const hx_chat_traits *traits, json_t *variables)
{
    if (is_given(tools) && !json_is_array(tools))
        return HX_FAIL(HX_INVALID, "tools must be a list");
    for (size_t i = 0; i < json_array_size(tools); i++)
        HX_TRY(within(check_tool(json_array_get(tools, i)), "tools", i));
    if (!json_array_size(tools) || !traits->needs_whole_tools)
        return hx_json_put(variables, "tools", json_array_size(tools) ? json_incref((json_t *)tools) : json_null());
    json_t *copies = json_deep_copy(tools);
    HX_TRY(hx_json_put(variables, "tools", copies));
    for (size_t i = 0; i < json_array_size(copies); i++)
        HX_TRY(complete_tool(hx_json_get(json_array_get(copies, i), "function")));
    return HX_OK;
}

static hx_status add_effort(const char *effort, const hx_chat_traits *traits, json_t *variables)
{
    size_t level = 0;
    if (!effort)
        return HX_OK;
    while (level < HX_EFFORT_COUNT && strcmp(effort, HX_EFFORTS[level]) != 0)
        level++;
    if (level == HX_EFFORT_COUNT)
        return HX_FAIL(HX_INVALID, "reasoning_effort must be none, minimal, low, medium, high, xhigh or max");
    if (traits->has_enable_thinking)
        HX_TRY(hx_json_put(variables, "enable_thinking", json_boolean(level)));
    if (traits->has_thinking)
        HX_TRY(hx_json_put(variables, "thinking", json_boolean(level)));
    const char *name = traits->effort_names[level];
    return name ? hx_json_put(variables, "reasoning_effort", json_string(name)) : HX_OK;
}

static hx_status add_kwargs(const json_t *kwargs, json_t *variables)
{
    /* In transformers these are arguments of the rendering, not variables. */
    static const char *const RESERVED[] = {
        "messages", "tools", "add_generation_prompt", "continue_final_message", "chat_template", "tokenize"};
    if (!is_given(kwargs))
        return HX_OK;
    if (!json_is_object(kwargs))
        return HX_FAIL(HX_INVALID, "chat_template_kwargs must be an object");
    for (size_t i = 0; i < HX_COUNT(RESERVED); i++) {
        if (hx_json_get(kwargs, RESERVED[i]))
            return HX_FAIL(HX_UNSUPPORTED, "chat_template_kwargs.%s is not supported; leave it out", RESERVED[i]);
    }
    return json_object_update(variables, (json_t *)kwargs) == 0 ? HX_OK : HX_OUT_OF_MEMORY();
}

static hx_status mark_end(json_t *messages)
{
    json_t *last = json_array_get(messages, json_array_size(messages) - 1);
    if (strcmp(hx_json_text(last, "role", ""), "assistant") != 0 || hx_json_get(last, "tool_calls"))
        return HX_FAIL(HX_INVALID, "messages must end with text from the assistant, for the reply to continue it");
    hx_text content = hx_json_string(hx_json_get(last, "content"));
    return hx_json_put(last, "content", json_pack("s%+", content.bytes, content.size, HX_CONTINUATION_MARK " "));
}

hx_status hx_chat_input_add(const hx_conversation *conversation, const hx_chat_traits *traits, json_t *variables)
{
    HX_TRY(hx_json_put(variables, "documents", json_null()));
    HX_TRY(add_effort(conversation->reasoning_effort, traits, variables));
    HX_TRY(add_kwargs(conversation->template_kwargs, variables));
    HX_TRY(add_messages(conversation->messages, traits, variables));
    HX_TRY(add_tools(conversation->tools, traits, variables));
    if (conversation->continues_last)
        HX_TRY(mark_end(hx_json_get(variables, "messages")));
    return hx_json_put(variables, "add_generation_prompt",
                       json_boolean(!conversation->prefix_only && !conversation->continues_last));
}
