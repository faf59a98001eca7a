/* The PTX instructions that feed tensor cores from shared memory: ldmatrix, and sm_90a's warpgroup products. Like
 * hardware.h, this is for nvcc alone, and any other compiler is given the same names ahead of the source. */
#ifndef HX_GPU_CUDA_KERNELS_TENSOR_CORES_H
#define HX_GPU_CUDA_KERNELS_TENSOR_CORES_H

#include "gpu/cuda/kernels/hardware.h"

/* Whether this pass of the compiler can make warpgroup products. */
#if defined(__CUDA_ARCH__) && !defined(__CUDA_ARCH_FEAT_SM90_ALL)
#define HX_HAS_WGMMA 0
#else
#define HX_HAS_WGMMA 1
#endif

#ifdef __CUDACC__

namespace hx
{

__device__ __forceinline__ uint32_t shared_address(const void *pointer)
{
    return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

/* One instruction, where exp2f takes four to reach subnormal results. */
__device__ __forceinline__ float power_of_two(float exponent)
{
    float power;
    asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(exponent));
    return power;
}

/* A warp loads four 8 x 8 matrices of 16-bit values. Lane 8m + r gives the address of row r of matrix m. Lane 4g + t
 * gets, of each matrix or of its transpose, columns 2t and 2t + 1 of row g. */
template <bool TRANSPOSED> __device__ __forceinline__ uint4 load_matrices(uint32_t row_address)
{
    uint4 out;
#define HX_LDMATRIX(form)                                                                                              \
    asm volatile("ldmatrix.sync.aligned.m8n8.x4" form ".shared.b16 {%0, %1, %2, %3}, [%4];"                            \
                 : "=r"(out.x), "=r"(out.y), "=r"(out.z), "=r"(out.w)                                                  \
                 : "r"(row_address)                                                                                    \
                 : "memory")
    if constexpr (TRANSPOSED)
        HX_LDMATRIX(".trans");
    else
        HX_LDMATRIX("");
#undef HX_LDMATRIX
    return out;
}

/* A barrier for the whole block, at which warps may arrive from different places in the code. */
template <uint32_t THREADS> __device__ __forceinline__ void meet_from_anywhere()
{
    asm volatile("bar.sync 1, %0;" ::"n"(THREADS) : "memory");
}

/* Lets warpgroup products see what this thread has put in shared memory, after the next barrier. */
__device__ __forceinline__ void publish_shared()
{
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

/* Comes between the last ordinary use of some registers and the products that use them. */
__device__ __forceinline__ void begin_products()
{
    asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
}

/* Makes a group of the products since the last one. */
__device__ __forceinline__ void commit_products()
{
    asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

/* Waits for all but the newest groups. Until then their registers and shared memory must be left alone. */
template <uint32_t NEWEST> __device__ __forceinline__ void await_products()
{
    asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(NEWEST) : "memory");
}

/* Keeps the compiler from moving the registers' ordinary uses across the statements around this. */
template <uint32_t COUNT> __device__ __forceinline__ void pin_registers(float2 (&sums)[COUNT])
{
#pragma unroll
    for (uint32_t i = 0; i < COUNT; i++)
        asm volatile("" : "+f"(sums[i].x), "+f"(sums[i].y)::"memory");
}

template <uint32_t COUNT> __device__ __forceinline__ void pin_registers(uint4 (&tiles)[COUNT])
{
#pragma unroll
    for (uint32_t i = 0; i < COUNT; i++)
        asm volatile("" : "+r"(tiles[i].x), "+r"(tiles[i].y), "+r"(tiles[i].z), "+r"(tiles[i].w)::"memory");
}

/* Starts C = A B, or C += A B, by four warps. A is 64 x 16, and each warp holds 16 rows of it as for multiply_tiles.
 * B is 16 x 64 or 16 x 128, in shared memory as its descriptor says: column by column, unless `BY_ROWS`. Each pair in
 * `c` is the `top` and `bottom` of eight columns. In fp8, two values take the place of each, for a depth of 32. */
template <hx_dtype DTYPE, bool BY_ROWS, uint32_t COUNT>
__device__ __forceinline__ void start_product(const uint4 &a, uint64_t b, float2 (&c)[COUNT], bool adds)
{
    static_assert(COUNT == 16 || COUNT == 32, "64 or 128 columns");
    static_assert(DTYPE != HX_FP8 || (COUNT == 16 && !BY_ROWS), "fp8 has no transposed form");
#define HX_SUMS_8(i)                                                                                                   \
    "+f"(c[i].x), "+f"(c[i].y), "+f"(c[i + 1].x), "+f"(c[i + 1].y), "+f"(c[i + 2].x), "+f"(c[i + 2].y),                \
        "+f"(c[i + 3].x), "+f"(c[i + 3].y)
#define HX_SUMS_32(i) HX_SUMS_8(i), HX_SUMS_8(i + 4), HX_SUMS_8(i + 8), HX_SUMS_8(i + 12)
#define HX_FIRST_32                                                                                                    \
    "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, "                                           \
    "%16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define HX_SECOND_32                                                                                                   \
    "%32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47, "                                 \
    "%48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
#define HX_WGMMA(columns, type, adds_operand, operands, ...)                                                           \
    asm volatile("{ .reg .pred adds; setp.ne.b32 adds, " adds_operand ", 0; "                                          \
                 "wgmma.mma_async.sync.aligned.m64n" columns "k16.f32." type "." type " " operands "; }"               \
                 : __VA_ARGS__                                                                                         \
                 : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "l"(b), "r"(adds ? 1 : 0), "n"(BY_ROWS ? 1 : 0))
#define HX_WGMMA_64(type)                                                                                              \
    HX_WGMMA("64", type, "%37", "{" HX_FIRST_32 "}, {%32, %33, %34, %35}, %36, adds, 1, 1, %38", HX_SUMS_32(0))
#define HX_WGMMA_128(type)                                                                                             \
    HX_WGMMA("128", type, "%69", "{" HX_FIRST_32 ", " HX_SECOND_32 "}, {%64, %65, %66, %67}, %68, adds, 1, 1, %70",    \
             HX_SUMS_32(0), HX_SUMS_32(16))
    if constexpr (DTYPE == HX_FP8)
        asm volatile("{ .reg .pred adds; setp.ne.b32 adds, %37, 0; "
                     "wgmma.mma_async.sync.aligned.m64n64k32.f32.e4m3.e4m3 "
                     "{" HX_FIRST_32 "}, {%32, %33, %34, %35}, %36, adds, 1, 1; }"
                     : HX_SUMS_32(0)
                     : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "l"(b), "r"(adds ? 1 : 0));
    else if constexpr (COUNT == 16 && DTYPE == HX_FP16)
        HX_WGMMA_64("f16");
    else if constexpr (COUNT == 16)
        HX_WGMMA_64("bf16");
    else if constexpr (DTYPE == HX_FP16)
        HX_WGMMA_128("f16");
    else
        HX_WGMMA_128("bf16");
}

} // namespace hx

#endif
#endif
