/* HX_SAMPLE. One block takes a row through every step. Each step is a few passes over the row, which the product that
 * made it has left in L2. Every thread reaches the same result, so the block never diverges between steps. */
#include "gpu/cuda/kernels/launcher.h"
#include "gpu/cuda/kernels/reduce.h"

/* Beside the type, where the reductions look for it. */
static __device__ __forceinline__ hx_tally swap_lanes(hx_tally tally, int distance)
{
    auto swapped = [=](uint32_t word) { return __shfl_xor_sync(hx::ALL_LANES, word, distance); };
    uint64_t high = swapped(tally.units >> 32), low = swapped(tally.units);
    return {high << 32 | low, swapped(tally.tokens)};
}

namespace hx
{
namespace
{

constexpr uint32_t LOADS_IN_FLIGHT = 8;

/* Shared memory adds only 32 bits at a time, so a bucket's units are in two words. */
struct sample_shared {
    hx_tally parts[WARP]; /* reduce_block's too */
    uint32_t low_units[HX_BUCKETS], high_units[HX_BUCKETS], tokens[HX_BUCKETS], some_token[HX_BUCKETS];
};

struct tally_sum {
    __device__ hx_tally operator()(hx_tally a, hx_tally b) const
    {
        return hx_tally_sum(a, b);
    }
};

template <typename T, typename Join> __device__ __forceinline__ T join_block(T value, Join join)
{
    value = reduce_block(value, join);
    __syncthreads();
    return value;
}

/* Calls `use(index, load(index))` for `first`, `first + stride` and so on, with several loads under way. */
template <typename Load, typename Use>
__device__ __forceinline__ void each_value(uint32_t first, uint32_t end, uint32_t stride, Load load, Use use)
{
    for (; first + (LOADS_IN_FLIGHT - 1) * stride < end; first += LOADS_IN_FLIGHT * stride) {
        decltype(load(0)) held[LOADS_IN_FLIGHT];
#pragma unroll
        for (uint32_t i = 0; i < LOADS_IN_FLIGHT; i++)
            held[i] = load(first + i * stride);
#pragma unroll
        for (uint32_t i = 0; i < LOADS_IN_FLIGHT; i++)
            use(first + i * stride, held[i]);
    }
#pragma unroll 1
    for (; first < end; first += stride)
        use(first, load(first));
}

/* A thread has the same tokens in every pass. */
template <typename Use> __device__ __forceinline__ void each_token(const float *values, uint32_t vocab, Use use)
{
    each_value(
        threadIdx.x, vocab, blockDim.x, [=](uint32_t token) { return values[token]; }, use);
}

__device__ __forceinline__ hx_tally tally_of(float weight)
{
    return {hx_weight_units(weight), weight > 0};
}

/* Applies the mask and the penalties. */
__device__ __forceinline__ void adjust(const hx_sample_row &row, uint32_t vocab, float *scores)
{
    struct used_logit {
        float logit;
        uint32_t usage;
    };
    each_value(
        threadIdx.x, vocab, blockDim.x,
        [&](uint32_t token) {
            return used_logit{row.logits[token], row.usage ? row.usage[token] : 0};
        },
        [&](uint32_t token, used_logit own) {
            scores[token] = hx_sample_allows(&row, token) ? hx_sample_penalised(&row, own.usage, own.logit) : -INFINITY;
        });
}

__device__ __forceinline__ hx_best best_of(const float *scores, uint32_t vocab)
{
    hx_best best = {-INFINITY, 0};
    each_token(scores, vocab, [&](uint32_t token, float score) {
        best = score > best.value ? hx_best{score, token} : best;
    });
    return join_block(best, first_largest());
}

/* `weights` may be `scores`, or NULL. */
__device__ __forceinline__ hx_tally weigh(const float *scores, uint32_t vocab, float largest, float inverse_temperature,
                                          float least_score, float *weights)
{
    hx_tally own = {0, 0};
    each_token(scores, vocab, [&](uint32_t token, float score) {
        score = (score - largest) * inverse_temperature;
        float weight = score >= least_score ? fminf(expf(score), 1) : 0;
        own = hx_tally_sum(own, tally_of(weight));
        if (weights)
            weights[token] = weight;
    });
    return join_block(own, tally_sum());
}

/* The first of `count` items with which `before` reaches the goal, or `count`. Adds the earlier ones to `before`. Each
 * round sums 32 parts of what is left, a warp to a part. */
template <typename Item>
__device__ __forceinline__ uint32_t find_goal(uint32_t count, Item item, hx_tally goal, hx_tally &before)
{
    hx_tally *parts = shared_memory<sample_shared>()->parts;
    for (uint32_t first = 0, end = count;;) {
        uint32_t each = (end - first + WARP - 1) / WARP, part;
        for (part = threadIdx.x / WARP; part < WARP; part += blockDim.x / WARP) {
            hx_tally own = {0, 0};
            each_value(first + part * each + threadIdx.x % WARP, HX_MIN(first + (part + 1) * each, end), WARP, item,
                       [&](uint32_t, hx_tally one) { own = hx_tally_sum(own, one); });
            own = reduce_lanes(own, tally_sum());
            if (threadIdx.x % WARP == 0)
                parts[part] = own;
        }
        __syncthreads();
        for (part = 0; part < WARP && !hx_tally_reaches(hx_tally_sum(before, parts[part]), goal); part++)
            before = hx_tally_sum(before, parts[part]);
        __syncthreads();
        if (part == WARP)
            return count;
        first += part * each;
        end = HX_MIN(first + each, end);
        if (each == 1)
            return first;
    }
}

__device__ __forceinline__ uint64_t rank_of(float weight, uint32_t token)
{
    uint32_t bits;
    memcpy(&bits, &weight, sizeof bits);
    return hx_rank_of(bits, token);
}

__device__ __forceinline__ void count_window(const float *weights, uint32_t vocab, uint64_t first_rank,
                                             uint64_t last_rank, uint32_t shift)
{
    sample_shared &buckets = *shared_memory<sample_shared>();
    for (uint32_t i = threadIdx.x; i < HX_BUCKETS; i += blockDim.x)
        buckets.low_units[i] = buckets.high_units[i] = buckets.tokens[i] = 0;
    __syncthreads();
    each_token(weights, vocab, [&](uint32_t token, float weight) {
        uint64_t past = rank_of(weight, token) - first_rank;
        if (past > last_rank - first_rank)
            return;
        uint64_t units = hx_weight_units(weight);
        uint32_t own = past >> shift, low = units;
        uint32_t high = (units >> 32) + (atomicAdd(&buckets.low_units[own], low) + low < low);
        if (high)
            atomicAdd(&buckets.high_units[own], high);
        if (atomicAdd(&buckets.tokens[own], 1U) == 0)
            buckets.some_token[own] = token;
    });
    __syncthreads();
}

/* The first of the tokens within `earlier` that together reach the goal, which all of them do. */
__device__ __forceinline__ hx_cutoff cut(const float *weights, uint32_t vocab, hx_cutoff earlier, hx_tally goal)
{
    const sample_shared &buckets = *shared_memory<sample_shared>();
    auto bucket = [&](uint32_t i) {
        return hx_tally{static_cast<uint64_t>(buckets.high_units[i]) << 32 | buckets.low_units[i], buckets.tokens[i]};
    };
    hx_tally before = {0, 0};
    uint32_t shift = HX_FIRST_BUCKET_SHIFT;
    for (uint64_t first = 0; first <= earlier.rank;) {
        count_window(weights, vocab, first, HX_MIN(first + (uint64_t{HX_BUCKETS} << shift) - 1, earlier.rank), shift);
        uint32_t found = find_goal(HX_BUCKETS, bucket, goal, before);
        first += static_cast<uint64_t>(found) << shift;
        if (found == HX_BUCKETS)
            continue;
        hx_tally last = bucket(found);
        uint32_t token = buckets.some_token[found];
        __syncthreads();
        if (last.tokens == 1)
            return {rank_of(weights[token], token), hx_tally_sum(before, last)};
        shift -= HX_BUCKET_BITS;
    }
    return earlier;
}

__device__ __forceinline__ uint32_t choose(const hx_sample_row &row, uint32_t vocab, float *weights)
{
    const float *scores = row.usage || row.mask ? weights : row.logits;
    if (row.usage || row.mask)
        adjust(row, vocab, weights);
    hx_best best = best_of(scores, vocab);
    if (row.inverse_temperature == 0 || !isfinite(best.value))
        return best.index;
    hx_cutoff top = {HX_LAST_RANK, weigh(scores, vocab, best.value, row.inverse_temperature, row.least_score, weights)};
    if (hx_sample_cuts_to_top_k(&row, top.kept))
        top = cut(weights, vocab, top, hx_goal_of_tokens(row.top_k));
    if (row.top_p < 1)
        top = cut(weights, vocab, top, hx_top_p_goal(&row, top.kept));
    if (top.rank != HX_LAST_RANK)
        return hx_rank_token(cut(weights, vocab, top, hx_draw_by_rank_goal(&row, top.kept)).rank);
    hx_tally before = {0, 0};
    return find_goal(
        vocab, [=](uint32_t token) { return tally_of(weights[token]); }, hx_draw_by_token_goal(&row, top.kept), before);
}

/* The best of `best` and a finite logit that comes after `last` in the order of the top log-probabilities. */
__device__ __forceinline__ hx_best best_after(hx_best last, hx_best best, hx_best offered)
{
    bool follows = offered.value < last.value || (offered.value == last.value && offered.index > last.index);
    return follows ? first_largest()(best, offered) : best;
}

/* Each thread holds the best of its tokens that is not listed yet. The warp of the one that wins finds its next. */
__device__ __forceinline__ void add_logprobs(const hx_sample_row &row, uint32_t vocab, uint32_t chosen, hx_choice *out)
{
    float largest = best_of(row.logits, vocab).value;
    float offset = hx_log_of_total(weigh(row.logits, vocab, largest, 1, HX_NEGLIGIBLE_SCORE, nullptr));
    const hx_best none = {-INFINITY, 0};
    hx_best own = none, last = {INFINITY, UINT32_MAX};
    if (row.top_logprobs)
        each_token(row.logits, vocab, [&](uint32_t token, float logit) {
            own = best_after(last, own, {logit, token});
        });
    uint32_t listed = 0;
    for (; listed < row.top_logprobs && (last = join_block(own, first_largest())).value > -INFINITY; listed++) {
        uint32_t winner = last.index % blockDim.x;
        if (threadIdx.x / WARP != winner / WARP)
            continue;
        hx_best next = none;
        each_value(
            winner + threadIdx.x % WARP * blockDim.x, vocab, WARP * blockDim.x,
            [&](uint32_t token) { return row.logits[token]; },
            [&](uint32_t token, float logit) {
                next = best_after(last, next, {logit, token});
            });
        next = reduce_lanes(next, first_largest());
        if (threadIdx.x == winner) {
            own = next;
            out->top[listed] = {last.index, last.value - largest - offset};
        }
    }
    if (threadIdx.x == 0) {
        out->chosen.logprob = row.logits[chosen] - largest - offset;
        out->top_count = listed;
    }
}

__global__ void __launch_bounds__(MAX_ROW_THREADS) sample_kernel(hx_sample args)
{
    const hx_sample_row row = args.rows[blockIdx.x];
    hx_choice *out = &args.out[blockIdx.x];
    uint32_t chosen = choose(row, args.vocab, args.scratch + static_cast<size_t>(blockIdx.x) * args.vocab);
    if (threadIdx.x == 0) {
        out->chosen = {chosen, 0};
        out->top_count = 0;
    }
    if (row.logprobs)
        add_logprobs(row, args.vocab, chosen, out);
}

} // namespace

const char *sample(const hx_cuda_launcher &launcher, const hx_sample &args, uint32_t rows)
{
    return HX_LAUNCH(geometry(launcher.stream, rows, row_threads(args.vocab), sizeof(sample_shared)), sample_kernel,
                     args);
}

} // namespace hx
