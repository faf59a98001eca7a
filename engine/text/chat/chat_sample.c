#include "engine/text/chat/chat_sample.h"

#include "base/arith.h"
#include "engine/text/chat/chat_input.h"
#include "engine/text/chat/chat_tool_list.h"

#define CALL_ID "sample123" /* Mistral's templates demand nine letters or digits */

/* With all the fields that a template may insist on. */
static const char SAMPLE[] =
    "{\"documents\": null, \"tools\": [{\"type\": \"function\", \"function\": {\"name\": \"" HX_SAMPLE_FUNCTION "\","
    "  \"description\": \"Does it.\", \"parameters\": {\"type\": \"object\", \"required\": [\"key\"],"
    "  \"properties\": {\"key\": {\"type\": \"string\", \"description\": \"Says how.\"},"
    "  \"list\": {\"type\": \"array\", \"description\": \"Says what.\", \"items\": {\"type\": \"string\"}}}}}}],"
    " \"messages\": [{\"role\": \"user\", \"content\": \"" HX_SAMPLE_QUESTION "\"},"
    "  {\"role\": \"assistant\", \"content\": \"\", \"tool_calls\": [{\"id\": \"" CALL_ID "\", \"type\": \"function\","
    "   \"function\": {\"name\": \"" HX_SAMPLE_FUNCTION "\", \"arguments\": " HX_SAMPLE_ARGUMENTS "}}]},"
    "  {\"role\": \"tool\", \"content\": \"Done.\", \"name\": \"" HX_SAMPLE_FUNCTION "\", \"tool_call_id\": \"" CALL_ID
    "\"}]}";

/* A template may refuse any sample, which then adds nothing. */
static void render(const hx_jinja *template, const json_t *named, json_t *variables, bool opens_reply, hx_buffer *text)
{
    if (json_object_update(variables, (json_t *)named) == 0 &&
        hx_json_put(variables, "add_generation_prompt", json_boolean(opens_reply)) == HX_OK)
        (void)hx_jinja_render(template, variables, NULL, text);
}

static json_t *first_messages(size_t count)
{
    json_t *variables = json_loads(SAMPLE, 0, NULL);
    while (json_array_remove(hx_json_get(variables, "messages"), count) == 0)
        continue;
    return variables;
}

/* If memory runs out, a sample lacks a part, and at worst tools are refused. */
static void vary(json_t *sample, unsigned variant)
{
    json_t *reply = json_array_get(hx_json_get(sample, "messages"), 1), *calls = hx_json_get(reply, "tool_calls");
    if (variant & HX_SAMPLE_BARE_TOOL)
        json_object_set_new(json_array_get(hx_json_get(sample, "tools"), 0), "function",
                            json_pack("{ss}", "name", HX_SAMPLE_FUNCTION));
    if (variant & HX_SAMPLE_TWO_CALLS) {
        json_array_append_new(calls, json_deep_copy(json_array_get(calls, 0)));
        json_object_set_new(json_array_get(calls, 1), "id", json_string("sample456"));
    }
    if (variant & HX_SAMPLE_WITH_CONTENT)
        json_object_set_new(reply, "content", json_string(HX_SAMPLE_CONTENT));
    if (variant & HX_SAMPLE_WITH_REASONING)
        json_object_set_new(reply, "reasoning_content", json_string("Why."));
}

hx_buffer hx_chat_sample_calls(const hx_chat_sampler *sampler, const hx_chat_traits *traits, unsigned variant)
{
    hx_buffer text = {0};
    json_t *sample = first_messages(variant & HX_SAMPLE_QUESTION_ONLY ? 1 : 3), *variables = json_object();
    vary(sample, variant);
    hx_conversation conversation = {.messages = hx_json_get(sample, "messages"), .tools = hx_json_get(sample, "tools")};
    if (hx_chat_input_add(&conversation, traits, variables) == HX_OK &&
        (!traits->needs_tool_list || hx_chat_tool_list_add(variables, traits->calls, NULL) == HX_OK))
        render(sampler->template, sampler->named, variables, true, &text);
    json_decref(variables);
    json_decref(sample);
    return text;
}

hx_buffer hx_chat_sample_with(const hx_chat_sampler *sampler, const char *name, json_t *value)
{
    hx_buffer text = {0};
    json_t *variables = first_messages(1);
    if (hx_json_put(variables, name, value) == HX_OK && hx_json_put(variables, "tools", json_null()) == HX_OK)
        render(sampler->template, sampler->named, variables, true, &text);
    json_decref(variables);
    return text;
}

/* Takes over `variables`. */
static void render_each_way(const hx_jinja *template, const json_t *named, json_t *variables, hx_buffer *text)
{
    enum { OPENS_REPLY = 1, THINKS = 2, HAS_NO_TOOLS = 4, WAYS = 8 };
    for (unsigned way = 0; way < WAYS; way++)
        if (hx_json_put(variables, "enable_thinking", json_boolean(way & THINKS)) == HX_OK &&
            (!(way & HAS_NO_TOOLS) || hx_json_put(variables, "tools", json_null()) == HX_OK))
            render(template, named, variables, way & OPENS_REPLY, text);
    json_decref(variables);
}

hx_buffer hx_chat_sample_all(const hx_jinja *template, const json_t *named)
{
    static const char *const ROLES[] = {"system", "developer", "user", "assistant", "tool"};
    hx_buffer text = {0};
    render_each_way(template, named, first_messages(1), &text);
    render_each_way(template, named, first_messages(3), &text);
    for (size_t i = 0; i < HX_COUNT(ROLES); i++) {
        for (size_t place = 0; place < 2; place++) { /* before and after the question */
            json_t *variables = first_messages(1);
            json_array_insert_new(hx_json_get(variables, "messages"), place,
                                  json_pack("{ss ss ss ss}", "role", ROLES[i], "content", HX_SAMPLE_VALUE,
                                            "reasoning_content", HX_SAMPLE_VALUE, "thinking", HX_SAMPLE_VALUE));
            render_each_way(template, named, variables, &text);
        }
    }
    return text;
}
