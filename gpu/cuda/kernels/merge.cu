/* Joins attention results: those of the ranks, and those of the parts into which attention cuts one rank's tokens.
 * A block makes one result. Its warps share out the parts, of which a decode step has hundreds. */
#include "gpu/cuda/kernels/attention_plan.h"
#include "gpu/cuda/kernels/reduce.h"

namespace hx
{
namespace
{

constexpr uint32_t MAX_THREADS = 512, PARTS_PER_WARP = 4, LANE_DIMS = HX_KERNEL_MAX_LATENT_DIM / WARP;

struct weighted_sum {
    float values[HX_KERNEL_MAX_LATENT_DIM];
    float weight;
};

/* One query's results. */
struct part_list {
    const float *first, *second;
    size_t stride_floats; /* from the second on */
    uint32_t count, dim;

    __device__ __forceinline__ const float *operator[](uint32_t part) const
    {
        return part ? second + (part - 1) * stride_floats : first;
    }
};

/* Adds up this warp's parts. */
__device__ __forceinline__ void weigh_parts(const part_list &parts, float largest, weighted_sum *out)
{
    uint32_t lane = threadIdx.x % WARP, dim = parts.dim;
    float values[LANE_DIMS] = {}, total = 0;
#pragma unroll 4
    for (uint32_t part = threadIdx.x / WARP; part < parts.count; part += blockDim.x / WARP) {
        const float *in = parts[part];
        float weight = in[dim + HX_PARTIAL_L] * expf(in[dim + HX_PARTIAL_M] - largest);
        total += weight;
#pragma unroll
        for (uint32_t i = 0; i < LANE_DIMS; i++)
            values[i] += i * WARP + lane < dim ? weight * in[i * WARP + lane] : 0;
    }
#pragma unroll
    for (uint32_t i = 0; i < LANE_DIMS; i++)
        out->values[i * WARP + lane] = values[i];
    if (lane == 0)
        out->weight = total;
}

/* Writes o to `out`, which may be the first part, and returns m and l. */
__device__ __forceinline__ float2 join(const part_list &parts, float *out)
{
    float largest = -INFINITY;
    for (uint32_t part = threadIdx.x; part < parts.count; part += blockDim.x)
        largest = fmaxf(largest, parts[part][parts.dim + HX_PARTIAL_M]);
    largest = reduce_block(largest, largest_of());
    bool empty = largest == -INFINITY;

    auto *of_warps = reinterpret_cast<weighted_sum *>(shared_memory<char>() + REDUCE_SHARED_BYTES);
    weigh_parts(parts, empty ? 0 : largest, &of_warps[threadIdx.x / WARP]);
    __syncthreads();
    float total = 0;
    for (uint32_t warp = 0; warp < blockDim.x / WARP; warp++)
        total += of_warps[warp].weight;
    for (uint32_t i = threadIdx.x; i < parts.dim; i += blockDim.x) {
        float value = 0;
        for (uint32_t warp = 0; warp < blockDim.x / WARP; warp++)
            value += of_warps[warp].values[i];
        out[i] = total == 0 ? 0 : value / total;
    }
    return {largest, total};
}

__global__ void __launch_bounds__(MAX_THREADS) merge_kernel(hx_merge args)
{
    follow_previous_kernel();
    size_t row = blockIdx.x, rows = gridDim.x, head = blockIdx.y;
    size_t result_floats = args.head_dim + HX_PARTIAL_EXTRA, part_floats = args.heads * rows * result_floats;
    const float *first = args.in + (head * rows + row) * result_floats;
    join({first, first + part_floats, part_floats, args.parts, args.head_dim},
         args.out + (row * args.heads + head) * args.head_dim);
}

/* The grid is (rows or sequences, heads). */
__global__ void __launch_bounds__(MAX_THREADS) join_kernel(attention_plan plan, bool every_row)
{
    follow_previous_kernel();
    const hx_kv_view &kv = plan.args.kv;
    size_t row = every_row ? blockIdx.x : hx_kv_first_row(&kv, kv.sequences + blockIdx.x), head = blockIdx.y;
    hx_range later = plan.later_parts[row];
    if (later.count == 0)
        return;
    uint32_t dim = hx_kv_value_dim(&kv);
    size_t result_floats = dim + HX_PARTIAL_EXTRA, slot_floats = gridDim.y * result_floats;
    float *out = plan.args.out + (head * plan.args.out_rows + row) * result_floats;
    const float *second = plan.slots + later.first * slot_floats + head * result_floats;
    float2 joined = join({out, second, slot_floats, later.count + 1, dim}, out);
    if (threadIdx.x == 0) {
        out[dim + HX_PARTIAL_M] = joined.x;
        out[dim + HX_PARTIAL_L] = joined.y;
    }
}

/* Many results keep the GPU busy with a warp each. */
cudaLaunchConfig_t geometry_for(const hx_cuda_launcher &launcher, uint32_t rows, uint32_t heads, uint32_t parts)
{
    constexpr uint32_t WARPS_PER_MULTIPROCESSOR = 64;
    uint32_t room = WARPS_PER_MULTIPROCESSOR * launcher.multiprocessors / rows / heads;
    uint32_t warps = HX_MIN(HX_MAX(HX_MIN(parts / PARTS_PER_WARP, room), 1), MAX_THREADS / WARP);
    return overlapping(launcher, geometry(launcher.stream, dim3(rows, heads), warps * WARP,
                                          REDUCE_SHARED_BYTES + warps * sizeof(weighted_sum)));
}

} // namespace

const char *merge(const hx_cuda_launcher &launcher, const hx_merge &args, uint32_t rows)
{
    return args.heads ? HX_LAUNCH(geometry_for(launcher, rows, args.heads, args.parts), merge_kernel, args) : nullptr;
}

const char *join_parts(const hx_cuda_launcher &launcher, const attention_plan &plan, uint32_t rows, bool every_row,
                       uint32_t most_parts)
{
    const hx_kv_view &kv = plan.args.kv;
    uint32_t across = every_row ? rows : kv.sequence_count;
    return HX_LAUNCH(geometry_for(launcher, across, kv.kv_heads * kv.group, most_parts), join_kernel, plan,
                     across == rows);
}

} // namespace hx
