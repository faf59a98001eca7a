/* Weights as kernels see them. */
#ifndef HX_GPU_DEVICE_MATRIX_H
#define HX_GPU_DEVICE_MATRIX_H

#include "base/dtype.h"

#include <stdbool.h>

#ifdef __CUDACC__
#define HX_KERNEL_INLINE static __host__ __device__ __forceinline__
#else
#define HX_KERNEL_INLINE static inline
#endif

/* An fp8 weight is multiplied by its output's scale for its block of inputs, and rounded to float32. */
typedef struct hx_scales {
    void *data; /* see hx_scales_of */
    uint32_t block_inputs;
    uint32_t skipped_inputs; /* of the first block, which are another rank's */
} hx_scales;

/* Weights, in the back end's own arrangement: see hx_gpu_matrix_write. */
typedef struct hx_matrix {
    void *data;
    hx_dtype dtype;
    uint32_t outputs;
    uint32_t inputs;
    hx_scales scales; /* in fp8 only */
} hx_matrix;

/* Matrices of one shape: a rank's experts, or one for each head. */
typedef struct hx_stack {
    hx_matrix first;
    uint32_t count;
    size_t pitch_bytes;
} hx_stack;

HX_KERNEL_INLINE uint32_t hx_scale_block_of(const hx_scales *scales, uint32_t input)
{
    return (scales->skipped_inputs + input) / scales->block_inputs;
}

/* The scales are a matrix too, with an input for each block, and are arranged and written as any other. */
HX_KERNEL_INLINE hx_matrix hx_scales_of(const hx_matrix *matrix)
{
    bool any = matrix->dtype == HX_FP8 && matrix->inputs;
    uint32_t blocks = any ? hx_scale_block_of(&matrix->scales, matrix->inputs - 1) + 1 : 0;
    hx_matrix scales = {matrix->scales.data, HX_FP32, matrix->outputs, blocks, {NULL, 0, 0}};
    return scales;
}

HX_KERNEL_INLINE hx_matrix hx_stack_at(const hx_stack *stack, uint32_t index)
{
    hx_matrix matrix = stack->first;
    matrix.data = (char *)matrix.data + index * stack->pitch_bytes;
    if (matrix.dtype == HX_FP8)
        matrix.scales.data = (char *)matrix.scales.data + index * stack->pitch_bytes;
    return matrix;
}

#endif
