/* The fields that Chat Completions and Responses share: the choice of tools, the reply's format, and cache retention.
 * Where the first nests an object under the name of its type, the second has the same keys without it. */
#include "rpc/http_api/openai/openai.h"

enum { MINUTE_MS = 60 * 1000, HOUR_MS = 60 * MINUTE_MS };

static const json_t *details_of(const json_t *typed)
{
    const json_t *nested = hx_json_get(typed, hx_json_text(typed, "type", ""));
    return nested ? nested : typed;
}

static hx_api_tool_choice choice_named(const char *word)
{
    return !strcmp(word, "required") ? HX_API_TOOLS_REQUIRED
           : !strcmp(word, "none")   ? HX_API_TOOLS_NONE
                                     : HX_API_TOOLS_AUTO;
}

/* The model is shown only those that it may call. */
static hx_status keep_allowed(const json_t *allowed, hx_api_turn *turn)
{
    if (!json_is_array(allowed))
        return HX_FAIL(HX_INVALID, "tool_choice must list the tools that it allows");
    json_t *names = json_object(), *kept = json_array();
    bool whole = names && kept;
    for (size_t i = 0; whole && i < json_array_size(allowed); i++)
        whole =
            json_object_set(names, hx_json_text(details_of(json_array_get(allowed, i)), "name", ""), json_true()) == 0;
    for (size_t i = 0; whole && i < json_array_size(turn->tools); i++) {
        json_t *tool = json_array_get(turn->tools, i);
        if (hx_json_get(names, hx_json_text(hx_json_get(tool, "function"), "name", "")))
            whole = json_array_append(kept, tool) == 0;
    }
    json_decref(names);
    json_decref(turn->tools);
    turn->tools = kept;
    return whole ? HX_OK : HX_OUT_OF_MEMORY();
}

static hx_status read_tool_choice(const json_t *body, hx_api_turn *turn)
{
    const json_t *choice = hx_json_get(body, "tool_choice"), *details = details_of(choice);
    turn->generation.single_call = !hx_json_flag(body, "parallel_tool_calls", true);
    if (!json_is_object(choice)) {
        turn->tool_choice = choice_named(hx_json_text(body, "tool_choice", ""));
        return hx_api_check_word(body, "", "tool_choice", "auto|none|required");
    }
    HX_TRY(hx_api_check_word(choice, "tool_choice", "type", "function|allowed_tools"));
    if (hx_api_is(choice, "type", "allowed_tools")) {
        HX_TRY(hx_api_check_word(details, "tool_choice", "mode", "auto|required"));
        turn->tool_choice = choice_named(hx_json_text(details, "mode", ""));
        return keep_allowed(hx_json_get(details, "tools"), turn);
    }
    turn->tool_choice = HX_API_TOOLS_REQUIRED;
    turn->tool_name = hx_json_text(details, "name", NULL);
    return turn->tool_name ? HX_OK : HX_FAIL(HX_INVALID, "tool_choice must name a function");
}

static hx_status read_format(const json_t *format, const char *path, hx_api_turn *turn)
{
    if (format && !hx_json_get(format, "type"))
        return HX_FAIL(HX_INVALID, "%s must be an object with a type", path);
    HX_TRY(hx_api_check_word(format, path, "type", "text|json_object|json_schema"));
    turn->wants_json = format && !hx_api_is(format, "type", "text");
    turn->schema_path = turn->kind == HX_API_RESPONSE  ? "text.format.schema"
                        : details_of(format) == format ? "response_format.schema"
                                                       : "response_format.json_schema.schema";
    turn->schema = turn->wants_json ? hx_json_get(details_of(format), "schema") : NULL;
    if ((turn->schema || hx_api_is(format, "type", "json_schema")) && !json_is_object(turn->schema))
        return HX_FAIL(HX_INVALID, "%s must have a schema, which is an object", path);
    return HX_OK;
}

static hx_status read_retention(const json_t *body, hx_api_turn *turn)
{
    const json_t *options = hx_json_get(body, "prompt_cache_options");
    HX_TRY(hx_api_check_word(body, "", "prompt_cache_retention", "in_memory|in-memory|24h"));
    HX_TRY(hx_api_check_keys(options, "prompt_cache_options", "mode|ttl"));
    HX_TRY(hx_api_check_word(options, "prompt_cache_options", "ttl", "30m|12h"));
    turn->generation.pin_ms = hx_api_is(body, "prompt_cache_retention", "24h") ? 24 * HOUR_MS
                              : hx_api_is(options, "ttl", "12h")               ? 12 * HOUR_MS
                              : hx_api_is(options, "ttl", "30m")               ? 30 * MINUTE_MS
                              : hx_json_get(body, "prompt_cache_retention")    ? 5 * MINUTE_MS
                                                                               : 0;
    return HX_OK;
}

hx_status hx_api_read_options(const hx_api_call *call, const json_t *format, const char *path, hx_api_turn *turn)
{
    HX_TRY(read_tool_choice(call->body, turn));
    HX_TRY(read_format(format, path, turn));
    return read_retention(call->body, turn);
}
