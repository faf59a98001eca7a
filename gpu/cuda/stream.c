#include "gpu/cuda/stream.h"

#include "base/clock.h"
#include "gpu/cuda/communicator.h"
#include "gpu/cuda/copy.h"
#include "gpu/cuda/exchange.h"
#include "gpu/cuda/failure.h"
#include "gpu/cuda/stopwatch.h"
#include "gpu/device/spans.h"

#include <assert.h>
#include <stdlib.h>

/* Lower runs first. Compute waits for copies and collectives, so their kernels should not queue behind its own. */
enum { COMPUTE_PRIORITY = 0, URGENT_PRIORITY = -1 };

typedef struct cuda_event {
    hx_event base;
    const hx_cuda_device *device;
    cudaEvent_t handle;
    _Atomic int64_t last_wait_ns;
} cuda_event;

typedef struct callback {
    hx_job job;
    const hx_cuda_device *device;
    cudaEvent_t reached; /* NULL if the work before it has ended already */
    hx_done *done;
    void *context;
} callback;

static hx_status create_event(const hx_cuda_device *device, cudaEvent_t *event_out)
{
    return HX_CUDA_ALLOCATE(device, cudaEventCreateWithFlags(event_out, cudaEventDisableTiming));
}

void hx_cuda_destroy_event(const hx_cuda_device *device, cudaEvent_t event)
{
    if (event && !device->cuda->failed && hx_cuda_enter(device) == HX_OK)
        HX_CUDA(device, cudaEventDestroy(event));
}

static hx_status create_stream(const hx_cuda_device *device, int priority, cudaStream_t *stream_out)
{
    return HX_CUDA_ALLOCATE(device, cudaStreamCreateWithPriority(stream_out, cudaStreamNonBlocking, priority));
}

static hx_status acquire_for_compute(hx_cuda_stream *stream)
{
    const hx_cuda_device *device = stream->device;
    HX_TRY(hx_cuda_check_kernel(device, hx_cuda_launcher_open(stream->handle, &stream->launcher)));
    HX_TRY(create_stream(device, URGENT_PRIORITY, &stream->exchange));
    HX_TRY(create_event(device, &stream->handover));
    if (device->cuda->communicator) {
        HX_TRY(hx_worker_open(&stream->graph_launcher));
        return hx_cuda_communicator_connect(device->cuda->communicator);
    }
    if (device->cuda->all_reachable)
        return HX_OK;
    return HX_CUDA_ALLOCATE(device, cudaMalloc((void **)&stream->staging, HX_CUDA_STAGING_FLOATS * sizeof(float)));
}

static hx_status acquire(hx_cuda_stream *stream, hx_stream_kind kind)
{
    const hx_cuda_device *device = stream->device;
    HX_TRY(hx_cuda_enter(device));
    HX_TRY(create_stream(device, kind == HX_COMPUTE_STREAM ? COMPUTE_PRIORITY : URGENT_PRIORITY, &stream->handle));
    HX_TRY(create_event(device, &stream->fence));
    for (size_t slot = 0; slot < HX_CUDA_SLOTS; slot++)
        HX_TRY(create_event(device, &stream->slot_ends[slot]));
    HX_TRY(HX_CUDA_ALLOCATE(device,
                            cudaHostAlloc((void **)&stream->copy_lists,
                                          sizeof(hx_copy) * HX_CUDA_SLOTS * HX_CUDA_SLOT_COPIES, cudaHostAllocMapped)));
    HX_TRY(hx_worker_open(&stream->notifier));
    return kind == HX_COMPUTE_STREAM ? acquire_for_compute(stream) : HX_OK;
}

static void release(hx_cuda_stream *stream)
{
    const hx_cuda_device *device = stream->device;
    if (stream->launcher)
        hx_cuda_launcher_close(stream->launcher);
    HX_CUDA(device, cudaFree(stream->staging));
    HX_CUDA(device, cudaFreeHost(stream->copy_lists));
    hx_cuda_destroy_event(device, stream->fence);
    hx_cuda_destroy_event(device, stream->handover);
    hx_cuda_destroy_event(device, stream->clock.anchor);
    for (size_t slot = 0; slot < HX_CUDA_SLOTS; slot++)
        hx_cuda_destroy_event(device, stream->slot_ends[slot]);
    if (stream->exchange)
        HX_CUDA(device, cudaStreamDestroy(stream->exchange));
    if (stream->handle)
        HX_CUDA(device, cudaStreamDestroy(stream->handle));
}

hx_status hx_cuda_stream_open(hx_gpu *gpu, uint32_t device, hx_stream_kind kind, hx_stream **stream_out)
{
    hx_cuda *cuda = (hx_cuda *)gpu;
    hx_cuda_stream *stream = malloc(sizeof *stream);
    if (!stream)
        return HX_OUT_OF_MEMORY();
    *stream = (hx_cuda_stream){.base.gpu = gpu, .device = &cuda->devices[device]};
    hx_list_init(&stream->link);
    hx_status status = acquire(stream, kind);
    if (status != HX_OK) {
        hx_cuda_stream_close(&stream->base);
        return status;
    }
    pthread_mutex_lock(&cuda->streams_mutex);
    hx_list_insert_before(&cuda->streams, &stream->link);
    pthread_mutex_unlock(&cuda->streams_mutex);
    *stream_out = &stream->base;
    return HX_OK;
}

void hx_cuda_stream_close(hx_stream *base)
{
    hx_cuda_stream *stream = (hx_cuda_stream *)base;
    hx_cuda *cuda = stream->device->cuda;
    if (stream->handle)
        hx_cuda_await_stream(stream->device, stream->handle);
    hx_worker_close(stream->notifier, INT64_MAX); /* each of its waits has a deadline */
    hx_worker_close(stream->graph_launcher, hx_now_ns());
    pthread_mutex_lock(&cuda->streams_mutex);
    hx_list_remove(&stream->link);
    pthread_mutex_unlock(&cuda->streams_mutex);
    if (hx_cuda_can_release(stream->device))
        release(stream);
    free(stream);
}

bool hx_cuda_can_release(const hx_cuda_device *device)
{
    hx_cuda *cuda = device->cuda;
    pthread_mutex_lock(&cuda->streams_mutex);
    HX_LIST_EACH (link, &cuda->streams) {
        const hx_cuda_stream *stream = HX_CONTAINER(link, hx_cuda_stream, link);
        if (!cuda->failed && !stream->recording && hx_cuda_enter(stream->device) == HX_OK &&
            HX_CUDA(stream->device, cudaEventRecord(stream->fence, stream->handle)) == HX_OK)
            hx_cuda_await_event(stream->device, stream->fence, INT64_MAX);
    }
    pthread_mutex_unlock(&cuda->streams_mutex);
    return !cuda->failed && hx_cuda_enter(device) == HX_OK;
}

hx_status hx_cuda_stream_admit(hx_cuda_stream *stream, size_t copies)
{
    HX_TRY(hx_cuda_enter(stream->device));
    if (stream->recording)
        return HX_OK;
    if (stream->slot_work == HX_CUDA_SLOT_WORK || stream->slot_copies + copies > HX_CUDA_SLOT_COPIES) {
        HX_TRY(HX_CUDA(stream->device, cudaEventRecord(stream->slot_ends[stream->slot], stream->handle)));
        stream->slot = (stream->slot + 1) % HX_CUDA_SLOTS;
        stream->slot_work = stream->slot_copies = 0;
        hx_cuda_await_event(stream->device, stream->slot_ends[stream->slot], INT64_MAX);
    }
    stream->slot_work++;
    return hx_cuda_health(stream->device->cuda);
}

hx_status hx_cuda_follow(cudaStream_t follower, const hx_cuda_stream *owner, cudaStream_t leader)
{
    HX_TRY(HX_CUDA(owner->device, cudaEventRecord(owner->handover, leader)));
    return HX_CUDA(owner->device, cudaStreamWaitEvent(follower, owner->handover, cudaEventWaitDefault));
}

static void deliver(hx_job *job)
{
    callback *due = (callback *)job;
    if (due->reached)
        hx_cuda_await_event(due->device, due->reached, INT64_MAX);
    due->done(due->context, hx_cuda_outcome(due->device->cuda));
    hx_cuda_destroy_event(due->device, due->reached);
    free(due);
}

/* On a failed device too, so that callbacks come in order and on one thread. */
static hx_status notify(hx_cuda_stream *stream, hx_done *done, void *context)
{
    const hx_cuda_device *device = stream->device;
    callback *due = malloc(sizeof *due);
    if (!due)
        return HX_OUT_OF_MEMORY();
    *due = (callback){.job.run = deliver, .device = device, .done = done, .context = context};
    if (hx_cuda_stream_admit(stream, 0) != HX_OK || create_event(device, &due->reached) != HX_OK ||
        HX_CUDA(device, cudaEventRecord(due->reached, stream->handle)) != HX_OK) {
        due->reached = NULL;
        hx_cuda_await_stream(device, stream->handle);
    }
    hx_worker_post(stream->notifier, &due->job);
    return HX_OK;
}

static hx_status queue_work(hx_cuda_stream *stream, const hx_work *work)
{
    const hx_cuda_device *device = stream->device;
    if (work->kind == HX_WORK_COPY)
        return hx_cuda_copy(stream, work->copies.list, work->copies.count);
    if (work->kind == HX_WORK_NOTIFY)
        return notify(stream, work->notify.done, work->notify.context);
    HX_TRY(hx_cuda_stream_admit(stream, 0));
    if (work->producer)
        return hx_cuda_check_kernel(device, hx_cuda_launch_fused(stream->launcher, work->producer, &work->kernel));
    if (work->kind == HX_WORK_LAUNCH)
        return hx_cuda_check_kernel(device, hx_cuda_launch(stream->launcher, &work->kernel));
    cudaEvent_t event = ((cuda_event *)work->event)->handle;
    if (work->kind == HX_WORK_RECORD)
        return HX_CUDA(device, cudaEventRecord(event, stream->handle));
    return HX_CUDA(device, cudaStreamWaitEvent(stream->handle, event, cudaEventWaitDefault));
}

hx_status hx_cuda_submit(hx_stream *base, const hx_work *work)
{
    hx_cuda_stream *stream = (hx_cuda_stream *)base;
    assert(work->kind == HX_WORK_LAUNCH ? stream->launcher != NULL : !stream->recording);
    hx_timeline_span span = hx_work_span(base, work);
    hx_cuda_stopwatch *watch = hx_cuda_stopwatch_start(stream, stream->handle, &span);
    hx_status status = queue_work(stream, work);
    hx_cuda_stopwatch_stop(watch);
    /* The caller takes a failure to mean that its buffers are free. */
    if (status != HX_OK && !stream->recording)
        hx_cuda_await_stream(stream->device, stream->handle);
    return status;
}

hx_status hx_cuda_event_open(hx_gpu *gpu, uint32_t device, hx_event **event_out)
{
    cuda_event opened = {.base.gpu = gpu, .device = hx_cuda_device_of(gpu, device)};
    HX_TRY(hx_cuda_enter(opened.device));
    HX_TRY(create_event(opened.device, &opened.handle));
    cuda_event *event = malloc(sizeof *event);
    if (!event) {
        hx_cuda_destroy_event(opened.device, opened.handle);
        return HX_OUT_OF_MEMORY();
    }
    *event = opened;
    *event_out = &event->base;
    return HX_OK;
}

void hx_cuda_event_close(hx_event *base)
{
    cuda_event *event = (cuda_event *)base;
    hx_cuda_destroy_event(event->device, event->handle);
    free(event);
}

hx_status hx_cuda_event_wait(hx_event *base, int64_t deadline_ns)
{
    cuda_event *event = (cuda_event *)base;
    hx_cuda_await_event_again(event->device, event->handle, deadline_ns, &event->last_wait_ns);
    return hx_cuda_outcome(event->device->cuda);
}
