/* Picks a back end and forwards calls to it. */
#include "base/error.h"
#include "gpu/backend.h"
#include "gpu/host/host.h"
#include "gpu/pages.h"

#include <assert.h>
#include <string.h>

hx_status hx_gpu_open(const hx_gpu_options *options, hx_gpu **gpu_out)
{
    const char *backend = options->backend ? options->backend : "auto";
    if (options->devices < 1 || options->devices > HX_MAX_DEVICES)
        return HX_FAIL(HX_INVALID, "a layout has 1 to %d ranks, not %u; change --kvp or --tpa", HX_MAX_DEVICES,
                       options->devices);
    if (!strcmp(backend, "cuda"))
        return HX_FAIL(HX_UNSUPPORTED, "this build has no CUDA back end; use --device cpu");
    if (strcmp(backend, "cpu") != 0 && strcmp(backend, "auto") != 0)
        return HX_FAIL(HX_INVALID, "there is no device '%s'; use auto, cpu or cuda", backend);
    return hx_host_open(options, gpu_out);
}

void hx_gpu_close(hx_gpu *gpu)
{
    if (gpu)
        gpu->backend->close(gpu);
}

uint32_t hx_gpu_devices(const hx_gpu *gpu)
{
    return gpu->devices;
}

bool hx_gpu_uses_host_memory(const hx_gpu *gpu)
{
    return gpu->uses_host_memory;
}

const char *hx_gpu_describe(const hx_gpu *gpu)
{
    return gpu->description;
}

hx_status hx_gpu_alloc(hx_gpu *gpu, uint32_t device, size_t bytes, void **memory_out)
{
    assert(device < gpu->devices && bytes > 0);
    return gpu->backend->alloc(gpu, device, bytes, memory_out);
}

void hx_gpu_free(hx_gpu *gpu, uint32_t device, void *memory, size_t bytes)
{
    if (memory)
        gpu->backend->free(gpu, device, memory, bytes);
}

hx_status hx_gpu_host_alloc(hx_gpu *gpu, size_t bytes, void **memory_out)
{
    return gpu ? gpu->backend->alloc(gpu, HX_HOST_MEMORY, bytes, memory_out) : hx_pages_map(bytes, memory_out);
}

void hx_gpu_host_free(hx_gpu *gpu, void *memory, size_t bytes)
{
    if (gpu)
        hx_gpu_free(gpu, HX_HOST_MEMORY, memory, bytes);
    else if (memory)
        hx_pages_unmap(memory, bytes);
}

size_t hx_gpu_matrix_bytes(const hx_gpu *gpu, const hx_matrix *matrix)
{
    return gpu->backend->matrix_bytes(gpu, matrix);
}

hx_status hx_gpu_matrix_write(hx_gpu *gpu, uint32_t device, const hx_matrix *matrix, uint32_t first_output,
                              uint32_t count, const void *rows, size_t pitch_bytes)
{
    assert(first_output + count <= matrix->outputs);
    if (!count || !matrix->inputs)
        return HX_OK;
    return gpu->backend->matrix_write(gpu, device, matrix, first_output, count, rows, pitch_bytes);
}

hx_status hx_stream_open(hx_gpu *gpu, uint32_t device, hx_stream_kind kind, hx_stream **stream_out)
{
    assert(device < gpu->devices);
    return gpu->backend->stream_open(gpu, device, kind, stream_out);
}

void hx_stream_close(hx_stream *stream)
{
    if (stream)
        stream->gpu->backend->stream_close(stream);
}

static hx_status submit(hx_stream *stream, const hx_work *work)
{
    return stream->gpu->backend->submit(stream, work);
}

hx_status hx_stream_copy(hx_stream *stream, const hx_copy *copies, size_t count)
{
    return count ? submit(stream, &(hx_work){HX_WORK_COPY, .copies = {copies, count}}) : HX_OK;
}

hx_status hx_stream_launch(hx_stream *stream, const hx_kernel *kernel)
{
    return kernel->rows ? submit(stream, &(hx_work){HX_WORK_LAUNCH, .kernel = *kernel}) : HX_OK;
}

hx_status hx_stream_notify(hx_stream *stream, hx_done *done, void *context)
{
    return submit(stream, &(hx_work){HX_WORK_NOTIFY, .notify = {done, context}});
}

hx_status hx_stream_record(hx_stream *stream, hx_event *event)
{
    return submit(stream, &(hx_work){HX_WORK_RECORD, .event = event});
}

hx_status hx_stream_wait(hx_stream *stream, hx_event *event)
{
    return submit(stream, &(hx_work){HX_WORK_WAIT, .event = event});
}

hx_status hx_event_open(hx_gpu *gpu, uint32_t device, hx_event **event_out)
{
    return gpu->backend->event_open(gpu, device, event_out);
}

void hx_event_close(hx_event *event)
{
    if (event)
        event->gpu->backend->event_close(event);
}

hx_status hx_event_wait(hx_event *event, int64_t deadline_ns)
{
    return event->gpu->backend->event_wait(event, deadline_ns);
}

hx_status hx_gpu_all_reduce(const hx_member *members, uint32_t count, size_t floats)
{
    if (count < 2)
        return HX_OK;
    return members->stream->gpu->backend->collective(&(hx_collective){HX_ALL_REDUCE, members, count, floats});
}

hx_status hx_gpu_all_to_all(const hx_member *members, uint32_t count)
{
    return members->stream->gpu->backend->collective(&(hx_collective){HX_ALL_TO_ALL, members, count, 0});
}
