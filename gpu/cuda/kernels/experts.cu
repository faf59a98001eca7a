/* A mixture of experts, apart from its products: routing, sorting rows by expert, and the weighted sum. */
#include "gpu/cuda/kernels/launcher.h"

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

/* One block, in which a thread is one of this rank's experts. */
__global__ void __launch_bounds__(HX_KERNEL_MAX_EXPERTS) assign_slots_kernel(hx_dispatch args, uint32_t rows)
{
    uint32_t *counts = shared_memory<uint32_t>(), expert = threadIdx.x, choices = rows * args.chosen, count = 0;
    for (uint32_t i = threadIdx.x; i < choices; i += blockDim.x)
        args.choices[i].slot = HX_NO_SLOT;
    if (expert < hx_dispatch_ranges(&args, rows))
        args.ranges[expert] = {0, 0, 0};
    for (uint32_t i = 0; expert < args.experts && i < choices; i++)
        count += args.choices[i].expert == args.first_expert + expert;
    counts[expert] = count;
    __syncthreads();
    if (count == 0)
        return;
    uint32_t slot = 0, range = 0;
    for (uint32_t earlier = 0; earlier < expert; earlier++) {
        slot += counts[earlier];
        range += counts[earlier] > 0;
    }
    args.ranges[range] = {expert, slot, count};
    for (uint32_t i = 0; i < choices; i++)
        if (args.choices[i].expert == args.first_expert + expert)
            args.choices[i].slot = slot++;
}

__global__ void dispatch_kernel(hx_dispatch args)
{
    size_t row = blockIdx.x, column = cell_column();
    const hx_expert_choice *choices = args.choices + row * args.chosen;
    for (uint32_t i = 0; column < args.width && i < args.chosen; i++)
        if (choices[i].slot != HX_NO_SLOT)
            args.out[static_cast<size_t>(choices[i].slot) * args.width + column] = args.in[row * args.width + column];
}

__global__ void combine_kernel(hx_combine args)
{
    size_t row = blockIdx.x, column = cell_column();
    if (column >= args.width)
        return;
    const hx_expert_choice *choices = args.choices + row * args.chosen;
    float sum = args.addend ? args.addend[row * args.width + column] : 0;
    for (uint32_t i = 0; i < args.chosen; i++)
        if (choices[i].slot != HX_NO_SLOT)
            sum += choices[i].weight * args.in[static_cast<size_t>(choices[i].slot) * args.width + column];
    args.out[row * args.width + column] = sum;
}

} // namespace

const char *route(const hx_cuda_launcher &launcher, const hx_router &args, uint32_t rows)
{
    uint32_t threads = hx_round_up(args.rule.experts, WARP);
    size_t shared_bytes = ROUTE_ARRAYS * args.rule.experts * sizeof(float);
    return threads ? HX_LAUNCH(geometry(launcher.stream, rows, threads, shared_bytes), route_kernel, args) : nullptr;
}

const char *dispatch(const hx_cuda_launcher &launcher, const hx_dispatch &args, uint32_t rows)
{
    uint32_t threads = HX_MAX(hx_round_up(args.experts, WARP), WARP);
    const char *why =
        HX_LAUNCH(geometry(launcher.stream, 1, threads, threads * sizeof(uint32_t)), assign_slots_kernel, args, rows);
    return why || !args.width ? why
                              : HX_LAUNCH(cell_geometry(launcher.stream, rows, args.width), dispatch_kernel, args);
}

const char *combine(const hx_cuda_launcher &launcher, const hx_combine &args, uint32_t rows)
{
    return args.width ? HX_LAUNCH(cell_geometry(launcher.stream, rows, args.width), combine_kernel, args) : nullptr;
}

} // namespace hx
