#include "rpc/transport/in_process.h"

#include "base/arith.h"
#include "base/error.h"
#include "base/fiber.h"
#include "base/wait_queue.h"
#include "rpc/transport/call.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

typedef struct in_process_call {
    hx_call client, server;
    const hx_in_process_server *service;
    hx_fiber *fiber;
    int64_t resume_ns; /* when the fiber's wait ends by itself */
    bool ended;
    hx_error result;

    /* Requests are copied, and the server keeps each until its next receive. */
    hx_span sent_request, taken_request;
    bool sent_last;
    /* The server waits in its send until the client has done with the response. */
    hx_span *response;
    size_t response_count, response_capacity;
    bool response_taken;

    hx_lock lock; /* guards the two below, which the store's threads and a canceller use */
    hx_wait_queue client_thread;
    bool woken;
} in_process_call;

/* ---- The server's end */

static void run_server(void *context)
{
    in_process_call *call = context;
    hx_error_save(&call->result, call->service->run(call->service->context, &call->server));
}

static void wake_server(void *context)
{
    in_process_call *call = context;
    hx_lock_acquire(&call->lock);
    call->woken = true;
    hx_wait_queue_wake_one(&call->client_thread);
    hx_lock_release(&call->lock);
}

static hx_status check_client(const in_process_call *call)
{
    return hx_fiber_is_interrupted(call->fiber) ? hx_call_client_gone() : HX_OK;
}

static hx_status server_send(hx_call *end, hx_span head, const hx_span *body, size_t body_count, hx_refcount *refs)
{
    in_process_call *call = HX_CONTAINER(end, in_process_call, server);
    (void)refs;
    if (body_count >= call->response_capacity) {
        hx_span *larger = realloc(call->response, (body_count + 1) * sizeof *larger);
        if (!larger)
            return HX_OUT_OF_MEMORY();
        call->response = larger;
        call->response_capacity = body_count + 1;
    }
    call->response[0] = head;
    for (size_t i = 0; i < body_count; i++)
        call->response[i + 1] = body[i];
    call->response_count = body_count + 1;
    while (call->response_count && !hx_fiber_is_interrupted(call->fiber))
        hx_fiber_suspend(INT64_MAX);
    call->response_count = 0;
    return check_client(call);
}

static hx_status server_receive(hx_call *end, const hx_span **spans_out, size_t *count_out)
{
    in_process_call *call = HX_CONTAINER(end, in_process_call, server);
    while (!call->sent_request.bytes && !call->sent_last && !hx_fiber_is_interrupted(call->fiber))
        hx_fiber_suspend(INT64_MAX);
    HX_TRY(check_client(call));
    free((void *)call->taken_request.bytes);
    call->taken_request = call->sent_request;
    call->sent_request = (hx_span){0};
    *spans_out = call->taken_request.bytes ? &call->taken_request : NULL;
    *count_out = 1;
    return HX_OK;
}

static const hx_call_ops SERVER_OPS = {.send = server_send, .receive = server_receive};

/* ---- The client's end */

static void resume_server(in_process_call *call)
{
    call->ended = !hx_fiber_resume(call->fiber, &call->resume_ns);
}

/* Until the server can go on, or the deadline. */
static void await_server(in_process_call *call, int64_t deadline_ns)
{
    hx_lock_acquire(&call->lock);
    while (!call->woken && hx_wait_queue_wait(&call->client_thread, &call->lock, HX_MIN(call->resume_ns, deadline_ns)))
        continue;
    call->woken = false;
    hx_lock_release(&call->lock);
}

static hx_status check_caller(const in_process_call *call, int64_t deadline_ns)
{
    if (hx_fiber_is_interrupted(call->fiber))
        return HX_FAIL(HX_CANCELLED, "the call was cancelled");
    return hx_now_ns() < deadline_ns ? HX_OK : hx_call_time_out(&call->client, "the embedded store", "");
}

/* Runs the server until it has ended, or done what the client needs. */
static hx_status drive(in_process_call *call, bool (*is_done)(const in_process_call *))
{
    for (int64_t stalled_ns = 0; !call->ended && !is_done(call);) {
        HX_TRY(check_caller(call, stalled_ns ? stalled_ns : call->client.deadline_ns));
        resume_server(call);
        if (call->ended || is_done(call))
            break;
        /* From the first wait, as the time before it may have been the caller's own, in a source. */
        stalled_ns = stalled_ns ? stalled_ns : hx_call_step_deadline(&call->client);
        await_server(call, stalled_ns);
    }
    /* A server that ended early did so for one of these reasons. */
    if (call->ended && call->result.status != HX_OK)
        HX_TRY(check_caller(call, call->client.deadline_ns));
    return call->ended ? hx_error_restore(&call->result) : HX_OK;
}

static bool has_room_for_request(const in_process_call *call)
{
    return !call->sent_request.bytes;
}

static bool has_response(const in_process_call *call)
{
    return call->response_count > 0;
}

static void release_response(in_process_call *call)
{
    if (call->response_taken)
        call->response_count = 0;
    call->response_taken = false;
}

static hx_status client_send(hx_call *end, hx_span head, const hx_span *body, size_t body_count, hx_refcount *refs)
{
    in_process_call *call = HX_CONTAINER(end, in_process_call, client);
    (void)body, (void)refs;
    assert(!body_count); /* a put's bytes are a region */
    HX_TRY(drive(call, has_room_for_request));
    uint8_t *copy = malloc(head.size + 1);
    if (!copy)
        return HX_OUT_OF_MEMORY();
    free((void *)call->sent_request.bytes);
    call->sent_request = (hx_span){memcpy(copy, head.bytes, head.size), head.size};
    call->sent_last = end->next_send_is_last;
    return HX_OK;
}

static hx_status client_end_sending(hx_call *end)
{
    HX_CONTAINER(end, in_process_call, client)->sent_last = true;
    return HX_OK;
}

static hx_status client_receive(hx_call *end, const hx_span **spans_out, size_t *count_out)
{
    in_process_call *call = HX_CONTAINER(end, in_process_call, client);
    release_response(call);
    HX_TRY(drive(call, has_response));
    call->response_taken = true;
    *spans_out = call->ended ? NULL : call->response;
    *count_out = call->response_count;
    return HX_OK;
}

static void client_cancel(hx_call *end)
{
    hx_fiber_interrupt(HX_CONTAINER(end, in_process_call, client)->fiber);
}

static void client_free(hx_call *end)
{
    in_process_call *call = HX_CONTAINER(end, in_process_call, client);
    client_cancel(end);
    while (!call->ended) {
        await_server(call, INT64_MAX);
        resume_server(call);
    }
    hx_fiber_free(call->fiber);
    free((void *)call->sent_request.bytes);
    free((void *)call->taken_request.bytes);
    free(call->response);
    free(call);
}

static const hx_call_ops CLIENT_OPS = {.send = client_send,
                                       .receive = client_receive,
                                       .free = client_free,
                                       .end_sending = client_end_sending,
                                       .cancel = client_cancel,
                                       .last_error = hx_last_error};

hx_status hx_in_process_call_start(const hx_in_process_server *server, const char *method, int64_t deadline_ns,
                                   int64_t stall_ms, hx_call **call_out)
{
    in_process_call *call = malloc(sizeof *call);
    if (!call)
        return HX_OUT_OF_MEMORY();
    int64_t limit_ns = hx_deadline_in_ms(HX_MAX_CALL_MS);
    deadline_ns = HX_MIN(deadline_ns, limit_ns);
    *call = (in_process_call){
        .client = {&CLIENT_OPS, .is_in_process = true, .deadline_ns = deadline_ns, .stall_ms = stall_ms},
        .server = {&SERVER_OPS, .is_in_process = true, .deadline_ns = deadline_ns, .stall_ms = server->stall_ms},
        .service = server,
        .lock = HX_LOCK_INIT};
    snprintf(call->server.method, sizeof call->server.method, "%s", method);
    hx_status status = hx_fiber_create(run_server, wake_server, call, &call->fiber);
    if (status == HX_OK)
        *call_out = &call->client;
    else
        free(call);
    return status;
}
