/* Streams, launches and events. */
#include "tests/cuda/runtime/emulator.h"

#include <stdlib.h>
#include <time.h>

/* A real launch blocks at about this many. */
enum { QUEUE_DEPTH = 1024 };

struct CUevent_st {
    int device;
    mark recorded;
    unsigned queries;
    bool timed;
    struct timespec reached;
};

static void push(cudaStream_t stream, step next)
{
    queue *onto = stream->queue;
    if (!onto->capture && onto->count - onto->done >= QUEUE_DEPTH)
        reach_or_die((mark){onto, onto->done + 1}, "a launch into a full queue");
    queue_push(onto, next);
}

void stream_push(cudaStream_t stream, task *work, int rank)
{
    if (!stream)
        misuse("the default stream is not emulated: it would stall every other");
    push(stream, (step){.task = work, .rank = rank});
}

void hx_emulated_enqueue(cudaStream_t stream, void (*run)(void *), void *argument, void (*release)(void *))
{
    LOCKED();
    if (stream && stream->live->device != current_device)
        misuse("a launch on a stream of device %d while %d is current", stream->live->device, current_device);
    task *work = task_create(run, argument, release);
    hx_emulated_counts.launches++;
    if (admit_call() == cudaSuccess)
        stream_push(stream, work, 0);
    else
        task_drop(work);
}

cudaError_t cudaStreamCreateWithPriority(cudaStream_t *pStream, unsigned flags, int priority)
{
    ALLOCATING_CALL();
    (void)flags;
    *pStream = zeroed(sizeof **pStream);
    (*pStream)->priority = priority;
    (*pStream)->queue = (*pStream)->live = queue_create(current_device);
    return cudaSuccess;
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t *pStream, unsigned flags)
{
    return cudaStreamCreateWithPriority(pStream, flags, 0);
}

cudaError_t cudaStreamDestroy(cudaStream_t stream)
{
    RUNTIME_CALL();
    if (stream->queue->capture)
        misuse("a stream is destroyed while it is captured");
    free(stream);
    return cudaSuccess;
}

/* A query fails only when its device has, and then nothing more runs there. */
static cudaError_t query(int device, mark goal, bool runs_work)
{
    check_safe_to_call("a query");
    if (strikes(FAIL_CALL))
        device_faults[device] = cudaErrorIllegalAddress;
    bool reached = runs_work ? reach(goal) : !goal.queue || goal.queue->done >= goal.count;
    if (!reached && runs_work)
        skip_time();
    return reply(device_faults[device] ? device_faults[device] : reached ? cudaSuccess : cudaErrorNotReady);
}

cudaError_t cudaStreamQuery(cudaStream_t stream)
{
    LOCKED();
    return query(stream->live->device, queue_end(stream->queue), true);
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream)
{
    RUNTIME_CALL();
    reach_or_die(queue_end(stream->queue), __func__);
    return reply(device_faults[stream->live->device]);
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t *event, unsigned flags)
{
    ALLOCATING_CALL();
    *event = zeroed(sizeof **event);
    (*event)->timed = !(flags & cudaEventDisableTiming);
    (*event)->device = current_device;
    return cudaSuccess;
}

cudaError_t cudaEventDestroy(cudaEvent_t event)
{
    RUNTIME_CALL();
    free(event);
    return cudaSuccess;
}

static void stamp(void *event)
{
    clock_gettime(CLOCK_MONOTONIC, &((cudaEvent_t)event)->reached);
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream)
{
    RUNTIME_CALL();
    if (event->device != stream->live->device)
        misuse("an event of device %d is recorded on a stream of %d", event->device, stream->live->device);
    if (event->timed)
        stream_push(stream, task_create(stamp, event, NULL), 0);
    event->recorded = queue_end(stream->queue);
    event->queries = 0;
    return cudaSuccess;
}

/* The first query runs nothing, so a caller must be ready to ask again. */
cudaError_t cudaEventQuery(cudaEvent_t event)
{
    LOCKED();
    return query(event->device, event->recorded, event->queries++ > 0);
}

static bool has_time(cudaEvent_t event)
{
    return event->timed && event->recorded.queue && event->recorded.queue->done >= event->recorded.count;
}

cudaError_t cudaEventElapsedTime(float *ms, cudaEvent_t start, cudaEvent_t end)
{
    RUNTIME_CALL();
    if (!has_time(start) || !has_time(end) || start->device != end->device)
        misuse("the time is asked between events that have none yet, or are of two devices");
    *ms = (float)((double)(end->reached.tv_sec - start->reached.tv_sec) * 1e3 +
                  (double)(end->reached.tv_nsec - start->reached.tv_nsec) / 1e6);
    return cudaSuccess;
}

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned flags)
{
    RUNTIME_CALL();
    (void)flags;
    if (!event->recorded.queue)
        return cudaSuccess;
    if (stream->queue->capture || event->recorded.queue->capture)
        capture_wait(stream, event->recorded);
    push(stream, (step){.awaited = event->recorded});
    return cudaSuccess;
}
