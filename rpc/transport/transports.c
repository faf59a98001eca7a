#include "rpc/transport/transports.h"

#include "base/arith.h"

static bool is_in_process(hx_call *call, const hx_data_plan *plan)
{
    (void)plan;
    return call->is_in_process;
}

static bool has_region(hx_call *call, const hx_data_plan *plan)
{
    (void)call;
    return plan->has_region;
}

static const hx_transport IN_PROCESS = {HX_TRANSPORT_IN_PROCESS, is_in_process, .send = hx_send_inline,
                                        .receive = hx_receive_inline};
static const hx_transport SHARED_MEMORY = {HX_TRANSPORT_SHARED_MEMORY, has_region, .send = hx_send_inline,
                                           .receive = hx_receive_inline};
static const hx_transport GRPC = {HX_TRANSPORT_GRPC, .send = hx_send_inline, .receive = hx_receive_inline};

/* The fastest first. */
static const hx_transport *const transports[] = {&IN_PROCESS, &SHARED_MEMORY, &hx_ucx_transport, &hx_stripes_transport,
                                                 &GRPC};

const hx_transport *hx_transport_of(const hx_call *call)
{
    return call->transport ? call->transport : &GRPC;
}

void hx_call_drop_transport(hx_call *call)
{
    if (hx_transport_of(call)->close)
        hx_transport_of(call)->close(call);
    call->transport = NULL;
    call->transport_state = NULL;
}

void hx_call_choose_transport(hx_call *call, const hx_data_plan *plan)
{
    for (size_t i = 0; i < HX_COUNT(transports) && !call->transport; i++)
        if (transports[i]->offer && transports[i]->offer(call, plan))
            call->transport = transports[i];
}

void hx_call_accept_transport(hx_call *call, const void *owner)
{
    for (size_t i = 0; i < HX_COUNT(transports) && !call->transport; i++)
        if (transports[i]->accept && transports[i]->accept(call, owner))
            call->transport = transports[i];
}

hx_transport_kind hx_call_transport(const hx_call *call)
{
    return hx_transport_of(call)->kind;
}

void hx_call_expect_blocks(hx_call *call, const hx_block_run *runs, size_t count)
{
    call->block_runs = runs;
    call->block_run_count = count;
}

hx_status hx_call_flush(hx_call *call)
{
    const hx_transport *transport = hx_transport_of(call);
    return transport->flush ? transport->flush(call) : HX_OK;
}
