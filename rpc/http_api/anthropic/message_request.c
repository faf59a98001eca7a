/* The body of a request to /v1/messages, as a turn. */
#include "rpc/http_api/anthropic/anthropic.h"

enum { MINUTE_MS = 60 * 1000, LOW_EFFORT_TOKENS = 4096, MEDIUM_EFFORT_TOKENS = 16384 };

/* Claude Code opens its system prompt with a block that is meant for billing, and that differs in every request. */
#define BILLING_LABEL "x-anthropic-billing-header:"

/* Any breakpoint pins the whole prompt, which has every prefix, for the longest time that one asks for. */
static hx_status read_cache_control(hx_api_turn *turn, const json_t *holder, const char *path)
{
    const json_t *control = hx_json_get(holder, "cache_control");
    if (!control)
        return HX_OK;
    HX_TRY(hx_api_check_keys(control, path, "type|ttl|scope"));
    HX_TRY(hx_api_check_word(control, path, "type", "ephemeral"));
    HX_TRY(hx_api_check_word(control, path, "ttl", "5m|1h"));
    int64_t minutes = hx_api_is(control, "ttl", "1h") ? 60 : 5;
    turn->generation.pin_ms = HX_MAX(turn->generation.pin_ms, minutes * MINUTE_MS);
    return HX_OK;
}

static hx_status check_block(hx_api_turn *turn, const json_t *block, const char *types)
{
    if (!json_is_string(hx_json_get(block, "type")))
        return HX_FAIL(HX_INVALID, " must be an object with a type");
    HX_TRY(hx_api_check_word(block, "", ".type", types));
    return read_cache_control(turn, block, ".cache_control");
}

static hx_status add_text_block(hx_api_turn *turn, json_t *message, const json_t *block)
{
    HX_TRY(check_block(turn, block, "text"));
    return hx_api_add_text(message, block, "text");
}

static hx_status add_tool_result(hx_api_turn *turn, const json_t *block)
{
    json_t *message;
    const json_t *content = hx_json_get(block, "content");
    HX_TRY(hx_api_add_result(turn, block, "tool_use_id", &message));
    /* Templates have no such flag. */
    if (hx_json_flag(block, "is_error", false))
        HX_TRY(hx_json_put(message, "content", json_pack("[{ss ss}]", "type", "text", "text", "Error:")));
    if (content && !json_is_array(content))
        return hx_api_add_text(message, block, "content");
    for (size_t i = 0; i < json_array_size(content); i++)
        HX_TRY(hx_api_within(add_text_block(turn, message, json_array_get(content, i)), ".content", i));
    return HX_OK;
}

static hx_status add_tool_use(hx_api_turn *turn, const json_t *block)
{
    const json_t *id = hx_json_get(block, "id"), *name = hx_json_get(block, "name");
    if (!json_is_string(id) || !json_string_length(name) || !json_is_object(hx_json_get(block, "input")))
        return HX_FAIL(HX_INVALID, " must have an id, a name, and an input that is an object");
    return hx_api_add_call(turn, id, name, hx_json_get(block, "input"));
}

static hx_status add_block(hx_api_turn *turn, const char *role, const json_t *block)
{
    HX_TRY(check_block(turn, block,
                       !strcmp(role, "assistant") ? "text|tool_use|thinking|redacted_thinking"
                       : !strcmp(role, "user")    ? "text|tool_result"
                                                  : "text"));
    if (hx_api_is(block, "type", "tool_result"))
        return add_tool_result(turn, block);
    if (hx_api_is(block, "type", "tool_use"))
        return add_tool_use(turn, block);
    if (hx_api_is(block, "type", "thinking"))
        return hx_api_add_reasoning(turn, block, "thinking");
    if (hx_api_is(block, "type", "redacted_thinking")) /* only the model that wrote it can read it */
        return HX_OK;
    hx_text text = hx_json_string(hx_json_get(block, "text"));
    if (!strcmp(role, "system") && hx_text_starts(text, hx_text_from(BILLING_LABEL)) &&
        !memchr(text.bytes, '\n', text.size - 1))
        return HX_OK;
    return hx_api_add_text(hx_api_add_message(turn, role, true), block, "text");
}

/* `path` is the key as an error spells it. */
static hx_status add_content(hx_api_turn *turn, const char *role, const json_t *holder, const char *path)
{
    const char *key = path + (*path == '.');
    const json_t *content = hx_json_get(holder, key);
    if (json_is_string(content))
        return hx_api_add_text(hx_api_add_message(turn, role, true), holder, key);
    if (!json_is_array(content))
        return HX_FAIL(HX_INVALID, "%s must be a string or an array of blocks", path);
    for (size_t i = 0; i < json_array_size(content); i++)
        HX_TRY(hx_api_within(add_block(turn, role, json_array_get(content, i)), path, i));
    return HX_OK;
}

/* A system message among the others stays in its place, since moving it to the start would change the prefix. */
static hx_status add_message(hx_api_turn *turn, const json_t *message)
{
    if (!hx_json_get(message, "role"))
        return HX_FAIL(HX_INVALID, " must be an object with a role and content");
    HX_TRY(hx_api_check_word(message, "", ".role", "user|assistant|system"));
    return add_content(turn, hx_json_text(message, "role", ""), message, ".content");
}

static hx_status read_messages(const json_t *body, hx_api_turn *turn)
{
    const json_t *messages = hx_json_get(body, "messages"), *system = hx_json_get(body, "system");
    if (!json_array_size(messages))
        return HX_FAIL(HX_INVALID, "messages must be an array of at least one message");
    if (system && !hx_api_is(body, "system", ""))
        HX_TRY(add_content(turn, "system", body, "system"));
    for (size_t i = 0; i < json_array_size(messages); i++)
        HX_TRY(hx_api_within(add_message(turn, json_array_get(messages, i)), "messages", i));
    const json_t *last = json_array_get(turn->messages, json_array_size(turn->messages) - 1);
    turn->continues_last = hx_api_is(last, "role", "assistant") && !json_array_size(hx_json_get(last, "tool_calls"));
    return HX_OK;
}

static hx_status add_tool(hx_api_turn *turn, const json_t *tool)
{
    if (!json_is_object(tool))
        return HX_FAIL(HX_INVALID, " must be an object");
    HX_TRY(hx_api_check_word(tool, "", ".type", "custom"));
    HX_TRY(read_cache_control(turn, tool, ".cache_control"));
    return hx_api_add_tool(turn, hx_json_get(tool, "name"), tool, "input_schema");
}

static hx_status read_tools(const json_t *body, hx_api_turn *turn)
{
    const json_t *tools = hx_json_get(body, "tools"), *choice = hx_json_get(body, "tool_choice");
    for (size_t i = 0; i < json_array_size(tools); i++)
        HX_TRY(hx_api_within(add_tool(turn, json_array_get(tools, i)), "tools", i));
    HX_TRY(hx_api_check_keys(choice, "tool_choice", "type|name|disable_parallel_tool_use"));
    HX_TRY(hx_api_check_word(choice, "tool_choice", "type", "auto|none|any|tool"));
    if (hx_api_is(choice, "type", "tool") && !(turn->tool_name = hx_json_text(choice, "name", NULL)))
        return HX_FAIL(HX_INVALID, "tool_choice.name must be the name of a tool");
    turn->tool_choice = turn->tool_name || hx_api_is(choice, "type", "any") ? HX_API_TOOLS_REQUIRED
                        : hx_api_is(choice, "type", "none")                 ? HX_API_TOOLS_NONE
                                                                            : HX_API_TOOLS_AUTO;
    turn->generation.single_call = hx_json_flag(choice, "disable_parallel_tool_use", false);
    return HX_OK;
}

static hx_status read_thinking(const json_t *body, hx_api_turn *turn)
{
    const json_t *thinking = hx_json_get(body, "thinking"), *config = hx_json_get(body, "output_config");
    const json_t *budget = hx_json_get(thinking, "budget_tokens");
    uint64_t tokens = LOW_EFFORT_TOKENS;
    HX_TRY(hx_api_check_keys(thinking, "thinking", "type|budget_tokens|display"));
    HX_TRY(hx_api_check_word(thinking, "thinking", "type", "enabled|adaptive|disabled"));
    HX_TRY(hx_api_check_word(thinking, "thinking", "display", "summarized|omitted"));
    HX_TRY(hx_api_check_word(config, "output_config", "effort", "low|medium|high|xhigh|max"));
    if (budget && !hx_json_unsigned(budget, INT64_MAX, &tokens))
        return HX_FAIL(HX_INVALID, "thinking.budget_tokens must be an integer, at least 0");
    const char *by_budget = tokens < LOW_EFFORT_TOKENS ? "low" : tokens < MEDIUM_EFFORT_TOKENS ? "medium" : "high";
    turn->reasoning_effort =
        hx_api_is(thinking, "type", "disabled") ? "none" : hx_json_text(config, "effort", thinking ? by_budget : NULL);
    return HX_OK;
}

static hx_status read_format(const json_t *body, hx_api_turn *turn)
{
    const json_t *config = hx_json_get(body, "output_config"), *format = hx_json_get(config, "format");
    HX_TRY(hx_api_check_keys(config, "output_config", "effort|format"));
    const char *path = format ? "output_config.format" : "output_format";
    format = format ? format : hx_json_get(body, "output_format");
    if (!format)
        return HX_OK;
    HX_TRY(hx_api_check_keys(format, path, "type|schema"));
    HX_TRY(hx_api_check_word(format, path, "type", "json_schema"));
    turn->wants_json = true;
    turn->schema_path = hx_json_get(config, "format") ? "output_config.format.schema" : "output_format.schema";
    turn->schema = hx_json_get(format, "schema");
    return json_is_object(turn->schema) ? HX_OK : HX_FAIL(HX_INVALID, "%s must be an object", turn->schema_path);
}

hx_status hx_api_read_message_request(hx_api_call *call, hx_api_turn *turn)
{
    HX_TRY(hx_api_turn_open(call, HX_API_MESSAGE, turn));
    HX_TRY(read_cache_control(turn, call->body, "cache_control"));
    HX_TRY(read_messages(call->body, turn));
    HX_TRY(read_tools(call->body, turn));
    HX_TRY(read_format(call->body, turn));
    return read_thinking(call->body, turn);
}
