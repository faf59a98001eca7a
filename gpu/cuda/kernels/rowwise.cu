/* The kernels that make one row from one row: embed, norm, SwiGLU and argmax. blockIdx.x is the row. */
#include "gpu/cuda/kernels/launcher.h"
#include "gpu/cuda/kernels/narrow.h"
#include "gpu/cuda/kernels/reduce.h"

namespace hx
{
namespace
{

__global__ void embed_kernel(hx_embed args)
{
    const hx_matrix &table = args.table;
    size_t row = blockIdx.x, column = cell_column();
    if (column >= table.inputs)
        return;
    uint32_t entry = args.tokens[row] - args.first_token; /* earlier tokens wrap to beyond the table */
    args.out[row * table.inputs + column] = entry < table.outputs ? weight_at(table, entry, column) : 0;
}

__global__ void __launch_bounds__(MAX_ROW_THREADS) norm_kernel(hx_norm args)
{
    size_t first = static_cast<size_t>(blockIdx.x) * args.width;
    float *residual = args.residual + first, squares = 0;
    for (uint32_t i = threadIdx.x; i < args.width; i += blockDim.x) {
        float value = residual[i];
        if (args.addend)
            residual[i] = value += args.addend[first + i];
        squares += value * value;
    }
    float scale = 1 / sqrtf(reduce_block(squares, sum_of()) / static_cast<float>(args.width) + args.epsilon);
    for (uint32_t i = threadIdx.x; i < args.width; i += blockDim.x)
        args.out[first + i] = residual[i] * scale * args.weight[i];
}

__global__ void swiglu_kernel(hx_swiglu args)
{
    size_t row = blockIdx.x, column = cell_column();
    if (column >= args.width)
        return;
    const float *gate = args.in + row * 2 * args.width + column;
    args.out[row * args.width + column] = *gate / (1 + expf(-*gate)) * gate[args.width];
}

__global__ void __launch_bounds__(MAX_ROW_THREADS) argmax_kernel(hx_argmax args)
{
    const float *in = args.in + static_cast<size_t>(blockIdx.x) * args.width;
    hx_best best = {-INFINITY, 0};
#pragma unroll 8
    for (uint32_t i = threadIdx.x; i < args.width; i += blockDim.x)
        best = first_largest()(best, {in[i], i});
    best = reduce_block(best, first_largest());
    if (threadIdx.x == 0)
        args.out[blockIdx.x] = best;
}

} // namespace

const char *embed(const hx_cuda_launcher &launcher, const hx_embed &args, uint32_t rows)
{
    uint32_t width = args.table.inputs;
    return width ? HX_LAUNCH(cell_geometry(launcher.stream, rows, width), embed_kernel, args) : nullptr;
}

const char *norm(const hx_cuda_launcher &launcher, const hx_norm &args, uint32_t rows)
{
    return HX_LAUNCH(geometry(launcher.stream, rows, row_threads(args.width), REDUCE_SHARED_BYTES), norm_kernel, args);
}

const char *swiglu(const hx_cuda_launcher &launcher, const hx_swiglu &args, uint32_t rows)
{
    return args.width ? HX_LAUNCH(cell_geometry(launcher.stream, rows, args.width), swiglu_kernel, args) : nullptr;
}

const char *argmax(const hx_cuda_launcher &launcher, const hx_argmax &args, uint32_t rows)
{
    return HX_LAUNCH(geometry(launcher.stream, rows, row_threads(args.width), REDUCE_SHARED_BYTES), argmax_kernel,
                     args);
}

} // namespace hx
