/* With NCCL each stream has a CUDA graph of its own, launched from a thread of its own: a launch may block until its
 * peers have been launched. Without NCCL, events tie the streams together, which only one capture allows: it begins on
 * the first stream, and the others are branches of it. */
#include "gpu/cuda/graph.h"

#include "base/clock.h"
#include "gpu/cuda/failure.h"
#include "gpu/cuda/stream.h"

#include <stdlib.h>

typedef struct part {
    hx_job launch_job;
    hx_cuda_stream *stream;
    bool capturing;
    /* A launch that is stuck may outlive the stream, so it uses only these. */
    const hx_cuda_device *device;
    cudaStream_t handle;
    cudaGraphExec_t executable;
} part;

typedef struct cuda_graph {
    hx_graph base;
    hx_cuda *cuda;
    uint32_t count;
    uint32_t roots; /* the first parts, which have a CUDA graph; the rest are branches */
    part parts[];
} cuda_graph;

static void set_recording(cuda_graph *graph, bool recording)
{
    pthread_mutex_lock(&graph->cuda->streams_mutex);
    for (uint32_t i = 0; i < graph->count; i++)
        graph->parts[i].stream->recording = recording;
    pthread_mutex_unlock(&graph->cuda->streams_mutex);
}

static hx_status fork_branches(const cuda_graph *graph)
{
    for (uint32_t i = graph->roots; i < graph->count; i++)
        HX_TRY(hx_cuda_follow(graph->parts[i].handle, graph->parts->stream, graph->parts->handle));
    return HX_OK;
}

static hx_status join_branches(const cuda_graph *graph)
{
    for (uint32_t i = graph->roots; i < graph->count; i++)
        HX_TRY(hx_cuda_follow(graph->parts->handle, graph->parts[i].stream, graph->parts[i].handle));
    return HX_OK;
}

/* Relaxed, because the store's threads go on copying and polling, and NCCL queues from a thread of its own. */
static hx_status begin_captures(cuda_graph *graph)
{
    for (part *root = graph->parts; root < graph->parts + graph->roots; root++) {
        HX_TRY(hx_cuda_enter(root->device));
        HX_TRY(HX_CUDA_ALLOCATE(root->device, cudaStreamBeginCapture(root->handle, cudaStreamCaptureModeRelaxed)));
        root->capturing = true;
    }
    return fork_branches(graph);
}

static void launch_root(hx_job *job)
{
    const part *root = (const part *)job;
    if (hx_cuda_enter(root->device) == HX_OK)
        HX_CUDA(root->device, cudaGraphLaunch(root->executable, root->handle));
}

hx_status hx_cuda_graph_begin(hx_stream *const *streams, uint32_t count, hx_graph **graph_out)
{
    hx_cuda *cuda = (hx_cuda *)streams[0]->gpu;
    cuda_graph *graph = malloc(sizeof *graph + count * sizeof(part));
    if (!graph)
        return HX_OUT_OF_MEMORY();
    *graph = (cuda_graph){{&cuda->base}, cuda, count, cuda->communicator ? count : 1};
    for (uint32_t i = 0; i < count; i++) {
        hx_cuda_stream *stream = (hx_cuda_stream *)streams[i];
        graph->parts[i] =
            (part){.launch_job.run = launch_root, .stream = stream, .device = stream->device, .handle = stream->handle};
    }
    set_recording(graph, true);
    hx_status status = begin_captures(graph);
    if (status != HX_OK) {
        hx_cuda_graph_end(&graph->base);
        hx_cuda_graph_close(&graph->base);
        return status; /* NOLINT(clang-analyzer-unix.Malloc): a hung GPU keeps what it may use */
    }
    *graph_out = &graph->base;
    return HX_OK;
}

/* A captured kernel notes its stream's priority, but without the flag all run at that of the stream that launches the
 * graph, and an exchange would queue behind the attention that it should overlap. The upload takes the memory that the
 * first launch otherwise would, when it could no longer fail without leaving other ranks waiting. */
static hx_status instantiate(part *root, cudaGraph_t captured)
{
    HX_TRY(hx_cuda_enter(root->device));
    HX_TRY(HX_CUDA_ALLOCATE(root->device, cudaGraphInstantiateWithFlags(&root->executable, captured,
                                                                        cudaGraphInstantiateFlagUseNodePriority)));
    return HX_CUDA_ALLOCATE(root->device, cudaGraphUpload(root->executable, root->handle));
}

static hx_status end_capture(part *root)
{
    cudaGraph_t captured;
    HX_TRY(HX_CUDA_ALLOCATE(root->device, cudaStreamEndCapture(root->handle, &captured)));
    hx_status status = instantiate(root, captured);
    HX_CUDA(root->device, cudaGraphDestroy(captured));
    return status;
}

hx_status hx_cuda_graph_end(hx_graph *base)
{
    cuda_graph *graph = (cuda_graph *)base;
    hx_status status = HX_OK;
    if (!graph->cuda->failed && graph->parts->capturing)
        join_branches(graph);
    for (uint32_t i = 0; i < graph->roots; i++) {
        hx_status ended = graph->parts[i].capturing ? end_capture(&graph->parts[i]) : HX_OK;
        status = ended != HX_OK ? ended : status;
    }
    set_recording(graph, false);
    HX_TRY(hx_cuda_health(graph->cuda));
    return status;
}

static void launch_on_threads(cuda_graph *graph)
{
    for (part *root = graph->parts; root < graph->parts + graph->roots; root++)
        hx_worker_post(root->stream->graph_launcher, &root->launch_job);
    int64_t deadline_ns = hx_deadline_in_ms(HX_CUDA_HANG_MS);
    for (const part *root = graph->parts; root < graph->parts + graph->roots; root++) {
        if (hx_worker_finish(root->stream->graph_launcher, deadline_ns))
            continue;
        hx_cuda_fail(root->device, HX_TIMEOUT, "did not accept a graph in %d s", HX_CUDA_HANG_MS / 1000);
        if (!hx_worker_finish(root->stream->graph_launcher, graph->cuda->give_up_ns))
            graph->cuda->hung = true;
    }
}

hx_status hx_cuda_graph_launch(hx_graph *base)
{
    cuda_graph *graph = (cuda_graph *)base;
    for (uint32_t i = 0; i < graph->count; i++)
        HX_TRY(hx_cuda_stream_admit(graph->parts[i].stream, 0));
    HX_TRY(join_branches(graph));
    if (graph->cuda->communicator)
        launch_on_threads(graph);
    else
        launch_root(&graph->parts->launch_job);
    HX_TRY(hx_cuda_health(graph->cuda));
    return fork_branches(graph);
}

/* Also after a failure, since NCCL's abort waits for this. */
void hx_cuda_graph_close(hx_graph *base)
{
    cuda_graph *graph = (cuda_graph *)base;
    if (graph->cuda->hung)
        return;
    for (const part *root = graph->parts; root < graph->parts + graph->roots; root++)
        if (root->executable)
            HX_CUDA(root->device, cudaGraphExecDestroy(root->executable));
    free(graph);
}
