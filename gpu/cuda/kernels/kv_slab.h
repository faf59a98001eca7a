/* One KV head of one block, in shared memory: 16 rows of keys and 16 of values, as stored and padded with zeros to
 * `DIM` values, so that one kernel serves every head size up to that. A narrow latent is fetched twice, as keys and as
 * values; a wide one's keys serve as both. */
#ifndef HX_GPU_CUDA_KERNELS_KV_SLAB_H
#define HX_GPU_CUDA_KERNELS_KV_SLAB_H

#include "gpu/cuda/kernels/narrow.h"

namespace hx
{

constexpr uint32_t SLAB_TOKENS = HX_KERNEL_BLOCK_TOKENS;

template <uint32_t DIM> constexpr bool IS_WIDE = DIM > HX_KERNEL_MAX_HEAD_DIM;

/* What tensor cores are given. bf16 holds any fp8 value exactly, and has the range for a weight times a scale. */
template <hx_dtype DTYPE> constexpr hx_dtype OPERAND = DTYPE == HX_FP8 ? HX_BF16 : DTYPE;

__device__ __forceinline__ uint4 fp8_chunk_as_bf16(uint2 stored)
{
    return {fp8_pair_as_bf16(stored.x, 0), fp8_pair_as_bf16(stored.x, 1), fp8_pair_as_bf16(stored.y, 0),
            fp8_pair_as_bf16(stored.y, 1)};
}

template <hx_dtype DTYPE, uint32_t DIM> class kv_rows
{
  public:
    /* A chunk is eight operands. */
    __device__ __forceinline__ uint4 chunk(uint32_t token, uint32_t index) const
    {
        if constexpr (DTYPE == HX_FP8) {
            return fp8_chunk_as_bf16(*reinterpret_cast<const uint2 *>(bytes + place(token, index * sizeof(uint2))));
        } else {
            return *reinterpret_cast<const uint4 *>(bytes + place(token, index * sizeof(uint4)));
        }
    }

    /* `THREADS` neighbouring threads start to copy the rows. Slots past `tokens` may hold NaN, which
     * even a weight of zero would spread, so they are not read. */
    template <uint32_t THREADS>
    __device__ __forceinline__ void fetch(const char *from, uint32_t row_bytes, uint32_t tokens)
    {
        if ((reinterpret_cast<uintptr_t>(from) | row_bytes) % sizeof(uint4) == 0)
            fetch_pieces<THREADS, sizeof(uint4)>(from, row_bytes, tokens);
        else
            fetch_pieces<THREADS, 1>(from, row_bytes, tokens);
    }

  private:
    static constexpr uint32_t ROW_BYTES = DTYPE == HX_FP8 ? DIM : 2 * DIM,
                              PITCH = ROW_BYTES + (DTYPE == HX_FP8 ? 32 : 0);
    alignas(uint4) char bytes[SLAB_TOKENS * PITCH];

    /* Eight lanes read at once: four chunks of two neighbouring keys, or two chunks of every other value. Permuting a
     * row's chunks like this puts either set in eight different groups of banks. fp8's rows are padded instead. The
     * high bits are kept apart, so that they become constant offsets and take no registers. */
    static __device__ __forceinline__ uint32_t place(uint32_t row, uint32_t byte)
    {
        return row * PITCH +
               (DTYPE == HX_FP8 ? byte : byte / 128 * 128 + (byte % 128 ^ ((row & 6) ^ (row & 1) * 4) * 16));
    }

    template <uint32_t THREADS, uint32_t BYTES>
    __device__ __forceinline__ void fetch_pieces(const char *from, uint32_t row_bytes, uint32_t tokens)
    {
        constexpr uint32_t ROW_PIECES = ROW_BYTES / BYTES, PIECES = SLAB_TOKENS * ROW_PIECES;
        /* Unrolled in full, its addresses are all kept in registers, and wide heads spill. */
#pragma unroll(BYTES > 1 ? 4 : 1)
        for (uint32_t piece = threadIdx.x % THREADS; piece < PIECES; piece += THREADS) {
            uint32_t row = piece / ROW_PIECES, byte = piece % ROW_PIECES * BYTES;
            bool wanted = row < tokens && byte < row_bytes;
            if constexpr (BYTES == 1)
                bytes[place(row, byte)] = wanted ? from[row * row_bytes + byte] : '\0';
            else
                copy_async<BYTES>(bytes + place(row, byte), from + (wanted ? row * row_bytes + byte : 0), wanted);
        }
    }
};

template <hx_dtype DTYPE> struct kv_scales {
};

template <> struct kv_scales<HX_FP8> {
    alignas(uint4) float scales[2][SLAB_TOKENS]; /* of keys and of values */
};

template <hx_dtype DTYPE, uint32_t DIM> struct kv_slab : kv_scales<DTYPE> {
    static constexpr uint32_t PLANES = IS_WIDE<DIM> ? 1 : 2;
    kv_rows<DTYPE, DIM> planes[PLANES];

    /* `head` is the head's start in its block. */
    template <uint32_t THREADS>
    __device__ __forceinline__ void fetch(const hx_kv_view &kv, const char *head, uint32_t tokens)
    {
        uint32_t pitch = hx_kv_row_bytes(&kv), value_row = (hx_kv_planes(&kv) - 1) * SLAB_TOKENS,
                 lane = threadIdx.x % THREADS;
#pragma unroll 1
        for (uint32_t plane = 0; plane < PLANES; plane++)
            planes[plane].template fetch<THREADS>(head + static_cast<size_t>(plane) * value_row * pitch, pitch, tokens);
        if constexpr (DTYPE == HX_FP8) {
            uint32_t plane = lane / SLAB_TOKENS, token = lane % SLAB_TOKENS;
            constexpr uint32_t SCALE_BYTES = sizeof(float);
            uint32_t offset = (value_row + SLAB_TOKENS) * pitch + (plane * value_row + token) * SCALE_BYTES;
            if (plane < 2)
                copy_async<SCALE_BYTES>(&this->scales[plane][token], head + offset, token < tokens);
        }
    }
};

} // namespace hx
#endif
