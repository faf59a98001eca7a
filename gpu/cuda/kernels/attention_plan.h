/* How a batch's attention is cut into pieces for thread blocks. The host fixes the grid from the batch's shape alone,
 * so that a graph can replay it. Each block then finds its own pieces from the sequences' lengths.
 *
 * The queries of a KV head are its whole group in each row, row after row. A piece is a tile of those, over a stretch
 * of their sequence's tokens. The stretches are the sequence's *parts*. Part 0 leaves its results in the output, and
 * carries on from there after an earlier window. Later parts leave theirs in slots of scratch memory, to be joined. */
#ifndef HX_GPU_CUDA_KERNELS_ATTENTION_PLAN_H
#define HX_GPU_CUDA_KERNELS_ATTENTION_PLAN_H

#include "gpu/cuda/kernels/overlap.h"

namespace hx
{

constexpr float LOG2_E = 1.44269504F;

/* Where one of prefill's pieces lies. */
struct prefill_place {
    uint32_t sequence;
    uint32_t number; /* among the sequence's pieces */
    uint32_t parts;  /* of the sequence, or 0 if there is no such piece */
    uint32_t slots_before;
};

struct attention_plan {
    hx_attention args;
    hx_range *later_parts; /* [row]: the slots of its parts after the first */
    float *slots;          /* [slot][query head] results */
    prefill_place *places; /* of prefill's pieces, if the batch has several sequences */
    uint32_t first_slot;
    uint32_t tile_queries, tile_tokens;
    bool decodes;    /* whether the grid takes the sequences of one row, or the others */
    uint32_t pieces; /* in prefill: how many there should be for each KV head */
};

struct attention_variant {
    void (*kernel)(attention_plan);
    uint32_t tile_queries, tile_tokens, threads, shared_bytes, blocks_per_multiprocessor;
};

/* For any KV that kernel.h allows, given the most queries that a sequence has. Otherwise there is no kernel. */
attention_variant decode_variant(const hx_kv_view &kv, uint32_t queries);
const char *open_decode_variants();
/* For heads of at most 128 values that are stored in whole 16 bytes. Otherwise there is no kernel. */
attention_variant prefill_variant(const hx_cuda_launcher &launcher, const hx_attention &args);
/* Clears `uses_wgmma` if the current device's code has none. */
const char *open_prefill_variants(hx_cuda_launcher *launcher);

/* Joins the later parts into the output. Unless `every_row`, only sequences of one row can have any. */
const char *join_parts(const hx_cuda_launcher &launcher, const attention_plan &plan, uint32_t rows, bool every_row,
                       uint32_t most_parts);

/* More than 48 KiB of shared memory has to be asked for. */
inline const char *allow_shared_memory(const attention_variant &variant)
{
    return failure(cudaFuncSetAttribute(reinterpret_cast<const void *>(variant.kernel),
                                        cudaFuncAttributeMaxDynamicSharedMemorySize,
                                        static_cast<int>(variant.shared_bytes)));
}

__device__ __forceinline__ uint32_t tiles_of(uint32_t count, uint32_t tile)
{
    return (count + tile - 1) / tile;
}

struct attention_piece {
    const hx_kv_sequence *sequence;
    uint32_t kv_head, first_query;
    uint32_t first_token, end_token; /* in the window; the tile's last query sees them all */
    uint32_t part;
    hx_range later_parts; /* of the sequence's first row. Those of the others follow. */

    __device__ __forceinline__ bool has(const attention_plan &plan, uint32_t query) const
    {
        return query < sequence->rows * plan.args.kv.group;
    }

    /* How many of the window's tokens the last of `count` queries from `first` sees. Queries past the end see none. */
    __device__ __forceinline__ uint32_t visible(const attention_plan &plan, uint32_t first, uint32_t count = 1) const
    {
        uint32_t row = (first + count - 1) / plan.args.kv.group;
        return has(plan, first) ? hx_attention_visible(&plan.args, sequence, HX_MIN(row, sequence->rows - 1)) : 0;
    }

    __device__ __forceinline__ void take_tiles(const attention_plan &plan, uint32_t first, uint32_t end)
    {
        uint32_t tokens = visible(plan, first_query, plan.tile_queries);
        first_token = first * plan.tile_tokens;
        end_token = HX_MIN(end * plan.tile_tokens, tokens);
    }

    __device__ __forceinline__ const float *query_at(const attention_plan &plan, uint32_t query) const
    {
        const hx_kv_view &kv = plan.args.kv;
        return plan.args.qkv + row_of(kv, query) * hx_kv_qkv_width(&kv) + head_of(kv, query) * kv.head_dim;
    }

    /* NULL past the last query. */
    __device__ __forceinline__ float *result_at(const attention_plan &plan, uint32_t query) const
    {
        const hx_kv_view &kv = plan.args.kv;
        size_t floats = hx_kv_value_dim(&kv) + HX_PARTIAL_EXTRA, head = head_of(kv, query);
        if (!has(plan, query))
            return nullptr;
        if (part == 0)
            return plan.args.out + (head * plan.args.out_rows + row_of(kv, query)) * floats;
        size_t slot = later_parts.first + query / kv.group * later_parts.count + part - 1;
        return plan.slots + (slot * kv.kv_heads * kv.group + head) * floats;
    }

    /* The whole block calls, with a thread for each query at least. */
    __device__ __forceinline__ void note_parts(const attention_plan &plan) const
    {
        const hx_kv_view &kv = plan.args.kv;
        uint32_t query = first_query + threadIdx.x;
        if (part == 0 && threadIdx.x < plan.tile_queries && has(plan, query) && head_of(kv, query) == 0)
            plan.later_parts[row_of(kv, query)] = {later_parts.first + query / kv.group * later_parts.count,
                                                   later_parts.count};
    }

  private:
    __device__ __forceinline__ size_t row_of(const hx_kv_view &kv, uint32_t query) const
    {
        return hx_kv_first_row(&kv, sequence) + query / kv.group;
    }

    __device__ __forceinline__ size_t head_of(const hx_kv_view &kv, uint32_t query) const
    {
        return kv_head * kv.group + query % kv.group;
    }
};

} // namespace hx
#endif
