/* Joins attention results: those of the ranks, and those of the pieces into which attention splits one rank's tokens.
 * A block makes one result. Its warps share out the parts, of which a decode step has hundreds. */
#include "gpu/cuda/kernels/launcher.h"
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

/* Adds up this warp's parts. */
__device__ __forceinline__ void weigh_parts(const hx_merge &args, const float *first, size_t part_floats, float largest,
                                            weighted_sum *out)
{
    uint32_t lane = threadIdx.x % WARP, dim = args.head_dim;
    float values[LANE_DIMS] = {}, total = 0;
#pragma unroll 4
    for (uint32_t part = threadIdx.x / WARP; part < args.parts; part += blockDim.x / WARP) {
        const float *in = first + part * part_floats;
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

__global__ void __launch_bounds__(MAX_THREADS) merge_kernel(hx_merge args, uint32_t out_rows)
{
    size_t row = blockIdx.x, rows = gridDim.x, head = blockIdx.y, dim = args.head_dim;
    size_t result_floats = dim + HX_PARTIAL_EXTRA, part_floats = args.heads * rows * result_floats;
    const float *first = args.in + (head * rows + row) * result_floats;
    float largest = -INFINITY;
    for (uint32_t part = threadIdx.x; part < args.parts; part += blockDim.x)
        largest = fmaxf(largest, first[part * part_floats + dim + HX_PARTIAL_M]);
    largest = reduce_block(largest, largest_of());
    bool empty = largest == -INFINITY;

    auto *of_warps = reinterpret_cast<weighted_sum *>(shared_memory<char>() + REDUCE_SHARED_BYTES);
    weigh_parts(args, first, part_floats, empty ? 0 : largest, &of_warps[threadIdx.x / WARP]);
    __syncthreads();
    float total = 0;
    for (uint32_t warp = 0; warp < blockDim.x / WARP; warp++)
        total += of_warps[warp].weight;
    float *out = args.out + (out_rows ? (head * out_rows + row) * result_floats : (row * args.heads + head) * dim);
    for (uint32_t i = threadIdx.x; i < dim; i += blockDim.x) {
        float value = 0;
        for (uint32_t warp = 0; warp < blockDim.x / WARP; warp++)
            value += of_warps[warp].values[i];
        out[i] = total == 0 ? 0 : value / total;
    }
    if (out_rows && threadIdx.x == 0) {
        out[dim + HX_PARTIAL_M] = largest;
        out[dim + HX_PARTIAL_L] = total;
    }
}

} // namespace

const char *merge(const hx_cuda_launcher &launcher, const hx_merge &args, uint32_t rows, uint32_t out_rows)
{
    if (args.heads == 0)
        return nullptr;
    uint32_t warps = HX_MIN(HX_MAX(args.parts / PARTS_PER_WARP, 1), MAX_THREADS / WARP);
    size_t shared_bytes = REDUCE_SHARED_BYTES + warps * sizeof(weighted_sum);
    return HX_LAUNCH(geometry(launcher.stream, dim3(rows, args.heads), warps * WARP, shared_bytes), merge_kernel, args,
                     out_rows);
}

} // namespace hx
