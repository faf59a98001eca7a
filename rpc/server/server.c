#include "rpc/server/server.h"

#include "base/arith.h"
#include "base/clock.h"
#include "base/error.h"
#include "base/log.h"
#include "base/size.h"
#include "rpc/server/worker_pool.h"

#include <openssl/crypto.h>
#include <stdlib.h>
#include <string.h>

/* docs/reference/protocols.md states these limits. */
enum { MAX_CALLS_PER_CONNECTION = 1024, MEMBER_THREADS = 256, STOP_GRACE_MS = 1000 };
enum { THREADS_PER_CORE = 2, MIN_THREADS = 4 };
/* Calls that have waited for the store may hold this share of the host's memory. The cap keeps their stacks well within
 * the kernel's usual limit on mappings. */
enum { SET_ASIDE_SHARE = 16 };
#define MAX_SET_ASIDE_BYTES (4 * HX_GIB)

static const hx_grant MEMBER = {.tenant = HX_DEFAULT_TENANT, .rights = HX_MAY_WRITE, .is_member = true};

struct hx_rpc_server {
    hx_rpc_server_options options;
    hx_http *http; /* or NULL */
    hx_listener *listener;
    hx_worker_pools *workers;
    size_t tenant_workers[HX_CALL_CLASSES]; /* the index of the first tenant's worker pool; the others' follow it */
    size_t member_workers[HX_CALL_CLASSES];
    hx_call_counters member_calls;
    hx_counter calls_failed, calls_denied;
    hx_transport_counters transports;
    hx_histogram call_seconds;
};

/* ---- Workers */

static void run_call(void *argument, hx_admitted_call next)
{
    hx_rpc_server *server = argument;
    const hx_http_service *http = &server->options.http_service;
    int64_t start_ns = hx_now_ns();
    if (next.call)
        hx_call_accept_transport(next.call, next.grant);
    hx_status status = next.call
                           ? next.service->run(next.service->context, next.call, next.grant)
                           : http->run(http->context, next.request, next.grant, hx_deadline_in_ms(HX_MAX_CALL_MS));
    hx_histogram_observe(&server->call_seconds, hx_now_ns() - start_ns);
    if (status != HX_OK) {
        server->calls_failed++;
        bool our_fault = status == HX_IO || status == HX_CORRUPT || status == HX_NO_MEMORY;
        hx_log(our_fault ? HX_LOG_WARNING : HX_LOG_DEBUG, "a call failed: %s", hx_last_error());
    }
    if (next.call)
        hx_call_finish(next.call, status);
}

/* ---- Admission */

static hx_status queue_call(hx_rpc_server *server, hx_admitted_call call, hx_call_class call_class)
{
    size_t index = call.grant->is_member ? server->member_workers[call_class]
                                         : server->tenant_workers[call_class] + call.grant->tenant_index;
    return hx_worker_pools_add(server->workers, index, call);
}

static hx_status deny(hx_rpc_server *server, hx_status status)
{
    server->calls_denied++;
    hx_log(HX_LOG_DEBUG, "a call was denied: %s", hx_last_error());
    return status;
}

static hx_status authenticate(const hx_rpc_server *server, hx_span header, const hx_grant **grant_out)
{
    const char *members = server->options.member_authorization;
    if (!members || header.size != strlen(members) || CRYPTO_memcmp(header.bytes, members, header.size) != 0)
        return hx_tenants_authenticate(server->options.tenants, (const char *)header.bytes, header.size, grant_out);
    *grant_out = &MEMBER;
    return HX_OK;
}

static const hx_rpc_service *find_service(const hx_rpc_server *server, const char *method)
{
    const hx_rpc_service *service = server->options.services;
    while (service->has_method && !service->has_method(method))
        service++;
    return service;
}

/* By its headers alone, so a caller without the right gets no thread, no place to wait and no message read. */
static hx_status admit(hx_rpc_server *server, hx_call *call)
{
    const hx_rpc_service *service = find_service(server, hx_call_method(call));
    hx_admitted_call admitted = {.call = call, .service = service};
    hx_status status = authenticate(server, hx_call_authorization(call), &admitted.grant);
    /* These two only carry the data of calls that have been authorized. */
    if (status == HX_OK && hx_call_is_stripe(call))
        return hx_call_hand_to_striped_call(call, admitted.grant);
    if (status == HX_OK && hx_call_is_ucx_link(call))
        return hx_call_serve_ucx_link(call, admitted.grant);
    if (status == HX_OK)
        status = service->authorize(service->context, hx_call_method(call), admitted.grant);
    if (status == HX_OK)
        return queue_call(server, admitted, service->call_class);
    return status == HX_UNSUPPORTED ? status : deny(server, status);
}

/* The same on the HTTP listener's thread, where the body has come already. */
static void admit_request(void *argument, hx_http_request *request)
{
    hx_rpc_server *server = argument;
    const hx_http_service *service = &server->options.http_service;
    const char *header = hx_http_input_of(request)->authorization;
    hx_call_class call_class = HX_CALL_SHORT;
    hx_admitted_call admitted = {.request = request, .body_bytes = hx_http_input_of(request)->body_bytes};
    hx_status status = hx_tenants_authenticate(server->options.tenants, header, strlen(header), &admitted.grant);
    if (status == HX_OK)
        status = service->authorize(request, admitted.grant, &call_class);
    status = status == HX_OK ? queue_call(server, admitted, call_class) : deny(server, status);
    if (status != HX_OK)
        service->refuse(request, status);
}

static void accept_call(void *argument, hx_call *call)
{
    hx_rpc_server *server = argument;
    const hx_open_service *open = &server->options.open_service;
    hx_status status = open->take(open->context, call) ? HX_OK : admit(server, call);
    if (status != HX_OK)
        hx_call_refuse(call, status);
}

static void accept_local_call(void *server, hx_call *call)
{
    hx_status status = admit(server, call);
    if (status != HX_OK)
        hx_call_refuse(call, status);
}

/* ---- Start and stop */

static void add_metrics(hx_rpc_server *server)
{
    hx_metrics *metrics = &server->options.metrics->own;
    hx_metric_group rpc = {.name = "rpc"};
    hx_metrics_add(metrics, rpc, "calls_failed", HX_COUNTER, &server->calls_failed, "Calls that ended with an error.");
    hx_metrics_add(metrics, rpc, "calls_denied", HX_COUNTER, &server->calls_denied,
                   "Calls with no known token, or no right to their method.");
    hx_metrics_add(metrics, rpc, "socket_calls", HX_COUNTER, &server->options.local_calls->arrivals,
                   "Calls that came over the local socket, and not over gRPC.");
    hx_metrics_add(metrics, rpc, "striped_bytes", HX_COUNTER, &server->transports.striped_bytes,
                   "Bytes of blocks that its calls sent or received on stripes.");
    if (server->options.ucx) {
        hx_metrics_add(metrics, rpc, "ucx_bytes", HX_COUNTER, &server->transports.ucx_bytes,
                       "Bytes of blocks that its calls sent or received over UCX.");
        hx_metrics_add(metrics, rpc, "ucx_copied_bytes", HX_COUNTER, &server->transports.ucx_copied_bytes,
                       "Those that were received into a buffer, and not straight into their block.");
        hx_metrics_add(metrics, rpc, "ucx_links", HX_GAUGE, &server->transports.ucx_links, "Its clients' UCX links.");
    }
    hx_metrics_add_histogram(metrics, rpc, "call_seconds", &server->call_seconds,
                             "Time from the start of a call to its end.");
}

static hx_status open_http(hx_rpc_server *server, const hx_rpc_server_options *options)
{
    HX_TRY(hx_http_open(options->http, &server->http));
    for (size_t i = 0; i < options->http_route_count; i++)
        hx_http_add(server->http, options->http_routes[i]);
    if (options->http_service.run)
        hx_http_add(server->http, (hx_http_route){"/", admit_request, server});
    return HX_OK;
}

/* What the host allows the store's calls, of all tenants together. */
static hx_worker_pool_limits host_limits(void)
{
    uint32_t threads = THREADS_PER_CORE * hx_host_cores(), running = HX_MAX(threads, HX_MAX_RUNNING_CALLS);
    uint64_t set_aside_bytes = hx_host_memory_bytes() / SET_ASIDE_SHARE;
    return (hx_worker_pool_limits){.quota = {running, running * (HX_MAX_WAITING_CALLS / HX_MAX_RUNNING_CALLS)},
                                   .threads = HX_MAX(threads, MIN_THREADS),
                                   .set_aside_bytes = HX_MIN(set_aside_bytes, MAX_SET_ASIDE_BYTES)};
}

static hx_worker_pool_limits pool_limits(const hx_rpc_server_options *options, const hx_worker_pool_limits *host,
                                         hx_call_class call_class, hx_call_quota quota, hx_call_counters *counters)
{
    /* Long calls block their threads, and so do those of a pool's member that wait for other servers. */
    bool blocks = call_class == HX_CALL_LONG || options->member_authorization;
    size_t sharers = (options->tenants ? options->tenants->count : 1) + (options->member_authorization != NULL);
    return (hx_worker_pool_limits){quota, blocks ? SIZE_MAX : HX_MIN(host->threads, quota.running),
                                   call_class == HX_CALL_SHORT ? host->set_aside_bytes / sharers : 0, counters};
}

static hx_status open_workers(hx_rpc_server *server, const hx_worker_pool_limits *host)
{
    const hx_rpc_server_options *options = &server->options;
    const hx_tenants *tenants = options->tenants;
    const hx_call_quota without_tenants[] = {
        [HX_CALL_SHORT] = host->quota, [HX_CALL_LONG] = options->long_calls, [HX_CALL_LOOKUP] = host->quota};
    hx_worker_pool_limits limits[HX_MAX_WORKER_POOLS];
    size_t count = 0;
    for (hx_call_class each = HX_CALL_SHORT; each < HX_CALL_CLASSES; each++) {
        server->tenant_workers[each] = without_tenants[each].running ? count : server->tenant_workers[HX_CALL_SHORT];
        for (uint32_t i = 0; without_tenants[each].running && i < (tenants ? tenants->count : 1); i++)
            limits[count++] = pool_limits(options, host, each, tenants ? tenants->calls[i] : without_tenants[each],
                                          &options->metrics->tenant_calls[i]);
    }
    for (hx_call_class each = HX_CALL_SHORT; each < HX_CALL_CLASSES && options->member_authorization; each++) {
        server->member_workers[each] = count;
        limits[count++] = pool_limits(options, host, each, (hx_call_quota){MEMBER_THREADS, host->quota.waiting},
                                      &server->member_calls);
    }
    hx_worker_pools_options workers = {.store = options->store,
                                       .listener = server->listener,
                                       .metrics = &options->metrics->own,
                                       .tenant_count = tenants ? tenants->count : 0,
                                       .limits = limits,
                                       .count = count,
                                       .run = run_call,
                                       .context = server};
    return hx_worker_pools_open(&workers, &server->workers);
}

hx_status hx_rpc_server_start(const hx_rpc_server_options *options, hx_rpc_server **server_out)
{
    hx_rpc_server *server = malloc(sizeof *server);
    if (!server)
        return HX_OUT_OF_MEMORY();
    *server = (hx_rpc_server){.options = *options};
    add_metrics(server);
    hx_worker_pool_limits host = host_limits();
    hx_listener_options listening = {.address = options->address,
                                     .credentials = options->credentials,
                                     .stall_ms = options->stall_ms,
                                     .buffer_bytes =
                                         (size_t)host.quota.running * HX_MAX_MESSAGE_BYTES + host.set_aside_bytes,
                                     .max_calls_per_connection = MAX_CALLS_PER_CONNECTION,
                                     .counters = &server->transports,
                                     .ucx = options->ucx};
    hx_status status = hx_listener_open(&listening, &server->listener);
    if (status != HX_OK)
        goto free_server;
    if ((status = open_workers(server, &host)) != HX_OK ||
        (options->http && (status = open_http(server, options)) != HX_OK) ||
        (status = hx_listener_start(server->listener, accept_call, server)) != HX_OK)
        goto close_listener;
    hx_local_calls_start(options->local_calls, accept_local_call, server);
    /* Last, since its requests start workers, which only a stop ends. */
    status = server->http ? hx_http_start(server->http) : HX_OK;
    if (status == HX_OK)
        *server_out = server;
    else
        hx_rpc_server_stop(server);
    return status;

close_listener:
    hx_http_close(server->http);
    hx_worker_pools_close(server->workers);
    hx_listener_stop(server->listener);
    hx_listener_cancel_calls(server->listener);
    hx_listener_close(server->listener);
free_server:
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

static void await_calls(hx_rpc_server *server, int64_t deadline_ns)
{
    const hx_open_service *open = &server->options.open_service;
    open->stop(open->context, deadline_ns);
    hx_worker_pools_stop(server->workers, deadline_ns);
}

void hx_rpc_server_stop(hx_rpc_server *server)
{
    hx_listener_stop(server->listener);
    hx_local_calls_stop(server->options.local_calls);
    await_calls(server, hx_deadline_in_ms(STOP_GRACE_MS));

    hx_listener_cancel_calls(server->listener);
    hx_local_calls_cancel(server->options.local_calls);
    if (server->http)
        hx_http_cancel_requests(server->http);
    await_calls(server, INT64_MAX);
    hx_http_close(server->http); /* which until now could queue requests, and read the workers' metrics */
    hx_worker_pools_close(server->workers);
    hx_listener_close(server->listener);
    free(server);
}
