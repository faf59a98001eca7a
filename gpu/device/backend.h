/* What a back end implements. gpu/device/device.h has the contracts. Each back end's structs begin with these. */
#ifndef HX_GPU_DEVICE_BACKEND_H
#define HX_GPU_DEVICE_BACKEND_H

#include "base/timeline.h"
#include "gpu/device/device.h"

typedef enum hx_work_kind { HX_WORK_COPY, HX_WORK_LAUNCH, HX_WORK_NOTIFY, HX_WORK_RECORD, HX_WORK_WAIT } hx_work_kind;

/* One piece of work for a stream. */
typedef struct hx_work {
    hx_work_kind kind;
    union {
        struct {
            const hx_copy *list;
            size_t count;
        } copies;
        hx_kernel kernel;
        struct {
            hx_done *done;
            void *context;
        } notify;
        hx_event *event;
    };
    const hx_kernel *producer; /* of a fused product's inputs, or NULL; free on return */
} hx_work;

typedef struct hx_collective {
    enum { HX_ALL_REDUCE, HX_ALL_TO_ALL } kind;
    const hx_member *members;
    uint32_t count;
    size_t floats; /* all-reduce only */
    bool overlaps; /* all-to-all only */
    hx_range own;  /* the members in this process */
} hx_collective;

typedef struct hx_backend {
    void (*close)(hx_gpu *gpu);
    hx_status (*free_bytes)(hx_gpu *gpu, uint32_t device, uint64_t *bytes_out);
    hx_status (*alloc)(hx_gpu *gpu, uint32_t device, size_t bytes, void **memory_out);
    void (*free)(hx_gpu *gpu, uint32_t device, void *memory, size_t bytes);
    /* Lets devices reach pages of host memory, and undoes that. NULL where they always can. */
    hx_status (*pin)(hx_gpu *gpu, void *memory, size_t bytes);
    void (*unpin)(hx_gpu *gpu, void *memory, size_t bytes);
    /* NULL where processes cannot share device memory. */
    hx_status (*import)(hx_gpu *gpu, uint32_t device, const hx_ipc_handle *handle, void **memory_out,
                        size_t *bytes_out);
    void (*unimport)(hx_gpu *gpu, uint32_t device, void *memory);
    const struct hx_row_backend *rows;
    size_t (*matrix_bytes)(const hx_gpu *gpu, const hx_matrix *matrix);
    hx_status (*matrix_write)(hx_gpu *gpu, uint32_t device, const hx_matrix *matrix, uint32_t first_output,
                              uint32_t count, const void *rows, size_t pitch_bytes);
    hx_status (*stream_open)(hx_gpu *gpu, uint32_t device, hx_stream_kind kind, hx_stream **stream_out);
    void (*stream_close)(hx_stream *stream);
    hx_status (*submit)(hx_stream *stream, const hx_work *work);
    hx_status (*collective)(const hx_collective *collective);
    hx_status (*event_open)(hx_gpu *gpu, uint32_t device, hx_event **event_out);
    void (*event_close)(hx_event *event);
    hx_status (*event_wait)(hx_event *event, int64_t deadline_ns);
    hx_status (*graph_begin)(hx_stream *const *streams, uint32_t count, hx_graph **graph_out);
    hx_status (*graph_end)(hx_graph *graph);
    hx_status (*graph_launch)(hx_graph *graph);
    void (*graph_close)(hx_graph *graph);
} hx_backend;

struct hx_gpu {
    const hx_backend *backend;
    uint32_t devices;
    hx_world *world; /* or NULL */
    bool uses_host_memory;
    bool coherent;
    bool fuses_products; /* whether work may have a `producer` */
    size_t overlap_bytes;
    int numa_nodes[HX_MAX_DEVICES];
    char description[128];
    void (*add_span)(
        const hx_timeline_span *span); /* NULL unless the timeline is on; a module cannot call it by name */
};

struct hx_stream {
    hx_gpu *gpu;
    hx_track track, exchange_track;
};

struct hx_graph {
    hx_gpu *gpu;
};

struct hx_event {
    hx_gpu *gpu;
};

#endif
