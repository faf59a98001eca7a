/* The server's socket, the calls that arrive on it, and the one queue of all their events. */
#include "base/arith.h"
#include "base/clock.h"
#include "base/error.h"
#include "base/file.h"
#include "base/size.h"
#include "base/thread.h"
#include "rpc/transport/background_poller.h"
#include "rpc/transport/message.h"
#include "rpc/transport/stripe_table.h"
#include "rpc/transport/ucx_links.h"

#include <assert.h>
#include <grpc/grpc_security.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

enum { IDLE_CONNECTION_MS = 10 * 60 * 1000, HANDSHAKE_MS = 10 * 1000, OUT_OF_MEMORY_PAUSE_US = 10 * 1000 };
enum { FRAME_BYTES = 4 << 20 };
/* A call is streaming for STREAMING_MS after a large message, and may start again for WATCH_MS. */
enum { STREAMING_MS = 2, WATCH_MS = 1000, YIELD_MS = 1 };

struct hx_listener {
    hx_listener_options options;
    grpc_server *core;
    grpc_completion_queue *events;
    grpc_completion_queue *stopped;
    hx_call_handler *handler; /* NULL until the start */
    void *context;
    pthread_t thread;
    _Atomic int64_t arrival_ns; /* when a call last came */
    atomic_size_t waiting_calls, pollers;
    size_t max_pollers;
    /* Written before a batch and read after an event, which orders the two for a sanitizer that cannot see into gRPC.
     */
    atomic_size_t batches;
    hx_stripe_table stripes;
    hx_ucx_links ucx_links;

    hx_lock lock; /* guards all below */
    hx_wait_queue call_ended, last_arrival;
    size_t open_calls;
    hx_grpc_call *next_call; /* NULL once no more can come. Its event's tag is the listener. */
    grpc_call_details next_details;
};

static grpc_server *create_core(const hx_listener_options *options)
{
    grpc_resource_quota *quota = grpc_resource_quota_create("helixkv");
    grpc_resource_quota_resize(quota, options->buffer_bytes + (size_t)HX_MAX_STRIPES_AHEAD * HX_CHUNK_BYTES);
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
    if (options->ucx && options->credentials && options->credentials->tls)
        return HX_FAIL(HX_INVALID, "UCX does not encrypt, so it cannot go with TLS; leave one of them out");
    /* gRPC would not say why it cannot bind. */
    HX_TRY(hx_address_check_free(&options->address));
    hx_listener *listener = malloc(sizeof *listener);
    if (!listener)
        return HX_OUT_OF_MEMORY();
    hx_core_init();
    *listener = (hx_listener){.options = *options,
                              .lock = HX_LOCK_INIT,
                              .max_pollers = hx_host_cores(),
                              .core = create_core(options),
                              .events = grpc_completion_queue_create_for_next(NULL),
                              .stopped = grpc_completion_queue_create_for_next(NULL)};
    hx_stripe_table_init(&listener->stripes);
    hx_ucx_links_init(&listener->ucx_links);
    grpc_server_register_completion_queue(listener->core, listener->events, NULL);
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

const hx_listener_options *hx_listener_options_of(const hx_listener *listener)
{
    return &listener->options;
}

hx_ucx_links *hx_listener_ucx_links(hx_listener *listener)
{
    return &listener->ucx_links;
}

hx_stripe_table *hx_listener_stripes(hx_listener *listener)
{
    return &listener->stripes;
}

/* ---- Arrivals */

static int64_t deadline_of(const grpc_call_details *details)
{
    gpr_timespec asked = gpr_convert_clock_type(details->deadline, GPR_TIMESPAN);
    bool sooner = gpr_time_cmp(asked, gpr_time_from_millis(HX_MAX_CALL_MS, GPR_TIMESPAN)) < 0;
    return hx_deadline_in_ms(sooner ? HX_MAX(gpr_time_to_millis(asked), 0) : HX_MAX_CALL_MS);
}

/* Under the lock. gRPC fails the request once the listener has stopped. */
static void request_call(hx_listener *listener)
{
    hx_grpc_call *call;
    while (!(
        call = hx_grpc_call_create(&listener->options.address, listener, listener->events, listener->options.stall_ms)))
        usleep(OUT_OF_MEMORY_PAUSE_US);
    listener->next_call = call;
    grpc_call_details_init(&listener->next_details);
    grpc_call_error refusal = grpc_server_request_call(listener->core, &call->core, &listener->next_details,
                                                       &call->headers, listener->events, listener->events, listener);
    assert(refusal == GRPC_CALL_OK);
}

static void take_arrival(hx_listener *listener, bool arrived)
{
    hx_lock_acquire(&listener->lock);
    hx_grpc_call *call = listener->next_call;
    grpc_call_details details = listener->next_details;
    listener->open_calls += arrived;
    hx_lock_release(&listener->lock);
    if (arrived) {
        listener->arrival_ns = hx_now_ns();
        call->is_at_work = true;
        snprintf(call->base.method, sizeof call->base.method, "%.*s", (int)GRPC_SLICE_LENGTH(details.method),
                 (const char *)GRPC_SLICE_START_PTR(details.method));
        call->base.deadline_ns = deadline_of(&details);
        listener->handler(listener->context, &call->base);
    } else {
        hx_call_free(&call->base);
    }
    grpc_call_details_destroy(&details);
    hx_lock_acquire(&listener->lock);
    listener->next_call = NULL;
    if (arrived)
        request_call(listener);
    else
        hx_wait_queue_wake_one(&listener->last_arrival);
    hx_lock_release(&listener->lock);
}

/* ---- Events */

void hx_listener_complete(hx_grpc_batch *batch, bool succeeded)
{
    hx_grpc_call *call = batch->call;
    hx_listener *listener = call->listener;
    hx_lock_acquire(&call->lock);
    batch->succeeded = succeeded;
    batch->done = true;
    if (batch->group)
        batch->group->done = true;
    hx_wait_queue_wake_one(&call->waiter);
    if (batch == &call->end && call->cancelled && call->base.fiber)
        hx_fiber_interrupt(call->base.fiber);
    bool is_unclaimed = call->is_unclaimed;
    hx_lock_release(&call->lock);
    if (is_unclaimed)
        hx_stripe_table_sweep(&listener->stripes);
}

static void dispatch(hx_listener *listener, void *tag, bool succeeded)
{
    (void)atomic_load(&listener->batches);
    if (tag == listener)
        take_arrival(listener, succeeded);
    else
        hx_listener_complete(tag, succeeded);
}

/* False once the queue has been shut down. */
static bool take_event(hx_listener *listener, int64_t deadline_ns)
{
    grpc_event event = grpc_completion_queue_next(listener->events, hx_core_time(deadline_ns), NULL);
    if (event.type == GRPC_OP_COMPLETE)
        dispatch(listener, event.tag, event.success);
    return event.type != GRPC_QUEUE_SHUTDOWN;
}

bool hx_listener_start_batch(hx_grpc_call *call, hx_grpc_batch *batch, const grpc_op *ops, size_t count)
{
    hx_listener *listener = call->listener;
    listener->batches++;
    /* The first event that this thread causes stays with it, and wakes no other. */
    grpc_completion_queue_thread_local_cache_init(listener->events);
    grpc_call_error refusal = grpc_call_start_batch(call->core, ops, count, batch, NULL);
    void *tag;
    int succeeded;
    if (grpc_completion_queue_thread_local_cache_flush(listener->events, &tag, &succeeded))
        dispatch(listener, tag, succeeded);
    return refusal == GRPC_CALL_OK;
}

void hx_listener_await(const hx_grpc_batch *batch, const hx_grpc_batch *other, int64_t deadline_ns)
{
    hx_grpc_call *call = batch->call;
    call->waits_for_client = true;
    call->listener->waiting_calls++;
    hx_lock_acquire(&call->lock);
    while (!batch->done && !other->done && hx_wait_queue_wait_uninterrupted(&call->waiter, &call->lock, deadline_ns))
        continue;
    hx_lock_release(&call->lock);
    call->listener->waiting_calls--;
    call->waits_for_client = false;
}

void hx_listener_poll(hx_listener *listener)
{
    size_t wanted = listener->waiting_calls;
    if (listener->pollers++ < HX_MIN(wanted, listener->max_pollers))
        take_event(listener, hx_deadline_in_ms(STREAMING_MS));
    listener->pollers--;
}

/* ---- The listener's thread */

void hx_listener_note_end(hx_listener *listener)
{
    hx_lock_acquire(&listener->lock);
    listener->open_calls--;
    hx_wait_queue_wake_one(&listener->call_ended);
    hx_lock_release(&listener->lock);
}

/* A thread that waits on a queue takes the sockets over from a call's own thread; see background_poller.h. So while a
 * lone call is streaming, and its thread polls, this one only looks in now and then. Returns until when it may wait. */
static int64_t yield_to_stream(hx_listener *listener)
{
    int64_t bulk_ns = hx_background_poller_last_bulk_ns(), arrival_ns = listener->arrival_ns, deadline_ns = INT64_MAX;
    hx_lock_acquire(&listener->lock);
    if (listener->open_calls == 1 && hx_ms_since(bulk_ns) < STREAMING_MS) {
        hx_wait_queue_wait(&listener->call_ended, &listener->lock, hx_deadline_in_ms(YIELD_MS));
        deadline_ns = 0;
    } else if (listener->open_calls && hx_ms_since(HX_MAX(bulk_ns, arrival_ns)) < WATCH_MS) {
        deadline_ns = hx_deadline_in_ms(STREAMING_MS);
    }
    hx_lock_release(&listener->lock);
    return deadline_ns;
}

static void *serve_events(void *argument)
{
    hx_listener *listener = argument;
    hx_background_poller_count_listener(1);
    while (take_event(listener, yield_to_stream(listener)))
        continue;
    hx_background_poller_count_listener(-1);
    return NULL;
}

hx_status hx_listener_start(hx_listener *listener, hx_call_handler *handler, void *context)
{
    HX_TRY(hx_thread_start("acceptor", serve_events, listener, &listener->thread));
    hx_lock_acquire(&listener->lock);
    listener->handler = handler;
    listener->context = context;
    request_call(listener);
    hx_lock_release(&listener->lock);
    return HX_OK;
}

void hx_listener_stop(hx_listener *listener)
{
    grpc_server_shutdown_and_notify(listener->core, listener->stopped, NULL);
    hx_lock_acquire(&listener->lock);
    while (listener->next_call)
        hx_wait_queue_wait(&listener->last_arrival, &listener->lock, INT64_MAX);
    hx_lock_release(&listener->lock);
}

void hx_listener_cancel_calls(hx_listener *listener)
{
    grpc_server_cancel_all_calls(listener->core);
}

void hx_listener_close(hx_listener *listener)
{
    hx_ucx_links_close(&listener->ucx_links);
    grpc_completion_queue_next(listener->stopped, hx_core_time(INT64_MAX), NULL);
    grpc_server_destroy(listener->core);
    hx_core_destroy_queue(listener->stopped);
    grpc_completion_queue_shutdown(listener->events);
    if (listener->handler)
        pthread_join(listener->thread, NULL);
    hx_core_destroy_queue(listener->events);
    free(listener);
    grpc_shutdown();
}
