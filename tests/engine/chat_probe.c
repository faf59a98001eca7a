/* Gives the Python tests the template interpreter, chat prompts and the reply decoder.
 * Usage: chat_probe render | chat MODEL [TEMPLATE] | reply MODEL. Reads a JSON list of cases, and prints a list of
 * results. */
#include "base/error.h"
#include "engine/hub/hub.h"
#include "engine/text/chat/chat.h"
#include "engine/text/jinja/jinja.h"

#include <stdio.h>
#include <stdlib.h>

enum { MAX_STOPS = 8 };

typedef struct model {
    hx_tokenizer *tokenizer;
    hx_chat *chat;
} model;

static json_t *string_of(hx_text text)
{
    return json_stringn(text.size ? text.bytes : "", text.size);
}

static size_t number_in(const json_t *object, const char *key)
{
    return (size_t)json_integer_value(hx_json_get(object, key));
}

static hx_status render(const json_t *input, json_t *result)
{
    const json_t *given = hx_json_get(input, "limits");
    hx_jinja_limits limits = {number_in(given, "steps"), number_in(given, "memory"), number_in(given, "output")};
    hx_jinja *template = NULL;
    hx_buffer text = {0};
    HX_TRY(hx_jinja_compile(hx_json_string(hx_json_get(input, "template")), &template));
    hx_status status = hx_jinja_render(template, hx_json_get(input, "variables"), given ? &limits : NULL, &text);
    if (status == HX_OK)
        status = hx_json_put(result, "text", string_of(hx_text_of(&text)));
    free(text.bytes);
    hx_jinja_free(template);
    return status;
}

static hx_status chat(const model *loaded, const json_t *input, json_t *result)
{
    hx_conversation conversation = {.messages = json_object_get(input, "messages"),
                                    .tools = json_object_get(input, "tools"),
                                    .template_kwargs = json_object_get(input, "kwargs"),
                                    .prefix_only = hx_json_flag(input, "prefix_only", false),
                                    .reasoning_effort = hx_json_text(input, "effort", NULL),
                                    .continues_last = hx_json_flag(input, "continues", false)};
    hx_chat_prompt prompt;
    HX_TRY(hx_chat_encode(loaded->chat, &conversation, &prompt));
    json_t *tokens = json_array();
    for (size_t i = 0; i < prompt.token_count; i++)
        json_array_append_new(tokens, json_integer(prompt.tokens[i]));
    free(prompt.tokens);
    HX_TRY(hx_json_put(result, "tokens", tokens));
    const hx_reply_format *format = &prompt.format;
    return hx_json_put(result, "format",
                       json_pack("{ss? si ss? si sb}", "calls", format->calls ? format->calls->name : NULL, "thinking",
                                 format->thinking, "reasoning", format->reasoning ? format->reasoning->name : NULL,
                                 "newlines", format->newlines_before_calls, "switch", format->expects_reasoning));
}

typedef struct recording {
    json_t *events;
    size_t tokens_taken;
} recording;

/* Jansson refuses a text that is not UTF-8. */
static hx_status record(void *context, const hx_reply_event *event)
{
    recording *tape = context;
    json_t *row = json_pack("[Iiooio]", (json_int_t)tape->tokens_taken, event->kind, string_of(event->text),
                            string_of(event->name), (int)event->call_index, string_of(event->id));
    return json_array_append_new(tape->events, row) == 0 ? HX_OK : HX_FAIL(HX_CORRUPT, "a character was split");
}

static hx_status reply(const model *loaded, const json_t *input, json_t *result)
{
    const json_t *tokens = hx_json_get(input, "tokens");
    hx_text stops[MAX_STOPS];
    for (size_t i = 0; i < MAX_STOPS; i++)
        stops[i] = hx_json_string(json_array_get(hx_json_get(input, "stops"), i));
    recording tape = {.events = json_array()};
    HX_TRY(hx_json_put(result, "events", tape.events));
    hx_reply_format format = {.calls = hx_call_syntax_named(hx_json_text(input, "calls", "")),
                              .reasoning = hx_reasoning_syntax_named(hx_json_text(input, "reasoning", "")),
                              .tools = hx_json_get(input, "tools"),
                              .newlines_before_calls =
                                  hx_json_get(input, "newlines") ? (unsigned)number_in(input, "newlines") : 1,
                              .starts_text = hx_json_flag(input, "starts_text", false),
                              .is_constrained = hx_json_flag(input, "constrained", false),
                              .thinking = (hx_thinking)number_in(input, "thinking"),
                              .expects_reasoning = hx_json_flag(input, "switch", false)};
    hx_reply *decoder = NULL;
    HX_TRY(hx_reply_open(&(hx_reply_options){loaded->tokenizer, format, stops, MAX_STOPS, record, &tape, false},
                         &decoder));
    hx_status status = HX_OK;
    bool stopped = false;
    while (status == HX_OK && !stopped && tape.tokens_taken < json_array_size(tokens))
        status =
            hx_reply_add(decoder, (uint32_t)json_integer_value(json_array_get(tokens, tape.tokens_taken++)), &stopped);
    json_object_set_new(result, "stopped_at", stopped ? json_integer((json_int_t)tape.tokens_taken) : json_null());
    tape.tokens_taken++;
    status = status == HX_OK ? hx_reply_end(decoder, stopped || hx_json_flag(input, "cut", false)) : status;
    json_object_set_new(result, "met_stop", json_boolean(hx_reply_met_stop(decoder)));
    json_object_set_new(result, "stop_string", string_of(hx_reply_stop_string(decoder)));
    hx_reply_close(decoder);
    return status;
}

static hx_status load(const char *name, const char *template_file, model *loaded)
{
    hx_path model_dir;
    HX_TRY(hx_hub_resolve(name, HX_TOKENIZER_FILES, &model_dir));
    HX_TRY(hx_tokenizer_open(model_dir.text, &loaded->tokenizer));
    return hx_chat_open(name, template_file, loaded->tokenizer, &loaded->chat);
}

static void run(const char *action, const model *loaded)
{
    json_t *cases = json_loadf(stdin, JSON_ALLOW_NUL, NULL), *results = json_array();
    for (size_t i = 0; i < json_array_size(cases); i++) {
        json_t *input = json_array_get(cases, i), *result = json_object();
        hx_status status = !strcmp(action, "render") ? render(input, result)
                           : !strcmp(action, "chat") ? chat(loaded, input, result)
                                                     : reply(loaded, input, result);
        if (status != HX_OK)
            json_object_update_new(
                result, json_pack("{sssb}", "error", hx_last_error(), "unsupported", status == HX_UNSUPPORTED));
        json_array_append_new(results, result);
    }
    json_dumpf(results, stdout, 0);
    json_decref(results);
    json_decref(cases);
}

int main(int argc, char **argv)
{
    model loaded = {0};
    hx_status status = argc >= 3 ? load(argv[2], argv[3], &loaded)
                       : argc == 2 && !strcmp(argv[1], "render")
                           ? HX_OK
                           : HX_FAIL(HX_INVALID, "usage: chat_probe render | chat MODEL [TEMPLATE] | reply MODEL");
    if (status == HX_OK)
        run(argv[1], &loaded);
    else
        fprintf(stderr, "%s\n", hx_last_error());
    hx_chat_close(loaded.chat);
    hx_tokenizer_close(loaded.tokenizer);
    return status != HX_OK;
}
