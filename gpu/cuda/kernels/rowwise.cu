/* The kernels that make one row from one row: embed and argmax. blockIdx.x is the row. */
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

const char *argmax(const hx_cuda_launcher &launcher, const hx_argmax &args, uint32_t rows)
{
    return HX_LAUNCH(geometry(launcher.stream, rows, row_threads(args.width), REDUCE_SHARED_BYTES), argmax_kernel,
                     args);
}

} // namespace hx
