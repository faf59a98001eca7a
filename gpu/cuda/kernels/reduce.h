/* Reductions across threads. Every thread takes part and gets the same result, summed in a fixed order. */
#ifndef HX_GPU_CUDA_KERNELS_REDUCE_H
#define HX_GPU_CUDA_KERNELS_REDUCE_H

#include "gpu/cuda/kernels/hardware.h"

namespace hx
{

struct sum_of {
    __device__ float operator()(float a, float b) const
    {
        return a + b;
    }
};

struct largest_of {
    __device__ float operator()(float a, float b) const
    {
        return fmaxf(a, b);
    }
};

struct first_largest {
    __device__ hx_best operator()(hx_best a, hx_best b) const
    {
        return b.value > a.value || (b.value == a.value && b.index < a.index) ? b : a;
    }
};

__device__ __forceinline__ float swap_lanes(float value, int distance)
{
    return __shfl_xor_sync(ALL_LANES, value, distance);
}

__device__ __forceinline__ hx_best swap_lanes(hx_best best, int distance)
{
    return {swap_lanes(best.value, distance), __shfl_xor_sync(ALL_LANES, best.index, distance)};
}

/* Over each group of `LANES` lanes of a warp. */
template <int LANES = WARP, typename T, typename Join> __device__ __forceinline__ T reduce_lanes(T value, Join join)
{
#pragma unroll
    for (int distance = LANES / 2; distance > 0; distance /= 2)
        value = join(value, swap_lanes(value, distance));
    return value;
}

constexpr size_t REDUCE_SHARED_BYTES = WARP * sizeof(hx_best);

/* Once a kernel, since it leaves the first REDUCE_SHARED_BYTES of shared memory in use. */
template <typename T, typename Join> __device__ __forceinline__ T reduce_block(T value, Join join)
{
    T *of_warps = shared_memory<T>();
    value = reduce_lanes(value, join);
    if (threadIdx.x % WARP == 0)
        of_warps[threadIdx.x / WARP] = value;
    __syncthreads();
    value = of_warps[0];
    for (uint32_t warp = 1; warp < blockDim.x / WARP; warp++)
        value = join(value, of_warps[warp]);
    return value;
}

} // namespace hx
#endif
