/* One KV head of one block, in shared memory: 16 rows of keys and then 16 of values, each padded with zeros to `DIM`
 * values, so that one kernel serves every head size up to that. */
#ifndef HX_GPU_CUDA_KERNELS_KV_SLAB_H
#define HX_GPU_CUDA_KERNELS_KV_SLAB_H

#include "gpu/cuda/kernels/hardware.h"

namespace hx
{

constexpr uint32_t SLAB_TOKENS = HX_KERNEL_BLOCK_TOKENS;

template <uint32_t DIM> class kv_slab
{
  public:
    /* A chunk is eight values. */
    __device__ __forceinline__ uint4 key(uint32_t token, uint32_t chunk) const
    {
        return chunks[place(token, chunk)];
    }

    __device__ __forceinline__ uint4 value(uint32_t token, uint32_t chunk) const
    {
        return chunks[place(SLAB_TOKENS + token, chunk)];
    }

    /* `THREADS` neighbouring threads start to fill the slab. Slots past `tokens` may hold NaN, which even a weight of
     * zero would spread, so they are not read. */
    template <uint32_t THREADS> __device__ __forceinline__ void fetch(const void *from, uint32_t dim, uint32_t tokens)
    {
        uint32_t row_bytes = dim * sizeof(uint16_t);
        if ((reinterpret_cast<uintptr_t>(from) | row_bytes) % sizeof(uint4) == 0)
            fetch_pieces<THREADS, sizeof(uint4)>(static_cast<const char *>(from), row_bytes, tokens);
        else
            fetch_pieces<THREADS, sizeof(uint32_t)>(static_cast<const char *>(from), row_bytes, tokens);
    }

  private:
    static constexpr uint32_t ROWS = 2 * SLAB_TOKENS, ROW_CHUNKS = DIM / 8;
    uint4 chunks[ROWS * ROW_CHUNKS];

    /* Eight lanes read at once: four chunks of two neighbouring keys, or two chunks of every other value. Permuting a
     * row's chunks like this puts either set in eight different groups of banks. */
    static __device__ __forceinline__ uint32_t place(uint32_t row, uint32_t chunk)
    {
        return row * ROW_CHUNKS + (chunk ^ (row & 6) ^ (row & 1) * 4);
    }

    template <uint32_t THREADS, uint32_t BYTES>
    __device__ __forceinline__ void fetch_pieces(const char *from, uint32_t row_bytes, uint32_t tokens)
    {
        constexpr uint32_t ROW_PIECES = DIM * sizeof(uint16_t) / BYTES;
#pragma unroll 4 /* unrolled in full, its addresses are all kept in registers, and the widest heads spill */
        for (uint32_t first = 0; first < ROWS * ROW_PIECES; first += THREADS) {
            uint32_t piece = first + threadIdx.x % THREADS, row = piece / ROW_PIECES, byte = piece % ROW_PIECES * BYTES;
            bool wanted = row % SLAB_TOKENS < tokens && byte < row_bytes;
            char *to = reinterpret_cast<char *>(&chunks[place(row, byte / sizeof(uint4))]) + byte % sizeof(uint4);
            copy_async<BYTES>(to, from + (wanted ? row * row_bytes + byte : 0), wanted);
        }
    }
};

} // namespace hx
#endif
