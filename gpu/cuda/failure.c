#include "gpu/cuda/failure.h"

#include "base/arith.h"
#include "base/clock.h"
#include "gpu/cuda/communicator.h"

#include <sched.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

/* A wait spins at first, and then sleeps for a small share of the time that it has taken so far. A sleep makes
 * it about 0.1 ms late, so it spins again around the time at which it is expected to end. */
enum {
    SPIN_NS = 200 * 1000,
    SLEEP_SHARE = 64,
    EXPECTED_SPIN_NS = 500 * 1000,
    MAX_SLEEP_NS = 1000 * 1000,
    ASK_PEERS_AFTER_NS = 10 * 1000 * 1000
};

hx_status hx_cuda_fail(const hx_cuda_device *device, hx_status status, const char *format, ...)
{
    hx_cuda *cuda = device->cuda;
    char cause[HX_ERROR_BYTES / 2];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(cause, sizeof cause, format, arguments);
    va_end(arguments);
    pthread_mutex_lock(&cuda->failure_mutex);
    if (!cuda->failed) {
        cuda->failure.status = status;
        snprintf(cuda->failure.text, sizeof cuda->failure.text,
                 "GPU %d (rank %u) %s; the GPUs are out of use until helixkv restarts", device->ordinal, device->rank,
                 cause);
        cuda->give_up_ns = hx_deadline_in_ms(HX_CUDA_GRACE_MS);
        cuda->failed = true;
        hx_cuda_communicator_abort(cuda->communicator);
    }
    pthread_mutex_unlock(&cuda->failure_mutex);
    return hx_cuda_health(cuda);
}

hx_status hx_cuda_health(const hx_cuda *cuda)
{
    return cuda->failed ? HX_FAIL(cuda->failure.status, "%s", cuda->failure.text) : HX_OK;
}

static hx_status lack_memory(const hx_cuda_device *device, const char *call)
{
    cudaGetLastError();
    HX_TRY(hx_cuda_health(device->cuda));
    return HX_FAIL(HX_NO_MEMORY, "GPU %d is out of memory in %.*s; lower --device-mem, or stop other programs on it",
                   device->ordinal, (int)strcspn(call, "("), call);
}

hx_status hx_cuda_check(const hx_cuda_device *device, cudaError_t error, const char *call)
{
    if (error == cudaSuccess)
        return HX_OK;
    /* It follows an earlier error in the capture, which has failed the devices unless it was a lack of memory. */
    if (error == cudaErrorStreamCaptureInvalidated)
        return lack_memory(device, "a graph's capture");
    return hx_cuda_fail(device, HX_IO, "failed in %.*s: %s", (int)strcspn(call, "("), call, cudaGetErrorString(error));
}

hx_status hx_cuda_check_allocation(const hx_cuda_device *device, cudaError_t error, const char *call)
{
    return error == cudaErrorMemoryAllocation ? lack_memory(device, call) : hx_cuda_check(device, error, call);
}

hx_status hx_cuda_check_kernel(const hx_cuda_device *device, const char *problem)
{
    if (problem && !strcmp(problem, cudaGetErrorString(cudaErrorMemoryAllocation)))
        return lack_memory(device, "loading or preparing a kernel");
    return problem ? hx_cuda_fail(device, HX_IO, "cannot run a kernel: %s", problem) : HX_OK;
}

hx_status hx_cuda_enter(const hx_cuda_device *device)
{
    HX_TRY(hx_cuda_health(device->cuda));
    return HX_CUDA(device, cudaSetDevice(device->ordinal));
}

/* An error from a query is the context's, and CUDA runs nothing more in it. */
static void check_query(const hx_cuda_device *device, cudaError_t state)
{
    cudaGetLastError(); /* "not ready" must not pass for the next launch's error */
    if (state != cudaErrorNotReady && !device->cuda->failed)
        hx_cuda_check(device, state, "queued work");
}

hx_status hx_cuda_outcome(const hx_cuda *cuda)
{
    for (const hx_cuda_device *device = cuda->devices; device < cuda->devices + cuda->base.devices; device++)
        check_query(device, cudaStreamQuery(device->upload));
    return hx_cuda_health(cuda);
}

hx_cuda_wait hx_cuda_wait_begin(const hx_cuda_device *device, int64_t deadline_ns)
{
    int64_t limit_ns = hx_deadline_in_ms(HX_CUDA_HANG_MS);
    return (hx_cuda_wait){device, hx_now_ns(), HX_MIN(deadline_ns, limit_ns), 0};
}

bool hx_cuda_wait_more(const hx_cuda_wait *wait)
{
    hx_cuda *cuda = wait->device->cuda;
    int64_t now_ns = hx_now_ns(), waited_ns = now_ns - wait->start_ns;
    if (cuda->failed) {
        if (now_ns >= cuda->give_up_ns) {
            cuda->hung = true;
            return false;
        }
    } else if (now_ns >= wait->deadline_ns) {
        hx_cuda_fail(wait->device, HX_TIMEOUT, "did not finish its work in %.0f s: it hangs%s",
                     hx_ms_since(wait->start_ns) / 1000, cuda->communicator ? ", or another rank never arrived" : "");
    } else if (cuda->world.check(cuda->world.handle) != HX_OK) {
        hx_cuda_fail(wait->device, HX_UNAVAILABLE, "lost another process");
    } else if (waited_ns > ASK_PEERS_AFTER_NS) {
        /* A collective would wait out the deadline for a peer that has failed. */
        if (hx_cuda_outcome(cuda) == HX_OK)
            hx_cuda_communicator_poll(cuda->communicator);
    }
    if (waited_ns < SPIN_NS || (wait->expected_ns && llabs(waited_ns - wait->expected_ns) < EXPECTED_SPIN_NS))
        sched_yield();
    else
        nanosleep(&(struct timespec){.tv_nsec = HX_MIN(waited_ns / SLEEP_SHARE, MAX_SLEEP_NS)}, NULL);
    return true;
}

static void await(const hx_cuda_device *device, cudaEvent_t event, cudaStream_t stream, int64_t deadline_ns,
                  int64_t expected_ns)
{
    /* Otherwise a new thread would open a context on GPU 0. */
    HX_CUDA(device, cudaSetDevice(device->ordinal));
    hx_cuda_wait wait = hx_cuda_wait_begin(device, deadline_ns);
    wait.expected_ns = expected_ns;
    cudaError_t state;
    do
        state = event ? cudaEventQuery(event) : cudaStreamQuery(stream);
    while (state == cudaErrorNotReady && hx_cuda_wait_more(&wait));
    check_query(device, state);
}

void hx_cuda_await_event(const hx_cuda_device *device, cudaEvent_t event, int64_t deadline_ns)
{
    await(device, event, NULL, deadline_ns, 0);
}

void hx_cuda_await_event_again(const hx_cuda_device *device, cudaEvent_t event, int64_t deadline_ns,
                               _Atomic int64_t *last_wait_ns)
{
    int64_t start_ns = hx_now_ns();
    await(device, event, NULL, deadline_ns, *last_wait_ns);
    *last_wait_ns = hx_now_ns() - start_ns;
}

void hx_cuda_await_stream(const hx_cuda_device *device, cudaStream_t stream)
{
    await(device, NULL, stream, INT64_MAX, 0);
}
