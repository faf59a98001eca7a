/* Attention for many queries, at the speed of tensor cores. A thread block keeps 128 queries in registers, rounded to
 * 16 bits, and streams a piece's K and V past them through shared memory.
 *
 * The loop is skewed by a tile: a step starts the scores of one tile and the outputs of the one before, and computes
 * the first's softmax while tensor cores are still busy with the second. Where products are asynchronous, the
 * block's two warpgroups also take turns: one starts its products while the other is in its softmax. */
#include "gpu/cuda/kernels/attention_pieces.h"
#include "gpu/cuda/kernels/prefill_tiles.h"
#include "gpu/cuda/kernels/reduce.h"

namespace hx
{
namespace
{

constexpr uint32_t WARP_QUERIES = 16, QUERIES = PREFILL_THREADS / WARP * WARP_QUERIES, QUERY_LANES = 4;

/* Weights are multiplied by 2^LIFT. That keeps small ones clear of fp16's underflow. */
constexpr float LIFT = 14, LIFT_FACTOR = 16384;

/* For values that cannot overflow. */
template <hx_dtype DTYPE> __device__ __forceinline__ uint32_t round_pair(float2 pair)
{
    uint32_t bits;
    if constexpr (DTYPE == HX_FP16) {
        __half2_raw rounded = __float22half2_rn(pair);
        memcpy(&bits, &rounded, sizeof bits);
    } else {
        __nv_bfloat162_raw rounded = __float22bfloat162_rn(pair);
        memcpy(&bits, &rounded, sizeof bits);
    }
    return bits;
}

/* The running attention of a lane's two queries, which are eight apart. Of every eight tokens or dimensions the lane
 * has two, so element i of `scores` or `outputs` is of query i % 2, at own_column(i). */
template <hx_dtype DTYPE, uint32_t TOKENS, uint32_t DIM> class lane_attention
{
  public:
    uint4 queries[DIM / 16], weights[TOKENS / 16];
    float2 scores[TOKENS / 4] = {}, outputs[DIM / 4] = {};

    __device__ __forceinline__ void begin(const attention_plan &plan, const attention_piece &piece)
    {
        scale = hx_attention_scale(&plan.args) * LOG2_E;
        const float *from[2];
        uint32_t dims[2];
#pragma unroll
        for (uint32_t own = 0; own < 2; own++) {
            visible[own] = piece.visible(plan, own_query(piece, own));
            from[own] = piece.query_at(plan, own_query(piece, own));
            dims[own] = visible[own] ? plan.args.kv.head_dim : 0;
        }
        auto pair_at = [&](uint32_t i) {
            float2 pair = {0, 0};
            if (own_column(i) < dims[i % 2])
                pair = *reinterpret_cast<const float2 *>(from[i % 2] + own_column(i));
            return narrow_pair(OPERAND<DTYPE>, pair.x, pair.y);
        };
#pragma unroll
        for (uint32_t i = 0; i < DIM / 4; i += 4)
            queries[i / 4] = {pair_at(i), pair_at(i + 1), pair_at(i + 2), pair_at(i + 3)};
    }

    /* Carries on from what `end` wrote. */
    __device__ __forceinline__ void resume(const attention_plan &plan, const attention_piece &piece)
    {
        uint32_t dim = hx_kv_value_dim(&plan.args.kv);
#pragma unroll
        for (uint32_t own = 0; own < 2; own++) {
            const float *result = piece.result_at(plan, own_query(piece, own));
            if (!result)
                continue;
            float sum = result[dim + HX_PARTIAL_L] * LIFT_FACTOR;
            largest[own] = result[dim + HX_PARTIAL_M] * LOG2_E;
            total[own] = own_column(0) == 0 ? sum : 0;
#pragma unroll
            for (uint32_t i = own; i < DIM / 4; i += 2)
                if (own_column(i) < dim)
                    outputs[i] = {result[own_column(i)] * sum, result[own_column(i) + 1] * sum};
        }
    }

    template <typename Tiles>
    __device__ __forceinline__ void apply_scales(const Tiles &tiles, uint32_t step, uint32_t plane)
    {
        if constexpr (DTYPE == HX_FP8) {
#pragma unroll
            for (uint32_t i = 0; i < TOKENS / 4; i++) {
                float2 factors = tiles.scales(step, plane, own_column(i));
                scores[i] = {scores[i].x * factors.x, scores[i].y * factors.y};
            }
        }
    }

    __device__ __forceinline__ void mask(uint32_t first_token)
    {
#pragma unroll
        for (uint32_t i = 0; i < TOKENS / 4; i++) {
            int seen = static_cast<int>(visible[i % 2] - first_token - own_column(0)),
                column = static_cast<int>(i / 2 * 8);
            scores[i] = {column < seen ? scores[i].x : -INFINITY, column + 1 < seen ? scores[i].y : -INFINITY};
        }
    }

    /* One step of the online softmax, which turns scores into weights in place. */
    __device__ __forceinline__ void weigh()
    {
#pragma unroll
        for (uint32_t own = 0; own < 2; own++) {
            float2 peaks = scores[own], sums = {0, 0};
#pragma unroll
            for (uint32_t i = own + 2; i < TOKENS / 4; i += 2)
                peaks = {fmaxf(peaks.x, scores[i].x), fmaxf(peaks.y, scores[i].y)};
            float peak = fmaxf(largest[own], scale * reduce_lanes<QUERY_LANES>(fmaxf(peaks.x, peaks.y), largest_of()));
            float offset = peak == -INFINITY ? 0 : LIFT - peak;
            shrink[own] = peak > largest[own] ? power_of_two(largest[own] - peak) : 1;
            largest[own] = peak;
#pragma unroll
            for (uint32_t i = own; i < TOKENS / 4; i += 2) {
                scores[i] = {power_of_two(fmaf(scores[i].x, scale, offset)),
                             power_of_two(fmaf(scores[i].y, scale, offset))};
                sums = {sums.x + scores[i].x, sums.y + scores[i].y};
            }
            total[own] = total[own] * shrink[own] + (sums.x + sums.y);
        }
    }

    /* The rest of that step, once no product is using `outputs` and `weights`. */
    __device__ __forceinline__ void pass_weights_on()
    {
        if (shrink[0] != 1 || shrink[1] != 1) {
#pragma unroll
            for (uint32_t i = 0; i < DIM / 4; i++)
                outputs[i] = {outputs[i].x * shrink[i % 2], outputs[i].y * shrink[i % 2]};
        }
        auto pair_at = [&](uint32_t i) { return round_pair<OPERAND<DTYPE>>(scores[i]); };
#pragma unroll
        for (uint32_t i = 0; i < TOKENS / 4; i += 4)
            weights[i / 4] = {pair_at(i), pair_at(i + 1), pair_at(i + 2), pair_at(i + 3)};
    }

    /* Writes o, m and l. */
    __device__ __forceinline__ void end(const attention_plan &plan, const attention_piece &piece) const
    {
        uint32_t dim = hx_kv_value_dim(&plan.args.kv);
#pragma unroll
        for (uint32_t own = 0; own < 2; own++) {
            float sum = reduce_lanes<QUERY_LANES>(total[own], sum_of()), factor = sum == 0 ? 0 : 1 / sum;
            auto *result = reinterpret_cast<float2 *>(piece.result_at(plan, own_query(piece, own)));
#pragma unroll
            for (uint32_t i = own; i < DIM / 4; i += 2)
                if (result && own_column(i) < dim)
                    result[own_column(i) / 2] = {outputs[i].x * factor, outputs[i].y * factor};
            if (result && own_column(0) == 0)
                result[dim / 2] = {largest[own] / LOG2_E, sum / LIFT_FACTOR};
        }
    }

  private:
    float scale = 0; /* from a product to a score, which is in powers of two until `end` */
    float largest[2] = {-INFINITY, -INFINITY};
    float total[2] = {}; /* of this lane's tokens alone */
    float shrink[2] = {};
    uint32_t visible[2] = {};

    static __device__ __forceinline__ uint32_t own_query(const attention_piece &piece, uint32_t own)
    {
        return piece.first_query + threadIdx.x / WARP * WARP_QUERIES + own * 8 + threadIdx.x % WARP / QUERY_LANES;
    }

    static __device__ __forceinline__ uint32_t own_column(uint32_t i)
    {
        return i / 2 * 8 + threadIdx.x % QUERY_LANES * 2;
    }
};

template <hx_dtype DTYPE, uint32_t DIM, typename Products>
__device__ __forceinline__ void attend(const attention_plan &plan, const attention_piece &piece)
{
    constexpr uint32_t TOKENS = Products::TOKENS;
    bool resumes = plan.args.resumes && piece.part == 0;
    lane_attention<DTYPE, TOKENS, DIM> state;
    if (piece.first_token >= piece.end_token) {
        if (!resumes)
            state.end(plan, piece);
        return;
    }
    prefill_tiles<DTYPE, TOKENS, DIM, Products::ARE_ASYNCHRONOUS> tiles(plan.args, piece);
    state.begin(plan, piece);
    if (resumes)
        state.resume(plan, piece);
    uint32_t steps = tiles_of(piece.end_token - piece.first_token, TOKENS),
             seen_by_all = piece.visible(plan, piece.first_query);
    /* The products under way use the last step's tiles, and the registers that take its weights. */
    auto end_step = [&] {
        tiles.await();
        Products::publish();
        Products::template await<0>(state.outputs);
        state.pass_weights_on();
        meet_from_anywhere<PREFILL_THREADS>();
    };
    /* This is the barrier at which the other warpgroup ends its step. */
    auto pass_turn = [] {
        if constexpr (Products::ARE_ASYNCHRONOUS)
            meet_from_anywhere<PREFILL_THREADS>();
    };
    auto softmax = [&](uint32_t step) {
        uint32_t first_token = piece.first_token + step * TOKENS;
        state.apply_scales(tiles, step, 0);
        if (first_token + TOKENS > seen_by_all)
            state.mask(first_token);
        state.weigh();
        state.apply_scales(tiles, step, 1);
    };

    tiles.start();
    tiles.await();
    Products::publish();
    __syncthreads();
    if (tiles.lags())
        pass_turn();
    tiles.advance(0);
    Products::score(state.queries, tiles.keys(0), state.scores);
    pass_turn();
    Products::template await<0>(state.scores);
    softmax(0);
    end_step();
    if (steps > 1) {
#pragma unroll 1
        for (uint32_t step = 1;;) {
            tiles.advance(step);
            Products::score(state.queries, tiles.keys(step), state.scores);
            Products::accumulate(state.weights, tiles.values(step), state.outputs);
            pass_turn();
            Products::template await<1>(state.scores);
            softmax(step);
            /* Without a branch here, ptxas moves the next wait to before the softmax. */
            if (++step == steps)
                break;
            end_step();
        }
        end_step();
    }
    Products::accumulate(state.weights, tiles.values(steps), state.outputs);
    if (!tiles.lags())
        pass_turn();
    Products::template await<0>(state.outputs);
    state.end(plan, piece);
}

/* Where the products do not compile, the kernel is empty, and its launch bounds tell the host so. */
template <hx_dtype DTYPE, uint32_t DIM, typename Products>
__global__ void __launch_bounds__(Products::COMPILES ? PREFILL_THREADS : WARP, 1) prefill_kernel(attention_plan plan)
{
    if constexpr (Products::COMPILES) {
        follow_previous_kernel();
        attention_piece piece = {};
        if (!prefill_piece(plan, piece))
            return;
        piece.note_parts(plan);
        attend<DTYPE, DIM, Products>(plan, piece);
    }
}

template <hx_dtype DTYPE, uint32_t DIM, typename Products> constexpr attention_variant variant_for()
{
    return {prefill_kernel<DTYPE, DIM, Products>,
            QUERIES,
            Products::TOKENS,
            PREFILL_THREADS,
            prefill_tiles<DTYPE, Products::TOKENS, DIM, Products::ARE_ASYNCHRONOUS>::SHARED_BYTES,
            1};
}

struct prefill_entry {
    hx_dtype dtype;
    uint32_t dim;
    attention_variant by_warps, by_warpgroups;
};

template <hx_dtype DTYPE, uint32_t DIM> constexpr prefill_entry entry_for()
{
    constexpr uint32_t TOKENS = DTYPE == HX_FP8 && DIM > 64 ? 64 : 128; /* as many as the registers hold */
    return {DTYPE, DIM, variant_for<DTYPE, DIM, warp_products<OPERAND<DTYPE>, DIM>>(),
            variant_for<DTYPE, DIM, warpgroup_products<OPERAND<DTYPE>, DIM, TOKENS>>()};
}

/* Narrowest first. */
const prefill_entry entries[] = {entry_for<HX_FP16, 64>(),  entry_for<HX_FP16, 128>(), entry_for<HX_BF16, 64>(),
                                 entry_for<HX_BF16, 128>(), entry_for<HX_FP8, 64>(),   entry_for<HX_FP8, 128>()};

} // namespace

const char *open_prefill_variants(hx_cuda_launcher *launcher)
{
    cudaFuncAttributes built;
    if (const char *why =
            failure(cudaFuncGetAttributes(&built, reinterpret_cast<const void *>(entries->by_warpgroups.kernel))))
        return why;
    launcher->uses_wgmma = launcher->uses_wgmma && built.maxThreadsPerBlock >= static_cast<int>(PREFILL_THREADS);
    for (const prefill_entry &each : entries)
        if (const char *why = allow_shared_memory(launcher->uses_wgmma ? each.by_warpgroups : each.by_warps))
            return why;
    return nullptr;
}

attention_variant prefill_variant(const hx_cuda_launcher &launcher, const hx_attention &args)
{
    const hx_kv_view &kv = args.kv;
    bool in_pairs =
        (reinterpret_cast<uintptr_t>(args.qkv) | reinterpret_cast<uintptr_t>(args.out)) % sizeof(float2) == 0 &&
        hx_kv_value_dim(&kv) % 2 == 0;
    for (const prefill_entry &each : entries)
        if (each.dtype == kv.dtype && each.dim >= kv.head_dim && hx_kv_row_bytes(&kv) % sizeof(uint4) == 0 && in_pairs)
            return launcher.uses_wgmma ? each.by_warpgroups : each.by_warps;
    return {};
}

} // namespace hx
