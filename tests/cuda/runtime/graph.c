/* Stream capture and graphs. Each captured stream fills a pattern, and a launch copies the patterns onto queues of the
 * graph's own, so branches stay as unordered as they were captured. */
#include "tests/cuda/runtime/emulator.h"

#include <stdlib.h>

typedef struct lane {
    cudaStream_t stream;
    queue *pattern, *live;
    int priority;
} lane;

/* Never freed, since events outlive it. The graph and its executable form are this too. */
struct capture {
    hx_link link; /* empty once it has ended */
    enum cudaStreamCaptureMode mode;
    pthread_t thread;
    unsigned holders;
    bool invalidated, uploaded;
    size_t lane_count;
    lane lanes[MAX_LANES]; /* the first is where it began */
};

hx_emulated_tally hx_emulated_counts;
static hx_link captures = {&captures, &captures};

void check_safe_to_call(const char *caller)
{
    HX_LIST_EACH (link, &captures) {
        const capture *each = HX_CONTAINER(link, capture, link);
        if (each->mode == cudaStreamCaptureModeGlobal ||
            (each->mode == cudaStreamCaptureModeThreadLocal && pthread_equal(each->thread, pthread_self())))
            misuse("%s during a capture", caller);
    }
}

void invalidate_capture(cudaStream_t stream)
{
    if (stream && stream->queue->capture)
        stream->queue->capture->invalidated = true;
}

static void add_lane(capture *into, cudaStream_t stream)
{
    if (stream->queue->capture || into->lane_count == MAX_LANES)
        misuse("a stream is in two captures, or a capture has too many streams");
    stream->queue = queue_create(stream->live->device);
    stream->queue->capture = into;
    into->lanes[into->lane_count++] =
        (lane){stream, stream->queue, queue_create(stream->live->device), stream->priority};
}

static size_t lane_of(const queue *pattern)
{
    size_t index = 0;
    while (pattern->capture->lanes[index].pattern != pattern)
        index++;
    return index;
}

void capture_wait(cudaStream_t stream, mark awaited)
{
    capture *source = awaited.queue->capture;
    if (!source || hx_list_empty(&source->link))
        misuse("a wait crosses the boundary of a capture");
    if (stream->queue->capture != source)
        add_lane(source, stream);
}

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, enum cudaStreamCaptureMode mode)
{
    ALLOCATING_CALL();
    capture *begun = zeroed(sizeof *begun);
    *begun = (capture){.mode = mode, .thread = pthread_self(), .holders = 1};
    add_lane(begun, stream);
    hx_list_insert_before(&captures, &begun->link);
    return cudaSuccess;
}

/* Raises `covered`, for each lane, to the steps that come before a mark. */
static void cover(mark goal, size_t *covered)
{
    for (size_t *next = &covered[lane_of(goal.queue)]; *next < goal.count;) {
        const step *each = &goal.queue->steps[(*next)++];
        if (!each->task)
            cover(each->awaited, covered);
    }
}

static bool all_lanes_rejoin(const capture *ended)
{
    size_t covered[MAX_LANES] = {0};
    cover(queue_end(ended->lanes[0].pattern), covered);
    for (size_t i = 0; i < ended->lane_count; i++)
        for (size_t j = covered[i]; j < ended->lanes[i].pattern->count; j++)
            if (ended->lanes[i].pattern->steps[j].task)
                return false;
    return true;
}

/* The capture ends even when this fails. */
cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t *pGraph)
{
    LOCKED();
    capture *ended = stream->queue->capture;
    if (!ended || ended->lanes[0].stream != stream)
        misuse("a capture must end on the stream where it began");
    if (ended->mode != cudaStreamCaptureModeRelaxed && !pthread_equal(ended->thread, pthread_self()))
        misuse("a capture must end on the thread where it began");
    hx_list_remove(&ended->link);
    for (size_t i = 0; i < ended->lane_count; i++)
        ended->lanes[i].stream->queue = ended->lanes[i].stream->live;
    cudaError_t error = ended->invalidated        ? reply(cudaErrorStreamCaptureInvalidated)
                        : all_lanes_rejoin(ended) ? admit_call()
                                                  : reply(cudaErrorStreamCaptureUnjoined);
    *pGraph = error == cudaSuccess ? (cudaGraph_t)ended : NULL;
    return error;
}

cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t *pGraphExec, cudaGraph_t graph, unsigned long long flags)
{
    ALLOCATING_CALL();
    const capture *captured = (const capture *)graph;
    for (size_t i = 1; i < captured->lane_count && !(flags & cudaGraphInstantiateFlagUseNodePriority); i++)
        if (captured->lanes[i].priority != captured->lanes->priority)
            misuse("a graph is made without the priorities of the streams that it captured");
    hx_emulated_counts.recordings++;
    ((capture *)graph)->holders++;
    *pGraphExec = (cudaGraphExec_t)graph;
    return cudaSuccess;
}

cudaError_t cudaGraphUpload(cudaGraphExec_t graphExec, cudaStream_t stream)
{
    ALLOCATING_CALL();
    if (stream->queue->capture)
        misuse("a graph is uploaded on a stream that is being captured");
    ((capture *)graphExec)->uploaded = true;
    return cudaSuccess;
}

cudaError_t cudaGraphDestroy(cudaGraph_t graph)
{
    RUNTIME_CALL();
    capture *held_capture = (capture *)graph;
    if (--held_capture->holders)
        return cudaSuccess;
    for (size_t i = 0; i < held_capture->lane_count; i++)
        for (size_t j = 0; j < held_capture->lanes[i].pattern->count; j++)
            task_drop(held_capture->lanes[i].pattern->steps[j].task);
    return cudaSuccess;
}

cudaError_t cudaGraphExecDestroy(cudaGraphExec_t graphExec)
{
    return cudaGraphDestroy((cudaGraph_t)graphExec);
}

/* A real launch may block until its exchanges end, which they cannot while the same thread has a peer's to launch. */
static void check_launcher(task *exchange, int rank)
{
    if (exchange->launched_rank != rank && pthread_equal(exchange->launched_by, pthread_self()))
        misuse("one thread launches the graphs of two NCCL ranks, which may deadlock");
    exchange->launched_by = pthread_self();
    exchange->launched_rank = rank;
}

static void launch_lane(const capture *graph, const lane *each, const size_t *starts)
{
    for (size_t i = 0; i < each->pattern->count; i++) {
        step next = each->pattern->steps[i];
        if (next.task) {
            next.task->holders++;
            if (next.task->clique)
                check_launcher(next.task, next.rank);
        } else {
            size_t other = lane_of(next.awaited.queue);
            next.awaited = (mark){graph->lanes[other].live, starts[other] + next.awaited.count};
        }
        queue_push(each->live, next);
    }
}

cudaError_t cudaGraphLaunch(cudaGraphExec_t graphExec, cudaStream_t stream)
{
    RUNTIME_CALL();
    const capture *graph = (const capture *)graphExec;
    if (!graph->holders || stream->queue->capture)
        misuse("a graph is launched after its end, or during a capture");
    if (!graph->uploaded && runs_out())
        return reply(cudaErrorMemoryAllocation);
    hx_emulated_counts.replays++;
    size_t starts[MAX_LANES] = {0};
    for (size_t i = 0; i < graph->lane_count; i++) {
        queue_push(graph->lanes[i].live, (step){.awaited = queue_end(stream->live)});
        starts[i] = graph->lanes[i].live->count;
    }
    for (size_t i = 0; i < graph->lane_count; i++)
        launch_lane(graph, &graph->lanes[i], starts);
    queue_push(stream->live, (step){.awaited = queue_end(graph->lanes[0].live)});
    return cudaSuccess;
}
