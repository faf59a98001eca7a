/* One warp's running attention for a few queries, on tensor cores, a slab at a time.
 *
 * Queries come in sets of eight, and lanes 4g to 4g + 3 serve query g of each set. For scores, the top eight rows of
 * the A tile hold a set's queries rounded to the KV's dtype and the bottom eight what that rounding lost, since an
 * error in a score is exponentiated. For outputs, the top and bottom rows hold the weights of the two sets.
 *
 * A product does not care in which order dimensions are dealt to lanes, so they are dealt such that each lane reads
 * whole 16-byte chunks, and nothing is transposed through memory. */
#ifndef HX_GPU_CUDA_KERNELS_WARP_ATTENTION_H
#define HX_GPU_CUDA_KERNELS_WARP_ATTENTION_H

#include "gpu/cuda/kernels/kv_slab.h"
#include "gpu/cuda/kernels/narrow.h"
#include "gpu/cuda/kernels/reduce.h"

namespace hx
{

constexpr uint32_t SET_QUERIES = 8, QUERY_LANES = WARP / SET_QUERIES;

/* Two sets of the widest heads would not fit in registers. */
template <uint32_t DIM> constexpr uint32_t QUERY_SETS = DIM > 128 ? 1 : 2;

template <hx_dtype DTYPE, uint32_t DIM> class warp_attention
{
  public:
    static constexpr uint32_t SETS = QUERY_SETS<DIM>;

    /* This lane's query of a set sees the rank's first `tokens` tokens. With none, `query` is not read. */
    __device__ __forceinline__ void begin(uint32_t set, const float *query, uint32_t dim, uint32_t tokens)
    {
        visible[set] = tokens;
        float scale = LOG2_E / sqrtf(static_cast<float>(dim));
#pragma unroll
        for (uint32_t step = 0; step < DIM / 16; step++) {
            uint32_t first = step / 2 * 32 + quarter() * 8 + step % 2 * 4;
            float x[4], lost[4];
#pragma unroll
            for (uint32_t i = 0; i < 4; i++) {
                x[i] = tokens && first + i < dim ? query[first + i] * scale : 0;
                lost[i] = narrowing_error(DTYPE, x[i]);
            }
            queries[set][step] = {narrow_pair(DTYPE, x[0], x[1]), narrow_pair(DTYPE, lost[0], lost[1]),
                                  narrow_pair(DTYPE, x[2], x[3]), narrow_pair(DTYPE, lost[2], lost[3])};
        }
        largest[set] = -INFINITY;
    }

    __device__ __forceinline__ void add(const kv_slab<DIM> &slab, uint32_t first_token)
    {
        float scores[SETS][4];
        uint2 weights[2] = {};
        score(slab, scores);
#pragma unroll
        for (uint32_t set = 0; set < SETS; set++)
            weights[set] = weigh(set, scores[set], first_token);
        accumulate(slab, {weights[0].x, weights[1].x, weights[0].y, weights[1].y});
    }

    /* Writes o, m and l. The whole warp calls; lanes with no query pass NULL. */
    __device__ __forceinline__ void end(uint32_t set, float *result, uint32_t dim) const
    {
        float sum = reduce_lanes<QUERY_LANES>(total[set], sum_of());
        if (!result)
            return;
        float scale = sum == 0 ? 0 : 1 / (sum * WEIGHT_SCALE);
#pragma unroll
        for (uint32_t tile = 0; tile < DIM / 8; tile++) {
            uint32_t i = tile / 8 * 64 + quarter() * 16 + tile % 8;
            if (i < dim)
                result[i] = outputs[set][tile].x * scale;
            if (i + 8 < dim)
                result[i + 8] = outputs[set][tile].y * scale;
        }
        if (quarter() == 0) {
            result[dim + HX_PARTIAL_M] = largest[set] / LOG2_E;
            result[dim + HX_PARTIAL_L] = sum;
        }
    }

  private:
    static constexpr float LOG2_E = 1.44269504F;
    /* Lifts small weights clear of fp16's underflow: beside one dominant token, a long context is made of them. */
    static constexpr float WEIGHT_SCALE = 32768;

    uint4 queries[SETS][DIM / 16] = {};
    float2 outputs[SETS][DIM / 8] = {};
    float largest[SETS] = {}; /* scores are in powers of two until `end` */
    float total[SETS] = {};   /* of this lane's tokens alone */
    uint32_t visible[SETS] = {};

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

    __device__ __forceinline__ void score(const kv_slab<DIM> &slab, float (&scores)[SETS][4]) const
    {
        float2 rounded[SETS][2] = {}, lost[SETS][2] = {};
#pragma unroll
        for (uint32_t step = 0; step < DIM / 16; step += 2) {
            const uint4 keys[2] = {slab.key(column(), 2 * step + quarter()),
                                   slab.key(column() + 8, 2 * step + quarter())};
#pragma unroll
            for (uint32_t i = 0; i < 2 * SETS; i++) {
                uint32_t set = i / 2, half = i % 2;
                uint4 key = keys[half];
                multiply_tiles<DTYPE>(queries[set][step], {key.x, key.y}, rounded[set][half], lost[set][half]);
                multiply_tiles<DTYPE>(queries[set][step + 1], {key.z, key.w}, rounded[set][half], lost[set][half]);
            }
        }
#pragma unroll
        for (uint32_t i = 0; i < 4 * SETS; i++) {
            float2 a = rounded[i / 4][i / 2 % 2], b = lost[i / 4][i / 2 % 2];
            scores[i / 4][i % 4] = i % 2 ? a.y + b.y : a.x + b.x;
        }
    }

    /* One step of the online softmax. */
    __device__ __forceinline__ uint2 weigh(uint32_t set, float (&scores)[4], uint32_t first_token)
    {
        float peak = -INFINITY, weights[4];
#pragma unroll
        for (uint32_t i = 0; i < 4; i++) {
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
        }
        return {narrow_pair(DTYPE, weights[0], weights[1]), narrow_pair(DTYPE, weights[2], weights[3])};
    }

    /* Value `i` of two chunks, side by side. */
    static __device__ __forceinline__ uint32_t zip(uint4 a, uint4 b, uint32_t i)
    {
        const uint32_t first[] = {a.x, a.y, a.z, a.w}, second[] = {b.x, b.y, b.z, b.w};
        return __byte_perm(first[i / 2], second[i / 2], i % 2 ? 0x7632 : 0x5410);
    }

    /* Column c of output tile 8s + i is dimension 64s + 8c + i. */
    __device__ __forceinline__ void accumulate(const kv_slab<DIM> &slab, uint4 weights)
    {
#pragma unroll
        for (uint32_t first = 0; first < DIM / 8; first += 8) {
            uint4 values[4];
#pragma unroll
            for (uint32_t i = 0; i < 4; i++)
                values[i] = slab.value(own_token(i), first + column());
#pragma unroll
            for (uint32_t i = 0; i < 8; i++) {
                uint2 b = {zip(values[0], values[1], i), zip(values[2], values[3], i)};
                uint32_t tile = first + i;
                if (SETS > 1)
                    multiply_tiles<DTYPE>(weights, b, outputs[0][tile], outputs[SETS - 1][tile]);
                else /* odd tiles take the idle bottom rows, which halves the registers */
                    multiply_tiles<DTYPE>(i % 2 ? uint4{0, weights.x, 0, weights.z} : weights, b, outputs[0][tile & ~1],
                                          outputs[0][tile | 1]);
            }
        }
    }
};

} // namespace hx
#endif
