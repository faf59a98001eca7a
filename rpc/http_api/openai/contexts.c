/* /v1/contexts. */
#include "rpc/http_api/openai/openai.h"
#include "rpc/store/context_service.h"

#include <event2/http.h>
#include <stdlib.h>

enum { PAGE = 100 };

static json_t *describe(const hx_context_info *info)
{
    return json_pack("{ss ss ss sI sI ss sI so}", "name", info->name, "object", "context", "namespace",
                     info->namespace_name, "tokens", (json_int_t)info->tokens, "bytes", (json_int_t)info->bytes, "pin",
                     hx_tier_name(info->pin), "created_at", (json_int_t)(info->created_unix_ms / 1000), "expires_at",
                     info->expires_unix_ms ? json_integer(info->expires_unix_ms / 1000) : json_null());
}

static hx_status read_options(const hx_api_call *call, hx_context_options *options)
{
    int64_t ttl_s = 0;
    HX_TRY(hx_api_count(call, "ttl_seconds", 0, HX_MAX_TTL_MS / 1000, &ttl_s));
    *options = (hx_context_options){hx_json_text(call->body, "name", ""), HX_DISK, .ttl_ms = ttl_s * 1000};
    for (hx_tier tier = HX_DEVICE; tier <= HX_OBJECT; tier++)
        if (!strcmp(hx_json_text(call->body, "pin", ""), hx_tier_name(tier)))
            options->pin = tier;
    return hx_name_check("context", options->name) == HX_OK ? HX_OK : HX_FAIL(HX_INVALID, "name: %s", hx_last_error());
}

hx_status hx_api_create_context(hx_api_call *call)
{
    hx_context_options options;
    HX_TRY(hx_api_read_body(call, HX_API_CONTEXT));
    HX_TRY(read_options(call, &options));
    hx_served_prompt prompt = {0};
    hx_created_context kept;
    hx_status status = hx_api_make_prompt(call, NULL, &prompt);
    if (status == HX_OK)
        status = hx_inference_create_context(&call->caller, &prompt, &options, &kept);
    if (prompt.is_too_long)
        hx_api_blame_length(call, "prompt");
    free(prompt.tokens.bytes);
    HX_TRY(status);
    json_t *context = describe(&kept.info);
    json_object_set_new(context, "cached_tokens", json_integer((json_int_t)kept.cached_tokens));
    return hx_api_reply(call, context);
}

hx_status hx_api_list_contexts(hx_api_call *call)
{
    const char *escaped;
    HX_TRY(hx_api_read_query(call, "after=", &escaped));
    char *after = evhttp_uridecode(escaped, 0, NULL);
    hx_context_info *infos = calloc(PAGE + 1, sizeof *infos); /* one more tells whether a page follows */
    bool whole = after && infos;
    size_t found =
        whole ? hx_context_list(call->caller.model->store, call->caller.grant->tenant, after, PAGE + 1, infos) : 0;
    json_t *rows = json_array();
    for (size_t i = 0; whole && i < HX_MIN(found, PAGE); i++)
        whole = json_array_append_new(rows, describe(&infos[i])) == 0;
    json_t *page = whole ? json_pack("{ss sO sb}", "object", "list", "data", rows, "has_more", found > PAGE) : NULL;
    json_decref(rows);
    free(infos);
    free(after);
    return hx_api_reply(call, page);
}

hx_status hx_api_show_context(hx_api_call *call)
{
    const char *nothing;
    hx_context_info info;
    hx_chain *chain;
    HX_TRY(hx_api_read_query(call, NULL, &nothing));
    HX_TRY(hx_context_open_granted(call->caller.model->store, call->caller.grant, call->operand, &info, &chain));
    hx_chain_free(chain);
    return hx_api_reply(call, describe(&info));
}

hx_status hx_api_delete_context(hx_api_call *call)
{
    const char *nothing;
    size_t blocks;
    HX_TRY(hx_api_read_query(call, NULL, &nothing));
    HX_TRY(hx_context_delete(call->caller.model->store, call->caller.grant->tenant, call->operand, false,
                             call->caller.deadline_ns, &blocks));
    return hx_api_reply(call, json_pack("{ss ss sb}", "name", call->operand, "object", "context", "deleted", true));
}
