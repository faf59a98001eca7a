/* /v1/responses: the reply, whole or as events, and the record from which a later request goes on. A record has every
 * item of its conversation, so it does not depend on the earlier ones. */
#include "base/clock.h"
#include "base/log.h"
#include "rpc/http_api/call/parts.h"
#include "rpc/http_api/openai/openai.h"

#include <inttypes.h>

typedef struct response_reply {
    hx_api_call *call;
    hx_api_turn turn;
    hx_api_parts parts;
    hx_response_id id;
    uint64_t first_item_id;
    int64_t created_s;
    json_t *items; /* of the earlier responses, and then of this one's input */
    bool stores;
} response_reply;

/* What differs between the kinds of item. */
static const struct item_kind {
    const char *id_prefix, *delta_event, *done_event, *done_key;
} KINDS[] = {
    [HX_REPLY_CONTENT] = {"msg", "response.output_text.delta", "response.output_text.done", "text"},
    [HX_REPLY_REASONING] = {"rs", "response.reasoning_text.delta", "response.reasoning_text.done", "text"},
    [HX_REPLY_CALL] = {"fc", "response.function_call_arguments.delta", "response.function_call_arguments.done",
                       "arguments"},
};

/* ---- The parts of a reply */

static bool is_cut_short(const response_reply *own)
{
    return own->parts.has_ended && hx_api_turn_was_cut(&own->turn, &own->parts.ending);
}

static json_t *item_id(const response_reply *own, const hx_api_part *part, size_t index)
{
    return json_sprintf("%s_%016" PRIx64, KINDS[part->kind].id_prefix, own->first_item_id + index);
}

static json_t *describe_content(const hx_api_part *part)
{
    if (part->kind == HX_REPLY_REASONING)
        return json_pack("{ss so}", "type", "reasoning_text", "text", hx_api_part_text(part));
    return json_pack("{ss so s[] s[]}", "type", "output_text", "text", hx_api_part_text(part), "annotations",
                     "logprobs");
}

static json_t *describe_item(const response_reply *own, const hx_api_part *part, size_t index, bool is_done)
{
    bool is_cut = is_cut_short(own) && part->kind != HX_REPLY_CALL && index + 1 == hx_api_part_count(&own->parts);
    const char *status = !is_done ? "in_progress" : is_cut ? "incomplete" : "completed";
    json_t *id = item_id(own, part, index);
    if (part->kind == HX_REPLY_CALL)
        return hx_api_with_function(own->call,
                                    json_pack("{so ss ss sO so}", "id", id, "type", "function_call", "status", status,
                                              "call_id", part->call_id, "arguments", hx_api_part_text(part)),
                                    part->name);
    json_t *content = is_done ? json_pack("[o]", describe_content(part)) : json_array();
    if (part->kind == HX_REPLY_REASONING)
        return json_pack("{so ss ss s[] so}", "id", id, "type", "reasoning", "status", status, "summary", "content",
                         content);
    return json_pack("{so ss ss ss so}", "id", id, "type", "message", "status", status, "role", "assistant", "content",
                     content);
}

static json_t *describe_output(const response_reply *own)
{
    json_t *output = json_array();
    for (size_t i = 0; i < hx_api_part_count(&own->parts); i++) {
        if (json_array_append_new(output, describe_item(own, hx_api_part_at(&own->parts, i), i, true)) != 0) {
            json_decref(output);
            return NULL;
        }
    }
    return output;
}

static json_t *usage_of(const response_reply *own)
{
    const hx_served_prompt *prompt = &own->turn.prompt;
    json_int_t input = (json_int_t)hx_served_prompt_tokens(prompt), output = (json_int_t)own->parts.tokens;
    return json_pack("{sI s{sI sI} sI s{sI} sI}", "input_tokens", input, "input_tokens_details", "cached_tokens",
                     (json_int_t)prompt->cached_tokens, "cache_write_tokens",
                     (json_int_t)hx_served_prompt_newly_pinned(prompt), "output_tokens", output,
                     "output_tokens_details", "reasoning_tokens", (json_int_t)own->parts.reasoning_tokens,
                     "total_tokens", input + output);
}

/* A response repeats these fields of its request. */
static json_t *with_settings(const response_reply *own, json_t *response)
{
    const hx_sampling *sampling = &own->turn.generation.sampling;
    json_t *defaults = json_pack(
        "{sn sn s{} sb sn sn sn sn sn sf s{s{ss}} ss s[] sf ss sn}", "instructions", "max_output_tokens", "metadata",
        "parallel_tool_calls", true, "previous_response_id", "prompt_cache_key", "prompt_cache_retention", "reasoning",
        "safety_identifier", "temperature", (double)sampling->temperature, "text", "format", "type", "text",
        "tool_choice", "auto", "tools", "top_p", (double)sampling->top_p, "truncation", "disabled", "user");
    if (!defaults) {
        json_decref(response);
        return NULL;
    }
    for (void *at = json_object_iter(defaults); at; at = json_object_iter_next(defaults, at)) {
        json_t *given = hx_json_get(own->call->body, json_object_iter_key(at));
        response =
            hx_api_with(response, json_object_iter_key(at), json_incref(given ? given : json_object_iter_value(at)));
    }
    json_decref(defaults);
    return response;
}

static json_t *describe_response(const response_reply *own, const char *status)
{
    json_t *why = is_cut_short(own) ? json_pack("{ss}", "reason", "max_output_tokens") : json_null();
    return with_settings(
        own, json_pack("{ss ss sI ss ss sn so so so sb sb}", "id", own->id.text, "object", "response", "created_at",
                       (json_int_t)own->created_s, "model", own->call->caller.model->ids[0].text, "status", status,
                       "error", "incomplete_details", why, "output", describe_output(own), "usage",
                       own->parts.has_ended ? usage_of(own) : json_null(), "store", own->stores, "background", false));
}

/* ---- Streams */

static hx_status send_response(const response_reply *own, const char *type, json_t *response)
{
    return hx_api_send_event(own->call, json_pack("{ss so}", "type", type, "response", response));
}

static hx_status start_response(void *context)
{
    HX_TRY(send_response(context, "response.created", describe_response(context, "in_progress")));
    return send_response(context, "response.in_progress", describe_response(context, "in_progress"));
}

static hx_status send_item(const response_reply *own, const hx_api_part *part, size_t index, bool is_done)
{
    return hx_api_send_event(
        own->call, json_pack("{ss sI so}", "type", is_done ? "response.output_item.done" : "response.output_item.added",
                             "output_index", (json_int_t)index, "item", describe_item(own, part, index, is_done)));
}

/* An event about what is inside an item. */
static json_t *inner_event(const response_reply *own, const char *type, const hx_api_part *part, size_t index)
{
    json_t *event =
        json_pack("{ss so sI}", "type", type, "item_id", item_id(own, part, index), "output_index", (json_int_t)index);
    return part->kind == HX_REPLY_CALL ? event : hx_api_with(event, "content_index", json_integer(0));
}

static hx_status send_content(const response_reply *own, const char *type, const hx_api_part *part, size_t index)
{
    if (part->kind == HX_REPLY_CALL)
        return HX_OK;
    return hx_api_send_event(own->call,
                             hx_api_with(inner_event(own, type, part, index), "part", describe_content(part)));
}

static hx_status send_text(const response_reply *own, const hx_api_part *part, json_t *event)
{
    return hx_api_send_event(own->call,
                             part->kind == HX_REPLY_CONTENT ? hx_api_with(event, "logprobs", json_array()) : event);
}

static hx_status open_item(void *context, const hx_api_part *part, size_t index)
{
    HX_TRY(send_item(context, part, index, false));
    return send_content(context, "response.content_part.added", part, index);
}

static hx_status add_to_item(void *context, const hx_api_part *part, size_t index, hx_text text)
{
    json_t *event = inner_event(context, KINDS[part->kind].delta_event, part, index);
    return send_text(context, part, hx_api_with(event, "delta", json_stringn(text.bytes, text.size)));
}

static hx_status close_item(void *context, const hx_api_part *part, size_t index)
{
    json_t *event = inner_event(context, KINDS[part->kind].done_event, part, index);
    if (part->kind == HX_REPLY_CALL)
        event = hx_api_with_function(((response_reply *)context)->call, event, part->name);
    HX_TRY(send_text(context, part, hx_api_with(event, KINDS[part->kind].done_key, hx_api_part_text(part))));
    HX_TRY(send_content(context, "response.content_part.done", part, index));
    return send_item(context, part, index, true);
}

static const hx_api_part_stream STREAM = {start_response, open_item, add_to_item, close_item};

/* Some clients look for the event "error", and others for "response.failed". */
static hx_status fail_stream(const response_reply *own, hx_status status)
{
    hx_error failure;
    hx_error_save(&failure, status);
    hx_api_report(own->call, status);
    char message[HX_ERROR_BYTES];
    json_t *error = json_pack("{ss ss}", "code", status == HX_BUSY ? "rate_limit_exceeded" : "server_error", "message",
                              hx_error_text_to_ascii(memcpy(message, failure.text, sizeof message)));
    (void)send_response(own, "response.failed", hx_api_with(describe_response(own, "failed"), "error", error));
    (void)hx_api_end_events(own->call);
    return hx_error_restore(&failure);
}

/* ---- Records */

/* A token that is limited to some namespaces may see only the responses of their models. */
static hx_status load_record(hx_api_call *call, const char *id, const char *code, json_t **record_out)
{
    const hx_caller *caller = &call->caller;
    json_t *record = NULL;
    hx_status status = hx_response_store_get(caller->model->responses, caller->grant, id, &record);
    call->code = status == HX_NOT_FOUND ? code : NULL;
    if (status == HX_OK)
        status = hx_grant_check_namespace(caller->grant, hx_json_text(record, "namespace", ""));
    if (status == HX_OK)
        *record_out = record;
    else
        json_decref(record);
    return status;
}

static hx_status load_earlier(response_reply *own)
{
    const char *id = hx_json_text(own->call->body, "previous_response_id", NULL);
    if (!id)
        return HX_OK;
    json_t *record;
    hx_status status = load_record(own->call, id, "previous_response_not_found", &record);
    if (status == HX_NOT_FOUND) /* with OpenAI's status */
        return HX_FAIL(HX_INVALID, "previous_response_id: %s; send the whole conversation as input", hx_last_error());
    HX_TRY(status);
    own->items = json_incref(hx_json_get(record, "input"));
    bool whole = json_array_extend(own->items, hx_json_get(hx_json_get(record, "response"), "output")) == 0;
    json_decref(record);
    return whole ? HX_OK : HX_OUT_OF_MEMORY();
}

static hx_status save_record(response_reply *own, json_t *response)
{
    const hx_caller *caller = &own->call->caller;
    json_t *input = hx_json_get(own->call->body, "input");
    own->items = own->items ? own->items : json_array();
    bool whole = json_is_string(input)
                     ? json_array_append_new(own->items, json_pack("{ss sO}", "role", "user", "content", input)) == 0
                     : !input || json_array_extend(own->items, input) == 0;
    json_t *record =
        json_pack("{ss sO sO}", "namespace", own->turn.prompt.space.name, "input", own->items, "response", response);
    hx_status status = whole && record
                           ? hx_response_store_put(caller->model->responses, caller->grant, &own->id, record)
                           : HX_OUT_OF_MEMORY();
    json_decref(record);
    return status;
}

/* ---- The endpoints */

/* The record is stored before the client learns that the response has ended. */
static hx_status conclude(response_reply *own)
{
    json_t *response = describe_response(own, is_cut_short(own) ? "incomplete" : "completed");
    if (own->stores && save_record(own, response) != HX_OK) {
        hx_log(HX_LOG_WARNING, "a response was not stored: %s", hx_last_error());
        response = hx_api_with(response, "store", json_false());
    }
    if (!own->parts.stream)
        return hx_api_reply(own->call, response);
    HX_TRY(send_response(own, is_cut_short(own) ? "response.incomplete" : "response.completed", response));
    return hx_api_end_events(own->call);
}

static hx_status create_response(response_reply *own)
{
    hx_api_call *call = own->call;
    HX_TRY(hx_api_turn_open(call, HX_API_RESPONSE, &own->turn));
    HX_TRY(load_earlier(own));
    HX_TRY(hx_api_read_response_request(call, own->items, &own->turn));
    HX_TRY(hx_api_turn_prepare(call, &own->turn));
    own->stores = hx_json_flag(call->body, "store", true);
    own->parts.stream = hx_json_flag(call->body, "stream", false) ? &STREAM : NULL;
    HX_TRY(hx_api_parts_generate(call, &own->turn, &own->parts));
    return conclude(own);
}

hx_status hx_api_create_response(hx_api_call *call)
{
    response_reply own = {.call = call,
                          .parts = {.context = &own, .call_id_prefix = "call"},
                          .id = hx_response_id_make(),
                          .first_item_id = hx_inference_random(),
                          .created_s = hx_unix_ms() / 1000};
    hx_status status = create_response(&own);
    if (status != HX_OK && call->events)
        status = fail_stream(&own, status);
    hx_api_turn_close(call, &own.turn);
    hx_api_parts_free(&own.parts);
    json_decref(own.items);
    return status;
}

hx_status hx_api_show_response(hx_api_call *call)
{
    const char *stream;
    json_t *record;
    HX_TRY(hx_api_read_query(call, "stream=", &stream));
    if (*stream && strcmp(stream, "false") != 0)
        return HX_FAIL(HX_UNSUPPORTED, "stream is not supported for a stored response; leave it out");
    HX_TRY(load_record(call, call->operand, "response_not_found", &record));
    hx_status status = hx_api_reply(call, json_incref(hx_json_get(record, "response")));
    json_decref(record);
    return status;
}

hx_status hx_api_delete_response(hx_api_call *call)
{
    const char *nothing;
    json_t *record;
    HX_TRY(hx_api_read_query(call, NULL, &nothing));
    HX_TRY(load_record(call, call->operand, "response_not_found", &record));
    json_decref(record);
    HX_TRY(hx_response_store_delete(call->caller.model->responses, call->caller.grant, call->operand));
    return hx_api_reply(call, json_pack("{ss ss sb}", "id", call->operand, "object", "response", "deleted", true));
}
