/* Holds the CUDA kernels to the error bounds of docs/internals/engine.md, on the inputs that are hardest for 16-bit
 * arithmetic. The status is 77 if there is no GPU. */
#include "tests/gpu/rig.h"

#include <math.h>
#include <stdarg.h>
#include <stdio.h>

enum { SKIPPED = 77 };

static bool within(const char *what, hx_dtype dtype, double error, double bound)
{
    printf("%s %s in %s: error %.2g, bound %.2g\n", error <= bound ? "passed" : "FAILED", what, hx_dtype_name(dtype),
           error, bound);
    return error <= bound;
}

static bool products_passed = true;

void rig_check(bool passed, const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    fputs(passed ? "passed " : "FAILED ", stdout);
    vprintf(format, arguments);
    putchar('\n');
    va_end(arguments);
    products_passed &= passed;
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
    check_large_products(&on);
    bool passed = products_passed;
    for (hx_dtype dtype = HX_FP16; dtype <= HX_BF16; dtype++)
        passed &= check_attention(&on, dtype, "attention with large keys", 2, 3.3F);
    /* Each weight but the first is just too small for fp16. */
    passed &= check_attention(&on, HX_FP16, "128K tokens beside a sink", 8192, 17.4F);
    rig_close(&on);
    return !passed;
}
