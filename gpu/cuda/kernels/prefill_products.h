/* Prefill's two matrix products, scores = Q K^T and outputs += weights V, done in two ways that take the same
 * registers and shared memory. Each warp has 16 queries. A product is done once it has been awaited. */
#ifndef HX_GPU_CUDA_KERNELS_PREFILL_PRODUCTS_H
#define HX_GPU_CUDA_KERNELS_PREFILL_PRODUCTS_H

#include "gpu/cuda/kernels/tensor_cores.h"

namespace hx
{

/* Keys or values, in 16 bits. They are cut into strips of 64 dimensions, which lie one after the other. A token's row
 * in a strip is eight chunks of 16 bytes, permuted so that a column of eight chunks meets no bank twice. That is PTX's
 * 128-byte swizzle, if the tile is aligned to eight rows. */
template <uint32_t TOKENS, uint32_t DIM> struct operand_tile {
    static constexpr uint32_t ROW_BYTES = 128, ALIGNMENT = 8 * ROW_BYTES, STRIP_BYTES = TOKENS * ROW_BYTES;
    alignas(uint4) char bytes[DIM / 64 * STRIP_BYTES];

    static __device__ __forceinline__ uint32_t place(uint32_t token, uint32_t chunk)
    {
        return chunk / 8 * STRIP_BYTES + token * ROW_BYTES + (chunk % 8 ^ token % 8) * 16;
    }
};

/* By ldmatrix and mma.sync, on every card. The tile is as long as the smallest shared memory allows. */
template <hx_dtype DTYPE, uint32_t DIM> struct warp_products {
    static constexpr uint32_t TOKENS = 64;
    static constexpr bool COMPILES = true, ARE_ASYNCHRONOUS = false;
    using tile = operand_tile<TOKENS, DIM>;

    static __device__ __forceinline__ void publish()
    {
    }

    static __device__ __forceinline__ void score(uint4 (&queries)[DIM / 16], const tile &keys,
                                                 float2 (&scores)[TOKENS / 4])
    {
        uint32_t lane = threadIdx.x % WARP, start = shared_address(&keys);
#pragma unroll
        for (float2 &pair : scores)
            pair = {0, 0};
#pragma unroll
        for (uint32_t step = 0; step < DIM / 16; step++) {
#pragma unroll
            for (uint32_t i = 0; i < TOKENS / 4; i += 4) {
                uint4 b = load_matrices<false>(start +
                                               tile::place(4 * i + lane / 16 * 8 + lane % 8, 2 * step + lane / 8 % 2));
                multiply_tiles<DTYPE>(queries[step], {b.x, b.y}, scores[i], scores[i + 1]);
                multiply_tiles<DTYPE>(queries[step], {b.z, b.w}, scores[i + 2], scores[i + 3]);
            }
        }
    }

    static __device__ __forceinline__ void accumulate(uint4 (&weights)[TOKENS / 16], const tile &values,
                                                      float2 (&outputs)[DIM / 4])
    {
        uint32_t lane = threadIdx.x % WARP, start = shared_address(&values);
#pragma unroll
        for (uint32_t step = 0; step < TOKENS / 16; step++) {
#pragma unroll
            for (uint32_t i = 0; i < DIM / 4; i += 4) {
                uint4 b = load_matrices<true>(start + tile::place(16 * step + lane % 16, i / 2 + lane / 16));
                multiply_tiles<DTYPE>(weights[step], {b.x, b.y}, outputs[i], outputs[i + 1]);
                multiply_tiles<DTYPE>(weights[step], {b.z, b.w}, outputs[i + 2], outputs[i + 3]);
            }
        }
    }

    template <uint32_t NEWEST, uint32_t COUNT> static __device__ __forceinline__ void await(float2 (&)[COUNT])
    {
    }
};

/* By wgmma, on sm_90a. Tensor cores then read shared memory once for four warps, and work while those do other things.
 */
template <hx_dtype DTYPE, uint32_t DIM, uint32_t TILE_TOKENS> struct warpgroup_products {
    static constexpr uint32_t TOKENS = TILE_TOKENS;
    static constexpr bool COMPILES = HX_HAS_WGMMA, ARE_ASYNCHRONOUS = true;
    using tile = operand_tile<TOKENS, DIM>;

    static __device__ __forceinline__ void publish()
    {
        publish_shared();
    }

    /* A step's 16 dimensions lie in one strip, so the leading offset is not used. */
    static __device__ __forceinline__ void score(uint4 (&queries)[DIM / 16], const tile &keys,
                                                 float2 (&scores)[TOKENS / 4])
    {
        pin_registers(queries);
        pin_registers(scores);
        begin_products();
#pragma unroll
        for (uint32_t step = 0; step < DIM / 16; step++)
            start_product<DTYPE, false>(queries[step], describe(keys, tile::place(0, 2 * step), 16), scores, step > 0);
        commit_products();
    }

    static __device__ __forceinline__ void accumulate(uint4 (&weights)[TOKENS / 16], const tile &values,
                                                      float2 (&outputs)[DIM / 4])
    {
        pin_registers(weights);
        pin_registers(outputs);
        begin_products();
#pragma unroll
        for (uint32_t step = 0; step < TOKENS / 16; step++)
            start_product<DTYPE, true>(weights[step], describe(values, tile::place(16 * step, 0), tile::STRIP_BYTES),
                                       outputs, true);
        commit_products();
    }

    template <uint32_t NEWEST, uint32_t COUNT> static __device__ __forceinline__ void await(float2 (&sums)[COUNT])
    {
        await_products<NEWEST>();
        pin_registers(sums);
    }

  private:
    /* PTX's matrix descriptor, in units of 16 bytes: the start, the leading offset from one strip to the next, the
     * stride offset from eight tokens to the next eight, and the swizzle. */
    static __device__ __forceinline__ uint64_t describe(const tile &of, uint32_t offset, uint32_t leading_bytes)
    {
        constexpr uint64_t STRIDE = 8 * tile::ROW_BYTES / 16, SWIZZLE_128 = 1;
        uint32_t low = (shared_address(&of) & 0x3ffff) / 16 + offset / 16 + (leading_bytes / 16 << 16);
        return low | STRIDE << 32 | SWIZZLE_128 << 62;
    }
};

} // namespace hx
#endif
