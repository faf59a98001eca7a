/* All that the kernels need and only nvcc can compile: the launch, shared memory and a few PTX instructions. Any other
 * compiler is given the same names ahead of the source, as the tests do to run the kernels with no GPU. */
#ifndef HX_GPU_CUDA_KERNELS_HARDWARE_H
#define HX_GPU_CUDA_KERNELS_HARDWARE_H

#include "gpu/cuda/kernels/kernels.h"

namespace hx
{

constexpr uint32_t WARP = 32, ALL_LANES = 0xffffffff;

inline const char *failure(cudaError_t error)
{
    return error == cudaSuccess ? nullptr : cudaGetErrorString(error);
}

/* No dimension of the grid may be zero. */
inline cudaLaunchConfig_t geometry(cudaStream_t stream, dim3 grid, uint32_t threads, size_t shared_bytes = 0)
{
    return {grid, dim3(threads), shared_bytes, stream, nullptr, 0};
}

#ifdef __CUDACC__

/* Takes a geometry, a kernel and its arguments. Unlike <<< >>> it yields this launch's own error, not a stale one. */
#define HX_LAUNCH(config, ...) hx::failure(hx::start_grid(config, __VA_ARGS__))

template <typename... Parameters, typename... Arguments>
cudaError_t start_grid(const cudaLaunchConfig_t &config, void (*kernel)(Parameters...), Arguments... arguments)
{
    return cudaLaunchKernelEx(&config, kernel, arguments...);
}

template <typename T> __device__ __forceinline__ T *shared_memory()
{
    extern __shared__ uint4 dynamic_shared[];
    return reinterpret_cast<T *>(dynamic_shared);
}

/* Starts to copy 4 or 16 aligned bytes from global to shared memory. Unless `wanted`, it writes zeros instead. */
template <uint32_t BYTES> __device__ __forceinline__ void copy_async(void *to, const void *from, bool wanted)
{
    uint32_t address = static_cast<uint32_t>(__cvta_generic_to_shared(to)), read = wanted ? BYTES : 0;
    size_t source = __cvta_generic_to_global(from);
    if constexpr (BYTES == 16)
        asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(address), "l"(source), "r"(read) : "memory");
    else
        asm volatile("cp.async.ca.shared.global [%0], [%1], 4, %2;" ::"r"(address), "l"(source), "r"(read) : "memory");
}

/* Makes a group, perhaps empty, of this thread's copies since the last one. */
__device__ __forceinline__ void commit_copies()
{
    asm volatile("cp.async.commit_group;" ::: "memory");
}

/* Waits for all but this thread's newest groups. Other threads see the bytes only after a barrier. */
template <uint32_t NEWEST> __device__ __forceinline__ void await_copies()
{
    asm volatile("cp.async.wait_group %0;" ::"n"(NEWEST) : "memory");
}

/* C += A B by a whole warp, where A is 16 x 16 and B is 16 x 8. Lane 4g + t holds, two values to a word:
 *   of A, columns 2t and 2t + 1 of rows g and g + 8, and then the same 8 columns on;
 *   of B, rows 2t and 2t + 1 of column g, and then the same 8 rows on;
 *   of C, columns 2t and 2t + 1 of row g (`top`) and of row g + 8 (`bottom`). */
template <hx_dtype DTYPE> __device__ __forceinline__ void multiply_tiles(uint4 a, uint2 b, float2 &top, float2 &bottom)
{
#define HX_MMA(type)                                                                                                   \
    asm volatile("mma.sync.aligned.m16n8k16.row.col.f32." type "." type ".f32 "                                        \
                 "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"                                     \
                 : "+f"(top.x), "+f"(top.y), "+f"(bottom.x), "+f"(bottom.y)                                            \
                 : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b.x), "r"(b.y))
    if constexpr (DTYPE == HX_FP16)
        HX_MMA("f16");
    else
        HX_MMA("bf16");
#undef HX_MMA
}

#endif

} // namespace hx
#endif
