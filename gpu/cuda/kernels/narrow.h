/* fp16, bf16 and fp8 on the device, as raw bits. Rounding is that of base/dtype.h. */
#ifndef HX_GPU_CUDA_KERNELS_NARROW_H
#define HX_GPU_CUDA_KERNELS_NARROW_H

#include "gpu/cuda/kernels/hardware.h"

#include <cuda_bf16.h>
#include <cuda_fp16.h>

namespace hx
{

__device__ __forceinline__ float widen(hx_dtype dtype, uint16_t bits)
{
    return dtype == HX_FP16 ? __half2float(__half_raw{bits}) : __bfloat162float(__nv_bfloat16_raw{bits});
}

__device__ __forceinline__ float weight_at(const hx_matrix &matrix, uint32_t output, uint32_t input)
{
    size_t at = static_cast<size_t>(output) * matrix.inputs + input;
    if (matrix.dtype == HX_FP8) { /* in fp16's places, its bits mean 2^-8 of it */
        uint32_t bits = static_cast<const uint8_t *>(matrix.data)[at];
        size_t block =
            static_cast<size_t>(output) * hx_scales_of(&matrix).inputs + hx_scale_block_of(&matrix.scales, input);
        return 256 * widen(HX_FP16, (bits & 0x80) << 8 | (bits & 0x7f) << 7) *
               static_cast<const float *>(matrix.scales.data)[block];
    }
    return matrix.dtype == HX_FP32 ? static_cast<const float *>(matrix.data)[at]
                                   : widen(matrix.dtype, static_cast<const uint16_t *>(matrix.data)[at]);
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

/* Two of a word's four fp8 values. In bf16's places, their bits mean 2^-120 of them. */
__device__ __forceinline__ uint32_t fp8_pair_as_bf16(uint32_t four, uint32_t pair)
{
    constexpr uint16_t TWO_TO_120 = (127 + 120) << 7;
    uint32_t high_bytes = __byte_perm(four, 0, pair ? 0x3424 : 0x1404);
    uint32_t small = (high_bytes & 0x80008000) | (high_bytes & 0x7f007f00) >> 4;
    __nv_bfloat162_raw exact =
        __hmul2(__nv_bfloat162(__nv_bfloat162_raw{static_cast<uint16_t>(small), static_cast<uint16_t>(small >> 16)}),
                __nv_bfloat162(__nv_bfloat162_raw{TWO_TO_120, TWO_TO_120}));
    return exact.x | static_cast<uint32_t>(exact.y) << 16;
}

} // namespace hx
#endif
