#include "rpc/http_status.h"

#include <jansson.h>

static hx_status write_metrics(void *context, FILE *body)
{
    const hx_store_service *service = context;
    hx_metrics_print(hx_store_metrics(service->store), body);
    hx_metrics_print(&service->metrics, body);
    return HX_OK;
}

static json_t *describe(hx_health *health)
{
    if (!health->degraded)
        return json_pack("{ss}", "status", health->on ? "ok" : "off");
    json_t *cause = json_string(health->cause);
    return json_pack("{ss sb so}", "status", "degraded", "writable", health->writable, "cause",
                     cause ? cause : json_string(hx_error_text_to_ascii(health->cause)));
}

static hx_status write_health(void *store, FILE *body)
{
    json_t *tiers = json_object();
    bool degraded = false, whole = true;
    for (hx_level level = HX_DEVICE; level < HX_LEVELS; level++) {
        hx_health health = hx_store_health(store, level);
        degraded = degraded || health.degraded;
        whole = json_object_set_new(tiers, hx_level_name(level), describe(&health)) == 0 && whole;
    }
    json_t *report = json_pack("{ss so}", "status", degraded ? "degraded" : "ok", "tiers", tiers);
    whole = whole && json_dumpf(report, body, 0) == 0 && fputc('\n', body) != EOF;
    json_decref(report);
    return whole ? HX_OK : HX_OUT_OF_MEMORY();
}

void hx_http_add_status(hx_http *http, hx_store_service *service)
{
    hx_http_add(http, (hx_http_route){"/metrics", "text/plain; version=0.0.4; charset=utf-8", write_metrics, service});
    hx_http_add(http, (hx_http_route){"/health", "application/json", write_health, service->store});
}
