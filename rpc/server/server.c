#include "rpc/server/server.h"

#include "base/clock.h"
#include "base/error.h"
#include "base/log.h"
#include "base/thread.h"
#include "rpc/api/engine_service.h"
#include "rpc/health/http_status.h"
#include "rpc/health/standard_services.h"
#include "rpc/openai/api.h"
#include "rpc/server/worker_pool.h"
#include "rpc/store/store_service.h"
#include "rpc/transport/message.h"

#include <openssl/crypto.h>
#include <stdlib.h>
#include <unistd.h>

/* docs/rpc.md states these limits. */
enum { MAX_CALLS_PER_CONNECTION = 128 };
enum { MAX_CALL_MS = 60 * 60 * 1000, STOP_GRACE_MS = 1000, LEASE_POLL_US = 1000 };
#define BUFFER_BYTES HX_GIB
/* docs/operations.md and docs/serving.md state these. */
enum { STATUS_BODY_BYTES = 8192, STATUS_CONNECTIONS = 256, STATUS_SILENCE_S = 10, MODEL_CONNECTIONS = 2048 };
/* The spare ones prepare requests or send replies, so that it is the scheduler's queue that fills. */
enum { MAX_MODEL_THREADS = 1024, SPARE_MODEL_THREADS = 16 };

/* A member's calls on runs, and its others, which may wait for calls on runs and so must not crowd them out. */
enum { RUN_LANE, PEER_LANE, MEMBER_LANES, MEMBER_THREADS = 256 };
#define PEER_METHODS "/helixkv.internal.Peer/"
static const hx_grant MEMBER = {.tenant = HX_DEFAULT_TENANT, .rights = HX_MAY_WRITE, .is_member = true};

struct hx_rpc_server {
    const hx_tenants *tenants;
    const hx_served_model *model; /* or NULL */
    const hx_pool_service *pool;  /* or NULL */
    hx_call_counters member_calls;
    hx_store_service service;
    hx_standard_calls standard;
    hx_http *http; /* or NULL */
    hx_http_status status_pages;
    hx_listener *listener;
    pthread_t acceptor;
    hx_call_queue *queue; /* its lanes are the store's, a tenant each, then the model's, and then the members' */
    size_t lane_count;
    hx_counter calls_failed, calls_denied;
    hx_histogram call_seconds;
};

/* ---- Workers */

static bool calls_one_of(const hx_call *call, const char *prefix)
{
    return !strncmp(hx_call_method(call), prefix, strlen(prefix));
}

static hx_status dispatch(hx_rpc_server *server, hx_admitted_call next)
{
    if (next.request)
        return hx_openai_run(server->model, next.request, next.grant, hx_deadline_in_ms(MAX_CALL_MS));
    if (hx_engine_service_has(hx_call_method(next.call)))
        return hx_engine_service_run(server->model, next.call, next.grant);
    if (calls_one_of(next.call, HX_POOL_METHOD("")) || calls_one_of(next.call, PEER_METHODS))
        return server->pool->run(server->pool->cluster, next.call, next.grant);
    return hx_store_service_run(&server->service, next.call, next.grant);
}

static void run_call(void *argument, hx_admitted_call next)
{
    hx_rpc_server *server = argument;
    int64_t start_ns = hx_now_ns();
    hx_status status = dispatch(server, next);
    hx_histogram_observe(&server->call_seconds, hx_now_ns() - start_ns);
    if (status != HX_OK) {
        server->calls_failed++;
        bool our_fault = status == HX_IO || status == HX_CORRUPT || status == HX_NO_MEMORY;
        hx_log(our_fault ? HX_LOG_WARNING : HX_LOG_DEBUG, "a call failed: %s", hx_last_error());
    }
    if (next.call)
        hx_call_finish(next.call, status);
}

/* ---- The acceptor */

static hx_status queue_call(hx_rpc_server *server, hx_admitted_call call, bool runs_model)
{
    size_t tenant_count = server->tenants ? server->tenants->count : 1;
    size_t lane = call.grant->tenant_index + (runs_model && server->model ? tenant_count : 0);
    if (call.grant->is_member)
        lane = server->lane_count - MEMBER_LANES + (calls_one_of(call.call, PEER_METHODS) ? PEER_LANE : RUN_LANE);
    return hx_call_queue_add(server->queue, lane, call);
}

static hx_status deny(hx_rpc_server *server, hx_status status)
{
    server->calls_denied++;
    hx_log(HX_LOG_DEBUG, "a call was denied: %s", hx_last_error());
    return status;
}

static hx_status authenticate(const hx_rpc_server *server, hx_span header, const hx_grant **grant_out)
{
    const char *members = server->pool ? server->pool->authorization : NULL;
    if (!members || header.size != strlen(members) || CRYPTO_memcmp(header.bytes, members, header.size) != 0)
        return hx_tenants_authenticate(server->tenants, (const char *)header.bytes, header.size, grant_out);
    *grant_out = &MEMBER;
    return HX_OK;
}

static hx_status authorize(const hx_rpc_server *server, const hx_call *call, const hx_grant *grant)
{
    if (calls_one_of(call, PEER_METHODS))
        return grant->is_member ? HX_OK : HX_FAIL(HX_DENIED, "only members of this server's pool may call that");
    if (calls_one_of(call, HX_POOL_METHOD("")) && !grant->is_member)
        return server->pool ? HX_OK : HX_FAIL(HX_UNSUPPORTED, "this server is in no pool; start it with --etcd");
    if (hx_engine_service_has(hx_call_method(call)) && !grant->is_member)
        return hx_grant_check_rights(grant, HX_MAY_WRITE);
    return hx_store_service_authorize(hx_call_method(call), grant);
}

/* By its headers alone, so a caller without the right gets no thread, no place to wait and no message read. */
static hx_status admit(hx_rpc_server *server, hx_call *call)
{
    hx_admitted_call admitted = {.call = call};
    hx_status status = authenticate(server, hx_call_authorization(call), &admitted.grant);
    if (status == HX_OK)
        status = authorize(server, call, admitted.grant);
    if (status == HX_OK)
        return queue_call(server, admitted, hx_engine_service_has(hx_call_method(call)));
    return status == HX_UNSUPPORTED ? status : deny(server, status);
}

/* The same on the HTTP listener's thread, where the body has come already. */
static void admit_request(void *argument, hx_http_request *request)
{
    hx_rpc_server *server = argument;
    const char *header = hx_http_input_of(request)->authorization;
    bool runs_model = false;
    hx_admitted_call admitted = {.request = request, .body_bytes = hx_http_input_of(request)->body_bytes};
    hx_status status = hx_tenants_authenticate(server->tenants, header, strlen(header), &admitted.grant);
    if (status == HX_OK)
        status = hx_openai_authorize(request, admitted.grant, &runs_model);
    status = status == HX_OK ? queue_call(server, admitted, runs_model) : deny(server, status);
    if (status != HX_OK)
        hx_openai_refuse(request, status);
}

static void *accept_calls(void *argument)
{
    hx_rpc_server *server = argument;
    for (hx_call *call; (call = hx_listener_accept(server->listener));) {
        hx_status status = hx_standard_calls_take(&server->standard, call) ? HX_OK : admit(server, call);
        if (status != HX_OK)
            hx_call_refuse(call, status);
    }
    return NULL;
}

/* ---- Start and stop */

static void add_metrics(hx_rpc_server *server)
{
    hx_metrics *metrics = &server->service.metrics;
    hx_metric_group rpc = {.name = "rpc"};
    hx_metrics_add(metrics, rpc, "calls_failed", HX_COUNTER, &server->calls_failed, "Calls that ended with an error.");
    hx_metrics_add(metrics, rpc, "calls_denied", HX_COUNTER, &server->calls_denied,
                   "Calls with no known token, or no right to their method.");
    hx_metrics_add(metrics, rpc, "leases", HX_GAUGE, &server->service.leases, "Leases that gets hold.");
    hx_metrics_add(metrics, rpc, "local_calls", HX_COUNTER, &server->service.local_calls,
                   "Calls through shared memory.");
    hx_metrics_add_histogram(metrics, rpc, "call_seconds", &server->call_seconds,
                             "Time for which a call has a thread.");
}

static hx_status open_http(hx_rpc_server *server, const hx_rpc_server_options *options)
{
    hx_http_options limits = {*options->http, NULL, STATUS_BODY_BYTES, STATUS_CONNECTIONS, STATUS_SILENCE_S};
    if (server->model) /* a body that is somewhat too large still gets an error in OpenAI's shape */
        limits = (hx_http_options){*options->http, options->credentials, 2 * (size_t)HX_OPENAI_MAX_BODY_BYTES,
                                   MODEL_CONNECTIONS, (int)(options->stall_ms / 1000)};
    HX_TRY(hx_http_open(&limits, &server->http));
    server->status_pages = (hx_http_status){&server->service, options->guard_status ? server->tenants : NULL};
    hx_http_add_status(server->http, &server->status_pages);
    if (server->model) /* all other paths, so that a base URL without /v1 is told of it */
        hx_http_add(server->http, (hx_http_route){"/", admit_request, server});
    return HX_OK;
}

static void add_pool(hx_rpc_server *server, const hx_pool_service *pool)
{
    server->pool = pool;
    server->service.in_pool = true;
    pool->add_metrics(pool->cluster, &server->service.metrics);
}

static hx_call_quota model_quota(const hx_served_model *model)
{
    uint32_t wanted = model->max_requests + SPARE_MODEL_THREADS, threads = HX_MIN(wanted, MAX_MODEL_THREADS);
    return (hx_call_quota){threads, HX_MIN(wanted - threads, HX_MAX_WAITING_CALLS)};
}

static hx_status open_queue(hx_rpc_server *server)
{
    const hx_tenants *tenants = server->tenants;
    hx_lane_options lanes[2 * HX_MAX_TENANTS + MEMBER_LANES];
    hx_call_quota without_tenants[] = {{HX_MAX_RUNNING_CALLS, HX_MAX_WAITING_CALLS},
                                       server->model ? model_quota(server->model) : (hx_call_quota){0}};
    for (size_t kind = 0; kind < (server->model ? 2 : 1); kind++)
        for (uint32_t i = 0; i < (tenants ? tenants->count : 1); i++)
            lanes[server->lane_count++] =
                (hx_lane_options){tenants ? tenants->calls[i] : without_tenants[kind], &server->service.calls[i]};
    for (int i = 0; server->pool && i < MEMBER_LANES; i++)
        lanes[server->lane_count++] = (hx_lane_options){{MEMBER_THREADS, HX_MAX_WAITING_CALLS}, &server->member_calls};
    hx_call_queue_options queue = {.store = server->service.store,
                                   .metrics = &server->service.metrics,
                                   .tenant_count = tenants ? tenants->count : 0,
                                   .lanes = lanes,
                                   .lane_count = server->lane_count,
                                   .run = run_call,
                                   .context = server};
    return hx_call_queue_open(&queue, &server->queue);
}

hx_status hx_rpc_server_start(hx_store *store, const hx_rpc_server_options *options, hx_rpc_server **server_out)
{
    uint32_t tenant_count = options->tenants ? options->tenants->count : 1;
    hx_rpc_server *server = malloc(sizeof *server);
    if (!server)
        return HX_OUT_OF_MEMORY();
    *server = (hx_rpc_server){.service = {.store = store, .join_ms = options->stall_ms},
                              .tenants = options->tenants,
                              .model = options->model};
    if (server->model)
        server->service.engine_metrics = hx_scheduler_metrics(server->model->scheduler);
    if (options->pool)
        add_pool(server, options->pool);
    add_metrics(server);
    hx_standard_calls_init(&server->standard, store, server->model != NULL, &server->service.metrics);
    if (hx_memory_regions_open(tenant_count, &server->service.metrics, &server->service.registry) != HX_OK)
        hx_log(HX_LOG_WARNING, "%s; clients on this host will use gRPC", hx_last_error());
    hx_listener_options listening = {.address = options->address,
                                     .credentials = options->credentials,
                                     .stall_ms = options->stall_ms,
                                     .max_call_ms = MAX_CALL_MS,
                                     .buffer_bytes = BUFFER_BYTES,
                                     .max_calls_per_connection = MAX_CALLS_PER_CONNECTION};
    hx_status status = open_queue(server);
    if (status == HX_OK)
        status = hx_listener_open(&listening, &server->listener);
    if (status != HX_OK)
        goto free_server;
    if (options->http && (status = open_http(server, options)) != HX_OK)
        goto close_listener;
    if (hx_thread_start("acceptor", accept_calls, server, &server->acceptor) != HX_OK) {
        status = HX_FAIL(HX_NO_MEMORY, "cannot start the server's thread");
        goto close_listener;
    }
    /* Last, since its requests start workers, which only a stop ends. */
    status = server->http ? hx_http_start(server->http) : HX_OK;
    if (status == HX_OK)
        *server_out = server;
    else
        hx_rpc_server_stop(server);
    return status;

close_listener:
    hx_http_close(server->http);
    hx_listener_stop(server->listener);
    hx_listener_cancel_calls(server->listener);
    hx_listener_close(server->listener);
free_server:
    hx_call_queue_close(server->queue);
    hx_memory_regions_close(server->service.registry);
    free(server);
    return status;
}

const hx_address *hx_rpc_server_address(const hx_rpc_server *server)
{
    return hx_listener_address(server->listener);
}

const hx_address *hx_rpc_server_http_address(const hx_rpc_server *server)
{
    return server->http ? hx_http_address(server->http) : NULL;
}

void hx_rpc_server_stop(hx_rpc_server *server)
{
    hx_listener_stop(server->listener);
    pthread_join(server->acceptor, NULL);

    int64_t deadline_ns = hx_deadline_in_ms(STOP_GRACE_MS);
    hx_standard_calls_stop(&server->standard, deadline_ns);
    hx_call_queue_stop(server->queue, deadline_ns);

    hx_listener_cancel_calls(server->listener);
    if (server->http)
        hx_http_cancel_requests(server->http);
    hx_standard_calls_stop(&server->standard, INT64_MAX);
    hx_call_queue_stop(server->queue, INT64_MAX);
    hx_http_close(server->http); /* which until now could add to the queue, and read its metrics */
    hx_call_queue_close(server->queue);
    hx_memory_regions_close(server->service.registry);
    hx_listener_close(server->listener);
    /* With every connection gone, gRPC's own threads are at most a step from returning the last bytes lent to them. */
    while (server->service.leases)
        usleep(LEASE_POLL_US);
    free(server);
}
