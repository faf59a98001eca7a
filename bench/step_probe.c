/* The host's work for a decode step of 32 requests: `step_probe MODEL_DIR`. The real scheduler and store run over a
 * device that does nothing and is never late, so a step's time is all the host's, less the calls into a driver. */
#include "base/worker.h"
#include "bench/probe.h"
#include "engine/model/fingerprint.h"
#include "engine/sched/scheduler.h"
#include "gpu/device/backend.h"
#include "gpu/device/pages.h"

#include <semaphore.h>

enum { BATCH = 32, CHUNK = 16384, WARM_STEPS = 16, STEPS = 256, MAX_DEPTH = 32768, MAX_TOKENS = 1024 };

// NOLINTBEGIN(misc-unused-parameters): these are callbacks, most of which do nothing

/* ---- The device */

typedef struct notice {
    hx_job job;
    hx_done *done;
    void *context;
} notice;

static hx_worker *notifier;
static hx_gpu device;
static hx_event the_event = {&device};
static hx_graph the_graph = {&device};

static hx_status map_memory(hx_gpu *gpu, uint32_t rank, size_t bytes, void **memory_out)
{
    return hx_pages_map(bytes, memory_out);
}

static void unmap_memory(hx_gpu *gpu, uint32_t rank, void *memory, size_t bytes)
{
    hx_pages_unmap(memory, bytes);
}

static size_t matrix_bytes(const hx_gpu *gpu, const hx_matrix *matrix)
{
    return (size_t)matrix->outputs * matrix->inputs * hx_dtype_bytes(matrix->dtype);
}

static hx_status write_matrix(hx_gpu *gpu, uint32_t rank, const hx_matrix *matrix, uint32_t first, uint32_t count,
                              const void *rows, size_t pitch_bytes)
{
    return HX_OK;
}

static hx_status open_stream(hx_gpu *gpu, uint32_t rank, hx_stream_kind kind, hx_stream **stream_out)
{
    require((*stream_out = calloc(1, sizeof(hx_stream))), "out of memory");
    (*stream_out)->gpu = gpu;
    return HX_OK;
}

static void close_stream(hx_stream *stream)
{
    hx_worker_finish(notifier, INT64_MAX);
    free(stream);
}

static void deliver(hx_job *job)
{
    notice *due = (notice *)job;
    due->done(due->context, HX_OK);
    free(due);
}

static hx_status submit(hx_stream *stream, const hx_work *work)
{
    if (work->kind != HX_WORK_NOTIFY)
        return HX_OK;
    notice *due = malloc(sizeof *due);
    require(due, "out of memory");
    *due = (notice){.job.run = deliver, .done = work->notify.done, .context = work->notify.context};
    hx_worker_post(notifier, &due->job);
    return HX_OK;
}

static hx_status open_event(hx_gpu *gpu, uint32_t rank, hx_event **event_out)
{
    *event_out = &the_event;
    return HX_OK;
}

static void close_event(hx_event *event)
{
}

static hx_status await_event(hx_event *event, int64_t deadline_ns)
{
    return HX_OK;
}

static hx_status begin_graph(hx_stream *const *streams, uint32_t count, hx_graph **graph_out)
{
    *graph_out = &the_graph;
    return HX_OK;
}

static hx_status use_graph(hx_graph *graph)
{
    return HX_OK;
}

static void close_graph(hx_graph *graph)
{
}

static const hx_backend idle_backend = {.alloc = map_memory,
                                        .free = unmap_memory,
                                        .matrix_bytes = matrix_bytes,
                                        .matrix_write = write_matrix,
                                        .stream_open = open_stream,
                                        .stream_close = close_stream,
                                        .submit = submit,
                                        .event_open = open_event,
                                        .event_close = close_event,
                                        .event_wait = await_event,
                                        .graph_begin = begin_graph,
                                        .graph_end = use_graph,
                                        .graph_launch = use_graph,
                                        .graph_close = close_graph};

/* ---- The requests. Only the last one times its steps, since all the others decode by then. */

static struct {
    uint32_t steps;
    int64_t start_ns, end_ns;
    sem_t ended;
} run;

static bool take_token(void *is_last, const hx_choice *choice, const float *logits)
{
    if (is_last && ++run.steps == WARM_STEPS)
        run.start_ns = hx_now_ns();
    if (is_last && run.steps == WARM_STEPS + STEPS)
        run.end_ns = hx_now_ns();
    return !run.end_ns;
}

static void end_request(void *is_last, hx_status status, const hx_outcome *outcome)
{
    must(status);
    require(outcome->finish == HX_FINISH_STOPPED, "a request ended early");
    sem_post(&run.ended);
}

// NOLINTEND(misc-unused-parameters)

static double step_us(hx_scheduler *scheduler, uint32_t vocab, size_t depth, hx_sampling sampling)
{
    static uint32_t prompt[MAX_DEPTH];
    static uint64_t salt;
    for (size_t i = 0; i < depth; i++)
        prompt[i] = hx_mix(i) % vocab;
    run.steps = 0, run.end_ns = 0;
    for (size_t i = 0; i < BATCH; i++, salt++)
        must(hx_scheduler_submit(scheduler,
                                 &(hx_request){HX_DEFAULT_TENANT, "model", prompt, depth - i, &salt, sizeof salt,
                                               .max_tokens = MAX_TOKENS, .ignore_eos = true, .sampling = sampling,
                                               .on_token = take_token, .on_end = end_request,
                                               .context = i == BATCH - 1 ? &run : NULL},
                                 NULL));
    for (size_t i = 0; i < BATCH; i++)
        sem_wait(&run.ended);
    return (double)(run.end_ns - run.start_ns) / STEPS / 1000;
}

int main(int argc, char **argv)
{
    require(argc == 2, "give a model's directory");
    hx_model_config config;
    hx_namespace_spec spec;
    hx_weights *weights;
    hx_store *store;
    hx_forward *forward;
    hx_scheduler *scheduler;
    const hx_layout layout = {1, 1};
    device = (hx_gpu){.backend = &idle_backend, .devices = 1, .numa_nodes = {HX_ANY_NODE}};
    sem_init(&run.ended, 0, 0);
    must(hx_worker_open(&notifier));
    must(hx_model_config_read(argv[1], &config));
    config.max_positions = MAX_DEPTH + MAX_TOKENS;
    must(hx_model_namespace(argv[1], HX_FP16, &spec));
    must(hx_weights_load(&device, argv[1], &config, layout, 1, &weights));
    uint64_t bytes = BATCH * hx_sequence_device_bytes(&spec, layout, config.max_positions);
    must(hx_store_open(
        &(hx_store_options){.gpu = &device, .layout = layout, .device_bytes = bytes, .dram_bytes = bytes}, &store));
    must(hx_store_create_namespace(store, "model", &spec, INT64_MAX));
    must(hx_forward_open(&(hx_forward_options){&config, weights, layout, spec.dtype, CHUNK, .max_sequences = BATCH},
                         &forward));
    must(hx_scheduler_open(&(hx_scheduler_options){.forward = forward, .store = store}, &scheduler));
    for (size_t depth = 2048; depth <= MAX_DEPTH; depth *= 4) {
        double greedy_us = step_us(scheduler, config.vocab, depth, (hx_sampling){0});
        double sampled_us =
            step_us(scheduler, config.vocab, depth,
                    (hx_sampling){.repetition_penalty = 1.1F, .temperature = 1, .top_p = 0.9F, .logprobs = true});
        printf("depth %5zu: %6.1f us a step greedy, %6.1f us sampled\n", depth, greedy_us, sampled_us);
    }
    hx_scheduler_close(scheduler);
    hx_forward_close(forward);
    hx_store_close(store);
    hx_weights_free(weights);
    hx_worker_close(notifier, INT64_MAX);
    return 0;
}
