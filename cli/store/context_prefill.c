#include "cli/store/context_prefill.h"

#include "base/arith.h"
#include "base/error.h"
#include "base/text/unicode.h"
#include "cli/common/prompt.h"
#include "client/connection.h"
#include "helixkv/v1/engine.pb-c.h"

#include <stdlib.h>

/* The responses before the last one only show that the server is at work. */
static hx_status await_result(const hx_remote *remote, hx_call *call)
{
    hx_client_result stored = {.struct_size = sizeof stored};
    size_t tokens = 0;
    for (;;) {
        ProtobufCMessage *message;
        hx_cursor no_data;
        HX_TRY(hx_message_receive(call, &helixkv__v1__create_context_response__descriptor, &message, &no_data));
        if (!message)
            break;
        const Helixkv__V1__CreateContextResponse *response = (const Helixkv__V1__CreateContextResponse *)message;
        tokens = response->context ? response->context->tokens : 0;
        stored.tokens = response->stored_tokens;
        stored.new_tokens = stored.tokens - HX_MIN(response->cached_tokens, stored.tokens);
        hx_message_free(message);
    }
    if (!tokens)
        return HX_FAIL(HX_IO, "the server ended the call without describing the context");
    return hx_remote_report_put(remote, remote->options->operand, tokens, &stored);
}

static hx_status send_text(const hx_remote *remote, hx_text text)
{
    hx_client_transfer wanted = {0};
    hx_remote_name_put(remote, remote->options->operand, &wanted);
    Helixkv__V1__ContextOptions context = HELIXKV__V1__CONTEXT_OPTIONS__INIT;
    context.name = (char *)wanted.context;
    context.pin = (Helixkv__V1__Tier)wanted.pin;
    context.ttl_ms = wanted.ttl_ms;
    Helixkv__V1__Prompt prompt = HELIXKV__V1__PROMPT__INIT;
    prompt.text = (ProtobufCBinaryData){text.size, (uint8_t *)text.bytes};
    prompt.salt = (ProtobufCBinaryData){remote->chain.salt_bytes, (uint8_t *)remote->chain.salt};
    Helixkv__V1__CreateContextRequest request = HELIXKV__V1__CREATE_CONTEXT_REQUEST__INIT;
    request.context = &context;
    request.prompt = &prompt;
    request.chat = hx_option_number(remote->options, HX_OPT_CHAT) != 0;
    hx_client_task task = hx_client_task_start(remote->client);
    hx_call *call;
    HX_TRY(hx_client_task_begin(&task, HX_ENGINE_METHOD("CreateContext"), &request.base, true, &call));
    hx_status status = await_result(remote, call);
    hx_call_free(call);
    return status;
}

hx_status hx_context_prefill(const hx_remote *remote, hx_option source)
{
    char *bytes;
    size_t size;
    HX_TRY(hx_prompt_read(hx_prompt_from(remote->options, source), &bytes, &size));
    hx_status status = send_text(remote, (hx_text){bytes, size});
    free(bytes);
    return status;
}
