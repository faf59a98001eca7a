/* Brings a piece's K and V to shared memory for prefill, a step ahead of their use. Step i uses the keys of tile i and
 * the values of tile i - 1. Each block of a tile is copied by its own threads, 16 bytes at a time.
 *
 * If `STAGGERED`, the second half of the threads runs half a step behind the first. It then copies one step further
 * ahead, so that its share is there in time for the first half, and that takes a third stage.
 *
 * Tensor cores are given fp8 as bf16. Each thread widens what it has copied itself, a step earlier still. */
#ifndef HX_GPU_CUDA_KERNELS_PREFILL_TILES_H
#define HX_GPU_CUDA_KERNELS_PREFILL_TILES_H

#include "gpu/cuda/kernels/attention_plan.h"
#include "gpu/cuda/kernels/kv_slab.h"
#include "gpu/cuda/kernels/prefill_products.h"

namespace hx
{

constexpr uint32_t PREFILL_THREADS = 8 * WARP;

template <hx_dtype DTYPE, uint32_t TOKENS, uint32_t DIM, bool STAGGERED> class prefill_tiles
{
    static constexpr bool WIDENS = DTYPE == HX_FP8;
    static constexpr uint32_t STAGES = STAGGERED ? 3 : 2, SCALE_STAGES = 4;
    static constexpr uint32_t SLAB_THREADS = PREFILL_THREADS * SLAB_TOKENS / TOKENS,
                              ROW_COPIES = DIM / (WIDENS ? 16 : 8);
    static constexpr uint32_t PASS_ROWS = SLAB_THREADS / ROW_COPIES, PASSES = SLAB_TOKENS / PASS_ROWS;
    using tile = operand_tile<TOKENS, DIM>;

    struct storage {
        tile tiles[STAGES][2];
        uint4 stored[2][PASSES][WIDENS ? PREFILL_THREADS : 1];
        float scales[SCALE_STAGES][2][WIDENS ? TOKENS : 1];
    };

  public:
    static constexpr uint32_t SHARED_BYTES = sizeof(storage) + tile::ALIGNMENT;

    /* The piece has tokens. Starts the first copies. */
    __device__ __forceinline__ prefill_tiles(const hx_attention &args, const attention_piece &piece)
        : kv(args.kv), blocks(hx_attention_blocks(&args, piece.sequence) + piece.first_token / SLAB_TOKENS),
          offset(kv.layer_offset_bytes + hx_kv_head_bytes(&kv) * piece.kv_head),
          tokens(piece.end_token - piece.first_token)
    {
        char *start = shared_memory<char>();
        shared = reinterpret_cast<storage *>(start + (0 - shared_address(start)) % tile::ALIGNMENT);
        next_block = look_up(0);
        fetch(0);
        if (!WIDENS && lags())
            fetch(1);
    }

    static __device__ __forceinline__ bool lags()
    {
        return STAGGERED && threadIdx.x >= PREFILL_THREADS / 2;
    }

    /* Every thread calls `start`, and then for each step `await`, a barrier and `advance`. */
    __device__ __forceinline__ void start()
    {
        if constexpr (WIDENS) {
#pragma unroll 1
            for (uint32_t step = 0; step <= lags(); step++)
                bring(step);
        }
    }

    __device__ __forceinline__ void await() const
    {
        if constexpr (!WIDENS)
            await_copies<0>();
    }

    __device__ __forceinline__ void advance(uint32_t step)
    {
        bring(step + 1 + lags());
    }

    __device__ __forceinline__ const tile &keys(uint32_t step) const
    {
        return shared->tiles[step % STAGES][0];
    }

    __device__ __forceinline__ const tile &values(uint32_t step) const
    {
        return shared->tiles[step % STAGES][1];
    }

    /* In fp8: of two tokens' keys (plane 0) or values. Both are of the tile whose keys the step has. */
    __device__ __forceinline__ float2 scales(uint32_t step, uint32_t plane, uint32_t token) const
    {
        return *reinterpret_cast<const float2 *>(&shared->scales[step % SCALE_STAGES][plane][token]);
    }

  private:
    const hx_kv_view &kv;
    void *const *blocks;
    size_t offset; /* of the head in a block */
    uint32_t tokens;
    storage *shared;
    const char *block = nullptr, *next_block; /* the block table is read a step early, so that no copy waits for it */

    static __device__ __forceinline__ uint32_t slab_start()
    {
        return threadIdx.x / SLAB_THREADS * SLAB_TOKENS;
    }

    static __device__ __forceinline__ uint32_t own_row(uint32_t pass)
    {
        return pass * PASS_ROWS + threadIdx.x % SLAB_THREADS / ROW_COPIES;
    }

    /* Past the end, any block will do. */
    __device__ __forceinline__ const char *look_up(uint32_t index) const
    {
        return static_cast<const char *>(blocks[HX_MIN(index * TOKENS + slab_start(), tokens - 1) / SLAB_TOKENS]);
    }

    /* Slots past the tokens may hold NaN, which even a weight of zero would spread, so they become zeros. */
    __device__ __forceinline__ void fetch_plane(uint32_t step, uint32_t plane, uint32_t index)
    {
        uint32_t pitch = kv.head_dim * (WIDENS ? 1 : 2), column = threadIdx.x % ROW_COPIES;
        bool in_head = column * 16 < pitch;
        int rows = in_head ? static_cast<int>(tokens - index * TOKENS - slab_start() - own_row(0)) : 0;
        uint32_t first_row = plane * (hx_kv_planes(&kv) - 1) * SLAB_TOKENS + own_row(0);
        const char *from = block + offset + (first_row * pitch + (in_head ? column * 16 : 0));
#pragma unroll
        for (uint32_t pass = 0; pass < PASSES; pass++, from += static_cast<size_t>(PASS_ROWS * pitch)) {
            void *to = shared->tiles[step % STAGES][plane].bytes + tile::place(slab_start() + own_row(pass), column);
            if constexpr (WIDENS)
                to = &shared->stored[plane][pass][threadIdx.x];
            copy_async<16>(to, from, static_cast<int>(pass * PASS_ROWS) < rows);
        }
    }

    __device__ __forceinline__ void fetch_scales(uint32_t step)
    {
        uint32_t plane = threadIdx.x % SLAB_THREADS / SLAB_TOKENS, row = threadIdx.x % SLAB_TOKENS;
        size_t planes = hx_kv_planes(&kv), token = slab_start() + row;
        const auto *from = reinterpret_cast<const float *>(block + offset + planes * SLAB_TOKENS * kv.head_dim);
        if (plane < 2)
            copy_async<sizeof(float)>(&shared->scales[step % SCALE_STAGES][plane][token],
                                      from + plane * (planes - 1) * SLAB_TOKENS + row,
                                      static_cast<size_t>(step) * TOKENS + token < tokens);
    }

    __device__ __forceinline__ void fetch(uint32_t step)
    {
        if (step > 0 && (step - 1) * TOKENS < tokens)
            fetch_plane(step, 1, step - 1);
        block = next_block;
        if (step * TOKENS < tokens) {
            fetch_plane(step, 0, step);
            if constexpr (WIDENS)
                fetch_scales(step);
        }
        commit_copies();
        next_block = look_up(step + 1);
    }

    __device__ __forceinline__ void widen(uint32_t step)
    {
        await_copies<0>();
#pragma unroll
        for (uint32_t i = 0; i < 2 * PASSES; i++) {
            uint4 in = shared->stored[i / PASSES][i % PASSES][threadIdx.x];
            char *to = shared->tiles[step % STAGES][i / PASSES].bytes;
            uint32_t token = slab_start() + own_row(i % PASSES), chunk = threadIdx.x % ROW_COPIES * 2;
            *reinterpret_cast<uint4 *>(to + tile::place(token, chunk)) = fp8_chunk_as_bf16({in.x, in.y});
            *reinterpret_cast<uint4 *>(to + tile::place(token, chunk + 1)) = fp8_chunk_as_bf16({in.z, in.w});
        }
    }

    __device__ __forceinline__ void bring(uint32_t step)
    {
        if constexpr (WIDENS)
            widen(step);
        fetch(step + WIDENS);
    }
};

} // namespace hx
#endif
