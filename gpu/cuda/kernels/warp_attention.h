/* One warp's running attention for a few queries, on tensor cores, a slab at a time.
 *
 * Queries come in sets of eight, and lanes 4g to 4g + 3 serve query g of each set. For scores, the top eight rows of
 * the A tile hold a set's queries rounded to the KV's dtype and the bottom eight what that rounding lost, since an
 * error in a score is exponentiated. For outputs, the top and bottom rows hold the weights of the two sets.
 *
 * A product does not care in which order dimensions are dealt to lanes, so they are dealt such that each lane reads
 * whole 16-byte chunks, and nothing is transposed through memory.
 *
 * A wide latent would not fit in one warp's registers. Four warps then take the same queries and a quarter of the
 * dimensions each, and add up their scores through shared memory. */
#ifndef HX_GPU_CUDA_KERNELS_WARP_ATTENTION_H
#define HX_GPU_CUDA_KERNELS_WARP_ATTENTION_H

#include "gpu/cuda/kernels/attention_plan.h"
#include "gpu/cuda/kernels/kv_slab.h"
#include "gpu/cuda/kernels/narrow.h"
#include "gpu/cuda/kernels/reduce.h"

namespace hx
{

constexpr uint32_t SET_QUERIES = 8, QUERY_LANES = WARP / SET_QUERIES;

/* The warps that share out a head's dimensions. */
template <uint32_t DIM> constexpr uint32_t DIM_WARPS = IS_WIDE<DIM> ? 4 : 1;

/* Two sets of the widest heads would not fit in registers. */
template <uint32_t DIM> constexpr uint32_t QUERY_SETS = DIM / DIM_WARPS<DIM> > 160 ? 1 : 2;

/* Each lane's terms of its four scores in each set. */
template <uint32_t DIM> using score_terms = float[DIM_WARPS<DIM>][QUERY_SETS<DIM> * 4][WARP];

template <hx_dtype DTYPE, uint32_t DIM> class warp_attention
{
  public:
    static constexpr uint32_t SETS = QUERY_SETS<DIM>;

    /* This lane's query of a set sees the rank's first `tokens` tokens. With none, `query` is not read. */
    __device__ __forceinline__ void begin(uint32_t set, const float *query, uint32_t dim, float scale, uint32_t tokens)
    {
        visible[set] = tokens;
        scale *= LOG2_E;
        static_assert(STEPS % 2 == 0, "a lane's values of two steps are neighbours");
        uint32_t own = dim_warp() * STEPS * 16 + quarter() * 8;
        int left = tokens ? static_cast<int>(dim - own) : 0;
        query += own;
#pragma unroll
        for (uint32_t step = 0; step < STEPS; step++) {
            uint32_t first = step / 2 * 32 + step % 2 * 4;
            float x[4], lost[4];
#pragma unroll
            for (uint32_t i = 0; i < 4; i++) {
                x[i] = static_cast<int>(first + i) < left ? query[first + i] * scale : 0;
                lost[i] = narrowing_error(OPERAND<DTYPE>, x[i]);
            }
            queries[set][step] = {
                narrow_pair(OPERAND<DTYPE>, x[0], x[1]), narrow_pair(OPERAND<DTYPE>, lost[0], lost[1]),
                narrow_pair(OPERAND<DTYPE>, x[2], x[3]), narrow_pair(OPERAND<DTYPE>, lost[2], lost[3])};
        }
        largest[set] = -INFINITY;
    }

    /* After `begin`, carries on from what `end` wrote; the arguments are the same. A barrier must come before `end`. */
    __device__ __forceinline__ void resume(uint32_t set, const float *result, uint32_t dim)
    {
        bool reads = result && quarter() == 0; /* the lane that will overwrite m and l */
        largest[set] = reduce_lanes<QUERY_LANES>(reads ? result[dim + HX_PARTIAL_M] * LOG2_E : -INFINITY, largest_of());
        total[set] = reads ? result[dim + HX_PARTIAL_L] : 0;
        float scale = reduce_lanes<QUERY_LANES>(total[set], sum_of()) * WEIGHT_SCALE;
        if (!result)
            return;
        const float *own = result + first_value();
        int left = static_cast<int>(dim - first_value());
#pragma unroll
        for (uint32_t tile = 0; tile < VALUE_TILES; tile++) {
            int i = value_offset(tile);
            outputs[set][tile] = {i < left ? own[i] * scale : 0, i + 8 < left ? own[i + 8] * scale : 0};
        }
    }

    /* `terms` is used only for a wide latent, and must not be again before a barrier. */
    __device__ __forceinline__ void add(const kv_slab<DTYPE, DIM> &slab, uint32_t first_token, score_terms<DIM> *terms)
    {
        float scores[SETS][4];
        uint2 weights[2] = {};
        score(slab, scores);
        if constexpr (IS_WIDE<DIM>)
            sum_across_warps(scores, *terms);
#pragma unroll
        for (uint32_t set = 0; set < SETS; set++)
            weights[set] = weigh(slab, set, scores[set], first_token);
        accumulate(slab, {weights[0].x, weights[1].x, weights[0].y, weights[1].y});
    }

    /* Writes o, m and l. The whole warp calls; lanes with no query pass
     * NULL. */
    __device__ __forceinline__ void end(uint32_t set, float *result, uint32_t dim) const
    {
        float sum = reduce_lanes<QUERY_LANES>(total[set], sum_of());
        if (!result)
            return;
        float scale = sum == 0 ? 0 : 1 / (sum * WEIGHT_SCALE), *own = result + first_value();
        int left = static_cast<int>(dim - first_value());
#pragma unroll
        for (uint32_t tile = 0; tile < VALUE_TILES; tile++) {
            int i = value_offset(tile);
            if (i < left)
                own[i] = outputs[set][tile].x * scale;
            if (i + 8 < left)
                own[i + 8] = outputs[set][tile].y * scale;
        }
        if (quarter() == 0 && dim_warp() == 0) {
            result[dim + HX_PARTIAL_M] = largest[set] / LOG2_E;
            result[dim + HX_PARTIAL_L] = sum;
        }
    }

  private:
    static constexpr uint32_t STEPS = DIM / 16 / DIM_WARPS<DIM>;
    static constexpr uint32_t VALUE_TILES = (IS_WIDE<DIM> ? HX_KERNEL_MAX_LATENT_DIM : DIM) / 8 / DIM_WARPS<DIM>;
    /* Lifts small weights clear of fp16's underflow: beside one dominant token, a long context is made of them. */
    static constexpr float WEIGHT_SCALE = 32768;

    uint4 queries[SETS][STEPS] = {};
    float2 outputs[SETS][VALUE_TILES] = {};
    float largest[SETS] = {}; /* scores are in powers of two until `end` */
    float total[SETS] = {};   /* of this lane's tokens alone */
    uint32_t visible[SETS] = {};

    static __device__ __forceinline__ uint32_t dim_warp()
    {
        return threadIdx.x / WARP % DIM_WARPS<DIM>;
    }

    static __device__ __forceinline__ uint32_t quarter()
    {
        return threadIdx.x % QUERY_LANES;
    }

    static __device__ __forceinline__ uint32_t column()
    {
        return threadIdx.x % WARP / QUERY_LANES;
    }

    /* The slab's four tokens whose scores and values this lane holds. */
    static __device__ __forceinline__ uint32_t own_token(uint32_t i)
    {
        return i / 2 * 8 + quarter() * 2 + i % 2;
    }

    /* The dimension of an output tile's `x` is the sum of these two, and that of `y` is 8 more. Apart, they take one
     * register for all the tiles. */
    static __device__ __forceinline__ uint32_t first_value()
    {
        return dim_warp() * VALUE_TILES * 8 + quarter() * 16;
    }

    static __device__ __forceinline__ int value_offset(uint32_t tile)
    {
        return static_cast<int>(tile / 8 * 64 + tile % 8);
    }

    __device__ __forceinline__ void score(const kv_slab<DTYPE, DIM> &slab, float (&scores)[SETS][4]) const
    {
        float2 rounded[SETS][2] = {}, lost[SETS][2] = {};
#pragma unroll
        for (uint32_t step = 0; step < STEPS; step += 2) {
            uint32_t chunk = 2 * (dim_warp() * STEPS + step) + quarter();
            const uint4 keys[2] = {slab.planes[0].chunk(column(), chunk), slab.planes[0].chunk(column() + 8, chunk)};
#pragma unroll
            for (uint32_t i = 0; i < 2 * SETS; i++) {
                uint32_t set = i / 2, half = i % 2;
                uint4 key = keys[half];
                multiply_tiles<OPERAND<DTYPE>>(queries[set][step], {key.x, key.y}, rounded[set][half], lost[set][half]);
                multiply_tiles<OPERAND<DTYPE>>(queries[set][step + 1], {key.z, key.w}, rounded[set][half],
                                               lost[set][half]);
            }
        }
#pragma unroll
        for (uint32_t i = 0; i < 4 * SETS; i++) {
            float2 a = rounded[i / 4][i / 2 % 2], b = lost[i / 4][i / 2 % 2];
            scores[i / 4][i % 4] = i % 2 ? a.y + b.y : a.x + b.x;
        }
    }

    static __device__ __forceinline__ void sum_across_warps(float (&scores)[SETS][4], score_terms<DIM> &terms)
    {
#pragma unroll
        for (uint32_t i = 0; i < 4 * SETS; i++)
            terms[dim_warp()][i][threadIdx.x % WARP] = scores[i / 4][i % 4];
        __syncthreads();
#pragma unroll
        for (uint32_t i = 0; i < 4 * SETS; i++) {
            scores[i / 4][i % 4] = 0;
#pragma unroll
            for (const auto &of_warp : terms)
                scores[i / 4][i % 4] += of_warp[i][threadIdx.x % WARP];
        }
    }

    /* One step of the online softmax. */
    __device__ __forceinline__ uint2 weigh(const kv_slab<DTYPE, DIM> &slab, uint32_t set, float (&scores)[4],
                                           uint32_t first_token)
    {
        float peak = -INFINITY, weights[4];
#pragma unroll
        for (uint32_t i = 0; i < 4; i++) {
            if constexpr (DTYPE == HX_FP8)
                scores[i] *= slab.scales[0][own_token(i)];
            scores[i] = first_token + own_token(i) < visible[set] ? scores[i] : -INFINITY;
            peak = fmaxf(peak, scores[i]);
        }
        peak = reduce_lanes<QUERY_LANES>(peak, largest_of());
        if (peak > largest[set]) {
            float shrink = exp2f(largest[set] - peak);
            largest[set] = peak;
            total[set] *= shrink;
#pragma unroll
            for (float2 &output : outputs[set])
                output = {output.x * shrink, output.y * shrink};
        }
#pragma unroll
        for (uint32_t i = 0; i < 4; i++) {
            float weight = scores[i] == -INFINITY ? 0 : exp2f(scores[i] - largest[set]);
            total[set] += weight;
            weights[i] = weight * WEIGHT_SCALE;
            if constexpr (DTYPE == HX_FP8)
                weights[i] *= slab.scales[1][own_token(i)];
        }
        return {narrow_pair(OPERAND<DTYPE>, weights[0], weights[1]),
                narrow_pair(OPERAND<DTYPE>, weights[2], weights[3])};
    }

    /* Value `i` of two chunks, side by side. */
    static __device__ __forceinline__ uint32_t zip(uint4 a, uint4 b, uint32_t i)
    {
        const uint32_t first[] = {a.x, a.y, a.z, a.w}, second[] = {b.x, b.y, b.z, b.w};
        return __byte_perm(first[i / 2], second[i / 2], i % 2 ? 0x7632 : 0x5410);
    }

    /* Column c of output tile 8s + i is dimension 64s + 8c + i. */
    __device__ __forceinline__ void accumulate(const kv_slab<DTYPE, DIM> &slab, uint4 weights)
    {
#pragma unroll
        for (uint32_t first = 0; first < VALUE_TILES; first += 8) {
            uint4 values[4];
#pragma unroll
            for (uint32_t i = 0; i < 4; i++)
                values[i] = slab.planes[kv_slab<DTYPE, DIM>::PLANES - 1].chunk(own_token(i), dim_warp() * VALUE_TILES +
                                                                                                 first + column());
#pragma unroll
            for (uint32_t i = 0; i < 8; i++) {
                uint2 b = {zip(values[0], values[1], i), zip(values[2], values[3], i)};
                uint32_t tile = first + i;
                if (SETS > 1)
                    multiply_tiles<OPERAND<DTYPE>>(weights, b, outputs[0][tile], outputs[SETS - 1][tile]);
                else /* odd tiles take the idle bottom rows, which halves the registers */
                    multiply_tiles<OPERAND<DTYPE>>(i % 2 ? uint4{0, weights.x, 0, weights.z} : weights, b,
                                                   outputs[0][tile & ~1], outputs[0][tile | 1]);
            }
        }
    }
};

} // namespace hx
#endif
