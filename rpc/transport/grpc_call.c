/* One gRPC call, at either end: batches of operations, each waited for with a deadline. */
#include "base/arith.h"
#include "base/clock.h"
#include "base/error.h"
#include "base/hex.h"
#include "rpc/transport/background_poller.h"
#include "rpc/transport/core.h"
#include "rpc/transport/stuck_socket.h"
#include "rpc/transport/transports.h"

#include <assert.h>
#include <grpc/grpc_security.h>
#include <grpc/support/alloc.h>
#include <stdlib.h>
#include <string.h>

/* How long the operations of an ended call get before a frozen peer is suspected, and how long its socket is then
 * watched. Others are waiting for a call that its observer has ended, whose client is known to be frozen. */
enum { SETTLE_MS = 200, WATCH_MS = 1000, FROZEN_SETTLE_MS = 10, FROZEN_WATCH_MS = 200 };

/* Read from either side; the first row that matches wins. */
static const struct {
    hx_status status;
    grpc_status_code code;
} codes[] = {
    {HX_OK, GRPC_STATUS_OK},
    {HX_INVALID, GRPC_STATUS_INVALID_ARGUMENT},
    {HX_NOT_FOUND, GRPC_STATUS_NOT_FOUND},
    {HX_EXISTS, GRPC_STATUS_ALREADY_EXISTS},
    {HX_BUSY, GRPC_STATUS_RESOURCE_EXHAUSTED},
    {HX_NO_MEMORY, GRPC_STATUS_RESOURCE_EXHAUSTED},
    {HX_NO_SPACE, GRPC_STATUS_FAILED_PRECONDITION},
    {HX_TIMEOUT, GRPC_STATUS_DEADLINE_EXCEEDED},
    {HX_IO, GRPC_STATUS_INTERNAL},
    {HX_CORRUPT, GRPC_STATUS_DATA_LOSS},
    {HX_UNSUPPORTED, GRPC_STATUS_UNIMPLEMENTED},
    {HX_UNAUTHENTICATED, GRPC_STATUS_UNAUTHENTICATED},
    {HX_DENIED, GRPC_STATUS_PERMISSION_DENIED},
    {HX_UNAVAILABLE, GRPC_STATUS_UNAVAILABLE},
    {HX_UNAVAILABLE, GRPC_STATUS_CANCELLED},
};

static const char AUTHORIZATION[] = "authorization";

int hx_grpc_code_of(hx_status status)
{
    for (size_t i = 0; i < HX_COUNT(codes); i++)
        if (codes[i].status == status)
            return codes[i].code;
    return GRPC_STATUS_UNKNOWN;
}

static hx_status status_of(grpc_status_code code)
{
    for (size_t i = 0; i < HX_COUNT(codes); i++)
        if (codes[i].code == code)
            return codes[i].status;
    return HX_IO;
}

static bool await_end(hx_call *base, int64_t until_ns);

hx_grpc_call *hx_grpc_call_of(const hx_call *call)
{
    assert(call->ops->await_end == await_end);
    return (hx_grpc_call *)call;
}

static bool is_client(const hx_grpc_call *call)
{
    return !call->listener;
}

bool hx_grpc_start_batch(hx_grpc_call *call, hx_grpc_batch *batch, const grpc_op *ops, size_t count)
{
    batch->succeeded = false;
    batch->done = false;
    bool started = is_client(call) ? grpc_call_start_batch(call->core, ops, count, batch, NULL) == GRPC_CALL_OK
                                   : hx_listener_start_batch(call, batch, ops, count);
    if (!started)
        batch->done = true;
    return started;
}

static grpc_op receive_close(hx_grpc_call *call)
{
    return (grpc_op){.op = GRPC_OP_RECV_CLOSE_ON_SERVER, .data.recv_close_on_server.cancelled = &call->cancelled};
}

void hx_grpc_call_watch(hx_grpc_call *call)
{
    /* A client that has not asked for the headers is never given the status. */
    const grpc_op client_ops[] = {
        {.op = GRPC_OP_RECV_INITIAL_METADATA, .data.recv_initial_metadata.recv_initial_metadata = &call->headers},
        {.op = GRPC_OP_RECV_STATUS_ON_CLIENT,
         .data.recv_status_on_client = {
             .trailing_metadata = &call->trailers, .status = &call->code, .status_details = &call->details}}};
    const grpc_op server_op = receive_close(call);
    size_t apart = call->reads_headers;
    if (!call->watching && apart)
        hx_grpc_start_batch(call, &call->headers_in, client_ops, 1);
    if (!call->watching && !call->end_is_in_step)
        call->watching = is_client(call)
                             ? hx_grpc_start_batch(call, &call->end, client_ops + apart, HX_COUNT(client_ops) - apart)
                             : hx_grpc_start_batch(call, &call->end, &server_op, 1);
}

static hx_span find_header(const hx_grpc_call *call, const char *name)
{
    for (size_t i = 0; i < call->headers.count; i++) {
        const grpc_metadata *header = &call->headers.metadata[i];
        if (grpc_slice_str_cmp(header->key, name) == 0)
            return (hx_span){GRPC_SLICE_START_PTR(header->value), GRPC_SLICE_LENGTH(header->value)};
    }
    return (hx_span){0};
}

static hx_span authorization(const hx_call *call)
{
    return find_header(hx_grpc_call_of(call), AUTHORIZATION);
}

bool hx_grpc_header_text(const hx_grpc_call *call, const char *name, char *text_out, size_t size)
{
    hx_span value = find_header(call, name);
    if (!value.bytes || value.size >= size)
        return false;
    memcpy(text_out, value.bytes, value.size);
    text_out[value.size] = '\0';
    return true;
}

/* ---- Waiting */

/* Until either batch is done. False at the deadline. */
static bool await_either(const hx_grpc_batch *batch, const hx_grpc_batch *other, int64_t deadline_ns)
{
    hx_grpc_call *call = batch->call;
    if (!is_client(call) && !batch->done && !other->done) {
        hx_grpc_call_watch(call); /* only now: a call that never waits has one event fewer */
        hx_listener_await(batch, other, deadline_ns);
    }
    for (int64_t started_ns = call->mostly_waits ? hx_now_ns() : 0; is_client(call) && !batch->done && !other->done;) {
        int64_t until_ns = hx_background_poller_yield(started_ns, deadline_ns);
        grpc_event event = grpc_completion_queue_next(call->queue, hx_core_time(until_ns), NULL);
        if (event.type == GRPC_QUEUE_TIMEOUT && until_ns < deadline_ns)
            continue;
        if (event.type != GRPC_OP_COMPLETE)
            break;
        hx_grpc_batch *completed = event.tag;
        completed->succeeded = event.success;
        completed->done = true;
        if (completed->group)
            completed->group->done = true;
    }
    return batch->done || other->done;
}

bool hx_grpc_is_done_by(const hx_grpc_batch *batch, int64_t deadline_ns)
{
    return await_either(batch, &batch->call->end, deadline_ns);
}

/* gRPC knows a client's peer only once the call is under way, and forgets any peer on a cancel. */
void hx_grpc_remember_peer(hx_grpc_call *call)
{
    if (call->knows_peer)
        return;
    /* "ipv4:127.0.0.1:80" or "ipv6:%5B::1%5D:80" */
    char *uri = grpc_call_get_peer(call->core), *out = uri;
    for (const char *in = uri; *in; in++, out++) {
        *out = *in;
        if (*in == '%' && in[1] && hx_hex_parse((const char[]){in[1], in[2], '\0'}, 1, (uint8_t *)out))
            in += 2;
    }
    *out = '\0';
    bool is_ip = !strncmp(uri, "ipv4:", 5) || !strncmp(uri, "ipv6:", 5);
    call->knows_peer = is_ip && hx_address_parse(uri + 5, &call->peer) == HX_OK;
    gpr_free(uri);
}

/* Clients of a Unix socket have no address, but gRPC gives each connection one security context. */
static const void *connection_of(const hx_call *call)
{
    grpc_auth_context *context = grpc_call_auth_context(hx_grpc_call_of(call)->core);
    grpc_auth_context_release(context); /* the call keeps it */
    return context;
}

static bool note_suspension(hx_call *call)
{
    hx_grpc_call *own = hx_grpc_call_of(call);
    hx_grpc_call_watch(own);
    return own->waits_for_client;
}

bool hx_grpc_collect(hx_grpc_call *call, const hx_grpc_batch *batch)
{
    while (!await_either(batch, batch, hx_deadline_in_ms(call->peer_frozen ? FROZEN_SETTLE_MS : SETTLE_MS))) {
        hx_grpc_remember_peer(call);
        if (call->knows_peer)
            hx_stuck_sockets_shut_down(&call->peer, call->peer_frozen ? FROZEN_WATCH_MS : WATCH_MS);
    }
    return batch->succeeded;
}

static hx_status time_out(hx_call *base)
{
    hx_grpc_call *call = hx_grpc_call_of(base);
    hx_grpc_remember_peer(call);
    hx_status status = is_client(call) ? hx_call_time_out(base, "the server at ", hx_address_format(call->server).text)
                                       : hx_call_time_out(base, "the client", "");
    grpc_call_cancel_with_status(call->core, GRPC_STATUS_DEADLINE_EXCEEDED, hx_last_error(), NULL);
    return status;
}

/* gRPC says little of a failed handshake, and a peer that refuses one just hangs up. */
static const char *connection_advice(const hx_grpc_call *call, const char *details)
{
    if (strstr(details, "not in peer certificate"))
        return "use a host name that is in the server's certificate";
    if (strstr(details, "Ssl handshake failed"))
        return "check that the server has TLS on, and a valid certificate from an authority in --tls-ca";
    if (!strstr(details, "failed to connect") || strstr(details, "refused") || strstr(details, "No such file"))
        return "check that `helixkv serve` runs there";
    return call->credentials->tls
               ? "check that `helixkv serve` runs there with TLS, and whether it wants another --tls-client-cert"
               : "check that `helixkv serve` runs there, and whether it wants TLS (--tls-ca)";
}

/* The status that the server, or gRPC in its place, ended a client's call with. */
static hx_status server_status(hx_grpc_call *call)
{
    if (!await_either(&call->end, &call->end, hx_call_step_deadline(&call->base)))
        return time_out(&call->base);
    hx_status status = status_of(call->code);
    if (status == HX_OK)
        return HX_OK;
    if (call->base.canceller)
        HX_TRY(hx_canceller_pause(call->base.canceller, 0));
    char *details = grpc_slice_to_c_string(call->details);
    if (status == HX_UNAVAILABLE) {
        /* gRPC gives a chain of causes, of which the last is the one that a user can act on. */
        const char *cause = strrchr(details, ':');
        hx_error_set("cannot reach the server at %s:%s%s; %s", hx_address_format(call->server).text, cause ? "" : " ",
                     cause ? cause + 1 : details, connection_advice(call, details));
    } else {
        hx_error_set("%s", *details ? details : "the server failed the call and gave no reason");
    }
    gpr_free(details);
    return status;
}

/* gRPC holds a call's status back until the responses before it have been read. */
hx_status hx_grpc_final_status(hx_grpc_call *call)
{
    for (bool more = true; more && !call->end.done;) {
        grpc_byte_buffer *response = NULL;
        grpc_op op = {.op = GRPC_OP_RECV_MESSAGE, .data.recv_message.recv_message = &response};
        hx_status status =
            hx_grpc_start_batch(call, &call->step, &op, 1) ? hx_grpc_await(&call->step, &call->end) : HX_OK;
        more = hx_grpc_collect(call, &call->step) && response;
        grpc_byte_buffer_destroy(response);
        HX_TRY(status);
    }
    return server_status(call);
}

static void drop_frozen_client(hx_call *base, hx_status status)
{
    hx_grpc_call *call = hx_grpc_call_of(base);
    call->peer_frozen = true;
    grpc_call_cancel_with_status(call->core, hx_grpc_code_of(status), hx_last_error(), NULL);
}

static hx_status await_reporting_stalls(const hx_grpc_batch *batch, const hx_grpc_batch *other, bool *stalled_out)
{
    hx_grpc_call *call = batch->call;
    int64_t deadline_ns = hx_call_step_deadline(&call->base);
    hx_status status = HX_OK;
    *stalled_out = false;
    while (status == HX_OK) {
        int64_t check_ns = call->base.stall_observer ? hx_deadline_in_ms(HX_STALL_CHECK_MS) : INT64_MAX;
        if (await_either(batch, other, HX_MIN(check_ns, deadline_ns)))
            break;
        *stalled_out |= check_ns < deadline_ns;
        status = check_ns < deadline_ns ? hx_call_report_stall(&call->base) : time_out(&call->base);
    }
    return status;
}

hx_status hx_grpc_await(const hx_grpc_batch *batch, const hx_grpc_batch *other)
{
    bool stalled;
    hx_status status = await_reporting_stalls(batch, other, &stalled);
    return hx_call_end_wait(&batch->call->base, status, stalled);
}

static bool await_end(hx_call *base, int64_t until_ns)
{
    const hx_grpc_batch *end = &hx_grpc_call_of(base)->end;
    return await_either(end, end, until_ns);
}

static void start_step(hx_grpc_call *call, const grpc_op *ops, size_t count)
{
    hx_grpc_remember_peer(call);
    if (is_client(call))
        hx_grpc_call_watch(call);
    call->step_refused = !hx_grpc_start_batch(call, &call->step, ops, count);
}

/* A client's step that fails on a call that ended well is HX_OK. */
static hx_status finish_step(hx_grpc_call *call, bool sends_message)
{
    if (call->step_refused)
        return HX_FAIL(HX_IO, "gRPC refused an operation on this call");
    bool stalled;
    hx_status status = await_reporting_stalls(&call->step, &call->end, &stalled);
    bool succeeded = hx_grpc_collect(call, &call->step);
    HX_TRY(hx_call_end_wait(&call->base, status, stalled));
    if (succeeded)
        return HX_OK;
    if (!is_client(call))
        return hx_call_client_gone();
    return sends_message ? hx_grpc_final_status(call) : server_status(call);
}

static hx_status run_batch(hx_grpc_call *call, const grpc_op *ops, size_t count)
{
    start_step(call, ops, count);
    return finish_step(call, ops->op == GRPC_OP_SEND_MESSAGE);
}

static void add_header(hx_grpc_call *call, const char *name, grpc_slice value)
{
    assert(call->own_header_count < HX_COUNT(call->own_headers));
    call->own_headers[call->own_header_count++] =
        (grpc_metadata){.key = grpc_slice_from_static_string(name), .value = value};
}

void hx_call_mark_long_wait(hx_call *call)
{
    hx_grpc_call_of(call)->mostly_waits = true;
}

void hx_call_set_header(hx_call *call, const char *name, const char *value)
{
    add_header(hx_grpc_call_of(call), name, grpc_slice_from_copied_string(value));
}

grpc_op hx_grpc_send_headers(hx_grpc_call *call)
{
    call->sent_headers = true;
    if (is_client(call) && call->credentials->authorization)
        add_header(call, AUTHORIZATION, grpc_slice_from_copied_string(call->credentials->authorization));
    return (grpc_op){.op = GRPC_OP_SEND_INITIAL_METADATA,
                     .data.send_initial_metadata = {.count = call->own_header_count, .metadata = call->own_headers}};
}

hx_status hx_grpc_send_headers_now(hx_grpc_call *call)
{
    grpc_op op = hx_grpc_send_headers(call);
    return run_batch(call, &op, 1);
}

/* Headers go out with the first thing that is sent. */
static hx_status run_send(hx_grpc_call *call, grpc_op op)
{
    grpc_op ops[4] = {op};
    size_t count = 1;
    if (!call->sent_headers)
        ops[count++] = hx_grpc_send_headers(call);
    if (call->last_message)
        ops[count++] = (grpc_op){.op = GRPC_OP_SEND_MESSAGE, .data.send_message.send_message = call->last_message};
    else if (is_client(call) && call->base.next_send_is_last)
        ops[count++].op = GRPC_OP_SEND_CLOSE_FROM_CLIENT;
    if (call->end_is_in_step)
        ops[count++] = receive_close(call);
    call->sent_last = call->base.next_send_is_last || op.op == GRPC_OP_SEND_CLOSE_FROM_CLIENT;
    return run_batch(call, ops, count);
}

void hx_call_mark_idle(hx_call *call)
{
    hx_grpc_call *own = hx_grpc_call_of(call);
    if (own->is_at_work)
        hx_listener_note_end(own->listener);
    own->is_at_work = false;
}

hx_status hx_call_check(hx_call *call)
{
    hx_grpc_call *own = hx_grpc_call_of(call);
    hx_grpc_call_watch(own);
    if (own->end.done)
        return hx_call_client_gone();
    return own->base.stall_observer ? own->base.stall_observer(own->base.stall_context, false) : HX_OK;
}

/* ---- Messages */

static void end_references(void *refs)
{
    ((hx_refcount *)refs)->end(refs);
}

/* gRPC keeps state in its thread, so a fiber must not be suspended in here, even for a moment on the store's lock. */
static void drop_reference(void *refs)
{
    if (atomic_fetch_sub(&((hx_refcount *)refs)->users, 1) > 1)
        return;
    if (hx_fiber_self())
        hx_fiber_call_outside(end_references, refs);
    else
        end_references(refs);
}

grpc_byte_buffer *hx_grpc_make_message(hx_grpc_call *call, hx_span head, const hx_span *body, size_t body_count,
                                       hx_refcount *refs)
{
    grpc_byte_buffer *message = grpc_raw_byte_buffer_create(NULL, 0);
    grpc_slice_buffer *slices = &message->data.raw.slice_buffer;
    grpc_slice_buffer_add(slices, grpc_slice_from_copied_buffer((const char *)head.bytes, head.size));
    for (size_t i = 0; i < body_count; i++) {
        atomic_fetch_add(&refs->users, 1);
        grpc_slice_buffer_add_indexed(
            slices, grpc_slice_new_with_user_data((void *)body[i].bytes, body[i].size, drop_reference, refs));
    }
    if (call->listener)
        hx_background_poller_note_message(slices->length);
    return message;
}

static hx_status send_message(hx_call *base, hx_span head, const hx_span *body, size_t body_count, hx_refcount *refs)
{
    hx_grpc_call *call = hx_grpc_call_of(base);
    grpc_byte_buffer *message = hx_grpc_make_message(call, head, body, body_count, refs);
    if (!is_client(call) && call->base.next_send_is_last) {
        call->last_message = message;
        return HX_OK;
    }
    hx_status status = run_send(call, (grpc_op){.op = GRPC_OP_SEND_MESSAGE, .data.send_message.send_message = message});
    grpc_byte_buffer_destroy(message);
    return status;
}

static hx_status end_sending(hx_call *base)
{
    hx_grpc_call *call = hx_grpc_call_of(base);
    return call->sent_last ? HX_OK : run_send(call, (grpc_op){.op = GRPC_OP_SEND_CLOSE_FROM_CLIENT});
}

static void forget_received(hx_grpc_call *call)
{
    grpc_byte_buffer_destroy(call->received);
    free(call->spans);
    call->received = NULL;
    call->spans = NULL;
}

static hx_status list_spans(hx_grpc_call *call, size_t *count_out)
{
    if (call->received->data.raw.compression != GRPC_COMPRESS_NONE)
        return HX_FAIL(HX_UNSUPPORTED, "compressed messages are not supported; turn compression off");
    grpc_slice_buffer *slices = &call->received->data.raw.slice_buffer;
    hx_background_poller_note_message(slices->length);
    if (!call->base.memory.request_bytes)
        call->base.memory.request_bytes = slices->length;
    call->base.memory.message_bytes = slices->length;
    call->spans = calloc(slices->count + 1, sizeof *call->spans);
    if (!call->spans)
        return HX_OUT_OF_MEMORY();
    for (size_t i = 0; i < slices->count; i++)
        call->spans[i] = (hx_span){GRPC_SLICE_START_PTR(slices->slices[i]), GRPC_SLICE_LENGTH(slices->slices[i])};
    *count_out = slices->count;
    return HX_OK;
}

hx_status hx_grpc_hold_message(hx_grpc_call *call, grpc_byte_buffer *message, size_t *span_count_out)
{
    forget_received(call);
    call->received = message;
    return message ? list_spans(call, span_count_out) : HX_OK;
}

void hx_grpc_start_receive(hx_grpc_call *call)
{
    forget_received(call);
    start_step(call, &(grpc_op){.op = GRPC_OP_RECV_MESSAGE, .data.recv_message.recv_message = &call->received}, 1);
    call->started_receive = true;
}

static hx_status receive_message(hx_call *base, const hx_span **spans_out, size_t *count_out)
{
    hx_grpc_call *call = hx_grpc_call_of(base);
    if (!call->started_receive)
        hx_grpc_start_receive(call);
    call->started_receive = false;
    HX_TRY(finish_step(call, false));
    if (call->received)
        HX_TRY(list_spans(call, count_out));
    else if (is_client(call))
        HX_TRY(server_status(call));
    *spans_out = call->spans;
    return HX_OK;
}

/* ---- Ending */

static void finish(hx_call *call, hx_status status)
{
    hx_grpc_call *own = hx_grpc_call_of(call);
    grpc_slice details = grpc_slice_from_copied_string(status == HX_OK ? "" : hx_last_error());
    grpc_op op = {.op = GRPC_OP_SEND_STATUS_FROM_SERVER,
                  .data.send_status_from_server = {.status = hx_grpc_code_of(status), .status_details = &details}};
    own->end_is_in_step = !own->watching;
    if (!own->end.done && run_send(own, op) == HX_OK && own->watching)
        hx_grpc_collect(own, &own->end);
    grpc_slice_unref(details);
}

static void refuse(hx_call *call, hx_status status)
{
    grpc_call_cancel_with_status(hx_grpc_call_of(call)->core, hx_grpc_code_of(status), hx_last_error(), NULL);
}

static void cancel(hx_call *call)
{
    grpc_call_cancel(hx_grpc_call_of(call)->core, NULL);
}

static void free_call(hx_call *base)
{
    hx_grpc_call *call = hx_grpc_call_of(base);
    if (call->watching && !call->end.done) {
        cancel(base);
        hx_grpc_collect(call, &call->end);
    }
    if (call->watching && call->reads_headers)
        hx_grpc_collect(call, &call->headers_in);
    /* Whoever completed its last batch may still be in it. */
    hx_lock_acquire(&call->lock);
    hx_lock_release(&call->lock);
    hx_call_mark_idle(base);
    forget_received(call);
    grpc_byte_buffer_destroy(call->last_message);
    grpc_metadata_array_destroy(&call->headers);
    grpc_metadata_array_destroy(&call->trailers);
    grpc_slice_unref(call->details);
    for (size_t i = 0; i < call->own_header_count; i++)
        grpc_slice_unref(call->own_headers[i].value);
    if (call->core)
        grpc_call_unref(call->core);
    if (call->owns_queue)
        hx_core_destroy_queue(call->queue);
    free(call);
}

hx_grpc_call *hx_grpc_call_create(const hx_address *server, hx_listener *listener, grpc_completion_queue *queue,
                                  int64_t stall_ms)
{
    static const hx_call_ops ops = {.send = send_message,
                                    .receive = receive_message,
                                    .free = free_call,
                                    .end_sending = end_sending,
                                    .cancel = cancel,
                                    .await_end = await_end,
                                    .time_out = time_out,
                                    .drop_frozen_client = drop_frozen_client,
                                    .authorization = authorization,
                                    .connection = connection_of,
                                    .note_suspension = note_suspension,
                                    .finish = finish,
                                    .refuse = refuse};
    hx_grpc_call *call = malloc(sizeof *call);
    if (call)
        *call = (hx_grpc_call){.base = {.ops = &ops, .stall_ms = stall_ms},
                               .queue = queue ? queue : grpc_completion_queue_create_for_next(NULL),
                               .owns_queue = !queue,
                               .server = server,
                               .peer = *server,
                               .knows_peer = server->is_unix,
                               .step.call = call,
                               .end.call = call,
                               .headers_in.call = call,
                               .listener = listener,
                               .lock = HX_LOCK_INIT,
                               .details = grpc_empty_slice()};
    return call;
}
