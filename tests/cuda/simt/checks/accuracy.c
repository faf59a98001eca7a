/* Holds the CUDA kernels to the error bounds of docs/internals/engine.md, on the inputs that are hardest for 16-bit
 * arithmetic. The status is 77 if there is no GPU. */
#include "tests/gpu/rig.h"

#include <math.h>
#include <stdio.h>

enum { SKIPPED = 77 };

static bool within(const char *what, hx_dtype dtype, double error, double bound)
{
    printf("%s %s in %s: error %.2g, bound %.2g\n", error <= bound ? "passed" : "FAILED", what, hx_dtype_name(dtype),
           error, bound);
    return error <= bound;
}

/* Unlike fmax, this keeps a NaN. */
static double worse(double error, double other)
{
    return isnan(error) || error > other ? error : other;
}

/* Rows of very different sizes, each with one outlier far above the rest. Errors count against the sum of |w x|. */
static bool check_matmul(rig *on, hx_dtype dtype, const char *what, uint32_t rows, uint32_t outputs, uint32_t inputs)
{
    static const float sizes[] = {1, 50, 1e-20F, 1e20F};
    rig_reset(on, dtype);
    hx_matmul args = {.weights = rig_matrix(on, dtype, outputs, inputs)};
    const void *weights = rig_get(on, 0, args.weights.data, hx_gpu_matrix_bytes(on->gpu, &args.weights));
    float *in = rig_pinned(on, sizeof(float) * rows * inputs);
    for (size_t row = 0; row < rows; row++)
        for (size_t i = 0; i < inputs; i++)
            in[row * inputs + i] =
                sizes[row % HX_COUNT(sizes)] * test_uniform(&on->seed) * (i == row % inputs ? 3e4F : 1);
    args.in = rig_put(on, 0, in, sizeof(float) * rows * inputs);
    args.out = rig_put(on, 0, NULL, sizeof(float) * rows * outputs);
    rig_launch(on, (hx_kernel){HX_MATMUL, rows, .matmul = args});
    const float *out = rig_get(on, 0, args.out, sizeof(float) * rows * outputs);
    double error = 0;
    for (size_t cell = 0; cell < (size_t)rows * outputs; cell++) {
        double sum = 0, magnitude = 1e-30;
        for (size_t i = 0; i < inputs; i++) {
            double term =
                (double)in[cell / outputs * inputs + i] * hx_dtype_load(dtype, weights, cell % outputs * inputs + i);
            sum += term;
            magnitude += fabs(term);
        }
        error = worse(error, fabs(out[cell] - sum) / magnitude);
    }
    return within(what, dtype, error, 5e-5);
}

/* Two blocks stand for a long context: the first once, and then the second over and over. Token 0 outscores all the
 * others by `lead`, through a large key that they nearly share, and alone has the value -1 rather than 1. */
static bool check_attention(rig *on, hx_dtype dtype, const char *what, uint32_t blocks, float lead)
{
    enum { GROUP = 33 }; /* too many for warps to divide the tokens, so token 0 shares a sum with many others */
    enum { DIM = 64, KEY = 256, STEP = 8, PLANE = HX_KERNEL_BLOCK_TOKENS * DIM, BLOCK = 2 * PLANE };
    rig_reset(on, 0);
    uint16_t values[2 * BLOCK];
    for (size_t i = 0; i < HX_COUNT(values); i++) {
        float key = i % DIM ? 0 : (float)(i ? KEY : KEY + STEP), value = i / DIM == PLANE / DIM ? -1 : 1;
        hx_dtype_store(dtype, values, i, i % BLOCK < PLANE ? key : value);
    }
    uint16_t *stored = rig_put(on, 0, values, sizeof values);
    void **table = rig_pinned(on, blocks * sizeof *table);
    for (size_t block = 0; block < blocks; block++)
        table[block] = stored + (block ? BLOCK : 0);
    uint32_t others = blocks * HX_KERNEL_BLOCK_TOKENS - 1;
    float qkv[(GROUP + 2) * DIM] = {lead * sqrtf(DIM) / STEP};
    hx_attention args = {.kv = {.dtype = dtype, .kv_heads = 1, .group = GROUP, .head_dim = DIM, .kvp = 1},
                         .out_rows = 1};
    hx_kv_sequence sequence = {rig_put(on, 0, table, blocks * sizeof *table), .rows = 1, .first = others};
    args.kv.sequences = rig_put(on, 0, &sequence, sizeof sequence);
    args.kv.sequence_count = args.decodes = 1;
    args.qkv = rig_put(on, 0, qkv, sizeof qkv);
    args.out = rig_put(on, 0, NULL, sizeof(float) * GROUP * (DIM + HX_PARTIAL_EXTRA));
    rig_launch(on, (hx_kernel){HX_ATTENTION, 1, .attention = args});
    const float *out = rig_get(on, 0, args.out, sizeof(float) * (DIM + HX_PARTIAL_EXTRA));
    double rest = others * exp(-(double)lead), largest = (double)lead * (KEY + STEP) / STEP;
    return within("the largest score", dtype, fabs(out[DIM + HX_PARTIAL_M] / largest - 1), 2e-5) &
           within(what, dtype, fabs(out[0] - (rest - 1) / (rest + 1)), dtype == HX_FP16 ? 0x1p-11 : 0x1p-8);
}

int main(void)
{
    rig on;
    if (rig_open(&(hx_gpu_options){.backend = "cuda", .devices = 1}, &on) != HX_OK) {
        printf("no GPU to check: %s\n", hx_last_error());
        return SKIPPED;
    }
    bool passed = true;
    for (hx_dtype dtype = HX_FP16; dtype <= HX_FP32; dtype++)
        passed &= check_matmul(&on, dtype, "products with outliers", 8, 40, 896);
    /* More than an emulated GPU's scratch memory holds at once. */
    passed &= check_matmul(&on, HX_BF16, "a product in several passes", 181, 3000, 3);
    for (hx_dtype dtype = HX_FP16; dtype <= HX_BF16; dtype++)
        passed &= check_attention(&on, dtype, "attention with large keys", 2, 3.3F);
    /* Each weight but the first is just too small for fp16. */
    passed &= check_attention(&on, HX_FP16, "128K tokens beside a sink", 8192, 17.4F);
    rig_close(&on);
    return !passed;
}
