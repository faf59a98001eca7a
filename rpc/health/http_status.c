#include "rpc/health/http_status.h"

#include "kvstore/remote_source.h"

#include <jansson.h>
#include <stdlib.h>

typedef hx_status page_writer(const hx_http_status *pages, bool in_full, FILE *body);

static hx_status write_metrics(const hx_http_status *pages, bool in_full, FILE *body)
{
    if (!in_full)
        return HX_DENIED;
    hx_metrics_print(hx_store_metrics(pages->store), body);
    hx_metrics_print(&pages->metrics->own, body);
    if (pages->metrics->engine)
        hx_metrics_print(pages->metrics->engine, body);
    return HX_OK;
}

static json_t *describe(hx_health *health)
{
    if (!health->degraded)
        return json_pack("{ss}", "status", health->loading ? "loading" : health->on ? "ok" : "off");
    json_t *cause = json_string(health->cause);
    return json_pack("{ss sb so}", "status", "degraded", "writable", health->writable, "cause",
                     cause ? cause : json_string(hx_error_text_to_ascii(health->cause)));
}

static const char *state_of(hx_pool_health pool, bool degraded)
{
    if (pool.draining)
        return pool.drained ? "drained" : "draining";
    return degraded || (pool.on && (!pool.has_etcd || pool.isolated)) ? "degraded" : "ok";
}

static json_t *describe_pool(hx_pool_health pool)
{
    const char *cause = pool.isolated
                            ? "neither etcd nor another member answers, so it serves nothing that it has stored"
                        : !pool.has_etcd ? "etcd is out of reach, so nothing can be named or deleted"
                                         : NULL;
    return json_pack("{ss sb sb ss*}", "status", state_of(pool, false), "etcd_reachable", pool.has_etcd, "isolated",
                     pool.isolated, "cause", cause);
}

/* Always with the code 200: it is a liveness probe, and a restart would mend none of this and undo a drain. */
static hx_status write_health(const hx_http_status *pages, bool in_full, FILE *body)
{
    json_t *tiers = json_object();
    bool degraded = false, loading = false, whole = true;
    for (hx_tier tier = HX_DEVICE; tier < HX_TIERS; tier++) {
        hx_health health = hx_store_health(pages->store, tier);
        degraded = degraded || health.degraded;
        loading = loading || health.loading;
        whole = json_object_set_new(tiers, hx_tier_name(tier), describe(&health)) == 0 && whole;
    }
    hx_pool_health pool = hx_store_pool_health(pages->store);
    json_t *report = json_pack("{ss so}", "status", state_of(pool, degraded), "tiers", tiers);
    if (loading)
        whole = json_object_set_new(report, "loading", json_true()) == 0 && whole;
    if (in_full && pool.on)
        whole = json_object_set_new(report, "pool", describe_pool(pool)) == 0 && whole;
    if (!in_full)
        json_object_del(report, "tiers");
    whole = whole && json_dumpf(report, body, 0) == 0 && fputc('\n', body) != EOF;
    json_decref(report);
    return whole ? HX_OK : HX_OUT_OF_MEMORY();
}

static bool is_operator(const hx_tenants *tenants, const char *authorization)
{
    const hx_grant *grant;
    return hx_tenants_authenticate(tenants, authorization, strlen(authorization), &grant) == HX_OK &&
           grant->rights >= HX_MAY_OPERATE;
}

static void send_page(const hx_http_status *pages, hx_http_request *request, const char *content_type,
                      page_writer *write)
{
    static const char WRONG_METHOD[] = "this path takes only GET and HEAD\n";
    const hx_http_input *input = hx_http_input_of(request);
    if (input->method != HX_HTTP_GET) {
        hx_http_reply(request, (hx_http_head){405, "text/plain", "Allow", "GET, HEAD"}, WRONG_METHOD,
                      strlen(WRONG_METHOD));
        return;
    }
    char *bytes = NULL;
    size_t size = 0;
    FILE *body = open_memstream(&bytes, &size);
    hx_status status = body ? write(pages, is_operator(pages->guard, input->authorization), body) : HX_NO_MEMORY;
    bool written = status == HX_OK && !ferror(body);
    if (body && fclose(body) == 0 && written)
        hx_http_reply(request, (hx_http_head){.code = 200, .content_type = content_type}, bytes, size);
    else if (status == HX_DENIED)
        hx_http_reply_text(request, 403, "this path needs an operator's token; send 'Authorization: Bearer TOKEN'\n");
    else
        hx_http_reply_text(request, 500, "the server is out of memory\n");
    free(bytes);
}

static void take_metrics(void *status, hx_http_request *request)
{
    send_page(status, request, "text/plain; version=0.0.4; charset=utf-8", write_metrics);
}

static void take_health(void *status, hx_http_request *request)
{
    send_page(status, request, "application/json", write_health);
}

void hx_http_status_routes(hx_http_status *pages, hx_http_route routes_out[HX_STATUS_ROUTES])
{
    routes_out[0] = (hx_http_route){"/metrics", take_metrics, pages};
    routes_out[1] = (hx_http_route){"/health", take_health, pages};
}
