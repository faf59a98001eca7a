/* The vector type that this folder's kernels are written in. The folder is compiled once for each instruction set,
 * and VECTOR(name) keeps the symbols apart. A `count` may exceed LANES; lanes past it read as zero. */
#ifndef HX_GPU_HOST_VECTOR_VEC_H
#define HX_GPU_HOST_VECTOR_VEC_H

#include "gpu/host/kernels.h"

#include <string.h>

#define INLINE static inline __attribute__((always_inline))
#define UNROLLED _Pragma("GCC unroll 16")

#if defined(__aarch64__)
#include "gpu/host/vector/isa_neon.h"
#elif defined(__AVX512F__)
#include "gpu/host/vector/isa_avx512.h"
#else
#include "gpu/host/vector/isa_avx2.h"
#endif

enum { PANEL = 2 * LANES };

typedef uint32_t vec_bits __attribute__((vector_size(sizeof(vec))));
typedef uint16_t vec_halves __attribute__((vector_size(sizeof(vec) / 2)));
typedef float vec_unaligned __attribute__((vector_size(sizeof(vec)), aligned(4), may_alias));

INLINE vec vec_load(const float *from, size_t count)
{
    if (__builtin_expect(count >= LANES, 1))
        return *(const vec_unaligned *)from;
    float lanes[LANES] = {0};
    memcpy(lanes, from, count * sizeof(float));
    return *(const vec_unaligned *)lanes;
}

INLINE void vec_store(float *to, size_t count, vec values)
{
    if (__builtin_expect(count >= LANES, 1)) {
        *(vec_unaligned *)to = values;
        return;
    }
    float lanes[LANES];
    *(vec_unaligned *)lanes = values;
    memcpy(to, lanes, count * sizeof(float));
}

INLINE vec vec_load_16(hx_dtype dtype, const uint16_t *from, size_t count)
{
    if (__builtin_expect(count >= LANES, 1))
        return dtype == HX_FP16 ? vec_load_fp16(from) : vec_load_bf16(from);
    uint16_t lanes[LANES] = {0};
    memcpy(lanes, from, count * sizeof *from);
    return dtype == HX_FP16 ? vec_load_fp16(lanes) : vec_load_bf16(lanes);
}

/* Rounds as hx_dtype_store does. */
INLINE void vec_store_16(hx_dtype dtype, uint16_t *to, size_t count, vec values)
{
    uint16_t lanes[LANES];
    if (dtype == HX_FP16) {
        vec_store_fp16(lanes, vec_min(vec_splat(65504), vec_max(vec_splat(-65504), values)));
    } else {
        vec_bits bits = (vec_bits)values;
        vec_halves halves = __builtin_convertvector((bits + 0x7fff + (bits >> 16 & 1)) >> 16, vec_halves);
        memcpy(lanes, &halves, sizeof lanes);
    }
    if (count >= LANES)
        memcpy(to, lanes, sizeof lanes);
    else
        memcpy(to, lanes, count * sizeof *to);
}

/* e^x to about 2e-7, as 2^n * e^r with |r| <= ln(2) / 2. It is exactly 0 below -64, which covers masked scores and
 * keeps slow subnormal numbers out of later products. */
INLINE vec vec_exp(vec x)
{
    vec_bits tiny = (vec_bits)(x < vec_splat(-64));
    x = vec_min(vec_splat(88), x);
    const vec rounder = vec_splat(0x1.8p23F); /* adding it leaves the nearest integer in the low bits */
    vec shifted = vec_fma(x, vec_splat(1.44269504F), rounder), n = shifted - rounder;
    vec r = vec_fma(n, vec_splat(2.12194440e-4F), vec_fma(n, vec_splat(-0.693359375F), x));
    vec series = vec_fma(vec_splat(1.0F / 720), r, vec_splat(1.0F / 120));
    series = vec_fma(vec_fma(series, r, vec_splat(1.0F / 24)), r, vec_splat(1.0F / 6));
    series = vec_fma(vec_fma(vec_fma(series, r, vec_splat(0.5F)), r, vec_splat(1)), r, vec_splat(1));
    return (vec)(((vec_bits)series + ((vec_bits)shifted << 23)) & ~tiny);
}

/* out[row][column] = start[row][column] + the sum over k, in order, of in[row][k] * panels(column, k), on one thread.
 */
typedef struct hx_product {
    const float *in;
    size_t in_stride;
    const void *panels; /* laid out as hx_panel_index says, `depth` inputs deep */
    hx_dtype dtype;
    const float *start; /* NULL for zero */
    size_t start_stride;
    float *out;
    size_t out_stride;
    size_t rows, columns, depth;
} hx_product;

void VECTOR(product)(const hx_product *product);
hx_host_kernel VECTOR(matmul), VECTOR(attention);

#endif
