#include "rpc/api/engine_service.h"

#include "base/clock.h"
#include "helixkv/v1/engine.pb-c.h"
#include "rpc/dataplane/convert.h"
#include "rpc/transport/message.h"

#include <stdlib.h>

enum { HEARTBEAT_MS = 500 }; /* half of the shortest --timeout */

typedef struct engine_call {
    hx_call *call;
    hx_caller caller;
    hx_served_prompt prompt;
    hx_buffer text; /* for the next response */
    int64_t heartbeat_ns;
} engine_call;

static hx_text text_of(const char *string)
{
    return (hx_text){string, strlen(string)};
}

static hx_status make_prompt(engine_call *own, const Helixkv__V1__Prompt *given, bool as_system_message)
{
    if (!given)
        return HX_FAIL(HX_INVALID, "the request has no prompt");
    if (given->text.len && given->n_token_ids)
        return HX_FAIL(HX_INVALID, "the prompt has both text and token ids; give one");
    hx_prompt_source source = {.text = {(const char *)given->text.data, given->text.len},
                               .as_system_message = as_system_message,
                               .tokens = given->token_ids,
                               .token_count = given->n_token_ids,
                               .context = *given->context ? given->context : NULL,
                               .salt = {(const char *)given->salt.data, given->salt.len}};
    return hx_served_prompt_make(&own->caller, &source, &own->prompt);
}

/* ---- Generate */

static hx_status check_client(void *context)
{
    return hx_call_check(((engine_call *)context)->call);
}

static hx_status keep_text(void *context, const hx_reply_event *event)
{
    return hx_buffer_append(&((engine_call *)context)->text, event->text.bytes, event->text.size);
}

static hx_status send_with_text(engine_call *own, Helixkv__V1__GenerateResponse *response)
{
    response->text = (ProtobufCBinaryData){own->text.size, own->text.bytes};
    own->text.size = 0;
    return hx_message_send(own->call, &response->base);
}

static Helixkv__V1__Token describe_token(hx_candidate candidate)
{
    Helixkv__V1__Token token = HELIXKV__V1__TOKEN__INIT;
    token.id = candidate.token;
    token.logprob = candidate.logprob;
    return token;
}

static hx_status send_token(void *context, const hx_choice *choice, bool ends_text)
{
    (void)ends_text;
    Helixkv__V1__Token chosen = describe_token(choice->chosen), top[HX_MAX_TOP_LOGPROBS], *list[HX_MAX_TOP_LOGPROBS];
    for (uint32_t i = 0; i < choice->top_count; i++) {
        top[i] = describe_token(choice->top[i]);
        list[i] = &top[i];
    }
    Helixkv__V1__GenerateResponse response = HELIXKV__V1__GENERATE_RESPONSE__INIT;
    response.token = &chosen;
    response.top = list;
    response.n_top = choice->top_count;
    return send_with_text(context, &response);
}

static hx_status send_end(engine_call *own, const hx_outcome *outcome)
{
    static const Helixkv__V1__Finish finishes[] = {[HX_FINISH_LENGTH] = HELIXKV__V1__FINISH__FINISH_LENGTH,
                                                   [HX_FINISH_EOS] = HELIXKV__V1__FINISH__FINISH_END_OF_TEXT,
                                                   [HX_FINISH_STOPPED] = HELIXKV__V1__FINISH__FINISH_STOP_STRING};
    Helixkv__V1__GenerateEnd end = HELIXKV__V1__GENERATE_END__INIT;
    end.finish = finishes[outcome->finish];
    end.prompt_tokens = hx_served_prompt_tokens(&own->prompt);
    end.cached_tokens = outcome->cached_tokens;
    end.generated_tokens = outcome->generated_tokens;
    Helixkv__V1__GenerateResponse response = HELIXKV__V1__GENERATE_RESPONSE__INIT;
    response.end = &end;
    hx_call_end_with_next_send(own->call);
    return send_with_text(own, &response);
}

static hx_sampling read_sampling(const Helixkv__V1__GenerateRequest *request)
{
    static const Helixkv__V1__Sampling greedy = HELIXKV__V1__SAMPLING__INIT;
    const Helixkv__V1__Sampling *given = request->sampling ? request->sampling : &greedy;
    return (hx_sampling){.repetition_penalty = given->repetition_penalty,
                         .presence_penalty = given->presence_penalty,
                         .frequency_penalty = given->frequency_penalty,
                         .temperature = given->temperature,
                         .top_k = given->top_k,
                         .top_p = given->top_p,
                         .seed = given->randomness_case ? given->seed : hx_inference_random(),
                         .logprobs = request->logprobs || request->top_logprobs,
                         .top_logprobs = request->top_logprobs};
}

static hx_status generate(engine_call *own, const void *message)
{
    const Helixkv__V1__GenerateRequest *request = message;
    hx_generation generation = {.max_tokens = request->max_tokens ? request->max_tokens : SIZE_MAX,
                                .ignore_eos = request->ignore_eos,
                                .sampling = read_sampling(request),
                                .stop_count = request->n_stop,
                                .on_event = keep_text,
                                .on_token = send_token,
                                .context = own};
    if (request->n_stop > HX_MAX_STOPS)
        return HX_FAIL(HX_INVALID, "stop may have at most %d strings", HX_MAX_STOPS);
    for (size_t i = 0; i < request->n_stop; i++)
        generation.stops[i] = text_of(request->stop[i]);
    hx_ending ending;
    own->caller.check = check_client;
    HX_TRY(make_prompt(own, request->prompt, false));
    HX_TRY(hx_inference_generate(&own->caller, &own->prompt, &generation, 1, &ending));
    return send_end(own, &ending.outcome);
}

/* ---- CreateContext */

/* A client gives up on a server that is silent, and a long prefill is. */
static hx_status send_heartbeat(void *context)
{
    engine_call *own = context;
    if (hx_now_ns() < own->heartbeat_ns)
        return check_client(own);
    own->heartbeat_ns = hx_deadline_in_ms(HEARTBEAT_MS);
    Helixkv__V1__CreateContextResponse response = HELIXKV__V1__CREATE_CONTEXT_RESPONSE__INIT;
    return hx_message_send(own->call, &response.base);
}

static hx_status create_context(engine_call *own, const void *message)
{
    const Helixkv__V1__CreateContextRequest *request = message;
    if (!request->context)
        return HX_FAIL(HX_INVALID, "the request has no context; give its name there");
    hx_context_options options;
    hx_created_context kept;
    own->caller.check = send_heartbeat;
    own->heartbeat_ns = hx_deadline_in_ms(HEARTBEAT_MS);
    HX_TRY(hx_context_options_read(request->context, &options));
    HX_TRY(make_prompt(own, request->prompt, request->chat));
    HX_TRY(hx_inference_create_context(&own->caller, &own->prompt, &options, &kept));
    Helixkv__V1__Context context = hx_context_message(&kept.info);
    Helixkv__V1__CreateContextResponse response = HELIXKV__V1__CREATE_CONTEXT_RESPONSE__INIT;
    response.context = &context;
    response.cached_tokens = kept.cached_tokens;
    response.stored_tokens = kept.stored_tokens;
    return hx_message_send_last(own->call, &response.base);
}

/* ---- Dispatch */

static const struct method {
    const char *path;
    const ProtobufCMessageDescriptor *request;
    hx_status (*run)(engine_call *own, const void *request);
} methods[] = {
    {HX_ENGINE_METHOD("Generate"), &helixkv__v1__generate_request__descriptor, generate},
    {HX_ENGINE_METHOD("CreateContext"), &helixkv__v1__create_context_request__descriptor, create_context},
};

static const struct method *find_method(const char *path)
{
    for (size_t i = 0; i < HX_COUNT(methods); i++)
        if (!strcmp(methods[i].path, path))
            return &methods[i];
    return NULL;
}

static bool has_method(const char *path)
{
    return find_method(path) != NULL;
}

static hx_status authorize(void *model, const char *path, const hx_grant *grant)
{
    (void)model, (void)path;
    HX_TRY(hx_grant_check_not_member(grant));
    return hx_grant_check_rights(grant, HX_MAY_WRITE);
}

static hx_status run_call(void *model, hx_call *call, const hx_grant *grant)
{
    if (!model)
        return HX_FAIL(HX_UNSUPPORTED, "this server runs no model; start it with --model, and a --device-mem above 0");
    const struct method *method = find_method(hx_call_method(call));
    ProtobufCMessage *request;
    hx_cursor no_data;
    HX_TRY(hx_message_receive_request(call, method->request, &request, &no_data));
    hx_call_mark_idle(call);
    engine_call own = {
        .call = call,
        .caller = {.model = model, .grant = grant, .deadline_ns = hx_call_deadline(call), .context = &own}};
    hx_status status = method->run(&own, request);
    free(own.prompt.tokens.bytes);
    free(own.text.bytes);
    hx_message_free(request);
    return status;
}

hx_rpc_service hx_engine_service_methods(const hx_served_model *model)
{
    return (hx_rpc_service){has_method, authorize, run_call, HX_CALL_LONG, (void *)model, .on_fiber = false};
}
