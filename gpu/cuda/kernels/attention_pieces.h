/* Finds a thread block's pieces of attention. Every warp works them out for itself, so this needs no barrier. */
#ifndef HX_GPU_CUDA_KERNELS_ATTENTION_PIECES_H
#define HX_GPU_CUDA_KERNELS_ATTENTION_PIECES_H

#include "gpu/cuda/kernels/attention_plan.h"

namespace hx
{

/* The sequences laid end to end, each as long as `size(sequence)`. A lane keeps a stretch of them. */
template <typename Size> class sequence_line
{
  public:
    uint32_t length = 0;

    __device__ __forceinline__ sequence_line(const hx_kv_view &kv, Size size_of) : size(size_of)
    {
        uint32_t lane = threadIdx.x % WARP, each = tiles_of(kv.sequence_count, WARP);
        first = kv.sequences + HX_MIN(lane * each, kv.sequence_count);
        end = kv.sequences + HX_MIN((lane + 1) * each, kv.sequence_count);
#pragma unroll 1
        for (const hx_kv_sequence *own = first; own < end; own++)
            length += size(own);
#pragma unroll
        for (int distance = 1; distance < static_cast<int>(WARP); distance *= 2) {
            uint32_t other = __shfl_xor_sync(ALL_LANES, length, distance);
            start += lane & distance ? other : 0;
            length += other;
        }
    }

    /* How many sequences end at or before a point (x), and where the last of them ends (y). */
    __device__ __forceinline__ uint2 before(uint32_t point) const
    {
        uint2 passed = {0, 0};
#pragma unroll 1
        for (const hx_kv_sequence *own = first; own < end; own++) {
            uint32_t own_size = size(own);
            if (start + passed.y + own_size > point)
                break;
            passed = {passed.x + 1, passed.y + own_size};
        }
#pragma unroll
        for (int distance = 1; distance < static_cast<int>(WARP); distance *= 2) {
            passed.x += __shfl_xor_sync(ALL_LANES, passed.x, distance);
            passed.y += __shfl_xor_sync(ALL_LANES, passed.y, distance);
        }
        return passed;
    }

  private:
    Size size;
    const hx_kv_sequence *first, *end;
    uint32_t start = 0;
};

__device__ __forceinline__ uint32_t token_tiles(const attention_plan &plan, const hx_kv_sequence *sequence)
{
    return tiles_of(hx_attention_visible(&plan.args, sequence, sequence->rows - 1), plan.tile_tokens);
}

/* In decode, the token tiles of all sequences are laid end to end and cut into equal shares, so every block reads as
 * much as any other, whatever the lengths. The grid is (KV heads x tiles of queries, shares). Only a share's first
 * piece can be a later part, so a share needs one slot. */
class decode_pieces
{
  public:
    __device__ __forceinline__ void start(const attention_plan &plan)
    {
        sequence_line line(plan.args.kv, [&](const hx_kv_sequence *sequence) {
            return sequence->rows == 1 ? token_tiles(plan, sequence) + START_TILES : 0;
        });
        share = tiles_of(line.length, gridDim.y);
        uint2 passed = line.before(blockIdx.y * share);
        index = passed.x;
        at = passed.y;
    }

    __device__ __forceinline__ bool next(const attention_plan &plan, attention_piece &piece)
    {
        const hx_kv_view &kv = plan.args.kv;
        uint32_t begin = blockIdx.y * share, end = begin + share;
        while (index < kv.sequence_count && at < end) {
            const hx_kv_sequence *sequence = kv.sequences + index++;
            if (sequence->rows > 1)
                continue;
            uint32_t tiles = token_tiles(plan, sequence), own = at, first = HX_MAX(begin, own) - own;
            at += tiles + START_TILES;
            if (first && first >= tiles)
                continue;
            uint32_t first_share = own / share, last_share = (own + HX_MAX(tiles, 1) - 1) / share;
            piece.sequence = sequence;
            piece.kv_head = blockIdx.x % kv.kv_heads;
            piece.first_query = blockIdx.x / kv.kv_heads * plan.tile_queries;
            piece.part = blockIdx.y - first_share;
            piece.later_parts = {plan.first_slot + first_share, last_share - first_share};
            piece.take_tiles(plan, first, HX_MIN(end - own, tiles));
            return true;
        }
        return false;
    }

  private:
    static constexpr uint32_t START_TILES = 2; /* what it costs to start on a sequence */
    uint32_t share = 0, index = 0, at = 0;
};

__device__ __forceinline__ uint32_t prefill_query_tiles(const attention_plan &plan, const hx_kv_sequence *sequence)
{
    return tiles_of(sequence->rows * plan.args.kv.group, plan.tile_queries);
}

/* As many as are `due`, but none so short that joining it costs more than it saves. */
__device__ __forceinline__ uint32_t prefill_parts(uint32_t tiles, uint32_t due)
{
    constexpr uint32_t LEAST_TILES = 4;
    return HX_MAX(HX_MIN(due, tiles / LEAST_TILES), 1);
}

/* In prefill, a block takes one piece, or none. The tiles of queries of one part run side by side, so that all but one
 * of them find K and V in the L2 cache. Late queries see most, and start first. The grid is one row of pieces x KV
 * heads. */
__device__ __forceinline__ bool prefill_piece(const attention_plan &plan, attention_piece &piece)
{
    const hx_kv_view &kv = plan.args.kv;
    uint32_t number = blockIdx.x / kv.kv_heads;
    prefill_place place = plan.places ? plan.places[number] : prefill_place{0, number, 0, 0};
    piece.sequence = kv.sequences + place.sequence;
    uint32_t across = prefill_query_tiles(plan, piece.sequence), tiles = token_tiles(plan, piece.sequence);
    uint32_t parts = plan.places ? place.parts : prefill_parts(tiles, plan.pieces / across);
    if (place.number >= across * parts)
        return false;
    piece.kv_head = blockIdx.x % kv.kv_heads;
    piece.first_query = (across - 1 - place.number % across) * plan.tile_queries;
    piece.part = place.number / across;
    piece.later_parts = {plan.first_slot + place.slots_before, parts - 1};
    auto start_of = [&](uint32_t part) { return part * (tiles / parts) + HX_MIN(part, tiles % parts); };
    piece.take_tiles(plan, start_of(piece.part), start_of(piece.part + 1));
    return true;
}

} // namespace hx
#endif
