#include "rpc/transport/call.h"

#include "base/arith.h"
#include "base/clock.h"
#include "base/error.h"
#include "rpc/transport/transports.h"

static hx_status adopt_error(const hx_call *call, hx_status status)
{
    if (status != HX_OK && call->ops->last_error)
        hx_error_set("%s", call->ops->last_error());
    return status;
}

hx_status hx_call_send(hx_call *call, hx_span head, const hx_span *body, size_t body_count, hx_refcount *refs)
{
    return adopt_error(call, call->ops->send(call, head, body, body_count, refs));
}

hx_status hx_call_receive(hx_call *call, const hx_span **spans_out, size_t *count_out)
{
    return adopt_error(call, call->ops->receive(call, spans_out, count_out));
}

hx_status hx_call_end_sending(hx_call *call)
{
    return adopt_error(call, call->ops->end_sending(call));
}

void hx_call_free(hx_call *call)
{
    if (call->canceller)
        hx_canceller_remove(call);
    hx_call_drop_transport(call);
    call->ops->free(call);
}

void hx_call_end_with_next_send(hx_call *call)
{
    call->next_send_is_last = true;
}

bool hx_call_is_in_process(const hx_call *call)
{
    return call->is_in_process;
}

bool hx_call_is_checked(const hx_call *call)
{
    return call->checked;
}

void hx_call_set_checked(hx_call *call)
{
    call->checked = true;
}

const char *hx_call_method(const hx_call *call)
{
    return call->method;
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

void hx_call_limit_stall(hx_call *call, int64_t stall_ms)
{
    call->stall_ms = HX_MIN(call->stall_ms, stall_ms);
}

void hx_call_note_dram(hx_call *call, uint64_t bytes)
{
    call->memory.dram_bytes = bytes;
}

hx_call_memory hx_call_memory_of(const hx_call *call)
{
    return call->memory;
}

hx_status hx_call_time_out(const hx_call *call, const char *peer, const char *address)
{
    if (hx_now_ns() >= call->deadline_ns)
        return HX_FAIL(HX_TIMEOUT, "the deadline passed while waiting for %s%s", peer, address);
    return HX_FAIL(HX_TIMEOUT, "%s%s made no progress for %g s", peer, address, (double)call->stall_ms / 1000);
}

hx_status hx_call_client_gone(void)
{
    return HX_FAIL(HX_UNAVAILABLE, "the call was cancelled, or its client has gone");
}

/* ---- Waiting for the other end */

void hx_call_observe_stalls(hx_call *call, hx_stall_observer *observer, void *context, hx_fiber *fiber)
{
    call->stall_observer = observer;
    call->stall_context = context;
    call->fiber = fiber;
}

bool hx_call_note_suspension(hx_call *call)
{
    return call->ops->note_suspension(call);
}

hx_status hx_call_report_stall(hx_call *call)
{
    hx_status status = call->stall_observer(call->stall_context, true);
    if (status != HX_OK && call->ops->drop_frozen_client)
        call->ops->drop_frozen_client(call, status);
    return status;
}

hx_status hx_call_end_wait(hx_call *call, hx_status status, bool stalled)
{
    hx_status observed = stalled ? call->stall_observer(call->stall_context, false) : HX_OK;
    return status != HX_OK ? status : observed;
}

hx_status hx_call_await_client(hx_call *call, bool (*is_done)(void *context), void *context)
{
    enum { FIRST_PAUSE_NS = 200 * 1000, WAITED_PER_PAUSE = 4 };
    int64_t start_ns = hx_now_ns(), deadline_ns = hx_call_step_deadline(call);
    hx_status status = HX_OK;
    bool stalled = false;
    while (status == HX_OK && !is_done(context)) {
        int64_t now_ns = hx_now_ns(), next_ns = now_ns + FIRST_PAUSE_NS + (now_ns - start_ns) / WAITED_PER_PAUSE;
        stalled = call->stall_observer && hx_ms_since(start_ns) >= HX_STALL_CHECK_MS;
        status = now_ns >= deadline_ns ? call->ops->time_out(call) : stalled ? hx_call_report_stall(call) : HX_OK;
        if (status == HX_OK && call->ops->await_end(call, HX_MIN(next_ns, hx_deadline_in_ms(HX_STALL_CHECK_MS))))
            status = hx_call_client_gone();
    }
    return hx_call_end_wait(call, status, stalled);
}

/* ---- A server's call */

hx_span hx_call_authorization(const hx_call *call)
{
    return call->ops->authorization(call);
}

const void *hx_call_connection(const hx_call *call)
{
    return call->ops->connection(call);
}

void hx_call_finish(hx_call *call, hx_status status)
{
    hx_error result;
    hx_error_save(&result, status);
    hx_status flushed = hx_call_flush(call); /* even after a failure, as the client will take what was sent before it */
    status = status == HX_OK ? flushed : hx_error_restore(&result);
    if (hx_transport_of(call)->finish)
        hx_transport_of(call)->finish(call);
    /* If its observer has interrupted it, that is the cause of its failure. */
    if (status != HX_OK && call->fiber && hx_fiber_is_interrupted(call->fiber)) {
        hx_status cause = call->stall_observer(call->stall_context, false);
        status = cause != HX_OK ? cause : status;
    }
    call->ops->finish(call, status);
    hx_call_free(call);
}

void hx_call_refuse(hx_call *call, hx_status status)
{
    call->ops->refuse(call, status);
    hx_call_free(call);
}
