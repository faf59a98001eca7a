/* Forwards each call to the devices' back end. */
#include "base/error.h"
#include "gpu/device/backend.h"
#include "gpu/device/pages.h"

#include <assert.h>

void hx_gpu_close(hx_gpu *gpu)
{
    if (gpu)
        gpu->backend->close(gpu);
}

uint32_t hx_gpu_devices(const hx_gpu *gpu)
{
    return gpu->devices;
}

hx_world *hx_gpu_world(const hx_gpu *gpu)
{
    return gpu->world;
}

bool hx_gpu_uses_host_memory(const hx_gpu *gpu)
{
    return gpu->uses_host_memory;
}

bool hx_gpu_is_coherent(const hx_gpu *gpu)
{
    return gpu->coherent;
}

size_t hx_gpu_overlap_bytes(const hx_gpu *gpu)
{
    return gpu->overlap_bytes;
}

int hx_gpu_numa_node(const hx_gpu *gpu, uint32_t device)
{
    return gpu->numa_nodes[device];
}

const char *hx_gpu_describe(const hx_gpu *gpu)
{
    return gpu->description;
}

hx_status hx_gpu_free_bytes(hx_gpu *gpu, uint32_t device, uint64_t *bytes_out)
{
    assert(device < gpu->devices && !gpu->uses_host_memory);
    return gpu->backend->free_bytes(gpu, device, bytes_out);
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

hx_status hx_gpu_host_adopt(hx_gpu *gpu, void *memory, size_t bytes)
{
    hx_status status = gpu && gpu->backend->pin ? gpu->backend->pin(gpu, memory, bytes) : HX_OK;
    if (status != HX_OK)
        hx_pages_unmap(memory, bytes);
    return status;
}

hx_status hx_gpu_host_alloc(hx_gpu *gpu, int numa_node, size_t bytes, void **memory_out)
{
    void *memory;
    HX_TRY(hx_pages_map(bytes, &memory));
    hx_pages_prefer_node(memory, bytes, numa_node);
    HX_TRY(hx_gpu_host_adopt(gpu, memory, bytes));
    *memory_out = memory;
    return HX_OK;
}

void hx_gpu_host_free(hx_gpu *gpu, void *memory, size_t bytes)
{
    if (memory && gpu && gpu->backend->unpin)
        gpu->backend->unpin(gpu, memory, bytes);
    if (memory)
        hx_pages_unmap(memory, bytes);
}

hx_status hx_gpu_import(hx_gpu *gpu, uint32_t device, const hx_ipc_handle *handle, void **memory_out, size_t *bytes_out)
{
    assert(device < gpu->devices && gpu->backend->import);
    return gpu->backend->import(gpu, device, handle, memory_out, bytes_out);
}

void hx_gpu_unimport(hx_gpu *gpu, uint32_t device, void *memory)
{
    if (memory)
        gpu->backend->unimport(gpu, device, memory);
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
    HX_TRY(gpu->backend->stream_open(gpu, device, kind, stream_out));
    (*stream_out)->track = hx_timeline_track(device, kind == HX_COMPUTE_STREAM ? "compute" : "copies");
    if (kind == HX_COMPUTE_STREAM)
        (*stream_out)->exchange_track = hx_timeline_track(device, "exchange");
    return HX_OK;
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

hx_status hx_stream_launch_fused(hx_stream *stream, const hx_kernel *producer, const hx_kernel *product)
{
    if (stream->gpu->fuses_products && producer->rows && product->rows)
        return submit(stream, &(hx_work){HX_WORK_LAUNCH, .kernel = *product, .producer = producer});
    HX_TRY(hx_stream_launch(stream, producer));
    return hx_stream_launch(stream, product);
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

static hx_status queue_collective(hx_collective all)
{
    while (!all.members[all.own.first].stream)
        all.own.first++;
    hx_gpu *gpu = all.members[all.own.first].stream->gpu;
    all.own.count = all.count / hx_world_count(gpu->world);
    assert(all.own.count && all.own.first == hx_world_index(gpu->world) * all.own.count);
    return gpu->backend->collective(&all);
}

hx_status hx_gpu_all_reduce(const hx_member *members, uint32_t count, size_t floats)
{
    if (count < 2)
        return HX_OK;
    return queue_collective((hx_collective){HX_ALL_REDUCE, members, count, .floats = floats});
}

hx_status hx_gpu_all_to_all(const hx_member *members, uint32_t count, bool overlaps)
{
    return queue_collective((hx_collective){HX_ALL_TO_ALL, members, count, .overlaps = overlaps});
}

hx_status hx_graph_begin(hx_stream *const *streams, uint32_t count, hx_graph **graph_out)
{
    return streams[0]->gpu->backend->graph_begin(streams, count, graph_out);
}

hx_status hx_graph_end(hx_graph *graph)
{
    return graph->gpu->backend->graph_end(graph);
}

hx_status hx_graph_launch(hx_graph *graph)
{
    return graph->gpu->backend->graph_launch(graph);
}

void hx_graph_close(hx_graph *graph)
{
    if (graph)
        graph->gpu->backend->graph_close(graph);
}
