/* What queued work is called on the timeline. Each back end adds the times at which it ran. */
#ifndef HX_GPU_DEVICE_SPANS_H
#define HX_GPU_DEVICE_SPANS_H

#include "gpu/device/backend.h"

static inline const char *hx_kernel_name(hx_kernel_kind kind)
{
    static const char *const names[HX_KERNEL_KINDS] = {
        [HX_EMBED] = "embed",         [HX_NORM] = "norm",
        [HX_MATMUL] = "matmul",       [HX_ROPE] = "rope",
        [HX_ATTENTION] = "attention", [HX_MERGE] = "merge",
        [HX_SWIGLU] = "swiglu",       [HX_ROUTE] = "route",
        [HX_DISPATCH] = "dispatch",   [HX_STACK_MATMUL] = "stacked matmul",
        [HX_COMBINE] = "combine",     [HX_ARGMAX] = "argmax",
        [HX_SAMPLE] = "sample"};
    return names[kind] ? names[kind] : "kernel";
}

/* It has no name unless the timeline is on and the work takes time. */
static inline hx_timeline_span hx_work_span(const hx_stream *stream, const hx_work *work)
{
    hx_timeline_span span = {.track = stream->track};
    if (!stream->gpu->add_span)
        return span;
    if (work->kind == HX_WORK_LAUNCH) {
        span.name = hx_kernel_name(work->kernel.kind);
        span.counts->name = "rows";
        span.counts->value = work->kernel.rows;
    } else if (work->kind == HX_WORK_COPY) {
        span.name = "copy";
        span.counts->name = "bytes";
        for (size_t i = 0; i < work->copies.count; i++)
            span.counts->value += work->copies.list[i].bytes;
    } else if (work->kind == HX_WORK_WAIT) {
        span.name = "wait";
    }
    return span;
}

/* One member's side. An all-to-all counts what that member receives. */
static inline hx_timeline_span hx_collective_span(const hx_collective *all, uint32_t member)
{
    const hx_member *own = &all->members[member];
    bool sums = all->kind == HX_ALL_REDUCE;
    const char *name = sums ? "all-reduce" : all->overlaps ? "all-to-all (HOP-B)" : "all-to-all";
    return (hx_timeline_span){.track = own->stream->exchange_track,
                              .name = own->stream->gpu->add_span ? name : NULL,
                              .counts = {{"bytes", (sums ? all->floats : own->share * all->count) * sizeof(float)}}};
}

#endif
