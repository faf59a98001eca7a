/* The device interface: memory, streams, events, batched copies, kernels and collectives over a set of devices, one a
 * rank. Everything above gpu/ is the same code on every back end, and never dereferences device memory.
 *
 * Work is queued on streams and runs later, in order within a stream; only events order one stream after another. The
 * first failure of queued work is sticky: later work is skipped, and every later wait and callback reports it.
 * HX_NO_MEMORY from a call is not: the devices stay in use, and what was queued before it still runs.
 *
 * Any thread may call, and a call may change that thread's current CUDA device. One thread at a time queues on a given
 * stream, and blocks while its queue is full.
 *
 * gpu/gpu.h opens the devices. If the timeline is on when the devices open, it gets all work outside graphs, with the
 * times at which that ran. */
#ifndef HX_GPU_DEVICE_DEVICE_H
#define HX_GPU_DEVICE_DEVICE_H

#include "gpu/comm/world.h"
#include "gpu/device/kernel.h"

#include <stdbool.h>

enum { HX_MAX_DEVICES = 64 };

typedef struct hx_gpu hx_gpu;
typedef struct hx_stream hx_stream;
typedef struct hx_event hx_event;

typedef struct hx_graph hx_graph;

enum { HX_ANY_NODE = -1 };

typedef struct hx_card {
    uint32_t ordinal; /* CUDA's */
    char name[64];
    char pci_bus_id[24]; /* "0000:3b:00.0" */
    uint64_t memory_bytes;
} hx_card;

typedef struct hx_gpu_survey {
    const char *backend; /* "cpu" or "cuda" */
    uint32_t card_count; /* 0 for "cpu" */
    hx_card cards[HX_MAX_DEVICES];
} hx_gpu_survey;

/* Where one rank runs. Several may share a GPU. */
typedef struct hx_place {
    uint32_t gpu;  /* CUDA's ordinal */
    int numa_node; /* the nearest to it, or HX_ANY_NODE */
} hx_place;

typedef struct hx_gpu_options {
    const char *backend; /* "auto" (or NULL), "cpu" or "cuda" */
    uint32_t devices;
    const hx_place *places; /* one for each device; NULL to deal the GPUs out in order */
    uint32_t threads;       /* host back end: shared out among the devices, at least one each; 0 for every core */
    const char *kernels; /* host back end: "avx512", "avx2", "neon" or "scalar"; NULL for the best that this CPU runs */
    /* Host back end: called as an all-to-all carries this much to each rank. Tests and benchmarks slow the link here.
     */
    void (*on_link)(size_t bytes);
    hx_world *world; /* borrowed; other processes with as many devices, which collectives span. NULL for none. */
} hx_gpu_options;

/* After its streams, events and memory have been released. */
void hx_gpu_close(hx_gpu *gpu);
/* This process's. */
uint32_t hx_gpu_devices(const hx_gpu *gpu);
/* NULL for a process on its own. */
hx_world *hx_gpu_world(const hx_gpu *gpu);
/* Whether device memory comes out of the host's own. */
bool hx_gpu_uses_host_memory(const hx_gpu *gpu);
/* Whether kernels read memory from hx_gpu_host_alloc about as well as the link allows, as on Grace. */
bool hx_gpu_is_coherent(const hx_gpu *gpu);
/* The memory that a kernel must read to last about as long as a small collective. Less is not worth overlapping. */
size_t hx_gpu_overlap_bytes(const hx_gpu *gpu);
/* The NUMA node nearest to a device, or HX_ANY_NODE. */
int hx_gpu_numa_node(const hx_gpu *gpu, uint32_t device);
/* For the user: "cpu (avx2, 8 threads)". */
const char *hx_gpu_describe(const hx_gpu *gpu);

/* What nobody has allocated on a device's GPU, divided among the devices that are on it. Not where `uses_host_memory`.
 */
hx_status hx_gpu_free_bytes(hx_gpu *gpu, uint32_t device, uint64_t *bytes_out);
/* Page-aligned and backed at once. */
hx_status hx_gpu_alloc(hx_gpu *gpu, uint32_t device, size_t bytes, void **memory_out);
void hx_gpu_free(hx_gpu *gpu, uint32_t device, void *memory, size_t bytes);
/* Page-aligned host memory that devices can copy to and from. `gpu` may be NULL where there are no devices. */
hx_status hx_gpu_host_alloc(hx_gpu *gpu, int numa_node, size_t bytes, void **memory_out);
/* Makes a mapping from gpu/device/pages.h such memory. It unmaps it on failure. */
hx_status hx_gpu_host_adopt(hx_gpu *gpu, void *memory, size_t bytes);
void hx_gpu_host_free(hx_gpu *gpu, void *memory, size_t bytes);

/* Names an allocation of another process: a cudaIpcMemHandle_t. */
typedef struct hx_ipc_handle {
    uint8_t bytes[64];
} hx_ipc_handle;

/* Maps it as the device's memory, with the size that the driver gives. CUDA only. A refusal leaves the device in use.
 */
hx_status hx_gpu_import(hx_gpu *gpu, uint32_t device, const hx_ipc_handle *handle, void **memory_out,
                        size_t *bytes_out);
/* Once for each import, after the work on it has ended. Takes NULL. */
void hx_gpu_unimport(hx_gpu *gpu, uint32_t device, void *memory);

/* The device memory that a matrix needs; `data` is not read. */
size_t hx_gpu_matrix_bytes(const hx_gpu *gpu, const hx_matrix *matrix);
/* Sets `count` outputs' weights from rows of the matrix's dtype in any host memory. Done on return. */
hx_status hx_gpu_matrix_write(hx_gpu *gpu, uint32_t device, const hx_matrix *matrix, uint32_t first_output,
                              uint32_t count, const void *rows, size_t pitch_bytes);

/* Only a compute stream runs kernels. */
typedef enum hx_stream_kind { HX_COMPUTE_STREAM, HX_TRANSFER_STREAM } hx_stream_kind;

hx_status hx_stream_open(hx_gpu *gpu, uint32_t device, hx_stream_kind kind, hx_stream **stream_out);
/* Finishes the queued work first. NULL is ignored, as by every close here. */
void hx_stream_close(hx_stream *stream);

/* Either side is memory of any device, or from hx_gpu_host_alloc. Addresses and sizes need no alignment. */
typedef struct hx_copy {
    void *to;
    const void *from;
    size_t bytes;
} hx_copy;

/* The copies of a batch run in any order. The list is free on return; the bytes are read and written later. */
hx_status hx_stream_copy(hx_stream *stream, const hx_copy *copies, size_t count);
hx_status hx_stream_launch(hx_stream *stream, const hx_kernel *kernel);
/* A norm, a SwiGLU or a dispatch, and then the product whose `in` is that kernel's `out`. A GPU hands the rows over in
 * the type that its tensor cores take, so `out` is undefined afterwards. The product has one matrix or has ranges, and
 * writes nothing that the producer reads. */
hx_status hx_stream_launch_fused(hx_stream *stream, const hx_kernel *producer, const hx_kernel *product);

/* Calls `done` on another thread once the earlier work has ended. It must not wait for a stream or call this API. On a
 * failure hx_last_error() holds the cause there. If this call itself fails, no queued work will touch memory again. */
typedef void hx_done(void *context, hx_status status);
hx_status hx_stream_notify(hx_stream *stream, hx_done *done, void *context);

hx_status hx_event_open(hx_gpu *gpu, uint32_t device, hx_event **event_out);
/* Queued work may still name it. */
void hx_event_close(hx_event *event);
/* The event now stands for all work queued on the stream so far. Record an event on one stream only. */
hx_status hx_stream_record(hx_stream *stream, hx_event *event);
/* Later work on the stream waits for what the event stands for now. */
hx_status hx_stream_wait(hx_stream *stream, hx_event *event);
/* Blocks the caller. A timeout fails the devices for good, since the work may yet touch its buffers. A GPU gets a
 * minute at most, whatever the deadline. */
hx_status hx_event_wait(hx_event *event, int64_t deadline_ns);

/* One rank's side of a collective. A call queues it on all its members' streams at once, as an NCCL group does, so
 * that ranks cannot disagree on the order of collectives.
 *
 * In a world, every process makes the same call. The members are cut evenly among the processes, in order, and each
 * puts the same devices in its own part. Those of other processes have only a `share`. */
typedef struct hx_member {
    hx_stream *stream;
    float *buffer;
    float *received; /* all-to-all only; may be NULL with no share */
    size_t share;    /* all-to-all only: the floats that this member gets from each one */
} hx_member;

/* Among all the devices. Every buffer becomes the sum of all, added in member order on the host back end. */
hx_status hx_gpu_all_reduce(const hx_member *members, uint32_t count, size_t floats);
/* Each buffer holds the members' shares back to back. A member receives its share of every buffer, in member order.
 * One that `overlaps` runs beside the streams' later work, which must leave its buffers alone. All-to-alls among the
 * same members run in order, so the next one that does not overlap ends the series; one must, also within a graph. */
hx_status hx_gpu_all_to_all(const hx_member *members, uint32_t count, bool overlaps);

/* A graph is kernels and collectives on some compute streams, recorded once and replayed at the cost of one launch.
 * Between begin and end nothing runs, and those streams take no other kind of work. One recording at a time. */
hx_status hx_graph_begin(hx_stream *const *streams, uint32_t count, hx_graph **graph_out);
/* Ends the recording even if it fails; the graph must still be closed. */
hx_status hx_graph_end(hx_graph *graph);
/* Queues the work on the streams that it was recorded on, with the same arguments. */
hx_status hx_graph_launch(hx_graph *graph);
/* After its launches have ended, and before its streams are closed. */
void hx_graph_close(hx_graph *graph);

#endif
