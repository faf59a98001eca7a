#include "gpu/cuda/stopwatch.h"

#include "base/arith.h"
#include "base/clock.h"
#include "gpu/cuda/failure.h"

#include <stdlib.h>

/* CUDA gives intervals as float milliseconds, and the two clocks drift, so an anchor serves only briefly. */
enum { MAX_UNREAD = 8192, ANCHOR_LIFE_NS = 1000000000, NS_PER_MS = 1000000 };

struct hx_cuda_stopwatch {
    hx_job job;
    hx_cuda_stream *stream;
    cudaStream_t lane;
    cudaEvent_t start, end;
    hx_timeline_span span;
};

static hx_status mark(const hx_cuda_device *device, cudaStream_t lane, cudaEvent_t *event)
{
    HX_TRY(hx_cuda_enter(device));
    if (!*event)
        HX_TRY(HX_CUDA_ALLOCATE(device, cudaEventCreateWithFlags(event, cudaEventDefault)));
    return HX_CUDA(device, cudaEventRecord(*event, lane));
}

/* An idle stream reaches an event at once, which ties the GPU's clock to the host's. */
static hx_status renew_anchor(const hx_cuda_device *device, hx_cuda_clock *clock)
{
    if (clock->anchor && hx_now_ns() - clock->anchor_ns < ANCHOR_LIFE_NS)
        return HX_OK;
    HX_TRY(mark(device, device->upload, &clock->anchor));
    hx_cuda_await_event(device, clock->anchor, INT64_MAX);
    clock->anchor_ns = hx_now_ns();
    return hx_cuda_health(device->cuda);
}

static hx_status time_of(const hx_cuda_stream *stream, cudaEvent_t event, int64_t *ns_out)
{
    float ms = 0;
    HX_TRY(HX_CUDA(stream->device, cudaEventElapsedTime(&ms, stream->clock.anchor, event)));
    *ns_out = stream->clock.anchor_ns + (int64_t)((double)ms * NS_PER_MS);
    return HX_OK;
}

static hx_status add_span(hx_cuda_stopwatch *watch)
{
    hx_cuda_stream *stream = watch->stream;
    hx_timeline_span *span = &watch->span;
    HX_TRY(hx_cuda_health(stream->device->cuda));
    if (!watch->start || !watch->end) /* memory was short */
        return HX_OK;
    hx_cuda_await_event(stream->device, watch->end, INT64_MAX);
    HX_TRY(hx_cuda_health(stream->device->cuda));
    HX_TRY(renew_anchor(stream->device, &stream->clock));
    HX_TRY(time_of(stream, watch->start, &span->start_ns));
    HX_TRY(time_of(stream, watch->end, &span->end_ns));
    /* A new anchor must not make neighbours overlap. */
    int64_t *last_end_ns = &stream->clock.last_end_ns[watch->lane == stream->exchange];
    span->start_ns = HX_MAX(span->start_ns, *last_end_ns);
    *last_end_ns = span->end_ns = HX_MAX(span->end_ns, span->start_ns);
    stream->base.gpu->add_span(span);
    return HX_OK;
}

static void read_watch(hx_job *job)
{
    hx_cuda_stopwatch *watch = (hx_cuda_stopwatch *)job;
    add_span(watch);
    hx_cuda_destroy_event(watch->stream->device, watch->start);
    hx_cuda_destroy_event(watch->stream->device, watch->end);
    watch->stream->clock.unread--;
    free(watch);
}

hx_cuda_stopwatch *hx_cuda_stopwatch_start(hx_cuda_stream *stream, cudaStream_t lane, const hx_timeline_span *span)
{
    if (!span->name || stream->recording || stream->clock.unread == MAX_UNREAD)
        return NULL;
    hx_cuda_stopwatch *watch = malloc(sizeof *watch);
    if (!watch)
        return NULL;
    *watch = (hx_cuda_stopwatch){.job.run = read_watch, .stream = stream, .lane = lane, .span = *span};
    stream->clock.unread++;
    mark(stream->device, lane, &watch->start);
    return watch;
}

void hx_cuda_stopwatch_stop(hx_cuda_stopwatch *watch)
{
    if (!watch)
        return;
    mark(watch->stream->device, watch->lane, &watch->end);
    hx_worker_post(watch->stream->notifier, &watch->job);
}
