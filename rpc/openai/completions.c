/* /v1/chat/completions and /v1/completions. A whole reply is a stream that is sent only once, at the end. */
#include "base/clock.h"
#include "rpc/openai/call.h"

#include <inttypes.h>
#include <stdlib.h>

typedef struct answer {
    hx_api_call *call;
    bool chat;
    hx_api_stream_options stream;
    hx_generation generation;
    hx_served_prompt prompt;
    char id[32];
    int64_t created_s;
    size_t tokens, characters, call_count;
    /* What has not been sent yet. */
    hx_buffer content, reasoning;
    json_t *calls, *logprobs;
} answer;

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

/* Releases the object and returns NULL if the value cannot be set. */
static json_t *with(json_t *object, const char *key, json_t *value)
{
    if (json_object_set_new(object, key, value) == 0)
        return object;
    json_decref(object);
    return NULL;
}

static json_t *take_message(answer *own)
{
    json_t *message =
        own->stream.on ? json_object() : json_pack("{ss sn sn}", "role", "assistant", "content", "refusal");
    if (own->content.size || (!own->stream.on && !own->calls))
        message = with(message, "content", take_text(&own->content));
    if (own->reasoning.size)
        message = with(message, "reasoning_content", take_text(&own->reasoning));
    return own->calls ? with(message, "tool_calls", take(&own->calls)) : message;
}

static json_t *take_choice(answer *own, const char *finish_reason)
{
    const char *key = !own->chat ? "text" : own->stream.on ? "delta" : "message";
    return json_pack("[{si so so? ss?}]", "index", 0, key, own->chat ? take_message(own) : take_text(&own->content),
                     "logprobs", take(&own->logprobs), "finish_reason", finish_reason);
}

/* `outcome` is NULL before the end. */
static json_t *usage_of(const answer *own, const hx_outcome *outcome)
{
    json_int_t prompt = (json_int_t)hx_served_prompt_tokens(&own->prompt), made = (json_int_t)own->tokens;
    json_t *usage =
        json_pack("{sI sI sI}", "prompt_tokens", prompt, "completion_tokens", made, "total_tokens", prompt + made);
    if (!outcome)
        return usage;
    return with(usage, "prompt_tokens_details", json_pack("{sI}", "cached_tokens", (json_int_t)outcome->cached_tokens));
}

static json_t *wrap(const answer *own, json_t *choices)
{
    const char *kind = !own->chat ? "text_completion" : own->stream.on ? "chat.completion.chunk" : "chat.completion";
    return json_pack("{ss ss sI ss so}", "id", own->id, "object", kind, "created", (json_int_t)own->created_s, "model",
                     own->call->caller.model->name.text, "choices", choices);
}

/* ---- Streams */

static hx_status send_choices(answer *own, json_t *choices)
{
    json_t *chunk = wrap(own, choices);
    if (own->stream.final_usage || own->stream.continuous_usage)
        chunk = with(chunk, "usage", own->stream.continuous_usage ? usage_of(own, NULL) : json_null());
    return hx_api_send_event(own->call, chunk);
}

/* The stream begins only with the first token, so that a failure before it has a status of its own. */
static hx_status send_unsent(answer *own, const char *finish_reason)
{
    if (own->chat && !own->call->streaming)
        HX_TRY(send_choices(own, json_pack("[{si s{ss ss} sn sn}]", "index", 0, "delta", "role", "assistant", "content",
                                           "", "logprobs", "finish_reason")));
    bool has_news = own->content.size || own->reasoning.size || own->calls || own->logprobs || finish_reason;
    return has_news ? send_choices(own, take_choice(own, finish_reason)) : HX_OK;
}

static hx_status add_call(answer *own, const hx_reply_event *event)
{
    json_t *call = json_pack("{so ss s{ss% ss%}}", "id", json_sprintf("call_%016" PRIx64, hx_inference_random()),
                             "type", "function", "function", "name", event->name.bytes, event->name.size, "arguments",
                             event->text.bytes, event->text.size);
    if (own->stream.on)
        call = with(call, "index", json_integer((json_int_t)event->call_index));
    own->calls = own->calls ? own->calls : json_array();
    own->call_count++;
    return json_array_append_new(own->calls, call) == 0 ? HX_OK : HX_OUT_OF_MEMORY();
}

/* A stream cannot take back what it has sent. */
static hx_status move_content_to_reasoning(answer *own)
{
    hx_text text = hx_text_of(&own->content);
    text.size -= text.size && text.bytes[text.size - 1] == '\n';
    own->content.size = 0;
    return hx_buffer_append(&own->reasoning, text.bytes, text.size);
}

static hx_status on_event(void *context, const hx_reply_event *event)
{
    answer *own = context;
    if (event->kind == HX_REPLY_CALL)
        return add_call(own, event);
    if (event->kind == HX_REPLY_WAS_REASONING)
        return move_content_to_reasoning(own);
    return hx_buffer_append(event->kind == HX_REPLY_CONTENT ? &own->content : &own->reasoning, event->text.bytes,
                            event->text.size);
}

static hx_status on_token(void *context, const hx_choice *choice, bool ends_text)
{
    answer *own = context;
    const hx_tokenizer *tokenizer = own->call->caller.model->tokenizer;
    own->tokens++;
    if (own->generation.sampling.logprobs && !ends_text)
        HX_TRY(own->chat ? hx_api_add_chat_logprob(tokenizer, choice, &own->logprobs)
                         : hx_api_add_completion_logprob(tokenizer, choice, &own->characters, &own->logprobs));
    return own->stream.on ? send_unsent(own, NULL) : HX_OK;
}

static hx_status conclude(answer *own, const hx_outcome *outcome)
{
    const char *reason = outcome->finish == HX_FINISH_LENGTH ? "length" : own->call_count ? "tool_calls" : "stop";
    if (!own->stream.on)
        return hx_api_reply(own->call, with(wrap(own, take_choice(own, reason)), "usage", usage_of(own, outcome)));
    HX_TRY(send_unsent(own, NULL)); /* some clients read no text beside a finish_reason */
    HX_TRY(send_unsent(own, reason));
    if (own->stream.final_usage)
        HX_TRY(hx_api_send_event(own->call, with(wrap(own, json_array()), "usage", usage_of(own, outcome))));
    return hx_api_end_events(own->call);
}

/* ---- The endpoints */

static hx_status generate(answer *own, hx_api_body kind)
{
    hx_api_call *call = own->call;
    hx_conversation conversation;
    HX_TRY(hx_api_read_body(call, kind));
    HX_TRY(hx_served_model_check_text(call->caller.model));
    HX_TRY(hx_api_read_stream_options(call, &own->stream));
    HX_TRY(hx_api_read_generation(call, kind, &own->generation));
    if (own->chat)
        HX_TRY(hx_api_read_conversation(call, &conversation));
    HX_TRY(hx_api_make_prompt(call, own->chat ? &conversation : NULL, &own->prompt));
    hx_outcome outcome;
    HX_TRY(hx_inference_generate(&call->caller, &own->prompt, &own->generation, &outcome));
    return conclude(own, &outcome);
}

static hx_status run(hx_api_call *call, hx_api_body kind)
{
    answer own = {.call = call,
                  .chat = kind == HX_API_CHAT,
                  .generation = {.on_event = on_event, .on_token = on_token, .context = &own},
                  .created_s = hx_unix_ms() / 1000};
    snprintf(own.id, sizeof own.id, "%s-%016" PRIx64, own.chat ? "chatcmpl" : "cmpl", hx_inference_random());
    hx_status status = generate(&own, kind);
    if (own.prompt.is_too_long)
        hx_api_blame_length(call, own.chat ? "messages" : "prompt");
    free(own.prompt.tokens.bytes);
    free(own.content.bytes);
    free(own.reasoning.bytes);
    json_decref(own.calls);
    json_decref(own.logprobs);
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
