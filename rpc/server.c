#include "rpc/server.h"

#include "base/clock.h"
#include "base/error.h"
#include "base/log.h"
#include "rpc/http_status.h"
#include "rpc/standard_calls.h"
#include "rpc/store_service.h"

#include <stdlib.h>
#include <unistd.h>

/* docs/rpc.md states these limits. */
enum { MAX_RUNNING_CALLS = 64, MAX_WAITING_CALLS = 1024, MAX_CALLS_PER_CONNECTION = 128 };
enum { MAX_CALL_MS = 60 * 60 * 1000, STOP_GRACE_MS = 1000, LEASE_POLL_US = 1000 };
#define BUFFER_BYTES HX_GIB

struct hx_server {
    hx_store_service service;
    hx_standard_calls standard;
    hx_http *http; /* or NULL */
    hx_listener *listener;
    pthread_t acceptor;

    pthread_mutex_t mutex; /* guards all below */
    pthread_cond_t call_arrived, call_ended;
    hx_call *waiting[MAX_WAITING_CALLS]; /* a ring */
    size_t first_waiting;
    hx_counter calls_waiting, calls_running, calls_started, calls_failed, calls_refused;
    hx_histogram call_seconds;
    pthread_t workers[MAX_RUNNING_CALLS]; /* started as the load asks for them */
    size_t worker_count;
    bool stopping;
};

/* ---- Workers */

/* NULL when the server stops. */
static hx_call *take_call(hx_server *server)
{
    pthread_mutex_lock(&server->mutex);
    while (!server->calls_waiting && !server->stopping)
        pthread_cond_wait(&server->call_arrived, &server->mutex);
    hx_call *call = NULL;
    if (server->calls_waiting) {
        call = server->waiting[server->first_waiting];
        server->first_waiting = (server->first_waiting + 1) % MAX_WAITING_CALLS;
        server->calls_waiting--;
        server->calls_running++;
        server->calls_started++;
    }
    pthread_mutex_unlock(&server->mutex);
    return call;
}

static void *run_calls(void *argument)
{
    hx_server *server = argument;
    for (hx_call *call; (call = take_call(server));) {
        int64_t start_ns = hx_now_ns();
        hx_status status = hx_store_service_run(&server->service, call);
        hx_histogram_observe(&server->call_seconds, hx_now_ns() - start_ns);
        if (status != HX_OK) {
            server->calls_failed++;
            bool our_fault = status == HX_IO || status == HX_CORRUPT || status == HX_NO_MEMORY;
            hx_log(our_fault ? HX_LOG_WARNING : HX_LOG_DEBUG, "a call failed: %s", hx_last_error());
        }
        hx_call_finish(call, status);
        pthread_mutex_lock(&server->mutex);
        server->calls_running--;
        pthread_cond_signal(&server->call_ended);
        pthread_mutex_unlock(&server->mutex);
    }
    return NULL;
}

/* ---- The acceptor */

static bool queue_call(hx_server *server, hx_call *call)
{
    pthread_mutex_lock(&server->mutex);
    bool all_taken = server->calls_running + server->calls_waiting >= server->worker_count;
    if (all_taken && server->worker_count < MAX_RUNNING_CALLS &&
        pthread_create(&server->workers[server->worker_count], NULL, run_calls, server) == 0)
        server->worker_count++;
    bool queued = server->worker_count && server->calls_waiting < MAX_WAITING_CALLS;
    if (queued) {
        server->waiting[(server->first_waiting + server->calls_waiting++) % MAX_WAITING_CALLS] = call;
        pthread_cond_signal(&server->call_arrived);
    }
    pthread_mutex_unlock(&server->mutex);
    return queued;
}

static void *accept_calls(void *argument)
{
    hx_server *server = argument;
    for (hx_call *call; (call = hx_listener_accept(server->listener));) {
        if (hx_standard_calls_take(&server->standard, call) || queue_call(server, call))
            continue;
        server->calls_refused++;
        hx_call_refuse(call, HX_FAIL(HX_BUSY, "the server has %d calls waiting already; try again", MAX_WAITING_CALLS));
    }
    return NULL;
}

/* ---- Start and stop */

static void add_metrics(hx_server *server)
{
    hx_metrics *metrics = &server->service.metrics;
    hx_metric_group rpc = {.name = "rpc"};
    hx_metrics_add(metrics, rpc, "calls_started", HX_COUNTER, &server->calls_started,
                   "Calls that were given a thread.");
    hx_metrics_add(metrics, rpc, "calls_failed", HX_COUNTER, &server->calls_failed, "Calls that ended with an error.");
    hx_metrics_add(metrics, rpc, "calls_refused", HX_COUNTER, &server->calls_refused,
                   "Calls that found no room to wait.");
    hx_metrics_add(metrics, rpc, "calls_running", HX_GAUGE, &server->calls_running, "Calls that have a thread.");
    hx_metrics_add(metrics, rpc, "calls_waiting", HX_GAUGE, &server->calls_waiting, "Calls queued for a thread.");
    hx_metrics_add(metrics, rpc, "leases", HX_GAUGE, &server->service.leases, "Leases that gets hold.");
    hx_metrics_add(metrics, rpc, "local_calls", HX_COUNTER, &server->service.local_calls,
                   "Calls through shared memory.");
    hx_metrics_add_histogram(metrics, rpc, "call_seconds", &server->call_seconds,
                             "Time for which a call has a thread.");
}

static hx_status start_http(hx_server *server, const hx_address *address)
{
    HX_TRY(hx_http_open(address, &server->http));
    hx_http_add_status(server->http, &server->service);
    return hx_http_start(server->http);
}

hx_status hx_server_start(hx_store *store, const hx_server_options *options, hx_server **server_out)
{
    hx_server *server = malloc(sizeof *server);
    if (!server)
        return HX_OUT_OF_MEMORY();
    *server = (hx_server){.service = {.store = store, .join_ms = options->stall_ms},
                          .mutex = PTHREAD_MUTEX_INITIALIZER,
                          .call_arrived = PTHREAD_COND_INITIALIZER,
                          .call_ended = PTHREAD_COND_INITIALIZER};
    add_metrics(server);
    hx_standard_calls_init(&server->standard, store, &server->service.metrics);
    if (hx_registry_open(&server->service.metrics, &server->service.registry) != HX_OK)
        hx_log(HX_LOG_WARNING, "%s; clients on this host will use gRPC", hx_last_error());
    hx_listener_options listening = {.address = options->address,
                                     .stall_ms = options->stall_ms,
                                     .max_call_ms = MAX_CALL_MS,
                                     .buffer_bytes = BUFFER_BYTES,
                                     .max_calls_per_connection = MAX_CALLS_PER_CONNECTION};
    hx_status status = hx_listener_open(&listening, &server->listener);
    if (status != HX_OK)
        goto free_server;
    if (options->http && (status = start_http(server, options->http)) != HX_OK)
        goto close_listener;
    if (pthread_create(&server->acceptor, NULL, accept_calls, server) != 0) {
        status = HX_FAIL(HX_NO_MEMORY, "cannot start the server's thread");
        goto close_listener;
    }
    *server_out = server;
    return HX_OK;

close_listener:
    hx_http_close(server->http);
    hx_listener_stop(server->listener);
    hx_listener_cancel_calls(server->listener);
    hx_listener_close(server->listener);
free_server:
    hx_registry_close(server->service.registry);
    free(server);
    return status;
}

const hx_address *hx_server_address(const hx_server *server)
{
    return hx_listener_address(server->listener);
}

const hx_address *hx_server_http_address(const hx_server *server)
{
    return server->http ? hx_http_address(server->http) : NULL;
}

void hx_server_stop(hx_server *server)
{
    hx_http_close(server->http);
    hx_listener_stop(server->listener);
    pthread_join(server->acceptor, NULL);

    int64_t deadline_ns = hx_deadline_in_ms(STOP_GRACE_MS);
    hx_standard_calls_stop(&server->standard, deadline_ns);
    pthread_mutex_lock(&server->mutex);
    server->stopping = true;
    pthread_cond_broadcast(&server->call_arrived);
    while (server->calls_running + server->calls_waiting > 0 &&
           hx_wait_until(&server->call_ended, &server->mutex, deadline_ns))
        continue;
    pthread_mutex_unlock(&server->mutex);

    hx_listener_cancel_calls(server->listener);
    hx_standard_calls_stop(&server->standard, INT64_MAX);
    for (size_t i = 0; i < server->worker_count; i++)
        pthread_join(server->workers[i], NULL);
    hx_registry_close(server->service.registry);
    hx_listener_close(server->listener);
    /* With every connection gone, gRPC's own threads are at most a step from returning the last bytes lent to them. */
    while (server->service.leases)
        usleep(LEASE_POLL_US);
    free(server);
}
