/* One call, at either end: batches of gRPC operations, each waited for with a deadline. */
#include "base/arith.h"
#include "base/clock.h"
#include "base/error.h"
#include "base/hex.h"
#include "rpc/transport/background_poller.h"
#include "rpc/transport/core.h"
#include "rpc/transport/stuck_socket.h"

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

static grpc_status_code code_of(hx_status status)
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

hx_call *hx_call_create(const hx_address *server, bool is_client, int64_t stall_ms)
{
    hx_call *call = malloc(sizeof *call);
    if (call)
        *call = (hx_call){.queue = grpc_completion_queue_create_for_next(NULL),
                          .server = server,
                          .peer = *server,
                          .knows_peer = server->is_unix,
                          .is_client = is_client,
                          .stall_ms = stall_ms,
                          .details = grpc_empty_slice()};
    return call;
}

void hx_call_watch(hx_call *call)
{
    /* A client that has not asked for the headers is never given the status. */
    const grpc_op client_ops[] = {
        {.op = GRPC_OP_RECV_INITIAL_METADATA, .data.recv_initial_metadata.recv_initial_metadata = &call->headers},
        {.op = GRPC_OP_RECV_STATUS_ON_CLIENT,
         .data.recv_status_on_client = {
             .trailing_metadata = &call->trailers, .status = &call->code, .status_details = &call->details}}};
    const grpc_op server_op = {.op = GRPC_OP_RECV_CLOSE_ON_SERVER,
                               .data.recv_close_on_server.cancelled = &call->cancelled};
    const grpc_op *ops = call->is_client ? client_ops : &server_op;
    size_t count = call->is_client ? HX_COUNT(client_ops) : 1;
    call->watching = grpc_call_start_batch(call->core, ops, count, &call->closed, NULL) == GRPC_CALL_OK;
}

const char *hx_call_method(const hx_call *call)
{
    return call->method;
}

hx_span hx_call_authorization(const hx_call *call)
{
    for (size_t i = 0; i < call->headers.count; i++) {
        const grpc_metadata *header = &call->headers.metadata[i];
        if (grpc_slice_str_cmp(header->key, AUTHORIZATION) == 0)
            return (hx_span){GRPC_SLICE_START_PTR(header->value), GRPC_SLICE_LENGTH(header->value)};
    }
    return (hx_span){0};
}

bool hx_call_is_checked(const hx_call *call)
{
    return call->checked;
}

void hx_call_set_checked(hx_call *call)
{
    call->checked = true;
}

int64_t hx_call_deadline(const hx_call *call)
{
    return call->deadline_ns;
}

int64_t hx_call_step_deadline(const hx_call *call)
{
    int64_t stalled_ns = hx_deadline_in_ms(call->stall_ms);
    return HX_MIN(stalled_ns, call->deadline_ns);
}

/* ---- Waiting */

static grpc_event next_event(hx_call *call, int64_t deadline_ns)
{
    if (call->is_client)
        hx_background_poller_yield();
    grpc_event event = grpc_completion_queue_next(call->queue, hx_core_time(deadline_ns), NULL);
    call->closed |= event.type == GRPC_OP_COMPLETE && event.tag == &call->closed;
    return event;
}

/* gRPC knows a client's peer only once the call is under way, and forgets any peer on a cancel. */
static void remember_peer(hx_call *call)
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
const void *hx_call_connection(const hx_call *call)
{
    grpc_auth_context *context = grpc_call_auth_context(call->core);
    grpc_auth_context_release(context); /* the call keeps it */
    return context;
}

void hx_call_observe_stalls(hx_call *call, hx_stall_observer *observer, void *context)
{
    call->stall_observer = observer;
    call->stall_context = context;
}

void hx_call_note_dram(hx_call *call, uint64_t bytes)
{
    call->memory.dram_bytes = bytes;
}

hx_call_memory hx_call_memory_of(const hx_call *call)
{
    return call->memory;
}

/* Collects the batch with `tag` from a call that has ended or been cancelled. Returns whether it succeeded. */
static bool collect_batch(hx_call *call, const void *tag)
{
    for (;;) {
        grpc_event event = next_event(call, hx_deadline_in_ms(call->peer_frozen ? FROZEN_SETTLE_MS : SETTLE_MS));
        if (event.type == GRPC_OP_COMPLETE && event.tag == tag)
            return event.success;
        remember_peer(call);
        if (event.type == GRPC_QUEUE_TIMEOUT && call->knows_peer)
            hx_stuck_sockets_shut_down(&call->peer, call->peer_frozen ? FROZEN_WATCH_MS : WATCH_MS);
    }
}

static hx_status time_out(hx_call *call)
{
    remember_peer(call);
    const char *server = call->is_client ? "the server at " : "the client";
    hx_address_text address = call->is_client ? hx_address_format(call->server) : (hx_address_text){""};
    if (hx_now_ns() >= call->deadline_ns)
        hx_error_set("the deadline passed while waiting for %s%s", server, address.text);
    else
        hx_error_set("%s%s made no progress for %g s", server, address.text, (double)call->stall_ms / 1000);
    grpc_call_cancel_with_status(call->core, GRPC_STATUS_DEADLINE_EXCEEDED, hx_last_error(), NULL);
    return HX_TIMEOUT;
}

/* gRPC says little of a failed handshake, and a peer that refuses one just hangs up. */
static const char *connection_advice(const hx_call *call, const char *details)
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
static hx_status server_status(hx_call *call)
{
    for (int64_t deadline_ns = hx_call_step_deadline(call); !call->closed;)
        if (next_event(call, deadline_ns).type == GRPC_QUEUE_TIMEOUT)
            return time_out(call);
    hx_status status = status_of(call->code);
    if (status == HX_OK)
        return HX_OK;
    if (call->canceller)
        HX_TRY(hx_canceller_pause(call->canceller, 0));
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

static hx_status client_gone(void)
{
    return HX_FAIL(HX_UNAVAILABLE, "the call was cancelled, or its client has gone");
}

/* gRPC holds a call's status back until the responses before it have been read. */
static void discard_responses(hx_call *call)
{
    for (bool more = true; more && !call->closed;) {
        grpc_byte_buffer *response = NULL;
        grpc_op op = {.op = GRPC_OP_RECV_MESSAGE, .data.recv_message.recv_message = &response};
        more = grpc_call_start_batch(call->core, &op, 1, call, NULL) == GRPC_CALL_OK && collect_batch(call, call) &&
               response;
        grpc_byte_buffer_destroy(response);
    }
}

static hx_status report_stall(hx_call *call)
{
    hx_status status = call->stall_observer(call->stall_context, true);
    call->peer_frozen = status != HX_OK;
    if (status != HX_OK)
        grpc_call_cancel_with_status(call->core, code_of(status), hx_last_error(), NULL);
    return status;
}

/* Waits until the batch or the call has ended. A failure has cancelled the call. */
static hx_status await_batch(hx_call *call, bool *succeeded_out)
{
    int64_t deadline_ns = hx_call_step_deadline(call);
    grpc_event event = {.tag = NULL};
    hx_status status = HX_OK;
    bool stalled = false;
    while (status == HX_OK && event.tag != call && !call->closed) {
        int64_t check_ns = call->stall_observer ? hx_deadline_in_ms(HX_STALL_CHECK_MS) : INT64_MAX;
        event = next_event(call, HX_MIN(check_ns, deadline_ns));
        if (event.type != GRPC_QUEUE_TIMEOUT)
            continue;
        event.tag = NULL;
        stalled |= check_ns < deadline_ns;
        status = check_ns < deadline_ns ? report_stall(call) : time_out(call);
    }
    *succeeded_out = event.tag == call ? event.success : collect_batch(call, call);
    hx_status observed = stalled ? call->stall_observer(call->stall_context, false) : HX_OK;
    return status != HX_OK ? status : observed;
}

/* A client's batch that fails on a call that ended well is HX_OK. */
static hx_status run_batch(hx_call *call, const grpc_op *ops, size_t count)
{
    remember_peer(call);
    if (grpc_call_start_batch(call->core, ops, count, call, NULL) != GRPC_CALL_OK)
        return HX_FAIL(HX_IO, "gRPC refused an operation on this call");
    bool succeeded;
    HX_TRY(await_batch(call, &succeeded));
    if (succeeded)
        return HX_OK;
    if (!call->is_client)
        return client_gone();
    if (ops->op == GRPC_OP_SEND_MESSAGE)
        discard_responses(call);
    return server_status(call);
}

static void add_header(hx_call *call, const char *name, grpc_slice value)
{
    assert(call->own_header_count < HX_COUNT(call->own_headers));
    call->own_headers[call->own_header_count++] =
        (grpc_metadata){.key = grpc_slice_from_static_string(name), .value = value};
}

void hx_call_set_header(hx_call *call, const char *name, const char *value)
{
    add_header(call, name, grpc_slice_from_copied_string(value));
}

static grpc_op send_headers(hx_call *call)
{
    if (call->is_client && call->credentials->authorization)
        add_header(call, AUTHORIZATION, grpc_slice_from_copied_string(call->credentials->authorization));
    return (grpc_op){.op = GRPC_OP_SEND_INITIAL_METADATA,
                     .data.send_initial_metadata = {.count = call->own_header_count, .metadata = call->own_headers}};
}

/* Headers go out with the first thing that is sent. */
static hx_status run_send(hx_call *call, grpc_op op)
{
    grpc_op ops[3] = {op};
    size_t count = 1;
    if (!call->sent_headers)
        ops[count++] = send_headers(call);
    if (call->last_message)
        ops[count++] = (grpc_op){.op = GRPC_OP_SEND_MESSAGE, .data.send_message.send_message = call->last_message};
    else if (call->is_client && call->next_send_is_last)
        ops[count++].op = GRPC_OP_SEND_CLOSE_FROM_CLIENT;
    call->sent_headers = true;
    call->sent_last = call->next_send_is_last || op.op == GRPC_OP_SEND_CLOSE_FROM_CLIENT;
    return run_batch(call, ops, count);
}

void hx_call_mark_idle(hx_call *call)
{
    if (call->listener)
        hx_listener_note_end(call->listener);
    call->listener = NULL;
}

hx_status hx_call_pause(hx_call *call, int64_t ms)
{
    if (!call->closed)
        next_event(call, hx_deadline_in_ms(ms));
    if (call->closed)
        return client_gone();
    return call->stall_observer ? call->stall_observer(call->stall_context, false) : HX_OK;
}

/* ---- Messages */

static void drop_reference(void *refs)
{
    hx_refcount_drop(refs);
}

hx_status hx_call_send(hx_call *call, hx_span head, const hx_span *body, size_t body_count, hx_refcount *refs)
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
        hx_listener_note_message(call->listener, slices->length);
    if (!call->is_client && call->next_send_is_last) {
        call->last_message = message;
        return HX_OK;
    }
    hx_status status = run_send(call, (grpc_op){.op = GRPC_OP_SEND_MESSAGE, .data.send_message.send_message = message});
    grpc_byte_buffer_destroy(message);
    return status;
}

hx_status hx_call_end_sending(hx_call *call)
{
    return call->sent_last ? HX_OK : run_send(call, (grpc_op){.op = GRPC_OP_SEND_CLOSE_FROM_CLIENT});
}

void hx_call_end_with_next_send(hx_call *call)
{
    call->next_send_is_last = true;
}

static void forget_received(hx_call *call)
{
    grpc_byte_buffer_destroy(call->received);
    free(call->spans);
    call->received = NULL;
    call->spans = NULL;
}

static hx_status list_spans(hx_call *call, size_t *count_out)
{
    if (call->received->data.raw.compression != GRPC_COMPRESS_NONE)
        return HX_FAIL(HX_UNSUPPORTED, "compressed messages are not supported; turn compression off");
    grpc_slice_buffer *slices = &call->received->data.raw.slice_buffer;
    if (call->listener)
        hx_listener_note_message(call->listener, slices->length);
    if (!call->memory.request_bytes)
        call->memory.request_bytes = slices->length;
    call->spans = calloc(slices->count + 1, sizeof *call->spans);
    if (!call->spans)
        return HX_OUT_OF_MEMORY();
    for (size_t i = 0; i < slices->count; i++)
        call->spans[i] = (hx_span){GRPC_SLICE_START_PTR(slices->slices[i]), GRPC_SLICE_LENGTH(slices->slices[i])};
    *count_out = slices->count;
    return HX_OK;
}

hx_status hx_call_receive(hx_call *call, const hx_span **spans_out, size_t *count_out)
{
    forget_received(call);
    grpc_op op = {.op = GRPC_OP_RECV_MESSAGE, .data.recv_message.recv_message = &call->received};
    HX_TRY(run_batch(call, &op, 1));
    if (call->received)
        HX_TRY(list_spans(call, count_out));
    else if (call->is_client)
        HX_TRY(server_status(call));
    *spans_out = call->spans;
    return HX_OK;
}

/* ---- Ending */

void hx_call_finish(hx_call *call, hx_status status)
{
    grpc_slice details = grpc_slice_from_copied_string(status == HX_OK ? "" : hx_last_error());
    grpc_op op = {.op = GRPC_OP_SEND_STATUS_FROM_SERVER,
                  .data.send_status_from_server = {.status = code_of(status), .status_details = &details}};
    if (!call->closed && run_send(call, op) == HX_OK && !call->closed)
        collect_batch(call, &call->closed);
    grpc_slice_unref(details);
    hx_call_free(call);
}

void hx_call_refuse(hx_call *call, hx_status status)
{
    grpc_call_cancel_with_status(call->core, code_of(status), hx_last_error(), NULL);
    hx_call_free(call);
}

void hx_call_free(hx_call *call)
{
    if (call->canceller)
        hx_canceller_remove(call);
    if (call->watching && !call->closed) {
        grpc_call_cancel(call->core, NULL);
        collect_batch(call, &call->closed);
    }
    if (call->listener)
        hx_listener_note_end(call->listener);
    forget_received(call);
    grpc_byte_buffer_destroy(call->last_message);
    grpc_metadata_array_destroy(&call->headers);
    grpc_metadata_array_destroy(&call->trailers);
    grpc_slice_unref(call->details);
    for (size_t i = 0; i < call->own_header_count; i++)
        grpc_slice_unref(call->own_headers[i].value);
    if (call->core)
        grpc_call_unref(call->core);
    hx_core_destroy_queue(call->queue);
    free(call);
}
