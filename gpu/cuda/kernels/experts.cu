/* A mixture of experts, apart from its products: routing, giving each choice its slot, and the weighted sum. */
#include "gpu/cuda/kernels/overlap.h"

namespace hx
{
namespace
{

constexpr size_t ROUTE_ARRAYS = 4;

__device__ __forceinline__ float score_of(const hx_routing &rule, const float *logits, uint32_t expert)
{
    if (rule.sigmoid)
        return 1 / (1 + expf(-logits[expert]));
    float total = 0;
    for (uint32_t i = 0; i < rule.experts; i++)
        total += expf(logits[i] - logits[expert]);
    return 1 / total;
}

/* A block is a row, and a thread is an expert that counts how many are ahead of it. */
__global__ void __launch_bounds__(HX_KERNEL_MAX_EXPERTS) route_kernel(hx_router args)
{
    follow_previous_kernel();
    const hx_routing &rule = args.rule;
    const float *logits = args.logits + static_cast<size_t>(blockIdx.x) * rule.experts;
    float *keys = shared_memory<float>(), *group_keys = keys + rule.experts, *scores = group_keys + rule.experts;
    float *places = scores + rule.experts;
    uint32_t expert = threadIdx.x;
    size_t size = HX_MAX(rule.experts / rule.groups, 1);
    bool real = expert < rule.experts;
    if (real) {
        scores[expert] = score_of(rule, logits, expert);
        keys[expert] = hx_router_key(&args, expert, logits[expert], scores[expert]);
    }
    __syncthreads();
    if (expert < rule.groups)
        group_keys[expert] = hx_router_group_key(keys + expert * size, size);
    __syncthreads();
    if (real && hx_router_place(group_keys, rule.groups, expert / size) >= rule.chosen_groups)
        keys[expert] = -INFINITY;
    __syncthreads();
    if (real)
        places[expert] = static_cast<float>(hx_router_place(keys, rule.experts, expert));
    __syncthreads();
    auto is_chosen = [&](uint32_t i) { return places[i] < static_cast<float>(rule.chosen); };
    if (!real || !is_chosen(expert))
        return;
    float total = HX_ROUTE_LEAST_TOTAL;
    size_t at = static_cast<size_t>(blockIdx.x) * rule.chosen;
    for (uint32_t i = 0; i < rule.experts; i++) {
        total += is_chosen(i) ? scores[i] : 0;
        at += is_chosen(i) && i < expert;
    }
    args.choices[at] = {expert, scores[expert] / (rule.normalise ? total : 1) * rule.scale, 0};
}

struct block_count {
    uint32_t earlier; /* of the threads before this one */
    uint32_t all;
};

/* `of_warps` is shared memory for this call alone. */
__device__ __forceinline__ block_count count_in_block(uint32_t own, uint32_t *of_warps)
{
    block_count count = {0, own};
#pragma unroll
    for (int distance = 1; distance < static_cast<int>(WARP); distance *= 2) {
        uint32_t others = __shfl_xor_sync(ALL_LANES, count.all, distance);
        count.earlier += threadIdx.x & distance ? others : 0;
        count.all += others;
    }
    if (threadIdx.x % WARP == 0)
        of_warps[threadIdx.x / WARP] = count.all;
    __syncthreads();
    count.all = 0;
    for (uint32_t warp = 0; warp < blockDim.x / WARP; warp++) {
        count.earlier += warp < threadIdx.x / WARP ? of_warps[warp] : 0;
        count.all += of_warps[warp];
    }
    return count;
}

struct slot_counts {
    uint32_t own[WARP], lower[WARP], used_lower[WARP], used[WARP];
    bool is_used[HX_KERNEL_MAX_EXPERTS];
};

/* A block is one of this rank's experts, and each of its threads takes some adjacent choices. The first block also
 * marks the other ranks' choices, and empties the unused ranges. */
__global__ void __launch_bounds__(MAX_ROW_THREADS) assign_slots_kernel(hx_dispatch args, uint32_t rows)
{
    follow_previous_kernel();
    auto &counts = *shared_memory<slot_counts>();
    uint32_t expert = blockIdx.x, choices = rows * args.chosen, each = (choices + blockDim.x - 1) / blockDim.x;
    uint32_t first = threadIdx.x * each, end = HX_MIN(first + each, choices), own = 0, lower = 0;
    for (uint32_t i = threadIdx.x; i < args.experts; i += blockDim.x)
        counts.is_used[i] = false;
    __syncthreads();
    for (uint32_t i = first; i < end; i++) {
        uint32_t chosen = args.choices[i].expert - args.first_expert; /* earlier experts wrap to beyond the last */
        if (chosen < args.experts) {
            counts.is_used[chosen] = true;
            own += chosen == expert;
            lower += chosen < expert;
        } else if (expert == 0) {
            args.choices[i].slot = HX_NO_SLOT;
        }
    }
    block_count slots = count_in_block(own, counts.own);
    if (slots.all == 0 && expert > 0)
        return;
    uint32_t first_slot = count_in_block(lower, counts.lower).all, used_lower = 0, used = 0;
    for (uint32_t i = first, slot = first_slot + slots.earlier; own && i < end; i++)
        if (args.choices[i].expert == args.first_expert + expert)
            args.choices[i].slot = slot++;
    for (uint32_t i = threadIdx.x; i < args.experts; i += blockDim.x) {
        used += counts.is_used[i];
        used_lower += counts.is_used[i] && i < expert;
    }
    uint32_t range = count_in_block(used_lower, counts.used_lower).all;
    if (slots.all && threadIdx.x == 0)
        args.ranges[range] = {expert, first_slot, slots.all};
    if (expert > 0)
        return;
    used = count_in_block(used, counts.used).all;
    for (uint32_t i = used + threadIdx.x; i < hx_dispatch_ranges(&args, rows); i += blockDim.x)
        args.ranges[i] = {0, 0, 0};
}

/* Unrolled, so that a thread has all its choices' loads in flight at once. */
__global__ void combine_kernel(hx_combine args)
{
    follow_previous_kernel();
    size_t row = blockIdx.x, column = cell_column();
    if (column >= args.width)
        return;
    const hx_expert_choice *choices = args.choices + row * args.chosen;
    float sum = args.addend ? args.addend[row * args.width + column] : 0;
#pragma unroll 8
    for (uint32_t i = 0; i < args.chosen; i++) {
        hx_expert_choice choice = choices[i];
        bool here = choice.slot != HX_NO_SLOT;
        float value = here ? args.in[static_cast<size_t>(choice.slot) * args.width + column] : 0;
        sum += (here ? choice.weight : 0) * value;
    }
    args.out[row * args.width + column] = sum;
}

} // namespace

const char *route(const hx_cuda_launcher &launcher, const hx_router &args, uint32_t rows)
{
    uint32_t threads = hx_round_up(args.rule.experts, WARP);
    size_t shared_bytes = ROUTE_ARRAYS * args.rule.experts * sizeof(float);
    cudaLaunchConfig_t config = overlapping(launcher, geometry(launcher.stream, rows, threads, shared_bytes));
    return threads ? HX_LAUNCH(config, route_kernel, args) : nullptr;
}

const char *assign_slots(const hx_cuda_launcher &launcher, const hx_dispatch &args, uint32_t rows)
{
    cudaLaunchConfig_t config =
        geometry(launcher.stream, HX_MAX(args.experts, 1), row_threads(rows * args.chosen), sizeof(slot_counts));
    return HX_LAUNCH(overlapping(launcher, config), assign_slots_kernel, args, rows);
}

const char *combine(const hx_cuda_launcher &launcher, const hx_combine &args, uint32_t rows)
{
    if (args.width == 0)
        return nullptr;
    return HX_LAUNCH(overlapping(launcher, cell_geometry(launcher.stream, rows, args.width)), combine_kernel, args);
}

} // namespace hx
