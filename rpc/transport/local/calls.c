#include "rpc/transport/local/calls.h"

#include "base/arith.h"
#include "base/error.h"
#include "base/time_slice.h"
#include "rpc/transport/call.h"
#include "rpc/transport/local/socket.h"
#include "rpc/transport/message.h"

#include <assert.h>
#include <endian.h>
#include <errno.h>
#include <stdio.h>
#include <string.h>

/* docs/reference/protocols.md states these. */
enum { REQUEST_BYTES = 128 << 10, RESPONSE_BYTES = 16 << 10 };
enum { RESPONSE, LAST_RESPONSE, END };
static const char *const METHODS[] = {HX_STORE_METHOD("Lookup"), HX_STORE_METHOD("Prefetch"),
                                      HX_STORE_METHOD("GetLocal"), HX_STORE_METHOD("PutLocal")};

/* For some 500 reports of a load that its client reads late. */
enum { SEND_BUFFER_BYTES = 256 << 10 };

/* The authorization header follows, and then the request. */
typedef struct request_head {
    uint32_t timeout_ms;
    uint16_t method, authorization_bytes;
} request_head;

typedef struct local_call {
    hx_call base;
    struct local_connection *connection;
    hx_span authorization, request;
    size_t response_bytes; /* of the packet that is yet to be sent */
    bool waits_for_client, send_failed;
    /* Under the lock. */
    bool has_started, is_ending, client_gone;
    hx_wait_queue waiter;
} local_call;

typedef struct local_connection {
    hx_link link;
    hx_local_calls *calls;
    int socket;
    pid_t process; /* 0 in another pid namespace */
    bool has_call;
    hx_wait_queue call_freed;
    local_call call;
    uint8_t request[REQUEST_BYTES], response[RESPONSE_BYTES];
} local_connection;

static local_call *local_call_of(const hx_call *call)
{
    return (local_call *)call;
}

static hx_lock *lock_of(const local_call *call)
{
    return &call->connection->calls->lock;
}

/* ---- A call, on its worker */

static hx_span authorization(const hx_call *call)
{
    return local_call_of(call)->authorization;
}

/* A client has a connection for each call that is running, so it is told by its process. No address is that low. */
static const void *connection_of(const hx_call *call)
{
    /* NOLINTNEXTLINE(performance-no-int-to-ptr): it is only compared */
    return (const void *)(uintptr_t)local_call_of(call)->connection->process;
}

static bool note_suspension(hx_call *call)
{
    return local_call_of(call)->waits_for_client;
}

static bool await_end(hx_call *base, int64_t until_ns)
{
    local_call *call = local_call_of(base);
    call->waits_for_client = true;
    hx_lock_acquire(lock_of(call));
    while (!call->client_gone && hx_wait_queue_wait_uninterrupted(&call->waiter, lock_of(call), until_ns))
        continue;
    bool has_ended = call->client_gone;
    hx_lock_release(lock_of(call));
    call->waits_for_client = false;
    return has_ended;
}

static hx_status time_out(hx_call *call)
{
    return hx_call_time_out(call, "the client", "");
}

static hx_status receive_request(hx_call *base, const hx_span **spans_out, size_t *count_out)
{
    local_call *call = local_call_of(base);
    hx_lock_acquire(lock_of(call));
    bool is_first = !call->has_started, client_gone = call->client_gone;
    call->has_started = true;
    hx_lock_release(lock_of(call));
    if (client_gone)
        return hx_call_client_gone();
    *spans_out = is_first ? &call->request : NULL;
    *count_out = 1;
    return HX_OK;
}

/* False while the socket is full. */
static bool try_send(void *context)
{
    local_call *call = context;
    if (hx_local_send(call->connection->socket, call->connection->response, call->response_bytes, -1))
        call->response_bytes = 0;
    return !call->response_bytes || errno != EAGAIN;
}

static hx_status send_packet(local_call *call)
{
    hx_status status = hx_call_await_client(&call->base, try_send, call);
    call->send_failed = call->response_bytes > 0;
    return status == HX_OK && call->send_failed ? hx_call_client_gone() : status;
}

static hx_status send_response(hx_call *base, hx_span head, const hx_span *body, size_t body_count, hx_refcount *refs)
{
    local_call *call = local_call_of(base);
    (void)body, (void)refs;
    assert(!body_count); /* these methods have their blocks in a region */
    if (head.size >= RESPONSE_BYTES)
        return HX_FAIL(HX_UNSUPPORTED, "a response of %zu bytes is too large for the local socket", head.size);
    *call->connection->response = base->next_send_is_last ? LAST_RESPONSE : RESPONSE;
    memcpy(call->connection->response + 1, head.bytes, head.size);
    call->response_bytes = 1 + head.size;
    return base->next_send_is_last ? HX_OK : send_packet(call);
}

/* Once the client has this packet, its next request may come at any moment. */
static void prepare_last_packet(local_call *call, hx_status status)
{
    if (status != HX_OK || !call->response_bytes)
        call->response_bytes = (size_t)snprintf((char *)call->connection->response, RESPONSE_BYTES, "%c%c%s", END,
                                                hx_grpc_code_of(status), status == HX_OK ? "" : hx_last_error());
    hx_lock_acquire(lock_of(call));
    call->is_ending = true;
    hx_lock_release(lock_of(call));
}

static void refuse(hx_call *base, hx_status status)
{
    prepare_last_packet(local_call_of(base), status);
    try_send(local_call_of(base));
}

static void finish(hx_call *base, hx_status status)
{
    local_call *call = local_call_of(base);
    if (call->send_failed) {
        refuse(base, status);
        return;
    }
    prepare_last_packet(call, status);
    (void)send_packet(call);
}

static void free_call(hx_call *base)
{
    local_call *call = local_call_of(base);
    hx_lock *lock = lock_of(call);
    if (!call->is_ending || call->response_bytes) /* or the client would wait for its last packet */
        shutdown(call->connection->socket, SHUT_RDWR);
    hx_lock_acquire(lock);
    call->connection->has_call = false;
    hx_wait_queue_wake_one(&call->connection->call_freed);
    hx_lock_release(lock);
}

static const hx_call_ops OPS = {.send = send_response,
                                .receive = receive_request,
                                .free = free_call,
                                .authorization = authorization,
                                .connection = connection_of,
                                .note_suspension = note_suspension,
                                .await_end = await_end,
                                .time_out = time_out,
                                .finish = finish,
                                .refuse = refuse};

/* ---- A connection, on its own thread */

/* False at the connection's end, and for a packet that is no request. */
static bool read_call(local_connection *own)
{
    request_head head;
    ssize_t size = hx_local_receive(own->socket, own->request, REQUEST_BYTES, NULL);
    if (size < (ssize_t)sizeof head || size > REQUEST_BYTES)
        return false;
    memcpy(&head, own->request, sizeof head);
    size_t method = le16toh(head.method), start = sizeof head + le16toh(head.authorization_bytes);
    if (method >= HX_COUNT(METHODS) || start > (size_t)size)
        return false;
    size_t request_bytes = (size_t)size - start;
    int64_t timeout_ms = le32toh(head.timeout_ms);
    own->call = (local_call){.base = {&OPS, .deadline_ns = hx_deadline_in_ms(HX_MIN(timeout_ms, HX_MAX_CALL_MS)),
                                      .stall_ms = own->calls->stall_ms,
                                      .memory = {.request_bytes = request_bytes, .message_bytes = request_bytes}},
                             .connection = own,
                             .authorization = {own->request + sizeof head, start - sizeof head},
                             .request = {own->request + start, request_bytes}};
    snprintf(own->call.base.method, sizeof own->call.base.method, "%s", METHODS[method]);
    hx_call_choose_transport(&own->call.base, &(hx_data_plan){.has_region = true});
    return true;
}

/* False once the server has stopped. */
static bool hand_over(local_connection *own)
{
    hx_local_calls *calls = own->calls;
    hx_lock_acquire(&calls->lock);
    hx_call_handler *handler = calls->handler;
    own->has_call = handler != NULL;
    calls->running_handlers += own->has_call;
    hx_lock_release(&calls->lock);
    if (!handler)
        return false;
    calls->arrivals++;
    handler(calls->context, &own->call.base);
    hx_lock_acquire(&calls->lock);
    if (!--calls->running_handlers)
        hx_wait_queue_wake_one(&calls->last_handler);
    hx_lock_release(&calls->lock);
    return true;
}

/* Waits for the call to be freed. Whether it got as far as its last packet before the deadline, and before anything
 * more came from its client. If not, it is cancelled. */
static bool watch_call(local_connection *own, int64_t deadline_ns)
{
    local_call *call = &own->call;
    hx_local_wait(own->socket, deadline_ns);
    hx_lock_acquire(&own->calls->lock);
    bool is_cancelled = own->has_call && !call->is_ending;
    if (is_cancelled) {
        shutdown(own->socket, SHUT_RD); /* before its last packet, so that no next request is taken and then lost */
        call->client_gone = true;
        hx_wait_queue_wake_one(&call->waiter);
        if (call->has_started && call->base.fiber)
            hx_fiber_interrupt(call->base.fiber);
    }
    while (own->has_call)
        hx_wait_queue_wait(&own->call_freed, &own->calls->lock, INT64_MAX);
    hx_lock_release(&own->calls->lock);
    return !is_cancelled;
}

void hx_local_calls_serve(hx_local_calls *calls, int socket)
{
    local_connection own; /* not zeroed, so that its buffers take only the pages that are used */
    own.calls = calls;
    own.socket = socket;
    own.process = hx_local_peer(socket).pid;
    own.call_freed = (hx_wait_queue){0};
    hx_time_slice_set(HX_SLICE_SHORT_US);
    setsockopt(socket, SOL_SOCKET, SO_SNDBUF, &(int){SEND_BUFFER_BYTES}, sizeof(int));
    hx_lock_acquire(&calls->lock);
    hx_list_insert_before(&calls->connections, &own.link);
    hx_lock_release(&calls->lock);
    while (hx_local_wait(socket, INT64_MAX) && read_call(&own)) {
        int64_t deadline_ns = own.call.base.deadline_ns;
        if (!hand_over(&own) || !watch_call(&own, deadline_ns))
            break;
    }
    hx_lock_acquire(&calls->lock);
    hx_list_remove(&own.link);
    hx_lock_release(&calls->lock);
}

/* ---- Start and stop */

void hx_local_calls_init(hx_local_calls *calls, int64_t stall_ms)
{
    *calls = (hx_local_calls){.stall_ms = stall_ms, .lock = HX_LOCK_INIT};
    hx_list_init(&calls->connections);
}

void hx_local_calls_start(hx_local_calls *calls, hx_call_handler *handler, void *context)
{
    hx_lock_acquire(&calls->lock);
    calls->handler = handler;
    calls->context = context;
    hx_lock_release(&calls->lock);
}

void hx_local_calls_stop(hx_local_calls *calls)
{
    hx_lock_acquire(&calls->lock);
    calls->handler = NULL;
    while (calls->running_handlers)
        hx_wait_queue_wait(&calls->last_handler, &calls->lock, INT64_MAX);
    hx_lock_release(&calls->lock);
}

void hx_local_calls_cancel(hx_local_calls *calls)
{
    hx_lock_acquire(&calls->lock);
    HX_LIST_EACH (link, &calls->connections)
        shutdown(HX_CONTAINER(link, local_connection, link)->socket, SHUT_RDWR);
    hx_lock_release(&calls->lock);
}
