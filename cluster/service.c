#include "cluster/service.h"

#include "base/thread.h"
#include "cluster/contexts/hold_handler.h"
#include "cluster/contexts/replica_count.h"
#include "cluster/deletes/delete_apply.h"
#include "cluster/deletes/delete_log.h"
#include "cluster/locate.h"
#include "cluster/membership/roster.h"
#include "cluster/status.h"

enum { HEARTBEATS_PER_TIMEOUT = 4 };

typedef struct pool_call {
    hx_cluster *cluster;
    hx_call *call;
    const hx_grant *grant;
    const void *request;
} pool_call;

/* ---- Work that may take long runs beside the call's thread, which tells the caller that this member is alive */

typedef struct slow_work {
    hx_status (*serve)(const pool_call *in, void *response);
    const pool_call *in;
    void *response;
    hx_canceller ended;
    hx_error result;
} slow_work;

static void *work(void *argument)
{
    slow_work *job = argument;
    hx_error_save(&job->result, job->serve(job->in, job->response));
    hx_canceller_fire(&job->ended);
    return NULL;
}

static hx_status respond_slowly(const pool_call *in, hx_status (*serve)(const pool_call *, void *),
                                ProtobufCMessage *response)
{
    slow_work job = {.serve = serve, .in = in, .response = response};
    hx_canceller_init(&job.ended);
    pthread_t thread;
    HX_TRY(hx_thread_start("pool call", work, &job, &thread));
    while (hx_canceller_pause(&job.ended, in->cluster->node.timeout_ms / HEARTBEATS_PER_TIMEOUT) == HX_OK &&
           hx_call_send(in->call, (hx_span){(const uint8_t *)"", 0}, NULL, 0, NULL) == HX_OK)
        continue;
    pthread_join(thread, NULL);
    if (job.result.status == HX_CANCELLED)
        return HX_FAIL(HX_UNAVAILABLE, "the server is stopping");
    HX_TRY(hx_error_restore(&job.result));
    return hx_message_send_last(in->call, response);
}

static hx_status check_addressee(const pool_call *in, uint64_t member)
{
    if (member != in->cluster->node.id)
        return HX_FAIL(HX_UNAVAILABLE, "another member has that address now");
    return HX_OK;
}

static hx_status serve_hold(const pool_call *in, void *response)
{
    return hx_hold_serve(in->cluster->contexts, in->request, response);
}

static hx_status hold(const pool_call *in)
{
    Helixkv__Internal__HoldResponse response = HELIXKV__INTERNAL__HOLD_RESPONSE__INIT;
    const Helixkv__Internal__HoldRequest *request = in->request;
    HX_TRY(check_addressee(in, request->member));
    return respond_slowly(in, serve_hold, &response.base);
}

static hx_status serve_holds(const pool_call *in, void *response)
{
    return hx_hold_serve_many(in->cluster->contexts, in->request, response);
}

static hx_status hold_many(const pool_call *in)
{
    Helixkv__Internal__HoldManyResponse response = HELIXKV__INTERNAL__HOLD_MANY_RESPONSE__INIT;
    HX_TRY(check_addressee(in, ((const Helixkv__Internal__HoldManyRequest *)in->request)->member));
    hx_status status = respond_slowly(in, serve_holds, &response.base);
    free((void *)response.holds);
    return status;
}

static hx_status serve_delete(const pool_call *in, void *response)
{
    return hx_delete_apply(in->cluster->deletes, in->request, response);
}

static hx_status apply_delete(const pool_call *in)
{
    Helixkv__Internal__ForgetResponse response = HELIXKV__INTERNAL__FORGET_RESPONSE__INIT;
    hx_status status = respond_slowly(in, serve_delete, &response.base);
    free(response.deleted_bits.data);
    return status;
}

static hx_status serve_copy(const pool_call *in, void *response)
{
    (void)response;
    return hx_shard_copy_serve(hx_fetcher_copier(in->cluster->fetcher), in->request, hx_call_deadline(in->call));
}

static hx_status copy_shard(const pool_call *in)
{
    Helixkv__Internal__CopyRunResponse response = HELIXKV__INTERNAL__COPY_RUN_RESPONSE__INIT;
    HX_TRY(check_addressee(in, ((const Helixkv__Internal__CopyRunRequest *)in->request)->member));
    return respond_slowly(in, serve_copy, &response.base);
}

static hx_status store_adoption(const pool_call *in, void *response)
{
    return hx_adoption_store((hx_adoption *)in->request, response);
}

static hx_status adopt(const pool_call *in)
{
    Helixkv__Internal__AdoptResponse response = HELIXKV__INTERNAL__ADOPT_RESPONSE__INIT;
    hx_adoption *adoption;
    HX_TRY(check_addressee(in, ((const Helixkv__Internal__AdoptRequest *)in->request)->member));
    HX_TRY(hx_adoption_receive(in->cluster->adopter, in->call, in->request, &adoption));
    if (!adoption)
        return HX_OK;
    hx_status status =
        respond_slowly(&(pool_call){in->cluster, in->call, in->grant, adoption}, store_adoption, &response.base);
    hx_adoption_free(adoption);
    return status;
}

/* ---- The others */

static hx_status get_manifest(const pool_call *in)
{
    const Helixkv__Internal__GetManifestRequest *request = in->request;
    Helixkv__Internal__GetManifestResponse response = HELIXKV__INTERNAL__GET_MANIFEST_RESPONSE__INIT;
    hx_manifest manifest = {0};
    if (request->key.len == HX_KEY_BYTES &&
        hx_replica_manifest(in->cluster->replicas, (const hx_key *)request->key.data, request->without_chain,
                            &manifest) == HX_OK)
        response.manifest = (ProtobufCBinaryData){manifest.bytes.size, (uint8_t *)manifest.bytes.bytes};
    hx_status status = hx_message_send_last(in->call, &response.base);
    hx_manifest_free(&manifest);
    return status;
}

static hx_status recall_delete(const pool_call *in)
{
    return hx_delete_log_serve(in->cluster->deletes, in->call, in->request);
}

static hx_status describe(const pool_call *in)
{
    HX_TRY(check_addressee(in, ((const Helixkv__Internal__DescribeRequest *)in->request)->member));
    return hx_status_describe(in->cluster, in->call);
}

static hx_status list_replicas(const pool_call *in)
{
    HX_TRY(check_addressee(in, ((const Helixkv__Internal__ListPortionsRequest *)in->request)->member));
    return hx_replica_count_serve(in->cluster->replicas, in->call, in->request);
}

static hx_status find_steps(const pool_call *in)
{
    return hx_find_steps_serve(in->cluster->node.store, in->call, in->request);
}

static hx_status locate(const pool_call *in)
{
    return hx_locate_serve(in->cluster, in->call, in->grant, in->request);
}

static hx_status get_status(const pool_call *in)
{
    HX_TRY(hx_grant_check_rights(in->grant, HX_MAY_OPERATE));
    return hx_status_serve(in->cluster, in->call);
}

static hx_status drain(const pool_call *in)
{
    HX_TRY(hx_grant_check_rights(in->grant, HX_MAY_OPERATE));
    HX_TRY(hx_members_drain(in->cluster->members));
    Helixkv__V1__DrainResponse response = HELIXKV__V1__DRAIN_RESPONSE__INIT;
    return hx_message_send_last(in->call, &response.base);
}

static hx_status retire(const pool_call *in)
{
    HX_TRY(hx_grant_check_rights(in->grant, HX_MAY_OPERATE));
    HX_TRY(hx_roster_retire(&in->cluster->node, ((const Helixkv__V1__RetireRequest *)in->request)->id));
    Helixkv__V1__RetireResponse response = HELIXKV__V1__RETIRE_RESPONSE__INIT;
    return hx_message_send_last(in->call, &response.base);
}

static const struct pool_method {
    const char *path;
    const ProtobufCMessageDescriptor *request;
    hx_status (*serve)(const pool_call *in);
} METHODS[] = {
    {HX_POOL_METHOD("Locate"), &helixkv__v1__locate_request__descriptor, locate},
    {HX_POOL_METHOD("GetStatus"), &helixkv__v1__get_status_request__descriptor, get_status},
    {HX_POOL_METHOD("Drain"), &helixkv__v1__drain_request__descriptor, drain},
    {HX_POOL_METHOD("Retire"), &helixkv__v1__retire_request__descriptor, retire},
    {HX_PEER_METHOD("ListPortions"), &helixkv__internal__list_portions_request__descriptor, list_replicas},
    {HX_PEER_METHOD("Describe"), &helixkv__internal__describe_request__descriptor, describe},
    {HX_PEER_METHOD("GetManifest"), &helixkv__internal__get_manifest_request__descriptor, get_manifest},
    {HX_PEER_METHOD("Hold"), &helixkv__internal__hold_request__descriptor, hold},
    {HX_PEER_METHOD("CopyRun"), &helixkv__internal__copy_run_request__descriptor, copy_shard},
    {HX_PEER_METHOD("HoldMany"), &helixkv__internal__hold_many_request__descriptor, hold_many},
    {HX_PEER_METHOD("Adopt"), &helixkv__internal__adopt_request__descriptor, adopt},
    {HX_PEER_METHOD("Forget"), &helixkv__internal__forget_request__descriptor, apply_delete},
    {HX_PEER_METHOD("Recall"), &helixkv__internal__recall_request__descriptor, recall_delete},
    {HX_PEER_METHOD("FindSteps"), &helixkv__internal__find_steps_request__descriptor, find_steps},
};

hx_status hx_service_run(hx_cluster *cluster, hx_call *call, const hx_grant *grant)
{
    const struct pool_method *method = METHODS;
    while (method < METHODS + HX_COUNT(METHODS) && strcmp(method->path, hx_call_method(call)) != 0)
        method++;
    if (method == METHODS + HX_COUNT(METHODS))
        return HX_FAIL(HX_UNSUPPORTED, "helixkv " HX_VERSION " has no method %s", hx_call_method(call));
    ProtobufCMessage *request;
    HX_TRY(hx_message_receive(call, method->request, &request, &(hx_cursor){0}));
    if (!request)
        return HX_FAIL(HX_INVALID, "the call ended without a %s", method->request->short_name);
    hx_status status = method->serve(&(pool_call){cluster, call, grant, request});
    hx_message_free(request);
    return status;
}
