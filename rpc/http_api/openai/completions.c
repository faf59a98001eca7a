/* /v1/chat/completions and /v1/completions. A whole reply is a stream that is sent only once, at the end. */
#include "base/clock.h"
#include "rpc/http_api/openai/openai.h"

#include <inttypes.h>
#include <stdlib.h>

typedef struct stream_options {
    bool on, final_usage, continuous_usage;
} stream_options;

typedef struct answer {
    hx_api_call *call;
    bool chat;
    stream_options stream;
    hx_api_turn turn;
    char id[32];
    int64_t created_s;
    size_t tokens, count;
    /* One of each for every choice. */
    struct choice_text *choices;
    hx_generation *generations;
    hx_ending *endings;
} answer;

typedef struct choice_text {
    answer *whole;
    size_t characters, call_count;
    bool has_begun;
    /* What has not been sent yet. */
    hx_buffer content, reasoning;
    json_t *calls, *logprobs;
} choice_text;

/* ---- The parts of a reply. Each is NULL when out of memory, which json_pack passes on. */

static json_t *take_text(hx_buffer *buffer)
{
    json_t *text = json_stringn(buffer->size ? buffer->bytes : "", buffer->size);
    buffer->size = 0;
    return text;
}

static json_t *take(json_t **part)
{
    json_t *taken = *part;
    *part = NULL;
    return taken;
}

static json_int_t index_of(const choice_text *own)
{
    return own - own->whole->choices;
}

static json_t *take_message(choice_text *own)
{
    bool streams = own->whole->stream.on;
    json_t *message = streams ? json_object() : json_pack("{ss sn sn}", "role", "assistant", "content", "refusal");
    if (own->content.size || (!streams && !own->calls))
        message = hx_api_with(message, "content", take_text(&own->content));
    if (own->reasoning.size)
        message = hx_api_with(message, "reasoning_content", take_text(&own->reasoning));
    return own->calls ? hx_api_with(message, "tool_calls", take(&own->calls)) : message;
}

static json_t *take_choice(choice_text *own, const char *finish_reason)
{
    bool chat = own->whole->chat;
    const char *key = !chat ? "text" : own->whole->stream.on ? "delta" : "message";
    return json_pack("{sI so so? ss?}", "index", index_of(own), key,
                     chat ? take_message(own) : take_text(&own->content), "logprobs", take(&own->logprobs),
                     "finish_reason", finish_reason);
}

static const char *finish_reason_of(const choice_text *own)
{
    bool was_cut = hx_api_turn_was_cut(&own->whole->turn, &own->whole->endings[index_of(own)]);
    return was_cut ? "length" : own->call_count ? "tool_calls" : "stop";
}

static json_t *usage_of(const answer *own)
{
    const hx_served_prompt *given = &own->turn.prompt;
    json_int_t prompt = (json_int_t)hx_served_prompt_tokens(given), made = (json_int_t)own->tokens;
    return json_pack("{sI sI sI s{sI}}", "prompt_tokens", prompt, "completion_tokens", made, "total_tokens",
                     prompt + made, "prompt_tokens_details", "cached_tokens", (json_int_t)given->cached_tokens);
}

static json_t *wrap(const answer *own, json_t *choices)
{
    const char *kind = !own->chat ? "text_completion" : own->stream.on ? "chat.completion.chunk" : "chat.completion";
    return json_pack("{ss ss sI ss so}", "id", own->id, "object", kind, "created", (json_int_t)own->created_s, "model",
                     own->call->caller.model->ids[0].text, "choices", choices);
}

/* ---- Streams */

static hx_status send_choice(answer *own, json_t *one)
{
    json_t *chunk = wrap(own, json_pack("[o]", one));
    if (own->stream.final_usage || own->stream.continuous_usage)
        chunk = hx_api_with(chunk, "usage", own->stream.continuous_usage ? usage_of(own) : json_null());
    return hx_api_send_event(own->call, chunk);
}

/* The stream begins only with the first token, so that a failure before it has a status of its own. */
static hx_status send_unsent(choice_text *own, const char *finish_reason)
{
    if (own->whole->chat && !own->has_begun)
        HX_TRY(send_choice(own->whole, json_pack("{sI s{ss ss} sn sn}", "index", index_of(own), "delta", "role",
                                                 "assistant", "content", "", "logprobs", "finish_reason")));
    own->has_begun = true;
    bool has_news = own->content.size || own->reasoning.size || own->calls || own->logprobs || finish_reason;
    return has_news ? send_choice(own->whole, take_choice(own, finish_reason)) : HX_OK;
}

static hx_status add_call(choice_text *own, const hx_reply_event *event)
{
    json_t *call =
        json_pack("{so ss s{ss% ss%}}", "id", hx_api_call_id(event, "call"), "type", "function", "function", "name",
                  event->name.bytes, event->name.size, "arguments", event->text.bytes, event->text.size);
    if (own->whole->stream.on)
        call = hx_api_with(call, "index", json_integer((json_int_t)event->call_index));
    own->calls = own->calls ? own->calls : json_array();
    own->call_count++;
    return json_array_append_new(own->calls, call) == 0 ? HX_OK : HX_OUT_OF_MEMORY();
}

/* A stream cannot take back what it has sent. */
static hx_status move_content_to_reasoning(choice_text *own)
{
    hx_text text = hx_text_of(&own->content);
    text.size -= text.size && text.bytes[text.size - 1] == '\n';
    own->content.size = 0;
    return hx_buffer_append(&own->reasoning, text.bytes, text.size);
}

static hx_status on_event(void *context, const hx_reply_event *event)
{
    choice_text *own = context;
    if (event->kind == HX_REPLY_CALL)
        return add_call(own, event);
    if (event->kind == HX_REPLY_WAS_REASONING)
        return move_content_to_reasoning(own);
    return hx_buffer_append(event->kind == HX_REPLY_CONTENT ? &own->content : &own->reasoning, event->text.bytes,
                            event->text.size);
}

static hx_status on_token(void *context, const hx_choice *token, bool ends_text)
{
    choice_text *own = context;
    answer *whole = own->whole;
    const hx_tokenizer *tokenizer = whole->call->caller.model->tokenizer;
    whole->tokens++;
    if (whole->turn.generation.sampling.logprobs && !ends_text)
        HX_TRY(whole->chat ? hx_api_add_chat_logprob(tokenizer, token, &own->logprobs)
                           : hx_api_add_completion_logprob(tokenizer, token, &own->characters, &own->logprobs));
    return whole->stream.on ? send_unsent(own, NULL) : HX_OK;
}

static hx_status end_stream(answer *own)
{
    for (choice_text *one = own->choices; one < own->choices + own->count; one++) {
        HX_TRY(send_unsent(one, NULL)); /* some clients read no text beside a finish_reason */
        HX_TRY(send_unsent(one, finish_reason_of(one)));
    }
    if (own->stream.final_usage)
        HX_TRY(hx_api_send_event(own->call, hx_api_with(wrap(own, json_array()), "usage", usage_of(own))));
    return hx_api_end_events(own->call);
}

static hx_status reply_whole(answer *own)
{
    json_t *choices = json_array();
    for (choice_text *one = own->choices; one < own->choices + own->count; one++) {
        if (json_array_append_new(choices, take_choice(one, finish_reason_of(one))) != 0) {
            json_decref(choices);
            return HX_OUT_OF_MEMORY();
        }
    }
    return hx_api_reply(own->call, hx_api_with(wrap(own, choices), "usage", usage_of(own)));
}

/* ---- The endpoints */

static hx_status read_stream_options(const json_t *body, stream_options *options_out)
{
    json_t *given = hx_json_get(body, "stream_options");
    HX_TRY(hx_api_check_keys(given, "stream_options", "include_usage|continuous_usage_stats|include_obfuscation"));
    for (void *at = json_object_iter(given); at; at = json_object_iter_next(given, at))
        if (!json_is_null(json_object_iter_value(at)) && !json_is_boolean(json_object_iter_value(at)))
            return HX_FAIL(HX_INVALID, "stream_options.%s must be true or false", json_object_iter_key(at));
    *options_out = (stream_options){.on = hx_json_flag(body, "stream", false),
                                    .final_usage = hx_json_flag(given, "include_usage", false),
                                    .continuous_usage = hx_json_flag(given, "continuous_usage_stats", false)};
    return HX_OK;
}

static hx_status read_request(answer *own, hx_api_body kind, int64_t *count)
{
    hx_api_call *call = own->call;
    hx_api_turn *turn = &own->turn;
    HX_TRY(hx_api_turn_open(call, kind, turn));
    HX_TRY(read_stream_options(call->body, &own->stream));
    HX_TRY(hx_api_count(call, "n", 1, HX_MAX_CHOICES, count));
    HX_TRY(hx_api_check_word(call->body, "", "reasoning_effort", HX_API_EFFORTS));
    turn->reasoning_effort = hx_json_text(call->body, "reasoning_effort", NULL);
    turn->messages = json_incref(hx_json_get(call->body, "messages"));
    turn->tools = json_incref(hx_json_get(call->body, "tools"));
    return hx_api_read_options(call, hx_json_get(call->body, "response_format"), "response_format", turn);
}

/* Choice i is what a request for one choice gives with the seed plus i. */
static hx_status open_choices(answer *own, size_t count)
{
    own->choices = calloc(count, sizeof *own->choices);
    own->generations = calloc(count, sizeof *own->generations);
    own->endings = calloc(count, sizeof *own->endings);
    if (!own->choices || !own->generations || !own->endings)
        return HX_OUT_OF_MEMORY();
    for (; own->count < count; own->count++) {
        hx_generation *generation = &own->generations[own->count];
        own->choices[own->count].whole = own;
        *generation = own->turn.generation;
        generation->sampling.seed += own->count;
        generation->on_event = on_event;
        generation->on_token = on_token;
        generation->context = &own->choices[own->count];
    }
    return HX_OK;
}

static void close_choices(answer *own)
{
    for (size_t i = 0; i < own->count; i++) {
        free(own->choices[i].content.bytes);
        free(own->choices[i].reasoning.bytes);
        json_decref(own->choices[i].calls);
        json_decref(own->choices[i].logprobs);
    }
    free(own->choices);
    free(own->generations);
    free(own->endings);
}

static hx_status generate(answer *own, hx_api_body kind)
{
    int64_t count = 1;
    HX_TRY(read_request(own, kind, &count));
    HX_TRY(hx_api_turn_prepare(own->call, &own->turn));
    HX_TRY(open_choices(own, (size_t)count));
    HX_TRY(hx_inference_generate(&own->call->caller, &own->turn.prompt, own->generations, own->count, own->endings));
    return own->stream.on ? end_stream(own) : reply_whole(own);
}

static hx_status run(hx_api_call *call, hx_api_body kind)
{
    answer own = {.call = call, .chat = kind == HX_API_CHAT, .created_s = hx_unix_ms() / 1000};
    snprintf(own.id, sizeof own.id, "%s-%016" PRIx64, own.chat ? "chatcmpl" : "cmpl", hx_inference_random());
    hx_status status = generate(&own, kind);
    close_choices(&own);
    hx_api_turn_close(call, &own.turn);
    return status;
}

hx_status hx_api_chat(hx_api_call *call)
{
    return run(call, HX_API_CHAT);
}

hx_status hx_api_complete(hx_api_call *call)
{
    return run(call, HX_API_COMPLETION);
}
