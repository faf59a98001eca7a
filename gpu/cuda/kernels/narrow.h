/* fp16 and bf16 on the device, as raw bits. Rounding is that of base/dtype.h. */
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

} // namespace hx
#endif
