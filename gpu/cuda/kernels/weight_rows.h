/* How weights lie in a GPU's memory: [output][input], in their own dtype. Zeros pad each row to a multiple of 16 bytes,
 * so that a rank's share of any width loads at full speed. For C and C++. */
#ifndef HX_GPU_CUDA_KERNELS_WEIGHT_ROWS_H
#define HX_GPU_CUDA_KERNELS_WEIGHT_ROWS_H

#include "gpu/device/matrix.h"

enum { HX_CUDA_ROW_ALIGNMENT = 16 };

HX_KERNEL_INLINE size_t hx_cuda_row_bytes(const hx_matrix *matrix)
{
    size_t bytes = (size_t)matrix->inputs * (matrix->dtype == HX_FP8 ? 1 : matrix->dtype == HX_FP32 ? 4 : 2);
    return (bytes + HX_CUDA_ROW_ALIGNMENT - 1) / HX_CUDA_ROW_ALIGNMENT * HX_CUDA_ROW_ALIGNMENT;
}

HX_KERNEL_INLINE char *hx_cuda_row(const hx_matrix *matrix, uint32_t output)
{
    return (char *)matrix->data + output * hx_cuda_row_bytes(matrix);
}

/* An fp8 output's scales, one for each block of inputs. */
HX_KERNEL_INLINE const float *hx_cuda_row_scales(const hx_matrix *matrix, uint32_t output)
{
    hx_matrix scales = hx_scales_of(matrix);
    return (const float *)(const void *)hx_cuda_row(&scales, output);
}

/* Whether an fp8 matrix's scale changes only at inputs that are multiples of `inputs`. */
HX_KERNEL_INLINE bool hx_cuda_scales_align(const hx_matrix *matrix, uint32_t inputs)
{
    return hx_scales_of(matrix).inputs <= 1 ||
           (matrix->scales.block_inputs % inputs == 0 && matrix->scales.skipped_inputs % inputs == 0);
}

#endif
