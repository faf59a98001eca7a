/* The paths, who may use each, and the list of models. */
#include "rpc/http_api/api.h"

#include "base/size.h"
#include "rpc/http_api/anthropic/anthropic.h"
#include "rpc/http_api/openai/openai.h"

#include <assert.h>
#include <time.h>

/* Both makers' clients ask this path, so it has the fields of both. */
static json_t *describe_model(const hx_served_model *model, const char *id)
{
    time_t created = model->loaded_unix_ms / 1000;
    json_int_t context = model->config->max_positions;
    char date[sizeof "2000-01-01T00:00:00Z"] = "";
    struct tm parts;
    if (gmtime_r(&created, &parts))
        (void)strftime(date, sizeof date, "%FT%TZ", &parts);
    return json_pack("{ss ss sI ss sI ss ss ss ss sI}", "id", id, "object", "model", "created", (json_int_t)created,
                     "owned_by", "helixkv", "max_model_len", context, "type", "model", "display_name", id, "created_at",
                     date, "lifecycle", "active", "max_input_tokens", context);
}

static hx_status list_models(hx_api_call *call)
{
    const hx_served_model *model = call->caller.model;
    json_t *list = json_pack("{ss s[] sb}", "object", "list", "data", "has_more", false);
    for (size_t i = 0; i < model->id_count; i++) {
        if (json_array_append_new(hx_json_get(list, "data"), describe_model(model, model->ids[i].text)) != 0) {
            json_decref(list);
            return HX_OUT_OF_MEMORY();
        }
    }
    return hx_api_reply(call, list);
}

static hx_status show_model(hx_api_call *call)
{
    const hx_served_model *model = call->caller.model;
    size_t at = model->id_count - 1;
    HX_TRY(hx_api_check_model(call, call->operand));
    while (at && strcmp(model->ids[at].text, call->operand) != 0)
        at--;
    return hx_api_reply(call, describe_model(model, model->ids[at].text));
}

static const struct endpoint {
    const char *path; /* one that ends with a slash is followed by a name */
    hx_http_method method;
    bool whole_tenant; /* not for a token that has only some namespaces */
    hx_status (*run)(hx_api_call *call);
} endpoints[] = {
    {"/v1/chat/completions", HX_HTTP_POST, false, hx_api_chat},
    {"/v1/completions", HX_HTTP_POST, false, hx_api_complete},
    {"/v1/responses", HX_HTTP_POST, false, hx_api_create_response},
    {"/v1/responses/", HX_HTTP_GET, false, hx_api_show_response},
    {"/v1/responses/", HX_HTTP_DELETE, false, hx_api_delete_response},
    {"/v1/messages", HX_HTTP_POST, false, hx_api_create_message},
    {"/v1/messages/count_tokens", HX_HTTP_POST, false, hx_api_count_tokens},
    {"/v1/models", HX_HTTP_GET, false, list_models},
    {"/v1/models/", HX_HTTP_GET, false, show_model},
    {"/v1/contexts", HX_HTTP_POST, true, hx_api_create_context},
    {"/v1/contexts", HX_HTTP_GET, true, hx_api_list_contexts},
    {"/v1/contexts/", HX_HTTP_GET, false, hx_api_show_context},
    {"/v1/contexts/", HX_HTTP_DELETE, true, hx_api_delete_context},
};

/* One with the request's path: with its method too, if there is one. */
static const struct endpoint *find_endpoint(const hx_http_input *input)
{
    const struct endpoint *found = NULL;
    for (const struct endpoint *row = endpoints; row < endpoints + HX_COUNT(endpoints); row++)
        if (hx_http_path_matches(input->path, row->path) && (!found || row->method == input->method))
            found = row;
    return found;
}

/* By its method and path alone. Every POST runs the model. */
static hx_status authorize(const hx_http_request *request, const hx_grant *grant, hx_call_class *class_out)
{
    const hx_http_input *input = hx_http_input_of(request);
    const struct endpoint *endpoint = find_endpoint(input);
    bool known = endpoint && endpoint->method == input->method;
    *class_out = known && input->method == HX_HTTP_POST ? HX_CALL_LONG : HX_CALL_SHORT;
    if (known && input->method != HX_HTTP_GET)
        HX_TRY(hx_grant_check_rights(grant, HX_MAY_WRITE));
    return known && endpoint->whole_tenant ? hx_grant_check_unscoped(grant) : HX_OK;
}

static hx_status run_endpoint(hx_api_call *call)
{
    static const char *const METHODS[] = {[HX_HTTP_GET] = "GET", [HX_HTTP_POST] = "POST", [HX_HTTP_DELETE] = "DELETE"};
    const hx_http_input *input = hx_http_input_of(call->http);
    const struct endpoint *endpoint = find_endpoint(input);
    if (!endpoint) {
        call->code = "unknown_url";
        return HX_FAIL(
            HX_NOT_FOUND,
            "no such path; this server has /v1/chat/completions, /v1/completions, /v1/responses, /v1/messages, "
            "/v1/models and /v1/contexts");
    }
    if (endpoint->method != input->method) {
        call->http_code = 405;
        return HX_FAIL(HX_INVALID, "this path does not take that method; try %s", METHODS[endpoint->method]);
    }
    if (input->body_bytes > HX_API_MAX_BODY_BYTES) {
        call->http_code = 413;
        call->code = "request_too_large";
        return HX_FAIL(HX_INVALID, "the body is larger than %s; send less", hx_size_format(HX_API_MAX_BODY_BYTES).text);
    }
    call->operand = input->path + strlen(endpoint->path);
    HX_TRY(hx_http_check_client(call->http)); /* it may have waited long for this thread */
    return endpoint->run(call);
}

/* A base URL with a /v1 too many or too few still gets its error in the shape that the client reads. */
static hx_api_style style_of(const hx_http_request *request)
{
    const char *path = hx_http_input_of(request)->path;
    while (!strncmp(path, "/v1/", strlen("/v1/")))
        path += strlen("/v1");
    return !strncmp(path, "/messages", strlen("/messages"))     ? HX_STYLE_MESSAGES
           : !strncmp(path, "/responses", strlen("/responses")) ? HX_STYLE_RESPONSES
                                                                : HX_STYLE_COMPLETIONS;
}

static hx_status check_client(void *call)
{
    return hx_http_check_client(((hx_api_call *)call)->http);
}

static hx_status run_request(void *model, hx_http_request *request, const hx_grant *grant, int64_t deadline_ns)
{
    hx_api_call call = {
        .http = request, .style = style_of(request), .caller = {model, grant, deadline_ns, check_client, &call}};
    hx_status status = run_endpoint(&call);
    hx_error failure;
    hx_error_save(&failure, status);
    if (status != HX_OK)
        hx_api_fail(&call, status);
    assert(!call.http);
    json_decref(call.body);
    return hx_error_restore(&failure);
}

static void refuse(hx_http_request *request, hx_status status)
{
    hx_api_fail(&(hx_api_call){.http = request, .style = style_of(request)}, status);
}

hx_http_service hx_api_service(const hx_served_model *model)
{
    return (hx_http_service){authorize, refuse, run_request, (void *)model};
}
