/* Streams and events. gpu/device/device.h has the contracts.
 *
 * A stream's work fills a ring of slots, and a slot is used again only when its earlier work has ended. That bounds
 * the pinned copy lists. It also keeps the driver's queue from filling, where a launch would block with no deadline. */
#ifndef HX_GPU_CUDA_STREAM_H
#define HX_GPU_CUDA_STREAM_H

#include "base/worker.h"
#include "gpu/cuda/kernels/kernels.h"
#include "gpu/cuda/state.h"

enum { HX_CUDA_SLOTS = 16, HX_CUDA_SLOT_WORK = 16, HX_CUDA_SLOT_COPIES = 8192 };

/* For gpu/cuda/stopwatch.c. All but the count belong to the notifier's thread. */
typedef struct hx_cuda_clock {
    atomic_uint unread;
    cudaEvent_t anchor; /* which the GPU reached at `anchor_ns` */
    int64_t anchor_ns;
    int64_t last_end_ns[2]; /* on the stream, and on its exchange */
} hx_cuda_clock;

typedef struct hx_cuda_stream {
    hx_stream base;
    const hx_cuda_device *device;
    cudaStream_t handle;
    hx_worker *notifier;
    hx_cuda_clock clock;

    hx_link link;      /* these three are under the streams mutex */
    bool recording;    /* into a graph */
    cudaEvent_t fence; /* for hx_cuda_can_release */

    size_t slot, slot_work, slot_copies;
    cudaEvent_t slot_ends[HX_CUDA_SLOTS];
    hx_copy *copy_lists; /* pinned; HX_CUDA_SLOT_COPIES for each slot */

    /* Compute streams only. */
    hx_cuda_launcher *launcher;
    cudaStream_t exchange; /* for collectives */
    cudaEvent_t handover;
    float *staging;            /* where ranks exchange by copies and some cannot reach others */
    hx_worker *graph_launcher; /* where they exchange through NCCL */
} hx_cuda_stream;

hx_status hx_cuda_stream_open(hx_gpu *gpu, uint32_t device, hx_stream_kind kind, hx_stream **stream_out);
void hx_cuda_stream_close(hx_stream *base);
hx_status hx_cuda_submit(hx_stream *base, const hx_work *work);

/* Comes before each piece of work. Makes the device current, and waits for room for the work and its copy list. */
hx_status hx_cuda_stream_admit(hx_cuda_stream *stream, size_t copies);
/* Later work on `follower` waits for the work so far on `leader`, which is `owner`'s own stream or its exchange. */
hx_status hx_cuda_follow(cudaStream_t follower, const hx_cuda_stream *owner, cudaStream_t leader);

/* Comes before each call that frees or unpins, since those wait for the GPU with no deadline. Waits for every stream,
 * and makes the device current. False after a failure: the memory then stays until the process ends. */
bool hx_cuda_can_release(const hx_cuda_device *device);

/* Ignores NULL, and does nothing after a failure. */
void hx_cuda_destroy_event(const hx_cuda_device *device, cudaEvent_t event);

hx_status hx_cuda_event_open(hx_gpu *gpu, uint32_t device, hx_event **event_out);
void hx_cuda_event_close(hx_event *base);
hx_status hx_cuda_event_wait(hx_event *base, int64_t deadline_ns);

#endif
