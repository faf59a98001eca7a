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
