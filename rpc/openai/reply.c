/* Replies, server-sent events and errors, in OpenAI's shapes. */
#include "rpc/openai/call.h"

#include <stdlib.h>

static const hx_http_head EVENTS = {200, "text/event-stream; charset=utf-8", "Cache-Control", "no-cache"};

static int append_dumped(const char *bytes, size_t size, void *buffer)
{
    return hx_buffer_append(buffer, bytes, size) == HX_OK ? 0 : -1;
}

/* Nine digits tell any two float32 apart. */
static hx_status dump(const char *before, json_t *object, const char *after, hx_buffer *text)
{
    bool whole = object && append_dumped(before, strlen(before), text) == 0 &&
                 json_dump_callback(object, append_dumped, text, JSON_COMPACT | JSON_REAL_PRECISION(9)) == 0 &&
                 append_dumped(after, strlen(after), text) == 0;
    json_decref(object);
    return whole ? HX_OK : HX_OUT_OF_MEMORY();
}

static hx_status reply_with(hx_api_call *call, hx_http_head head, json_t *object)
{
    hx_buffer text = {0};
    hx_status status = dump("", object, "\n", &text);
    head.content_type = "application/json";
    if (status == HX_OK) {
        hx_http_reply(call->http, head, text.bytes, text.size);
        call->http = NULL;
    }
    free(text.bytes);
    return status;
}

hx_status hx_api_reply(hx_api_call *call, json_t *object)
{
    return reply_with(call, (hx_http_head){.code = 200}, object);
}

hx_status hx_api_send_event(hx_api_call *call, json_t *object)
{
    hx_buffer text = {0};
    hx_status status = dump("data: ", object, "\n\n", &text);
    if (status == HX_OK) {
        call->streaming = true;
        status = hx_http_stream(call->http, EVENTS, text.bytes, text.size);
    }
    free(text.bytes);
    return status;
}

hx_status hx_api_end_events(hx_api_call *call)
{
    static const char DONE[] = "data: [DONE]\n\n";
    HX_TRY(hx_http_stream(call->http, EVENTS, DONE, strlen(DONE)));
    hx_http_end(call->http);
    call->http = NULL;
    return HX_OK;
}

/* ---- Errors */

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
    call->code = "context_length_exceeded";
    call->param = param;
}

void hx_api_fail(hx_api_call *call, hx_status status)
{
    const struct failure *kind = failures;
    while (kind->status != status && kind + 1 < failures + HX_COUNT(failures))
        kind++;
    const char *message = hx_last_error();
    json_t *error =
        json_pack("{s{so ss so? ss?}}", "error", "message", repaired(message, strlen(message)), "type", kind->type,
                  "param", param_of(call, message), "code", call->code ? call->code : kind->code);
    hx_http_head head = kind->head;
    head.code = call->http_code ? call->http_code : head.code;
    if (call->streaming) {
        (void)hx_api_send_event(call, error);
        hx_http_end(call->http);
    } else if (reply_with(call, head, error) != HX_OK) {
        hx_http_reply_text(call->http, 500, "the server is out of memory\n");
    }
    call->http = NULL;
}
