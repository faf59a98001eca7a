/* The sticky failure, and waits that always end. Nothing here blocks inside CUDA: its own waits have no deadline, and
 * its host functions are not called after an error. Any thread. */
#ifndef HX_GPU_CUDA_FAILURE_H
#define HX_GPU_CUDA_FAILURE_H

#include "gpu/cuda/state.h"

enum {
    /* A stream's queue is short, so no sound wait comes near this. */
    HX_CUDA_HANG_MS = 60 * 1000,
    /* After a failure, for the work that was already queued to end. */
    HX_CUDA_GRACE_MS = 5 * 1000
};

/* Takes the devices out of use, and aborts their collectives. The first cause is kept, and is what this returns. */
hx_status hx_cuda_fail(const hx_cuda_device *device, hx_status status, const char *format, ...)
    __attribute__((format(printf, 3, 4)));
/* The failure, if there has been one. */
hx_status hx_cuda_health(const hx_cuda *cuda);

/* The same, for work that has ended. A GPU that faults may release the waits that others have on it, so this asks each.
 */
hx_status hx_cuda_outcome(const hx_cuda *cuda);

hx_status hx_cuda_check(const hx_cuda_device *device, cudaError_t error, const char *call);
#define HX_CUDA(device, call) hx_cuda_check(device, call, #call)
/* For a call that may allocate. If memory is short it has done nothing, so that gives HX_NO_MEMORY and leaves the
 * devices in use. Unlike HX_CUDA's, this result must never be ignored. */
hx_status hx_cuda_check_allocation(const hx_cuda_device *device, cudaError_t error, const char *call);
#define HX_CUDA_ALLOCATE(device, call) hx_cuda_check_allocation(device, call, #call)
/* The same for what gpu/cuda/kernels/kernels.h returns: CUDA loads a kernel when it is first launched. */
hx_status hx_cuda_check_kernel(const hx_cuda_device *device, const char *problem);

/* Checks health, and makes the device current on this thread. */
hx_status hx_cuda_enter(const hx_cuda_device *device);

typedef struct hx_cuda_wait {
    const hx_cuda_device *device;
    int64_t start_ns, deadline_ns;
    int64_t expected_ns; /* how long it is likely to take, or 0 */
} hx_cuda_wait;

hx_cuda_wait hx_cuda_wait_begin(const hx_cuda_device *device, int64_t deadline_ns);
/* Pauses between two polls. At the deadline it fails the devices, and once the grace has passed too it returns false.
 */
bool hx_cuda_wait_more(const hx_cuda_wait *wait);

/* These return once the work has ended or been given up for hung, also after a failure, since the caller is about to
 * reuse its buffers. hx_cuda_outcome() then says whether it succeeded. */
void hx_cuda_await_event(const hx_cuda_device *device, cudaEvent_t event, int64_t deadline_ns);
/* Returns more promptly if it takes about as long as the last time, as a decode step does. */
void hx_cuda_await_event_again(const hx_cuda_device *device, cudaEvent_t event, int64_t deadline_ns,
                               _Atomic int64_t *last_wait_ns);
void hx_cuda_await_stream(const hx_cuda_device *device, cudaStream_t stream);

#endif
