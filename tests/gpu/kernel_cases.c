/* Every kernel against the scalar reference, on the same random inputs. A case runs on one rig and returns its output,
 * in pinned memory. */
#include "tests/gpu/rig.h"

#include <math.h>
#include <string.h>

typedef rig_output output;

/* What each field means is up to the kernel. */
typedef struct shape {
    uint32_t rows, width, depth;
    hx_dtype dtype;
    bool option;
    uint32_t kv_heads, group, kvp, kvp_rank, first, latent;
    uint32_t window; /* local tokens in each of attention's launches, or 0 for all */
} shape;

/* Launches take at most `chunk` rows, where a kernel's rows could affect each other. */
typedef output kernel_case(rig *on, const shape *size, uint32_t chunk);

static output read_floats(rig *on, const float *memory, size_t count)
{
    return (output){rig_get(on, 0, memory, count * sizeof(float)), count};
}

static float *poisoned_floats(rig *on, size_t count)
{
    return rig_put(on, 0, NULL, count * sizeof(float));
}

static output embed_case(rig *on, const shape *size, uint32_t chunk)
{
    (void)chunk;
    uint32_t *tokens = rig_pinned(on, size->rows * sizeof *tokens);
    for (uint32_t row = 0; row < size->rows; row++) /* before, in and after this rank's share */
        tokens[row] = (uint32_t)(test_random(&on->seed) % (size->depth + 2 * size->first));
    hx_embed args = {.table = rig_matrix(on, size->dtype, size->depth, size->width), .first_token = size->first};
    args.tokens = rig_put(on, 0, tokens, size->rows * sizeof *tokens);
    args.out = poisoned_floats(on, (size_t)size->rows * size->width);
    rig_launch(on, (hx_kernel){HX_EMBED, size->rows, .embed = args});
    return read_floats(on, args.out, (size_t)size->rows * size->width);
}

/* The output replaces the addend, just after the residual, so that both are checked. */
static output norm_case(rig *on, const shape *size, uint32_t chunk)
{
    (void)chunk;
    size_t count = (size_t)size->rows * size->width;
    float *both = rig_floats(on, 2 * count, 3), *weight = rig_floats(on, size->width, 2);
    hx_norm args = {both, size->option ? both + count : NULL, weight, both + count, size->width, 1e-2F};
    rig_launch(on, (hx_kernel){HX_NORM, size->rows, .norm = args});
    return read_floats(on, both, 2 * count);
}

static output matmul_case(rig *on, const shape *size, uint32_t chunk)
{
    hx_matrix weights = rig_matrix(on, size->dtype, size->width, size->depth);
    const float *bias = size->option ? rig_floats(on, size->width, 1) : NULL;
    const float *in = rig_floats(on, (size_t)size->rows * size->depth, 1 / sqrtf((float)size->depth + 1));
    float *out = poisoned_floats(on, (size_t)size->rows * size->width);
    for (size_t row = 0; row < size->rows; row += chunk)
        rig_launch(on, (hx_kernel){HX_MATMUL, HX_MIN(chunk, size->rows - row),
                                   .matmul = {weights, bias, in + row * size->depth, out + row * size->width}});
    return read_floats(on, out, (size_t)size->rows * size->width);
}

typedef struct paged_kv {
    hx_kv_view view;
    void *const *blocks, *const *copy_blocks; /* in device memory, and as it began in pinned memory */
    char *memory, *copy_memory;
    size_t bytes;
} paged_kv;

/* Two layers, of which the second is used. The blocks lie in reverse, and all but the first `filled` tokens' slots
 * hold NaN. */
static paged_kv make_kv(rig *on, const shape *size, uint32_t filled)
{
    paged_kv kv = {.view = {NULL, 1, 0, size->dtype, size->kv_heads, size->group, size->width, size->kvp,
                            size->kvp_rank, size->latent}};
    kv.view.layer_offset_bytes = size->kv_heads * hx_kv_head_bytes(&kv.view);
    size_t blocks = hx_div_up(hx_kv_local_tokens(&kv.view, size->first + size->rows), HX_KERNEL_BLOCK_TOKENS);
    size_t block_bytes = 2 * kv.view.layer_offset_bytes,
           values = (size_t)hx_kv_planes(&kv.view) * size->kv_heads * size->width;
    kv.bytes = blocks * block_bytes;
    kv.copy_memory = memset(rig_pinned(on, kv.bytes), 0xff, kv.bytes);
    void **table = rig_pinned(on, 2 * blocks * sizeof *table);
    for (size_t block = 0; block < blocks; block++)
        table[block] = kv.copy_memory + (blocks - 1 - block) * block_bytes;
    kv.copy_blocks = table;
    float *x = rig_pinned(on, values * sizeof *x);
    for (uint32_t token = 0; token < hx_kv_local_tokens(&kv.view, filled); token++) {
        for (size_t i = 0; i < values; i++) /* so that scales differ by token, head and plane */
            x[i] = 2 * test_uniform(&on->seed) / (float)(1 + (token + i / size->width) % 3);
        rig_store_token(&kv.view, kv.copy_blocks, token, x);
    }
    kv.memory = rig_put(on, 0, kv.copy_memory, kv.bytes);
    for (size_t block = 0; block < blocks; block++)
        table[blocks + block] = kv.memory + (blocks - 1 - block) * block_bytes;
    kv.blocks = rig_put(on, 0, table + blocks, blocks * sizeof *table);
    return kv;
}

/* What is stored must be exactly the rounding of what is left in `qkv`. The first row is cached already, and must not
 * be written. The second is zeros, and the third reaches fp8's subnormal values. */
static output rope_case(rig *on, const shape *size, uint32_t chunk)
{
    (void)chunk;
    paged_kv kv = make_kv(on, size, size->first + 1);
    hx_kv_sequence sequence = {kv.blocks, 0, size->rows, size->first, size->first + 1};
    kv.view.sequences = rig_put(on, 0, &sequence, sizeof sequence);
    size_t width = hx_kv_qkv_width(&kv.view), count = size->rows * width;
    float *in = rig_pinned(on, count * sizeof *in);
    for (size_t i = 0; i < count; i++)
        in[i] = i / width == 1 ? 0 : ldexpf(test_uniform(&on->seed), i / width == 2 ? -(int)(i % 20) : 0);
    hx_rope args = {.kv = kv.view, .qkv = rig_put(on, 0, in, count * sizeof *in), .epsilon = 1e-2F};
    args.angles = rig_floats(on, (size_t)size->rows * hx_kv_rotated_dim(&kv.view), 1);
    args.query_norm = size->option && !size->latent ? rig_floats(on, size->width, 1) : NULL;
    args.key_norm = size->option ? rig_floats(on, hx_kv_value_dim(&kv.view), 1) : NULL;
    rig_launch(on, (hx_kernel){HX_ROPE, size->rows, .rope = args});
    output rotated = read_floats(on, args.qkv, count);
    for (uint32_t row = 0; row < size->rows; row++)
        if (hx_kv_appends(&kv.view, &sequence, size->first + row))
            rig_store_token(&kv.view, kv.copy_blocks, hx_kv_local_tokens(&kv.view, size->first + row),
                            rotated.values + row * width + (size_t)size->kv_heads * size->group * size->width);
    rig_check(!memcmp(rig_get(on, 0, kv.memory, kv.bytes), kv.copy_memory, kv.bytes),
              "rope, %u rows of %u in %s: other bytes are stored", size->rows, size->width, hx_dtype_name(size->dtype));
    return rotated;
}

/* The last window is empty. */
static void attend_by_windows(rig *on, hx_attention args, uint32_t rows, const shape *size)
{
    uint32_t tokens = hx_kv_local_tokens(&args.kv, size->first + size->rows);
    do {
        args.continues = size->window && args.first_local_token < tokens;
        args.end_local_token = args.continues ? args.first_local_token + size->window : 0;
        rig_launch(on, (hx_kernel){HX_ATTENTION, rows, .attention = args});
        args.first_local_token = args.end_local_token;
        args.resumes = true;
    } while (args.continues);
}

static output attention_case(rig *on, const shape *size, uint32_t chunk)
{
    paged_kv kv = make_kv(on, size, size->first + size->rows);
    size_t result_floats = hx_kv_value_dim(&kv.view) + HX_PARTIAL_EXTRA;
    size_t count = (size_t)size->kv_heads * size->group * size->rows * result_floats;
    const float *qkv = rig_floats(on, size->rows * hx_kv_qkv_width(&kv.view), 3);
    float *out = poisoned_floats(on, count);
    for (uint32_t row = 0; row < size->rows; row += chunk) {
        hx_kv_sequence sequence = {kv.blocks, row, HX_MIN(chunk, size->rows - row), size->first + row, 0};
        kv.view.sequences = rig_put(on, 0, &sequence, sizeof sequence);
        hx_attention args = {kv.view, qkv + row * hx_kv_qkv_width(&kv.view), out + row * result_floats, size->rows};
        args.scale = size->latent ? 0.8F / sqrtf((float)size->width) : 0;
        args.decodes = sequence.rows == 1;
        attend_by_windows(on, args, sequence.rows, size);
    }
    return read_floats(on, out, count);
}

/* `depth` parts, of which all but the second may be empty. */
static output merge_case(rig *on, const shape *size, uint32_t chunk)
{
    (void)chunk;
    size_t result_floats = size->width + HX_PARTIAL_EXTRA, part_results = (size_t)size->group * size->rows;
    size_t bytes = size->depth * part_results * result_floats * sizeof(float);
    float *results = rig_pinned(on, bytes);
    for (size_t i = 0; i < size->depth * part_results; i++) {
        float *result = results + i * result_floats;
        bool empty = i / part_results != HX_MIN(1, size->depth - 1) && test_random(&on->seed) % 3 == 0;
        for (size_t d = 0; d < size->width; d++)
            result[d] = empty ? 0 : test_uniform(&on->seed);
        result[size->width + HX_PARTIAL_M] = empty ? -INFINITY : 200 + 3 * test_uniform(&on->seed);
        result[size->width + HX_PARTIAL_L] = empty ? 0 : 5 + 4 * test_uniform(&on->seed);
    }
    hx_merge args = {rig_put(on, 0, results, bytes), NULL, size->depth, size->group, size->width};
    args.out = poisoned_floats(on, part_results * size->width);
    rig_launch(on, (hx_kernel){HX_MERGE, size->rows, .merge = args});
    return read_floats(on, args.out, part_results * size->width);
}

static output swiglu_case(rig *on, const shape *size, uint32_t chunk)
{
    (void)chunk;
    size_t count = (size_t)size->rows * size->width;
    hx_swiglu args = {rig_floats(on, 2 * count, size->option ? 300 : 4), NULL, size->width};
    args.out = poisoned_floats(on, count);
    rig_launch(on, (hx_kernel){HX_SWIGLU, size->rows, .swiglu = args});
    return read_floats(on, args.out, count);
}

/* All below zero, with many ties and some NaNs. */
static output argmax_case(rig *on, const shape *size, uint32_t chunk)
{
    (void)chunk;
    size_t count = (size_t)size->rows * size->width;
    float *in = rig_pinned(on, count * sizeof(float)), *both = rig_pinned(on, 2 * sizeof(float) * size->rows);
    for (size_t i = 0; i < count; i++)
        in[i] = test_random(&on->seed) % 5 ? -1 - (float)(test_random(&on->seed) % (size->width / 3 + 1)) : NAN;
    hx_argmax args = {rig_put(on, 0, in, count * sizeof(float)), NULL, size->width};
    args.out = rig_put(on, 0, NULL, size->rows * sizeof(hx_best));
    rig_launch(on, (hx_kernel){HX_ARGMAX, size->rows, .argmax = args});
    const hx_best *best = rig_get(on, 0, args.out, size->rows * sizeof(hx_best));
    for (size_t row = 0; row < size->rows; row++) {
        both[2 * row] = best[row].value;
        both[2 * row + 1] = (float)best[row].index;
    }
    return (output){both, 2 * (size_t)size->rows};
}

typedef struct suite {
    rig *subject, *reference;
    const char *name;
    kernel_case *run;
    float tolerance; /* of |difference| / max(1, |reference|) */
} suite;

static output run_on(const suite *test, rig *on, const shape *size, uint32_t chunk)
{
    on->seed = (uint64_t)size->rows * 1000003 + size->width + size->first;
    return test->run(on, size, chunk);
}

static void compare(const suite *test, shape size)
{
    rig_reset(test->subject, 0);
    rig_reset(test->reference, 0);
    output want = run_on(test, test->reference, &size, size.rows), got = run_on(test, test->subject, &size, size.rows);
    size_t i = rig_first_difference(got, want, test->tolerance);
    rig_check(i == want.count, "%s, %u rows of %u x %u in %s from %u on rank %u of %u: value %zu is %g, not %g",
              test->name, size.rows, size.width, size.depth, hx_dtype_name(size.dtype), size.first, size.kvp_rank,
              size.kvp, i, i < want.count ? got.values[i] : 0, i < want.count ? want.values[i] : 0);
    if (!hx_gpu_uses_host_memory(test->subject->gpu) || (test->run != matmul_case && test->run != attention_case))
        return;
    for (uint32_t chunk = 1; chunk < size.rows && chunk < 20; chunk = 2 * chunk + 1)
        rig_check(!memcmp(run_on(test, test->subject, &size, chunk).values, got.values, got.count * sizeof(float)),
                  "%s, %u rows of %u: chunks of %u rows give other bits", test->name, size.rows, size.width, chunk);
    if (!size.window)
        return;
    size.window = 0;
    rig_check(
        !memcmp(run_on(test, test->subject, &size, size.rows).values, got.values, got.count * sizeof(float)) &&
            !memcmp(run_on(test, test->reference, &size, size.rows).values, want.values, got.count * sizeof(float)),
        "%s, %u rows of %u: windows give other bits", test->name, size.rows, size.width);
}

static void check_matrices(suite *test, bool on_host)
{
    static const shape shapes[] = {{1, 300, 64}, {2, 130, 37}, {3, 77, 200}, {7, 5, 1},    {13, 33, 576}, {110, 97, 50},
                                   {4, 20, 0},   {4, 0, 20},   {1, 1, 1},    {2, 3, 4200}, {8, 70, 9},    {21, 70, 6}};
    for (hx_dtype dtype = HX_FP16; dtype <= HX_FP8; dtype++) {
        for (size_t i = 0; i < HX_COUNT(shapes); i++) {
            shape size = shapes[i];
            size.dtype = dtype;
            size.option = (i + dtype) % 2;
            size.first = 9;
            compare(&(suite){test->subject, test->reference, "matmul", matmul_case, on_host ? 1e-5F : 1e-2F}, size);
            compare(&(suite){test->subject, test->reference, "embed", embed_case, 0}, size);
        }
    }
}

static void check_attention(suite *test, bool on_host)
{
    static const shape shapes[] = {
        {1, 64, .kv_heads = 3, .group = 3, .kvp = 1, .first = 1100},
        {1, 128, .kv_heads = 2, .group = 8, .kvp = 2, .kvp_rank = 1, .first = 1500},
        {1, 128, .kv_heads = 1, .group = 20, .kvp = 1, .first = 255},
        {1, 256, .kv_heads = 2, .group = 1, .kvp = 1, .first = 256},
        {2, 80, .kv_heads = 1, .group = 7, .kvp = 1, .first = 511},
        {70, 64, .kv_heads = 2, .group = 3, .kvp = 1, .first = 230},
        {40, 128, .kv_heads = 1, .group = 4, .kvp = 3, .kvp_rank = 2, .first = 0},
        {19, 24, .kv_heads = 2, .group = 1, .kvp = 2, .first = 500},
        {5, 6, .kv_heads = 1, .group = 2, .kvp = 1, .first = 13},
        {3, 64, .kv_heads = 1, .group = 2, .kvp = 4, .kvp_rank = 3, .first = 20},
        {1, 64, .kv_heads = 1, .group = 2, .kvp = 1, .first = 4500},
        {1, 2, .kv_heads = 9, .group = 70, .kvp = 1, .first = 40},
        {1, 126, .kv_heads = 9, .group = 1, .kvp = 1, .first = 300},
        {13, 250, .kv_heads = 1, .group = 3, .kvp = 2, .first = 90},
        {40, 192, .kv_heads = 3, .group = 2, .kvp = 1, .first = 0},
        {2, 64, .kv_heads = 0, .group = 2, .kvp = 1, .first = 5},
        {1, 64, .kv_heads = 2, .group = 3, .kvp = 1, .first = 1300, .window = 512},
        {45, 24, .kv_heads = 2, .group = 3, .kvp = 2, .kvp_rank = 1, .first = 500, .window = 256},
        {2, 16, .kv_heads = 1, .group = 2, .kvp = 2, .kvp_rank = 1, .first = 3, .window = 256},
        {1, 576, .kv_heads = 1, .group = 5, .kvp = 1, .first = 300, .latent = 512, .window = 256},
        {2, 576, .kv_heads = 1, .group = 19, .kvp = 2, .kvp_rank = 1, .first = 15, .latent = 512},
        {1, 40, .kv_heads = 1, .group = 128, .kvp = 1, .first = 600, .latent = 32},
        {21, 19, .kv_heads = 1, .group = 5, .kvp = 2, .first = 500, .latent = 13, .window = 256},
    };
    suite attention = {test->subject, test->reference, "attention", attention_case, on_host ? 2e-5F : 2e-2F};
    static const hx_dtype dtypes[] = {HX_FP16, HX_BF16, HX_FP8};
    for (size_t kind = 0; kind < HX_COUNT(dtypes); kind++) {
        for (size_t i = 0; i < HX_COUNT(shapes); i++) {
            shape size = shapes[i];
            size.dtype = dtypes[kind];
            size.option = (i + size.dtype) % 2;
            compare(&attention, size);
            compare(&(suite){test->subject, test->reference, "rope", rope_case, 1e-5F}, size);
        }
    }
    /* Every length from one token to one past a round of blocks, on every rank. */
    for (uint32_t length = 1; length <= 2 * HX_KERNEL_BLOCK_TOKENS + 1; length++)
        for (uint32_t rank = 0; rank < 2; rank++)
            compare(&attention, (shape){1, 64, 0, HX_FP16, false, 1, 2, 2, rank, length - 1});
}

void check_kernels(rig *subject, rig *reference)
{
    static const shape shapes[] = {{1, 576, 1, .group = 9},
                                   {37, 50, 4, .group = 2},
                                   {3, 2, 8, .group = 1},
                                   {2, 256, 2, .group = 0},
                                   {2, 130, 70, .group = 2}};
    bool on_host = hx_gpu_uses_host_memory(subject->gpu);
    suite rigs = {.subject = subject, .reference = reference};
    check_matrices(&rigs, on_host);
    check_attention(&rigs, on_host);
    for (size_t i = 0; i < 2 * HX_COUNT(shapes); i++) {
        shape size = shapes[i / 2];
        size.option = i % 2;
        compare(&(suite){subject, reference, "norm", norm_case, 1e-5F}, size);
        compare(&(suite){subject, reference, "swiglu", swiglu_case, 1e-5F}, size);
        size.width *= size.option ? 9 : 1;
        compare(&(suite){subject, reference, "argmax", argmax_case, 0}, size);
        size.width = HX_MIN(size.width, (uint32_t)HX_KERNEL_MAX_HEAD_DIM);
        compare(&(suite){subject, reference, "merge", merge_case, 1e-4F}, size);
    }
    compare(&(suite){subject, reference, "argmax", argmax_case, 0}, (shape){.rows = 2});
    compare(&(suite){subject, reference, "swiglu", swiglu_case, 0}, (shape){.rows = 2});
}
