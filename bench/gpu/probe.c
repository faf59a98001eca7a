/* Runs one kernel on the first GPU at a given size, and prints the seconds that a launch takes:
 *
 *   gpu_probe card
 *   gpu_probe attention DTYPE COPIES SEQUENCES ROWS TOKENS KV_HEADS GROUP HEAD_DIM
 *   gpu_probe matmul DTYPE COPIES ROWS OUTPUTS INPUTS
 *
 * It reads the KV blocks or the weights from stored.bin and the rows from rows.bin, and leaves the results in out.bin.
 * Launches take turns among COPIES of what is stored, so that the L2 cache does not hold it. The status is 77 if there
 * is no usable GPU. */
#include "bench/probe.h"
#include "base/error.h"
#include "gpu/gpu.h"
#include "tests/support/random.h"

enum { NO_GPU = 77, ROUNDS = 5, ROUND_NS = 20000000, MOST_COPIES = 64, MOST_RECORDED_ROWS = 64, PATIENCE_MS = 60000 };

static hx_gpu *gpu;
static hx_stream *stream;
static hx_event *event;

static void finish(void)
{
    must(hx_stream_record(stream, event));
    must(hx_event_wait(event, hx_deadline_in_ms(PATIENCE_MS)));
}

static void *host_memory(size_t bytes)
{
    void *memory;
    must(hx_gpu_host_alloc(gpu, hx_gpu_numa_node(gpu, 0), bytes, &memory));
    return memory;
}

static void *device_memory(size_t bytes)
{
    void *memory;
    must(hx_gpu_alloc(gpu, 0, bytes, &memory));
    return memory;
}

static void *copy(void *to, const void *from, size_t bytes)
{
    must(hx_stream_copy(stream, &(hx_copy){to, from, bytes}, 1));
    return to;
}

static void *upload(const void *pinned, size_t bytes)
{
    return copy(device_memory(bytes), pinned, bytes);
}

static char *read_file(const char *name, size_t bytes)
{
    char *pinned = host_memory(bytes);
    FILE *file = fopen(name, "rb");
    require(file && fread(pinned, 1, bytes, file) == bytes && !fclose(file), "an input file is missing or short");
    return pinned;
}

static float *upload_rows(size_t floats)
{
    return upload(read_file("rows.bin", floats * sizeof(float)), floats * sizeof(float));
}

static int by_value(const void *a, const void *b)
{
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

static void launch_all(const hx_kernel *kernels, uint32_t count)
{
    for (uint32_t i = 0; i < count; i++)
        must(hx_stream_launch(stream, &kernels[i]));
}

static double time_ns(const hx_kernel *kernels, uint32_t count, hx_graph *graph, uint32_t repeats)
{
    int64_t start_ns = hx_now_ns();
    for (uint32_t i = 0; i < repeats; i++) {
        if (graph)
            must(hx_graph_launch(graph));
        else
            launch_all(kernels, count);
    }
    finish();
    return (double)(hx_now_ns() - start_ns) / repeats;
}

/* Few rows are replayed from a graph, as in the engine. The results start as NaNs. */
static void measure(const hx_kernel *kernels, uint32_t count, float *out, size_t out_floats)
{
    size_t out_bytes = out_floats * sizeof(float);
    void *results = memset(host_memory(out_bytes), 0xff, out_bytes);
    time_ns(kernels, count, NULL, 1);
    copy(out, results, out_bytes);
    hx_graph *graph = NULL;
    if (kernels->rows <= MOST_RECORDED_ROWS) {
        must(hx_graph_begin(&stream, 1, &graph));
        launch_all(kernels, count);
        must(hx_graph_end(graph));
    }
    time_ns(kernels, count, graph, 1);
    uint32_t repeats = 1 + (uint32_t)(ROUND_NS / time_ns(kernels, count, graph, 1));
    double rounds_ns[ROUNDS];
    for (size_t i = 0; i < ROUNDS; i++)
        rounds_ns[i] = time_ns(kernels, count, graph, repeats);
    qsort(rounds_ns, ROUNDS, sizeof *rounds_ns, by_value);
    copy(results, out, out_bytes);
    finish();
    must(hx_file_replace("out.bin", results, out_bytes));
    printf("{\"seconds\": %g}\n", rounds_ns[ROUNDS / 2] / count / 1e9);
    hx_graph_close(graph);
}

/* The blocks lie in random order, as a pool hands them out after a while. The copies are a block's layers. */
static void **scatter_blocks(size_t blocks, size_t layer_bytes, uint32_t copies)
{
    char *stored = upload(read_file("stored.bin", blocks * layer_bytes), blocks * layer_bytes);
    char *pool = device_memory(blocks * copies * layer_bytes);
    void **table = host_memory(blocks * sizeof *table);
    hx_copy *list = host_memory(blocks * sizeof *list);
    uint64_t seed = 1;
    for (size_t i = 0; i < blocks; i++) {
        size_t other = test_random(&seed) % (i + 1);
        table[i] = table[other];
        table[other] = pool + i * copies * layer_bytes;
    }
    for (size_t layer = 0; layer < copies; layer++) {
        for (size_t i = 0; i < blocks; i++)
            list[i] = (hx_copy){(char *)table[i] + layer * layer_bytes, stored + i * layer_bytes, layer_bytes};
        must(hx_stream_copy(stream, list, blocks));
    }
    return upload(table, blocks * sizeof *table);
}

/* Each sequence's rows are the last of its tokens. */
static void attention(hx_dtype dtype, uint32_t copies, const uint32_t *sizes)
{
    uint32_t count = sizes[0], rows = sizes[1], tokens = sizes[2];
    hx_kv_view kv = {.sequence_count = count, .dtype = dtype, .kvp = 1};
    kv.kv_heads = sizes[3], kv.group = sizes[4], kv.head_dim = sizes[5];
    require(rows <= tokens && tokens % HX_KERNEL_BLOCK_TOKENS == 0, "TOKENS must be whole blocks, and at least ROWS");
    size_t blocks = tokens / HX_KERNEL_BLOCK_TOKENS, layer_bytes = hx_kv_head_bytes(&kv) * kv.kv_heads;
    void **table = scatter_blocks(count * blocks, layer_bytes, copies);
    hx_kv_sequence *sequences = host_memory(count * sizeof *sequences);
    for (uint32_t i = 0; i < count; i++)
        sequences[i] =
            (hx_kv_sequence){.blocks = table + i * blocks, .first_row = i * rows, .rows = rows, .first = tokens - rows};
    kv.sequences = upload(sequences, count * sizeof *sequences);
    hx_attention args = {.kv = kv, .out_rows = count * rows, .decodes = rows == 1 ? count : 0};
    size_t out_floats = (size_t)args.out_rows * kv.kv_heads * kv.group * (kv.head_dim + HX_PARTIAL_EXTRA);
    args.qkv = upload_rows(args.out_rows * hx_kv_qkv_width(&kv));
    args.out = device_memory(out_floats * sizeof(float));
    hx_kernel kernels[MOST_COPIES] = {0};
    for (uint32_t i = 0; i < copies; i++) {
        args.kv.layer_offset_bytes = i * layer_bytes;
        kernels[i] = (hx_kernel){HX_ATTENTION, args.out_rows, .attention = args};
    }
    measure(kernels, copies, args.out, out_floats);
}

static void matmul(hx_dtype dtype, uint32_t copies, const uint32_t *sizes)
{
    size_t rows = sizes[0], outputs = sizes[1], inputs = sizes[2], row_bytes = inputs * hx_dtype_bytes(dtype);
    const char *stored = read_file("stored.bin", outputs * row_bytes);
    hx_matmul args = {.weights = {.dtype = dtype, .outputs = sizes[1], .inputs = sizes[2]},
                      .in = upload_rows(rows * inputs),
                      .out = device_memory(rows * outputs * sizeof(float))};
    hx_kernel kernels[MOST_COPIES] = {0};
    for (uint32_t i = 0; i < copies; i++) {
        args.weights.data = device_memory(hx_gpu_matrix_bytes(gpu, &args.weights));
        must(hx_gpu_matrix_write(gpu, 0, &args.weights, 0, sizes[1], stored, row_bytes));
        kernels[i] = (hx_kernel){HX_MATMUL, sizes[0], .matmul = args};
    }
    measure(kernels, copies, args.out, rows * outputs);
}

static int name_card(void)
{
    hx_gpu_survey survey;
    if (hx_gpu_find("cuda", &survey) != HX_OK) {
        puts(hx_last_error());
        return NO_GPU;
    }
    printf("{\"name\": \"%s\", \"count\": %u, \"memory_bytes\": %ju}\n", survey.cards->name, survey.card_count,
           (uintmax_t)survey.cards->memory_bytes);
    return 0;
}

int main(int argc, char **argv)
{
    enum { FIRST_NUMBER = 3, MATMUL_NUMBERS = 4, ATTENTION_NUMBERS = 7 };
    if (argc == 2 && !strcmp(argv[1], "card"))
        return name_card();
    bool attends = argc == FIRST_NUMBER + ATTENTION_NUMBERS && !strcmp(argv[1], "attention");
    require(attends || (argc == FIRST_NUMBER + MATMUL_NUMBERS && !strcmp(argv[1], "matmul")),
            "bad arguments; bench/gpu/probe.c lists them");
    require(!strcmp(argv[2], "fp16") || !strcmp(argv[2], "bf16"), "DTYPE is fp16 or bf16");
    uint32_t numbers[ATTENTION_NUMBERS] = {0};
    for (int i = FIRST_NUMBER; i < argc; i++) {
        numbers[i - FIRST_NUMBER] = (uint32_t)strtoul(argv[i], NULL, 10);
        require(numbers[i - FIRST_NUMBER], "every size is at least 1");
    }
    require(numbers[0] && numbers[0] <= MOST_COPIES, "COPIES is at most 64");
    must(hx_gpu_open(&(hx_gpu_options){.backend = "cuda", .devices = 1}, &gpu));
    must(hx_stream_open(gpu, 0, HX_COMPUTE_STREAM, &stream));
    must(hx_event_open(gpu, 0, &event));
    (attends ? attention : matmul)(strcmp(argv[2], "fp16") ? HX_BF16 : HX_FP16, numbers[0], numbers + 1);
    return 0;
}
