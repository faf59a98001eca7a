/* Measures decode attention and batched block loads on the first GPU, each against the CUDA runtime's own copy.
 * `gpu_bandwidth --small` only shows that the program works. The status is 77 if there is no GPU. */
#include "base/clock.h"
#include "base/error.h"
#include "tests/gpu/rig.h"

#include <cuda_runtime_api.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { NO_GPU = 77, LAYERS = 4, MAX_KV_HEADS = 8, MAX_DIM = 128, MAX_ROUNDS = 7 };

typedef struct bench {
    rig on;
    uint32_t tokens, rounds, repeats;
    size_t pinned_bytes, device_bytes;
    char *pinned, *device;
    cudaStream_t plain; /* the baselines bypass the back end, so that no change to it can flatter them */
} bench;

/* Queues one repeat of what is measured. */
typedef void workload(bench *run, const void *context);

static void require(bool holds, const char *what)
{
    MUST(holds ? HX_OK : HX_FAIL(HX_INVALID, "%s", what));
}

static void must_cuda(cudaError_t error)
{
    require(error == cudaSuccess, cudaGetErrorString(error));
}

static int by_value(const void *a, const void *b)
{
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

/* The median of several rounds, by the host's clock, after one that warms up. */
static double gb_per_s(bench *run, workload *queue, const void *context, size_t bytes)
{
    double rates[MAX_ROUNDS + 1];
    for (uint32_t round = 0; round <= run->rounds; round++) {
        int64_t start_ns = hx_now_ns();
        for (uint32_t i = 0; i < run->repeats; i++)
            queue(run, context);
        must_cuda(cudaStreamSynchronize(run->plain));
        rig_finish(&run->on, 0);
        rates[round] = (double)bytes * run->repeats / (double)(hx_now_ns() - start_ns);
    }
    qsort(rates + 1, run->rounds, sizeof *rates, by_value);
    return rates[1 + run->rounds / 2];
}

static void plain_copy(bench *run, const void *context)
{
    const hx_copy *copy = context;
    must_cuda(cudaMemcpyAsync(copy->to, copy->from, copy->bytes, cudaMemcpyDefault, run->plain));
}

static void report(const char *what, double rate, double baseline, int target_percent)
{
    double percent = 100 * rate / baseline;
    printf("  %-44s %8.1f GB/s %5.1f%%  %s %d%%\n", what, rate, percent, percent >= target_percent ? "meets" : "MISSES",
           target_percent);
}

/* The starts of `count` pieces of device memory, in random order, as a pool hands them out after a while. */
static void **scatter(bench *run, size_t count, size_t piece_bytes)
{
    void **starts = rig_pinned(&run->on, count * sizeof *starts);
    for (size_t i = 0; i < count; i++) {
        size_t other = test_random(&run->on.seed) % (i + 1);
        starts[i] = starts[other];
        starts[other] = run->device + i * piece_bytes;
    }
    return starts;
}

static void replay(bench *run, const void *graph)
{
    (void)run;
    MUST(hx_graph_launch(*(hx_graph *const *)graph));
}

/* A graph walks several layers, as a decode step does, so that none is still in the L2 cache when its turn comes. */
static void measure_decode(bench *run, uint32_t kv_heads, uint32_t group, uint32_t dim, double baseline)
{
    rig *on = &run->on;
    rig_reset(on, 1);
    size_t blocks = run->tokens / HX_KERNEL_BLOCK_TOKENS, result_floats = dim + HX_PARTIAL_EXTRA;
    size_t layer_bytes = sizeof(uint16_t) * 2 * HX_KERNEL_BLOCK_TOKENS * kv_heads * dim;
    size_t out_bytes = sizeof(float) * result_floats * kv_heads * group;
    hx_attention args = {.kv = {.dtype = HX_BF16, .kv_heads = kv_heads, .group = group, .head_dim = dim, .kvp = 1},
                         .out = rig_put(on, 0, NULL, out_bytes),
                         .out_rows = 1};
    hx_kv_sequence sequence = {.rows = 1, .first = run->tokens - 1};
    sequence.blocks = rig_put(on, 0, scatter(run, blocks, LAYERS * layer_bytes), blocks * sizeof(void *));
    args.kv.sequences = rig_put(on, 0, &sequence, sizeof sequence);
    args.kv.sequence_count = args.decodes = 1;
    args.qkv = rig_floats(on, hx_kv_qkv_width(&args.kv), 3);
    hx_graph *graph;
    MUST(hx_graph_begin(on->compute, 1, &graph));
    for (size_t layer = 0; layer < LAYERS; layer++) {
        args.kv.layer_offset_bytes = layer * layer_bytes;
        rig_launch(on, (hx_kernel){HX_ATTENTION, 1, .attention = args});
    }
    MUST(hx_graph_end(graph));
    double rate = gb_per_s(run, replay, &graph, blocks * LAYERS * layer_bytes);
    hx_graph_close(graph);

    const float *results = rig_get(on, 0, args.out, out_bytes);
    for (size_t i = 0; i < out_bytes / sizeof(float); i++)
        require(isfinite(results[i]), "attention left a result unwritten, or saw no token");
    char what[64];
    snprintf(what, sizeof what, "%u KV heads of %u, %u queries each", kv_heads, dim, group);
    report(what, rate, baseline, 80);
}

typedef struct batch {
    const hx_copy *copies;
    size_t count;
} batch;

static void load(bench *run, const void *context)
{
    const batch *list = context;
    MUST(hx_stream_copy(run->on.compute[0], list->copies, list->count));
}

static void measure_loads(bench *run, size_t piece_bytes, double baseline)
{
    rig_reset(&run->on, piece_bytes);
    size_t count = run->pinned_bytes / piece_bytes;
    void **starts = scatter(run, count, piece_bytes);
    hx_copy *copies = rig_pinned(&run->on, count * sizeof *copies);
    /* Scattered on the host too, or neighbours could be joined. */
    for (size_t i = 0; i < count; i++)
        copies[i] =
            (hx_copy){run->device + i * piece_bytes, run->pinned + ((char *)starts[i] - run->device), piece_bytes};
    must_cuda(cudaMemsetAsync(run->device, 0, run->pinned_bytes, run->plain));
    must_cuda(cudaStreamSynchronize(run->plain));
    double rate = gb_per_s(run, load, &(batch){copies, count}, run->pinned_bytes);
    for (size_t i = 0; i < count; i += count / 8 + 1)
        require(!memcmp(rig_get(&run->on, 0, copies[i].to, piece_bytes), copies[i].from, piece_bytes),
                "a load brought the wrong bytes");
    char what[64];
    snprintf(what, sizeof what, "%zu pieces of %zu KiB", count, piece_bytes / 1024);
    report(what, rate, baseline, 90);
}

static void measure(bench *run)
{
    for (size_t i = 0; i < run->pinned_bytes / sizeof(uint16_t); i++)
        hx_dtype_store(HX_BF16, run->pinned, i, test_uniform(&run->on.seed));
    for (size_t filled = 0; filled < run->device_bytes; filled += run->pinned_bytes)
        plain_copy(run, &(hx_copy){run->device + filled, run->pinned, run->pinned_bytes});

    size_t half = run->device_bytes / 2;
    double baseline = gb_per_s(run, plain_copy, &(hx_copy){run->device + half, run->device, half}, 2 * half);
    printf("decode attention at %u tokens, in K and V bytes read\n", run->tokens);
    printf("  %-44s %8.1f GB/s\n", "device-to-device copy, bytes read + written", baseline);
    measure_decode(run, MAX_KV_HEADS, 4, MAX_DIM, baseline);
    measure_decode(run, MAX_KV_HEADS, 16, MAX_DIM, baseline);
    measure_decode(run, MAX_KV_HEADS, 4, 64, baseline);
    measure_decode(run, 1, 8, MAX_DIM, baseline);

    baseline = gb_per_s(run, plain_copy, &(hx_copy){run->device, run->pinned, run->pinned_bytes}, run->pinned_bytes);
    printf("batched block loads from pinned memory\n  %-44s %8.1f GB/s\n", "one copy of it all", baseline);
    for (size_t piece_bytes = 4 * HX_KIB; piece_bytes <= 2 * HX_MIB; piece_bytes *= 8)
        measure_loads(run, piece_bytes, baseline);
}

int main(int argc, char **argv)
{
    bool small = argc == 2 && !strcmp(argv[1], "--small");
    if (argc > 1 && !small) {
        fputs("usage: gpu_bandwidth [--small]\n", stderr);
        return 2;
    }
    bench run = {.tokens = small ? 512 : 131072, .rounds = small ? 1 : MAX_ROUNDS, .repeats = small ? 1 : 20};
    if (rig_open(&(hx_gpu_options){.backend = "cuda", .devices = 1}, &run.on) != HX_OK) {
        printf("no GPU to measure: %s\n", hx_last_error());
        return NO_GPU;
    }
    setvbuf(stdout, NULL, _IOLBF, 0);
    printf("measuring %s\n", hx_gpu_describe(run.on.gpu));
    run.pinned_bytes = sizeof(uint16_t) * 2 * MAX_KV_HEADS * MAX_DIM * run.tokens;
    run.device_bytes = LAYERS * run.pinned_bytes;
    MUST(hx_gpu_host_alloc(run.on.gpu, hx_gpu_numa_node(run.on.gpu, 0), run.pinned_bytes, (void **)&run.pinned));
    MUST(hx_gpu_alloc(run.on.gpu, 0, run.device_bytes, (void **)&run.device));
    must_cuda(cudaStreamCreateWithFlags(&run.plain, cudaStreamNonBlocking));
    measure(&run);
    must_cuda(cudaStreamDestroy(run.plain));
    hx_gpu_free(run.on.gpu, 0, run.device, run.device_bytes);
    hx_gpu_host_free(run.on.gpu, run.pinned, run.pinned_bytes);
    rig_close(&run.on);
    return 0;
}
