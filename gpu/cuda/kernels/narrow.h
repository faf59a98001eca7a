/* fp16, bf16 and fp8 on the device, as raw bits. Rounding is that of base/dtype.h. */
#ifndef HX_GPU_CUDA_KERNELS_NARROW_H
#define HX_GPU_CUDA_KERNELS_NARROW_H

#include "gpu/cuda/kernels/hardware.h"
#include "gpu/cuda/kernels/weight_rows.h"

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <string.h>

namespace hx
{

__device__ __forceinline__ float widen(hx_dtype dtype, uint16_t bits)
{
    return dtype == HX_FP16 ? __half2float(__half_raw{bits}) : __bfloat162float(__nv_bfloat16_raw{bits});
}

__device__ __forceinline__ float weight_at(const hx_matrix &matrix, uint32_t output, uint32_t input)
{
    const void *row = hx_cuda_row(&matrix, output);
    if (matrix.dtype == HX_FP8) { /* in fp16's places, its bits mean 2^-8 of it */
        uint32_t bits = static_cast<const uint8_t *>(row)[input];
        return 256 * widen(HX_FP16, (bits & 0x80) << 8 | (bits & 0x7f) << 7) *
               hx_cuda_row_scales(&matrix, output)[hx_scale_block_of(&matrix.scales, input)];
    }
    return matrix.dtype == HX_FP32 ? static_cast<const float *>(row)[input]
                                   : widen(matrix.dtype, static_cast<const uint16_t *>(row)[input]);
}

__device__ __forceinline__ uint16_t narrow(hx_dtype dtype, float value)
{
    constexpr float FP16_MAX = 65504;
    if (dtype == HX_BF16)
        return __nv_bfloat16_raw(__float2bfloat16_rn(value)).x;
    return __half_raw(__float2half_rn(fabsf(value) > FP16_MAX ? copysignf(FP16_MAX, value) : value)).x;
}

/* What `narrow` loses. Tensor cores take 16-bit inputs, so a float32 goes in as two terms, with twice the digits. */
__device__ __forceinline__ float narrowing_error(hx_dtype dtype, float value)
{
    return value - widen(dtype, narrow(dtype, value));
}

/* The first is in the low half. */
__device__ __forceinline__ uint32_t narrow_pair(hx_dtype dtype, float first, float second)
{
    return narrow(dtype, first) | static_cast<uint32_t>(narrow(dtype, second)) << 16;
}

__device__ __forceinline__ uint32_t multiply_bf16_pairs(uint32_t a, uint32_t b)
{
    __nv_bfloat162_raw left, right;
    memcpy(&left, &a, sizeof a);
    memcpy(&right, &b, sizeof b);
    __nv_bfloat162_raw products = __hmul2(__nv_bfloat162(left), __nv_bfloat162(right));
    memcpy(&a, &products, sizeof a);
    return a;
}

/* Two of a word's four fp8 values, in bf16's places. There their bits mean 2^-120 of them. */
__device__ __forceinline__ uint32_t fp8_pair_in_bf16_places(uint32_t four, uint32_t pair)
{
    uint32_t high_bytes = (four & 0x80808080) | (four >> 4 & 0x07070707), low_bytes = four << 4 & 0xf0f0f0f0;
    return __byte_perm(low_bytes, high_bytes, pair ? 0x7362 : 0x5140);
}

__device__ __forceinline__ uint32_t fp8_pair_as_bf16(uint32_t four, uint32_t pair)
{
    constexpr uint32_t TWO_TO_120 = (127 + 120) << 7;
    return multiply_bf16_pairs(fp8_pair_in_bf16_places(four, pair), TWO_TO_120 * 0x10001);
}

} // namespace hx
#endif
