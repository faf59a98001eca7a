/* Which rows a block of a grouped product takes. blockIdx.x is its tile of outputs, y that of rows, and z the matrix
 * unless there are ranges. */
#ifndef HX_GPU_CUDA_KERNELS_PRODUCTS_TILE_ROWS_H
#define HX_GPU_CUDA_KERNELS_PRODUCTS_TILE_ROWS_H

#include "gpu/cuda/kernels/products/products.h"

namespace hx
{

/* For tiles of that many outputs and rows. With ranges, some blocks get no rows. */
inline dim3 tile_grid(const product &job, const input_rows &in, uint32_t outputs, uint32_t rows)
{
    uint32_t output_tiles = hx_div_up(job.weights.first.outputs, outputs);
    return job.ranges ? dim3(output_tiles, job.range_count + in.rows.count / rows)
                      : dim3(output_tiles, hx_div_up(in.rows.count, rows), job.weights.count);
}

/* The matrix's rows among those of `pass`, from this block's first on, so perhaps more than ROWS.
 *
 * Range i's tiles are numbered from i + its first row / ROWS. Those numbers rise and leave room, so a block finds its
 * range by bisection, with no sum over the earlier ones. */
template <uint32_t ROWS> __device__ __forceinline__ hx_row_range find_rows(const product &job, hx_range pass)
{
    if (!job.ranges)
        return {blockIdx.z, blockIdx.y * ROWS, pass.count - blockIdx.y * ROWS};
    auto clip = [&](uint32_t slot) { return HX_MIN(HX_MAX(slot, pass.first) - pass.first, pass.count); };
    uint32_t tile = blockIdx.y, high = HX_MIN(tile, job.range_count - 1);
    uint32_t low = tile - HX_MIN(tile, pass.count / ROWS);
    while (low < high) {
        uint32_t middle = (low + high + 1) / 2;
        hx_row_range range = job.ranges[middle];
        if (range.count && middle + clip(range.first) / ROWS <= tile)
            low = middle;
        else
            high = middle - 1;
    }
    hx_row_range range = job.ranges[low];
    uint32_t first = clip(range.first), end = clip(range.first + range.count);
    first += (tile - low - first / ROWS) * ROWS;
    return {range.matrix, first, first < end ? end - first : 0};
}

/* Where one output's sums go, from some row of the block on. The output and any row may be beyond the last. */
class output_column
{
    float *first;
    uint32_t stride_bytes; /* in 32 bits, so that an address takes one instruction */
    uint32_t rows = 0;
    float bias = 0;

  public:
    __device__ __forceinline__ output_column(const product &job, hx_range pass, hx_row_range range, uint32_t first_row,
                                             uint32_t output)
        : first(job.out + hx_stride_offset(job.out_strides, range.matrix, pass.first + range.first + first_row) +
                output),
          stride_bytes(job.out_strides.row * sizeof(float))
    {
        if (output < job.weights.first.outputs) {
            rows = range.count - HX_MIN(first_row, range.count);
            bias = job.bias ? job.bias[output] : 0;
        }
    }

    __device__ __forceinline__ bool has(uint32_t row) const
    {
        return row < rows;
    }

    __device__ __forceinline__ void store(uint32_t row, float sum) const
    {
        char *to = reinterpret_cast<char *>(first) + static_cast<size_t>(row) * stride_bytes;
        if (has(row))
            *reinterpret_cast<float *>(to) = sum + bias;
    }
};

} // namespace hx
#endif
