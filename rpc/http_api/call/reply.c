/* Replies, server-sent events and errors, in each API's shape. */
#include "rpc/http_api/call/call.h"

#include <stdlib.h>

static const hx_http_head EVENTS = {200, "text/event-stream; charset=utf-8", "Cache-Control", "no-cache"};

static int append_dumped(const char *bytes, size_t size, void *buffer)
{
    return hx_buffer_append(buffer, bytes, size) == HX_OK ? 0 : -1;
}

json_t *hx_api_with(json_t *object, const char *key, json_t *value)
{
    if (json_object_set_new(object, key, value) == 0)
        return object;
    json_decref(object);
    return NULL;
}

/* Nine digits tell any two log-probabilities apart. The other APIs repeat the client's numbers, which take all 17. */
hx_status hx_api_dump(const hx_api_call *call, const char *before, json_t *object, const char *after, hx_buffer *text)
{
    size_t flags = JSON_COMPACT | JSON_REAL_PRECISION(call->style == HX_STYLE_COMPLETIONS ? 9 : 17);
    bool whole = object && append_dumped(before, strlen(before), text) == 0 &&
                 json_dump_callback(object, append_dumped, text, flags) == 0 &&
                 append_dumped(after, strlen(after), text) == 0;
    json_decref(object);
    return whole ? HX_OK : HX_OUT_OF_MEMORY();
}

static void send_whole(hx_api_call *call, hx_http_head head, hx_text json)
{
    head.content_type = "application/json";
    hx_http_reply(call->http, head, json.bytes, json.size);
    call->http = NULL;
}

static hx_status reply_with(hx_api_call *call, hx_http_head head, json_t *object)
{
    hx_buffer text = {0};
    hx_status status = hx_api_dump(call, "", object, "\n", &text);
    if (status == HX_OK)
        send_whole(call, head, hx_text_of(&text));
    free(text.bytes);
    return status;
}

void hx_api_reply_text(hx_api_call *call, hx_text json)
{
    send_whole(call, (hx_http_head){.code = 200}, json);
}

hx_status hx_api_reply(hx_api_call *call, json_t *object)
{
    return reply_with(call, (hx_http_head){.code = 200}, object);
}

hx_status hx_api_send_event(hx_api_call *call, json_t *object)
{
    char before[96] = "data: ";
    if (call->style != HX_STYLE_COMPLETIONS)
        snprintf(before, sizeof before, "event: %s\ndata: ", hx_json_text(object, "type", ""));
    if (call->style == HX_STYLE_RESPONSES)
        object = hx_api_with(object, "sequence_number", json_integer((json_int_t)call->events));
    hx_buffer text = {0};
    hx_status status = hx_api_dump(call, before, object, "\n\n", &text);
    if (status == HX_OK) {
        call->events++;
        status = hx_http_stream(call->http, EVENTS, text.bytes, text.size);
    }
    free(text.bytes);
    return status;
}

static void end_stream(hx_api_call *call)
{
    hx_http_end(call->http);
    call->http = NULL;
}

hx_status hx_api_end_events(hx_api_call *call)
{
    static const char DONE[] = "data: [DONE]\n\n";
    if (call->style == HX_STYLE_COMPLETIONS)
        HX_TRY(hx_http_stream(call->http, EVENTS, DONE, strlen(DONE)));
    end_stream(call);
    return HX_OK;
}

/* ---- Errors */

static const char TOO_LONG[] = "context_length_exceeded";

/* Rows without a header leave it out. */
#pragma GCC diagnostic ignored "-Wmissing-field-initializers"

static const struct failure {
    hx_status status;
    const char *type, *code;
    hx_http_head head;
} failures[] = {
    {HX_INVALID, "invalid_request_error", NULL, {400}},
    {HX_EXISTS, "invalid_request_error", NULL, {400}},
    {HX_UNSUPPORTED, "invalid_request_error", "unsupported_parameter", {400}},
    {HX_NO_SPACE, "invalid_request_error", "no_space", {400}},
    {HX_UNAUTHENTICATED, "authentication_error", "invalid_api_key", {401, NULL, "WWW-Authenticate", "Bearer"}},
    {HX_DENIED, "permission_error", "permission_denied", {403}},
    {HX_NOT_FOUND, "invalid_request_error", "context_not_found", {404}},
    {HX_BUSY, "rate_limit_error", "rate_limit_exceeded", {429, NULL, "Retry-After", "1"}},
    {HX_UNAVAILABLE, "server_error", "unavailable", {503}},
    {HX_CANCELLED, "server_error", "unavailable", {503}},
    {HX_TIMEOUT, "server_error", "timeout", {504}},
    {HX_IO, "server_error", NULL, {500}}, /* and all others */
};

/* An error's text may have been cut inside a character, or quote bytes that are none. */
static json_t *repaired(const char *bytes, size_t size)
{
    hx_buffer text = {0};
    json_t *string =
        hx_utf8_repair((hx_text){bytes, size}, &text) == HX_OK ? json_stringn(size ? text.bytes : "", text.size) : NULL;
    free(text.bytes);
    return string;
}

/* An error that one field caused starts with its path. */
static json_t *param_of(const hx_api_call *call, const char *message)
{
    if (call->param)
        return repaired(call->param, strlen(call->param));
    return hx_api_is_field(message, strcspn(message, " :.[")) ? repaired(message, strcspn(message, " :")) : NULL;
}

void hx_api_blame_length(hx_api_call *call, const char *param)
{
    call->code = TOO_LONG;
    call->param = param;
}

hx_status hx_api_within(hx_status status, const char *list, size_t index)
{
    return status == HX_OK || status == HX_NO_MEMORY ? status
                                                     : HX_FAIL(status, "%s[%zu]%s", list, index, hx_last_error());
}

static json_t *anthropic_error(const hx_api_call *call, int http_code, const char *message)
{
    static const struct {
        int http_code;
        const char *type;
    } TYPES[] = {{401, "authentication_error"}, {403, "permission_error"}, {404, "not_found_error"},
                 {413, "request_too_large"},    {429, "rate_limit_error"}, {503, "overloaded_error"},
                 {504, "timeout_error"}};
    const char *type = http_code < 500 ? "invalid_request_error" : "api_error";
    for (size_t i = 0; i < HX_COUNT(TYPES); i++)
        type = TYPES[i].http_code == http_code ? TYPES[i].type : type;
    /* Its agents look for these words, and then shorten the conversation. */
    char text[HX_ERROR_BYTES + sizeof "prompt is too long: "];
    snprintf(text, sizeof text, "%s%s", call->code == TOO_LONG ? "prompt is too long: " : "", message);
    return json_pack("{ss s{ss so}}", "type", "error", "error", "type", type, "message", repaired(text, strlen(text)));
}

static json_t *openai_error(const hx_api_call *call, const struct failure *kind, const char *message)
{
    json_t *error = json_pack("{so ss so? ss?}", "message", repaired(message, strlen(message)), "type", kind->type,
                              "param", param_of(call, message), "code", call->code ? call->code : kind->code);
    if (call->style != HX_STYLE_RESPONSES || !call->events)
        return json_pack("{so}", "error", error);
    /* The event's schema has the fields at the top, but the official clients raise an error only for the nested ones.
     */
    json_t *event = hx_api_with(json_copy(error), "type", json_string("error"));
    return hx_api_with(event, "error", error);
}

void hx_api_report(hx_api_call *call, hx_status status)
{
    const struct failure *kind = failures;
    while (kind->status != status && kind + 1 < failures + HX_COUNT(failures))
        kind++;
    hx_http_head head = kind->head;
    head.code = call->http_code ? call->http_code : head.code;
    json_t *error = call->style == HX_STYLE_MESSAGES ? anthropic_error(call, head.code, hx_last_error())
                                                     : openai_error(call, kind, hx_last_error());
    if (call->events) {
        (void)hx_api_send_event(call, error);
    } else if (reply_with(call, head, error) != HX_OK) {
        hx_http_reply_text(call->http, 500, "the server is out of memory\n");
        call->http = NULL;
    }
}

void hx_api_fail(hx_api_call *call, hx_status status)
{
    if (call->http)
        hx_api_report(call, status);
    if (call->http)
        end_stream(call);
}
