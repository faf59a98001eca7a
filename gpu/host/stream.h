/* The host back end's streams, events and collectives. gpu/device/device.h has the contracts. */
#ifndef HX_GPU_HOST_STREAM_H
#define HX_GPU_HOST_STREAM_H

#include "gpu/device/backend.h"
#include "gpu/host/kernels/kernels.h"

#include <stdatomic.h>

typedef struct hx_host {
    hx_gpu base;
    const hx_host_kernels *kernels;
    uint32_t threads;
    void (*on_link)(size_t bytes); /* or NULL */
    atomic_bool failed;            /* a wait timed out */
    atomic_bool cut_off;           /* from the world. Copies go on, so that the store can still write what it has. */
} hx_host;

/* Adds it to the timeline, as ending now, if it has a name. */
void hx_host_end_span(hx_timeline_span *span);

/* While `graph` is not NULL, it takes the stream's kernels and collectives. */
void hx_host_stream_divert(hx_stream *base, hx_graph *graph);

hx_status hx_host_stream_open(hx_gpu *gpu, uint32_t device, hx_stream_kind kind, hx_stream **stream_out);
void hx_host_stream_close(hx_stream *base);
hx_status hx_host_submit(hx_stream *base, const hx_work *work);
hx_status hx_host_collective(const hx_collective *collective);
hx_status hx_host_event_open(hx_gpu *gpu, uint32_t device, hx_event **event_out);
void hx_host_event_close(hx_event *base);
hx_status hx_host_event_wait(hx_event *base, int64_t deadline_ns);

#endif
