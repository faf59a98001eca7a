/* Products with a stack of matrices, in float32. cuBLAS cannot do them in a recorded step: only the device knows which
 * rows go with which matrix.
 *
 * A warp takes a few outputs of one matrix through all its rows, a few at a time, so weights leave memory once. Its
 * lanes split the inputs. */
#include "gpu/cuda/kernels/launcher.h"
#include "gpu/cuda/kernels/narrow.h"
#include "gpu/cuda/kernels/reduce.h"

namespace hx
{
namespace
{

constexpr uint32_t WARPS = 4, OUTPUTS = 4, ROWS = WARP / OUTPUTS;

/* Lane i gets the warp's total of sums[i]. In each round a lane gives away half of the sums that it has left. */
template <uint32_t HALF = WARP / 2> __device__ __forceinline__ float total_by_lane(float (&sums)[WARP])
{
    bool upper = threadIdx.x & HALF;
#pragma unroll
    for (uint32_t i = 0; i < HALF; i++)
        sums[i] = (upper ? sums[i + HALF] : sums[i]) + swap_lanes(upper ? sums[i] : sums[i + HALF], HALF);
    if constexpr (HALF > 1)
        return total_by_lane<HALF / 2>(sums);
    else
        return sums[0];
}

/* Lane i gets output i % OUTPUTS of row i / OUTPUTS. */
__device__ __forceinline__ float multiply_tile(const hx_matrix &weights, uint32_t first_output, const float *in,
                                               size_t in_stride, uint32_t rows)
{
    float sums[WARP] = {};
#pragma unroll 4
    for (uint32_t input = threadIdx.x % WARP; input < weights.inputs; input += WARP) {
        float column[OUTPUTS];
#pragma unroll
        for (uint32_t i = 0; i < OUTPUTS; i++)
            column[i] = weight_at(weights, HX_MIN(first_output + i, weights.outputs - 1), input);
#pragma unroll
        for (uint32_t row = 0; row < ROWS; row++) {
            float value = row < rows ? in[row * in_stride + input] : 0;
#pragma unroll
            for (uint32_t i = 0; i < OUTPUTS; i++)
                sums[row * OUTPUTS + i] += value * column[i];
        }
    }
    return total_by_lane(sums);
}

__global__ void __launch_bounds__(WARPS *WARP) stack_matmul_kernel(hx_stack_matmul args, uint32_t rows)
{
    hx_row_range range = hx_stack_range(&args, rows, blockIdx.y);
    hx_matrix weights = hx_stack_at(&args.weights, range.matrix);
    const float *in = args.in + hx_stride_offset(args.in_strides, range.matrix, range.first);
    float *out = args.out + hx_stride_offset(args.out_strides, range.matrix, range.first);
    size_t carried = static_cast<size_t>(range.count) * args.carried,
           threads = static_cast<size_t>(gridDim.x) * blockDim.x;
    for (size_t i = blockIdx.x * blockDim.x + threadIdx.x; i < carried; i += threads) {
        size_t row = i / args.carried, at = i % args.carried;
        out[row * args.out_strides.row + weights.outputs + at] = in[row * args.in_strides.row + weights.inputs + at];
    }
    uint32_t first_output = (blockIdx.x * WARPS + threadIdx.x / WARP) * OUTPUTS, lane = threadIdx.x % WARP;
    for (uint32_t first = 0; first_output < weights.outputs && first < range.count; first += ROWS) {
        float sum = multiply_tile(weights, first_output, in + first * args.in_strides.row, args.in_strides.row,
                                  range.count - first);
        uint32_t row = first + lane / OUTPUTS, output = first_output + lane % OUTPUTS;
        if (row < range.count && output < weights.outputs)
            out[row * args.out_strides.row + output] = sum;
    }
}

} // namespace

const char *stack_matmul(const hx_cuda_launcher &launcher, const hx_stack_matmul &args, uint32_t rows)
{
    uint32_t tiles = hx_div_up(hx_div_up(args.weights.first.outputs, OUTPUTS), WARPS);
    dim3 grid(HX_MAX(tiles, hx_div_up(args.carried + 1, WARP)), hx_stack_ranges(&args, rows));
    return grid.y ? HX_LAUNCH(geometry(launcher.stream, grid, WARPS * WARP), stack_matmul_kernel, args, rows) : nullptr;
}

} // namespace hx
