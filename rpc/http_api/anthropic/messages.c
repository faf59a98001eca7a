/* /v1/messages and /v1/messages/count_tokens: the reply, whole or as events. */
#include "rpc/http_api/anthropic/anthropic.h"
#include "rpc/http_api/call/parts.h"

#include <inttypes.h>
#include <stdlib.h>

/* Nothing checks it, but clients send back only the thinking that has a signature. */
#define SIGNATURE "unsigned"

typedef struct message_reply {
    hx_api_call *call;
    hx_api_turn turn;
    hx_api_parts parts;
    bool omits_thinking;
} message_reply;

/* Its three counts of the input do not overlap. */
static json_t *usage_of(const message_reply *own)
{
    const hx_served_prompt *prompt = &own->turn.prompt;
    size_t read = prompt->cached_tokens, written = hx_served_prompt_newly_pinned(prompt);
    return json_pack("{sI sI sI sI}", "input_tokens", (json_int_t)(hx_served_prompt_tokens(prompt) - read - written),
                     "cache_read_input_tokens", (json_int_t)read, "cache_creation_input_tokens", (json_int_t)written,
                     "output_tokens", (json_int_t)own->parts.tokens);
}

static json_t *describe_stop(const message_reply *own)
{
    const hx_ending *ending = &own->parts.ending;
    const hx_text *stop = own->parts.calls ? NULL : ending->stop_string;
    const char *reason = own->parts.calls ? "tool_use" : stop ? "stop_sequence" : "end_turn";
    if (ending->outcome.finish == HX_FINISH_LENGTH)
        reason = own->parts.tokens < own->turn.generation.max_tokens ? "model_context_window_exceeded" : "max_tokens";
    return json_pack("{ss so}", "stop_reason", reason, "stop_sequence",
                     stop ? json_stringn(stop->bytes, stop->size) : json_null());
}

/* All but the content. Takes over `stop`. */
static json_t *describe_message(const message_reply *own, json_t *stop)
{
    json_t *message =
        json_pack("{so ss ss ss so}", "id", json_sprintf("msg_%016" PRIx64, hx_inference_random()), "type", "message",
                  "role", "assistant", "model", own->call->caller.model->ids[0].text, "usage", usage_of(own));
    if (json_object_update_new(message, stop) == 0)
        return message;
    json_decref(message);
    return NULL;
}

/* A call's lacks its input. */
static json_t *describe_block(const message_reply *own, const hx_api_part *part, const char *signature)
{
    if (part->kind == HX_REPLY_CALL)
        return json_pack("{ss sO sO}", "type", "tool_use", "id", part->call_id, "name", part->name);
    if (part->kind == HX_REPLY_CONTENT)
        return json_pack("{ss so}", "type", "text", "text", hx_api_part_text(part));
    return json_pack("{ss so ss}", "type", "thinking", "thinking",
                     own->omits_thinking ? json_string("") : hx_api_part_text(part), "signature", signature);
}

/* ---- A whole reply. A call's input goes in as the model wrote it, since parsing would not keep every number. */

/* Leaves the object open, for one more key. */
static hx_status dump_open(const message_reply *own, const char *before, json_t *object, const char *key,
                           hx_buffer *text)
{
    HX_TRY(hx_api_dump(own->call, before, object, "", text));
    text->size--;
    return hx_buffer_append(text, key, strlen(key));
}

static hx_status write_message(const message_reply *own, hx_buffer *text)
{
    HX_TRY(dump_open(own, "", describe_message(own, describe_stop(own)), ",\"content\":[", text));
    for (size_t i = 0; i < hx_api_part_count(&own->parts); i++) {
        const hx_api_part *part = hx_api_part_at(&own->parts, i);
        bool is_call = part->kind == HX_REPLY_CALL;
        HX_TRY(dump_open(own, i ? "," : "", describe_block(own, part, SIGNATURE), is_call ? ",\"input\":" : "", text));
        HX_TRY(is_call ? hx_buffer_append(text, part->text.bytes, part->text.size) : HX_OK);
        HX_TRY(hx_buffer_append(text, "}", 1));
    }
    return hx_buffer_append(text, "]}\n", strlen("]}\n"));
}

static hx_status reply_whole(const message_reply *own)
{
    hx_buffer text = {0};
    hx_status status = write_message(own, &text);
    if (status == HX_OK)
        hx_api_reply_text(own->call, hx_text_of(&text));
    free(text.bytes);
    return status;
}

/* ---- Streams */

static hx_status start_message(void *context)
{
    const message_reply *own = context;
    json_t *message = describe_message(own, json_pack("{sn sn s[]}", "stop_reason", "stop_sequence", "content"));
    return hx_api_send_event(own->call, json_pack("{ss so}", "type", "message_start", "message", message));
}

static hx_status open_block(void *context, const hx_api_part *part, size_t index)
{
    const message_reply *own = context;
    json_t *block = describe_block(own, part, "");
    if (part->kind == HX_REPLY_CALL)
        block = hx_api_with(block, "input", json_object());
    return hx_api_send_event(own->call, json_pack("{ss sI so}", "type", "content_block_start", "index",
                                                  (json_int_t)index, "content_block", block));
}

static hx_status send_delta(const message_reply *own, size_t index, const char *type, const char *key, hx_text text)
{
    return hx_api_send_event(own->call,
                             json_pack("{ss sI s{ss ss%}}", "type", "content_block_delta", "index", (json_int_t)index,
                                       "delta", "type", type, key, text.bytes, text.size));
}

static hx_status add_to_block(void *context, const hx_api_part *part, size_t index, hx_text text)
{
    const message_reply *own = context;
    if (part->kind == HX_REPLY_CALL)
        return send_delta(own, index, "input_json_delta", "partial_json", text);
    if (part->kind == HX_REPLY_CONTENT)
        return send_delta(own, index, "text_delta", "text", text);
    return own->omits_thinking ? HX_OK : send_delta(own, index, "thinking_delta", "thinking", text);
}

static hx_status close_block(void *context, const hx_api_part *part, size_t index)
{
    const message_reply *own = context;
    if (part->kind == HX_REPLY_REASONING)
        HX_TRY(send_delta(own, index, "signature_delta", "signature", hx_text_from(SIGNATURE)));
    return hx_api_send_event(own->call, json_pack("{ss sI}", "type", "content_block_stop", "index", (json_int_t)index));
}

static const hx_api_part_stream STREAM = {start_message, open_block, add_to_block, close_block};

static hx_status end_stream(const message_reply *own)
{
    HX_TRY(hx_api_send_event(own->call, json_pack("{ss so so}", "type", "message_delta", "delta", describe_stop(own),
                                                  "usage", usage_of(own))));
    HX_TRY(hx_api_send_event(own->call, json_pack("{ss}", "type", "message_stop")));
    return hx_api_end_events(own->call);
}

/* ---- The endpoints */

static hx_status create_message(message_reply *own)
{
    hx_api_call *call = own->call;
    HX_TRY(hx_api_read_message_request(call, &own->turn));
    if (!hx_json_get(call->body, "max_tokens"))
        return HX_FAIL(HX_INVALID, "max_tokens is required; give the most tokens that the reply may have");
    HX_TRY(hx_api_turn_prepare(call, &own->turn));
    own->omits_thinking = hx_api_is(hx_json_get(call->body, "thinking"), "display", "omitted");
    own->parts.stream = hx_json_flag(call->body, "stream", false) ? &STREAM : NULL;
    HX_TRY(hx_api_parts_generate(call, &own->turn, &own->parts));
    return own->parts.stream ? end_stream(own) : reply_whole(own);
}

hx_status hx_api_create_message(hx_api_call *call)
{
    message_reply own = {.call = call, .parts = {.context = &own, .call_id_prefix = "toolu"}};
    hx_status status = create_message(&own);
    hx_api_turn_close(call, &own.turn);
    hx_api_parts_free(&own.parts);
    return status;
}

hx_status hx_api_count_tokens(hx_api_call *call)
{
    hx_api_turn turn = {0};
    hx_status status = hx_api_read_message_request(call, &turn);
    if (status == HX_OK)
        status = hx_api_turn_prepare(call, &turn);
    /* A client counts to learn whether a prompt fits, so one that does not is counted too. */
    size_t tokens = hx_served_prompt_tokens(&turn.prompt);
    if (status == HX_OK || (turn.prompt.is_too_long && tokens > call->caller.model->config->max_positions))
        status = hx_api_reply(call, json_pack("{sI}", "input_tokens", (json_int_t)tokens));
    hx_api_turn_close(call, &turn);
    return status;
}
