/* The server's socket, and the calls that arrive on it. */
#include "base/arith.h"
#include "base/clock.h"
#include "base/error.h"
#include "base/file.h"
#include "rpc/transport/core.h"

#include <assert.h>
#include <grpc/grpc_security.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

enum { IDLE_CONNECTION_MS = 10 * 60 * 1000, HANDSHAKE_MS = 10 * 1000, OUT_OF_MEMORY_PAUSE_US = 10 * 1000 };
enum { FRAME_BYTES = 4 << 20 };
/* A call is streaming for STREAMING_MS after a message of BULK_BYTES, and may start again for WATCH_MS. */
enum { BULK_BYTES = 64 << 10, STREAMING_MS = 2, WATCH_MS = 1000, YIELD_MS = 1 };

struct hx_listener {
    hx_listener_options options;
    grpc_server *core;
    grpc_completion_queue *arrivals;
    grpc_completion_queue *stopped;
    _Atomic int64_t bulk_ns; /* when a call last moved a large message */

    pthread_mutex_t mutex; /* guards `open_calls` */
    pthread_cond_t call_ended;
    size_t open_calls;
};

static grpc_server *create_core(const hx_listener_options *options)
{
    grpc_resource_quota *quota = grpc_resource_quota_create("helixkv");
    grpc_resource_quota_resize(quota, options->buffer_bytes);
    grpc_arg list[] = {
        {.type = GRPC_ARG_POINTER,
         .key = GRPC_ARG_RESOURCE_QUOTA,
         .value.pointer = {quota, grpc_resource_quota_arg_vtable()}},
        hx_core_argument(GRPC_ARG_MAX_RECEIVE_MESSAGE_LENGTH, HX_MAX_MESSAGE_BYTES),
        hx_core_argument(GRPC_ARG_MAX_CONCURRENT_STREAMS, options->max_calls_per_connection),
        hx_core_argument(GRPC_ARG_MAX_CONNECTION_IDLE_MS, IDLE_CONNECTION_MS),
        hx_core_argument(GRPC_ARG_SERVER_HANDSHAKE_TIMEOUT_MS, HANDSHAKE_MS),
        /* The probe narrows the window as buffers fill, to below what a waiting call has sent. gRPC then takes the
         * empty frame that ends that stream for an overflow, and resets it. Without the probe, a call may send 64 KiB
         * ahead, and the message that is being read. */
        hx_core_argument(GRPC_ARG_HTTP2_BDP_PROBE, 0),
        hx_core_argument(GRPC_ARG_HTTP2_MAX_FRAME_SIZE, FRAME_BYTES),
        /* Or a second server would silently share the port. */
        hx_core_argument(GRPC_ARG_ALLOW_REUSEPORT, 0),
        /* gRPC inflates a message whole before it checks the size, and KV does not compress anyway. */
        hx_core_argument(GRPC_COMPRESSION_CHANNEL_ENABLED_ALGORITHMS_BITSET, 1 << GRPC_COMPRESS_NONE),
        hx_core_argument(GRPC_ARG_ENABLE_PER_MESSAGE_DECOMPRESSION, 0),
    };
    grpc_channel_args arguments = {HX_COUNT(list), list};
    grpc_server *core = grpc_server_create(&arguments, NULL);
    grpc_resource_quota_unref(quota);
    return core;
}

static grpc_server_credentials *core_credentials(const hx_credentials *own)
{
    if (!own || !own->tls)
        return grpc_insecure_server_credentials_create();
    grpc_ssl_pem_key_cert_pair identity = {own->key, own->certificate};
    return grpc_ssl_server_credentials_create(own->authorities, &identity, 1, own->authorities != NULL, NULL);
}

static hx_status bind_address(grpc_server *core, const hx_credentials *own, hx_address *address)
{
    grpc_server_credentials *credentials = core_credentials(own);
    int port = grpc_server_add_http2_port(core, hx_core_target_of(address, "").text, credentials);
    grpc_server_credentials_release(credentials);
    if (!port && own && own->tls)
        return HX_FAIL(HX_IO, "cannot serve TLS on %s; check that the key is strong enough and every certificate whole",
                       hx_address_format(address).text);
    if (!port)
        return HX_FAIL(HX_IO, "cannot listen on %s; choose another --listen", hx_address_format(address).text);
    if (address->is_unix)
        return chmod(address->host, 0600) == 0 ? HX_OK : hx_file_fail("restrict access to", address->host);
    address->port = (uint16_t)port;
    return HX_OK;
}

hx_status hx_listener_open(const hx_listener_options *options, hx_listener **listener_out)
{
    /* gRPC would not say why it cannot bind. */
    HX_TRY(hx_address_check_free(&options->address));
    hx_listener *listener = malloc(sizeof *listener);
    if (!listener)
        return HX_OUT_OF_MEMORY();
    hx_core_init();
    *listener = (hx_listener){.options = *options,
                              .mutex = PTHREAD_MUTEX_INITIALIZER,
                              .call_ended = PTHREAD_COND_INITIALIZER,
                              .core = create_core(options),
                              .arrivals = grpc_completion_queue_create_for_next(NULL),
                              .stopped = grpc_completion_queue_create_for_next(NULL)};
    grpc_server_register_completion_queue(listener->core, listener->arrivals, NULL);
    hx_status status = bind_address(listener->core, options->credentials, &listener->options.address);
    grpc_server_start(listener->core);
    if (status != HX_OK) {
        hx_listener_stop(listener);
        hx_listener_close(listener);
        return status;
    }
    *listener_out = listener;
    return HX_OK;
}

const hx_address *hx_listener_address(const hx_listener *listener)
{
    return &listener->options.address;
}

static int64_t deadline_of(const grpc_call_details *details, int64_t max_call_ms)
{
    gpr_timespec asked = gpr_convert_clock_type(details->deadline, GPR_TIMESPAN);
    bool sooner = gpr_time_cmp(asked, gpr_time_from_millis(max_call_ms, GPR_TIMESPAN)) < 0;
    return hx_deadline_in_ms(sooner ? HX_MAX(gpr_time_to_millis(asked), 0) : max_call_ms);
}

void hx_listener_note_message(hx_listener *listener, size_t size)
{
    if (size >= BULK_BYTES)
        listener->bulk_ns = hx_now_ns();
}

void hx_listener_note_end(hx_listener *listener)
{
    pthread_mutex_lock(&listener->mutex);
    listener->open_calls--;
    pthread_cond_signal(&listener->call_ended);
    pthread_mutex_unlock(&listener->mutex);
}

/* A thread that waits on a queue takes the sockets over from a call's own thread; see background_poller.h. So while a
 * lone call is streaming, and thereby serving the sockets, this one only looks in now and then. Returns until when it
 * may wait. */
static int64_t yield_to_stream(hx_listener *listener, int64_t since_ns)
{
    int64_t bulk_ns = listener->bulk_ns, deadline_ns = INT64_MAX;
    pthread_mutex_lock(&listener->mutex);
    if (listener->open_calls == 1 && hx_ms_since(bulk_ns) < STREAMING_MS) {
        hx_wait_until(&listener->call_ended, &listener->mutex, hx_deadline_in_ms(YIELD_MS));
        deadline_ns = 0;
    } else if (listener->open_calls && hx_ms_since(HX_MAX(bulk_ns, since_ns)) < WATCH_MS) {
        deadline_ns = hx_deadline_in_ms(STREAMING_MS);
    }
    pthread_mutex_unlock(&listener->mutex);
    return deadline_ns;
}

/* False once the listener has stopped. */
static bool await_arrival(hx_listener *listener)
{
    int64_t since_ns = hx_now_ns();
    grpc_event event = {.type = GRPC_QUEUE_TIMEOUT};
    while (event.type == GRPC_QUEUE_TIMEOUT)
        event = grpc_completion_queue_next(listener->arrivals, hx_core_time(yield_to_stream(listener, since_ns)), NULL);
    pthread_mutex_lock(&listener->mutex);
    listener->open_calls += event.success != 0;
    pthread_mutex_unlock(&listener->mutex);
    return event.success;
}

hx_call *hx_listener_accept(hx_listener *listener)
{
    hx_call *call;
    while (!(call = hx_call_create(&listener->options.address, false, listener->options.stall_ms)))
        usleep(OUT_OF_MEMORY_PAUSE_US);
    grpc_call_details details;
    grpc_call_details_init(&details);
    grpc_call_error refusal = grpc_server_request_call(listener->core, &call->core, &details, &call->headers,
                                                       call->queue, listener->arrivals, call);
    assert(refusal == GRPC_CALL_OK);
    if (await_arrival(listener)) {
        call->listener = listener;
        snprintf(call->method, sizeof call->method, "%.*s", (int)GRPC_SLICE_LENGTH(details.method),
                 (const char *)GRPC_SLICE_START_PTR(details.method));
        call->deadline_ns = deadline_of(&details, listener->options.max_call_ms);
        hx_call_watch(call);
    } else {
        hx_call_free(call);
        call = NULL;
    }
    grpc_call_details_destroy(&details);
    return call;
}

void hx_listener_stop(hx_listener *listener)
{
    grpc_server_shutdown_and_notify(listener->core, listener->stopped, NULL);
}

void hx_listener_cancel_calls(hx_listener *listener)
{
    grpc_server_cancel_all_calls(listener->core);
}

void hx_listener_close(hx_listener *listener)
{
    grpc_completion_queue_next(listener->stopped, hx_core_time(INT64_MAX), NULL);
    grpc_server_destroy(listener->core);
    hx_core_destroy_queue(listener->stopped);
    hx_core_destroy_queue(listener->arrivals);
    free(listener);
    grpc_shutdown();
}
