#include "gpu/cuda/exchange.h"

#include "base/arith.h"
#include "gpu/cuda/communicator.h"
#include "gpu/cuda/failure.h"
#include "gpu/cuda/stopwatch.h"
#include "gpu/device/spans.h"

#include <assert.h>

enum { ALIGNMENT_FLOATS = 64 };

/* Counted among this process's members. Without NCCL those are all. */
static hx_cuda_stream *stream_of(const hx_collective *all, uint32_t member)
{
    return (hx_cuda_stream *)all->members[all->own.first + member].stream;
}

/* The stream whose exchange does a member's side. Without NCCL the first member's does everyone's. */
static const hx_cuda_stream *agent_of(const hx_collective *all, uint32_t member)
{
    return stream_of(all, stream_of(all, 0)->device->cuda->communicator ? member : 0);
}

static hx_status copy_floats(const hx_cuda_stream *agent, float *to, const float *from, size_t floats)
{
    return HX_CUDA(agent->device,
                   cudaMemcpyAsync(to, from, floats * sizeof(float), cudaMemcpyDefault, agent->exchange));
}

static hx_status swap_by_copies(const hx_cuda_stream *agent, const hx_collective *all)
{
    for (size_t i = 0, offset = 0; i < all->count; offset += all->members[i++].share) {
        const hx_member *to = &all->members[i];
        for (size_t from = 0; to->share && from < all->count; from++)
            HX_TRY(copy_floats(agent, to->received + from * to->share, all->members[from].buffer + offset, to->share));
    }
    return HX_OK;
}

/* The buffers that the agent's kernels cannot reach are summed in its staging memory. */
static hx_status sum_part(const hx_cuda_stream *agent, const hx_collective *all, size_t first, size_t floats)
{
    float *parts[HX_MAX_DEVICES];
    for (uint32_t i = 0; i < all->count; i++) {
        parts[i] = all->members[i].buffer + first;
        if (agent->device->reachable >> stream_of(all, i)->device->rank & 1)
            continue;
        float *staged = agent->staging + i * hx_round_up(floats, ALIGNMENT_FLOATS);
        HX_TRY(copy_floats(agent, staged, parts[i], floats));
        parts[i] = staged;
    }
    HX_TRY(hx_cuda_check_kernel(agent->device, hx_cuda_sum_buffers(agent->exchange, parts, all->count, 0, floats)));
    for (uint32_t i = 0; i < all->count; i++)
        if (parts[i] != all->members[i].buffer + first)
            HX_TRY(copy_floats(agent, all->members[i].buffer + first, parts[i], floats));
    return HX_OK;
}

static hx_status sum_by_kernel(const hx_cuda_stream *agent, const hx_collective *all)
{
    size_t part = agent->staging ? hx_round_down(HX_CUDA_STAGING_FLOATS / all->count, ALIGNMENT_FLOATS) : all->floats;
    for (size_t first = 0; first < all->floats; first += part)
        HX_TRY(sum_part(agent, all, first, HX_MIN(part, all->floats - first)));
    return HX_OK;
}

static hx_status queue_exchange(const hx_collective *all)
{
    const hx_cuda_stream *first = stream_of(all, 0);
    if (first->device->cuda->communicator)
        return hx_cuda_communicator_queue(first->device->cuda->communicator, all);
    HX_TRY(hx_cuda_enter(first->device));
    return all->kind == HX_ALL_REDUCE ? sum_by_kernel(first, all) : swap_by_copies(first, all);
}

static hx_status queue_timed_exchange(const hx_collective *all)
{
    hx_cuda_stopwatch *watches[HX_MAX_DEVICES] = {0};
    for (uint32_t i = 0; i < all->own.count && agent_of(all, i) == stream_of(all, i); i++) {
        hx_timeline_span span = hx_collective_span(all, all->own.first + i);
        watches[i] = hx_cuda_stopwatch_start(stream_of(all, i), stream_of(all, i)->exchange, &span);
    }
    hx_status status = queue_exchange(all);
    for (uint32_t i = 0; i < all->own.count; i++)
        hx_cuda_stopwatch_stop(watches[i]);
    return status;
}

hx_status hx_cuda_collective(const hx_collective *all)
{
    assert(all->kind != HX_ALL_REDUCE || all->own.count == stream_of(all, 0)->base.gpu->devices);
    for (uint32_t i = 0; i < all->own.count; i++) {
        hx_cuda_stream *own = stream_of(all, i);
        assert(own->exchange);
        HX_TRY(hx_cuda_stream_admit(own, 0));
        HX_TRY(hx_cuda_follow(agent_of(all, i)->exchange, own, own->handle));
    }
    HX_TRY(queue_timed_exchange(all));
    for (uint32_t i = 0; i < all->own.count && !all->overlaps; i++) {
        const hx_cuda_stream *agent = agent_of(all, i);
        HX_TRY(hx_cuda_follow(stream_of(all, i)->handle, agent, agent->exchange));
    }
    return HX_OK;
}
