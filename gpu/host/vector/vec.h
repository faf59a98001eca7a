/* The vector type that this folder's kernels are written in. The folder is compiled once for each instruction set,
 * and VECTOR(name) keeps the symbols apart. A `count` may exceed LANES; lanes past it read as zero. */
#ifndef HX_GPU_HOST_VECTOR_VEC_H
#define HX_GPU_HOST_VECTOR_VEC_H

#include "gpu/host/kernels/kernels.h"

#include <string.h>

#ifdef HX_SANITIZED /* a check on every access of every copy takes minutes to compile */
#define INLINE static inline
#define UNROLLED
#define UNROLLED_BY_4
#else
#define INLINE static inline __attribute__((always_inline))
#define UNROLLED _Pragma("GCC unroll 16")
#define UNROLLED_BY_4 _Pragma("GCC unroll 4")
#endif
/* Makes the compiler load through a pointer again, rather than keep more values than there are registers. */
#define OPAQUE(pointer) __asm__ volatile("" : "+r"(pointer))

#if defined(__aarch64__)
#include "gpu/host/vector/isa_neon.h"
#elif defined(__AVX512F__)
#include "gpu/host/vector/isa_avx512.h"
#else
#include "gpu/host/vector/isa_avx2.h"
#endif

enum { PANEL = 2 * LANES };

typedef uint32_t vec_bits __attribute__((vector_size(sizeof(vec))));
typedef int32_t vec_ints __attribute__((vector_size(sizeof(vec))));
typedef uint16_t vec_halves __attribute__((vector_size(sizeof(vec) / 2)));
typedef uint8_t vec_bytes __attribute__((vector_size(sizeof(vec) / 4)));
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

/* Keys or values, as stored. fp8 ones come out FP8_SHORTFALL times too small, which their scale can make up. */
enum { FP8_SHORTFALL = 256 };

INLINE size_t kv_bytes(hx_dtype dtype, size_t values)
{
    return dtype == HX_FP8 ? values : 2 * values;
}

INLINE vec vec_load_kv(hx_dtype dtype, const void *from, size_t count)
{
    uint16_t lanes[LANES];
    if (__builtin_expect(count < LANES, 0))
        from = memcpy(memset(lanes, 0, sizeof lanes), from, kv_bytes(dtype, count));
    return dtype == HX_FP16 ? vec_load_fp16(from) : dtype == HX_BF16 ? vec_load_bf16(from) : vec_load_fp8(from);
}

INLINE vec vec_abs(vec values)
{
    return (vec)((vec_bits)values & 0x7fffffff);
}

INLINE vec_bits fp8_bits(vec values)
{
    vec magnitude = vec_min(vec_splat(HX_FP8_MAX), vec_abs(values));
    vec_bits rebiased = (vec_bits)magnitude - ((127U - 7) << 23),
             is_subnormal = (vec_bits)(magnitude < vec_splat(0x1p-6F));
    vec_bits normal = (rebiased + 0x7ffff + (rebiased >> 20 & 1)) >> 20, subnormal = (vec_bits)(magnitude + 0x1p14F);
    return (((subnormal & is_subnormal) | (normal & ~is_subnormal)) & 0x7f) | ((vec_bits)values >> 24 & 0x80);
}

/* Rounds as hx_dtype_store does. */
INLINE void vec_store_kv(hx_dtype dtype, void *to, size_t count, vec values)
{
    uint16_t lanes[LANES];
    if (dtype == HX_FP16) {
        vec_store_fp16(lanes, vec_min(vec_splat(65504), vec_max(vec_splat(-65504), values)));
    } else if (dtype == HX_BF16) {
        vec_bits bits = (vec_bits)values;
        vec_halves halves = __builtin_convertvector((bits + 0x7fff + (bits >> 16 & 1)) >> 16, vec_halves);
        memcpy(lanes, &halves, sizeof lanes);
    } else {
        vec_bytes bytes = __builtin_convertvector(fp8_bits(values), vec_bytes);
        memcpy(lanes, &bytes, sizeof bytes);
    }
    if (count >= LANES && dtype != HX_FP8)
        memcpy(to, lanes, sizeof lanes);
    else
        memcpy(to, lanes, kv_bytes(dtype, count < LANES ? count : LANES));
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
/* The same with a matrix's outputs from `first_column`, a multiple of PANEL, in place of `panels`, `dtype` and `depth`.
 */
void VECTOR(multiply)(const hx_matrix *weights, size_t first_column, hx_product product);
hx_host_kernel VECTOR(matmul), VECTOR(attention);

/* experts.c. Slots are assigned before any row is dispatched. */
hx_host_kernel VECTOR(stack_matmul);
void VECTOR(route_row)(const hx_kernel *kernel, size_t row);
void VECTOR(assign_slots)(const hx_kernel *kernel);
void VECTOR(dispatch_row)(const hx_kernel *kernel, size_t row);
void VECTOR(combine_row)(const hx_kernel *kernel, size_t row);

/* sampling.c. The second is HX_ARGMAX for one row. */
hx_host_kernel VECTOR(sample);
hx_best VECTOR(best_of)(const float *values, uint32_t count);

#endif
