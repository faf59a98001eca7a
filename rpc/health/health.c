#include "rpc/health/health.h"

#include "base/clock.h"
#include "rpc/transport/message.h"

#include <grpc/health/v1/health.pb-c.h>

#define STATUS(name) GRPC__HEALTH__V1__HEALTH_CHECK_RESPONSE__SERVING_STATUS__##name
typedef Grpc__Health__V1__HealthCheckResponse__ServingStatus serving_status;

static const char TIER_PREFIX[] = "helixkv.tier.", POOL_SERVICE[] = "helixkv.v1.Pool";
enum { WATCH_MS = 500 };

/* What a name stands for: a tier, or one of these. */
enum { THE_SERVER = HX_TIERS, THE_POOL, NOTHING };

static hx_status receive_subject(hx_call *call, bool runs_model, int *subject_out)
{
    ProtobufCMessage *request;
    hx_cursor no_data;
    HX_TRY(hx_message_receive_request(call, &grpc__health__v1__health_check_request__descriptor, &request, &no_data));
    const char *name = ((const Grpc__Health__V1__HealthCheckRequest *)request)->service;
    bool served = !strcmp(name, "helixkv.v1.Store") || (runs_model && !strcmp(name, HX_ENGINE_SERVICE));
    *subject_out = !*name || served ? THE_SERVER : !strcmp(name, POOL_SERVICE) ? THE_POOL : NOTHING;
    for (hx_tier tier = HX_DEVICE; tier < HX_TIERS; tier++)
        if (!strncmp(name, TIER_PREFIX, strlen(TIER_PREFIX)) && !strcmp(name + strlen(TIER_PREFIX), hx_tier_name(tier)))
            *subject_out = (int)tier;
    hx_message_free(request);
    return HX_OK;
}

/* A sick tier or a lost etcd costs only misses, which is no reason to take the server out of service. A drain is. */
static serving_status status_of(hx_store *store, int subject)
{
    hx_pool_health pool = hx_store_pool_health(store);
    if (subject == THE_SERVER)
        return pool.draining ? STATUS(NOT_SERVING) : STATUS(SERVING);
    if (subject == THE_POOL && pool.on)
        return pool.has_etcd && !pool.isolated && !pool.draining ? STATUS(SERVING) : STATUS(NOT_SERVING);
    if (subject > THE_SERVER)
        return STATUS(SERVICE_UNKNOWN);
    hx_health health = hx_store_health(store, (hx_tier)subject);
    return !health.on ? STATUS(SERVICE_UNKNOWN) : health.degraded ? STATUS(NOT_SERVING) : STATUS(SERVING);
}

static hx_status send_status(hx_call *call, serving_status status)
{
    Grpc__Health__V1__HealthCheckResponse response = GRPC__HEALTH__V1__HEALTH_CHECK_RESPONSE__INIT;
    response.status = status;
    return hx_message_send(call, &response.base);
}

hx_status hx_health_check(hx_store *store, bool runs_model, hx_call *call)
{
    int subject;
    HX_TRY(receive_subject(call, runs_model, &subject));
    serving_status status = status_of(store, subject);
    if (status == STATUS(SERVICE_UNKNOWN))
        return HX_FAIL(HX_NOT_FOUND, "no such service; ask for helixkv.v1.Store, or %sNAME for a tier that is on",
                       TIER_PREFIX);
    hx_call_end_with_next_send(call);
    return send_status(call, status);
}

hx_status hx_health_watch(hx_store *store, bool runs_model, hx_call *call, hx_canceller *ending)
{
    int subject;
    HX_TRY(receive_subject(call, runs_model, &subject));
    hx_call_mark_idle(call);
    for (serving_status sent = STATUS(UNKNOWN); hx_now_ns() < hx_call_deadline(call);) {
        serving_status status = status_of(store, subject);
        if (status != sent)
            HX_TRY(send_status(call, status));
        sent = status;
        if (hx_canceller_pause(ending, WATCH_MS) != HX_OK) {
            if (sent == STATUS(SERVING))
                HX_TRY(send_status(call, STATUS(NOT_SERVING)));
            return HX_FAIL(HX_UNAVAILABLE, "the server is stopping");
        }
        HX_TRY(hx_call_check(call));
    }
    return HX_FAIL(HX_UNAVAILABLE, "the call has reached its time limit; watch again");
}
