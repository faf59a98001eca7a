/* Makes the input rows of a product, in one pass over memory: a copy, a norm, a SwiGLU or a dispatch, written in the
 * type that the product takes. A thread handles four values at a time. blockIdx.x is the row, or for a dispatch the
 * choice; blockIdx.y is a part of the row, and blockIdx.z the matrix. */
#include "gpu/cuda/kernels/narrow.h"
#include "gpu/cuda/kernels/products/products.h"
#include "gpu/cuda/kernels/reduce.h"

#include <cuda_fp8.h>

namespace hx
{
namespace
{

constexpr uint32_t QUAD = 4, BLOCK_THREADS = 256;
static_assert(FP8_GROUP == QUAD * WARP, "a warp takes one group at a time");

struct alignas(16) quad {
    float at[QUAD];
};

/* Values `first` onwards of a row of `width`, and zeros beyond its end. */
__device__ __forceinline__ quad load_quad(const float *row, uint32_t first, uint32_t width)
{
    if (first + QUAD <= width && reinterpret_cast<uintptr_t>(row) % sizeof(quad) == 0)
        return *reinterpret_cast<const quad *>(row + first);
    quad values;
#pragma unroll
    for (uint32_t i = 0; i < QUAD; i++)
        values.at[i] = first + i < width ? row[first + i] : 0;
    return values;
}

__device__ __forceinline__ void store_quad(float *row, uint32_t first, uint32_t width, quad values)
{
    if (first + QUAD <= width && reinterpret_cast<uintptr_t>(row) % sizeof(quad) == 0) {
        *reinterpret_cast<quad *>(row + first) = values;
        return;
    }
#pragma unroll
    for (uint32_t i = 0; i < QUAD; i++)
        if (first + i < width)
            row[first + i] = values.at[i];
}

__device__ __forceinline__ float magnitude_of(quad values)
{
    return fmaxf(fmaxf(fabsf(values.at[0]), fabsf(values.at[1])), fmaxf(fabsf(values.at[2]), fabsf(values.at[3])));
}

/* For values that are at least zero. Each call in a kernel has its own `turn`, and so its own shared memory. */
template <typename Join> __device__ __forceinline__ float reduce_row(float value, Join join, uint32_t turn)
{
    float *of_warps = shared_memory<float>() + static_cast<size_t>(turn) * WARP;
    uint32_t lane = threadIdx.x % WARP;
    value = reduce_lanes(value, join);
    if (lane == 0)
        of_warps[threadIdx.x / WARP] = value;
    __syncthreads();
    return reduce_lanes(lane < blockDim.x / WARP ? of_warps[lane] : 0, join);
}

/* Updates the residual, and gives what its values are multiplied by. */
__device__ __forceinline__ float add_and_measure(const row_source &source, size_t offset)
{
    float *residual = source.residual + offset, squares = 0;
    for (uint32_t first = threadIdx.x * QUAD; first < source.width; first += blockDim.x * QUAD) {
        quad values = load_quad(residual, first, source.width);
        quad more = source.in ? load_quad(source.in + offset, first, source.width) : quad{};
#pragma unroll
        for (uint32_t i = 0; i < QUAD; i++) {
            values.at[i] += more.at[i];
            squares += values.at[i] * values.at[i];
        }
        if (source.in)
            store_quad(residual, first, source.width, values);
    }
    return 1 / sqrtf(reduce_row(squares, sum_of(), 0) / static_cast<float>(source.width) + source.epsilon);
}

/* `row` is the residual for a norm, which has been measured to give `factor`. */
__device__ __forceinline__ quad produce_quad(const row_source &source, const float *row, float factor, uint32_t first)
{
    quad values = load_quad(row, first, source.width);
    if (source.kind != row_source::NORM && source.kind != row_source::SWIGLU)
        return values;
    bool normalises = source.kind == row_source::NORM;
    quad others = load_quad(normalises ? source.norm_weight : row + source.width, first, source.width);
#pragma unroll
    for (uint32_t i = 0; i < QUAD; i++) {
        float value = values.at[i];
        values.at[i] = (normalises ? value * factor : value / (1 + expf(-value))) * others.at[i];
    }
    return values;
}

/* A power of two that brings a row within fp16's normal range. For most rows it is 1, which costs cuBLASLt nothing. */
__device__ __forceinline__ float fp16_scale_of(const row_source &source, const float *row, float factor)
{
    float largest = 0;
    for (uint32_t first = threadIdx.x * QUAD; first < source.width; first += blockDim.x * QUAD)
        largest = fmaxf(largest, magnitude_of(produce_quad(source, row, factor, first)));
    largest = reduce_row(largest, largest_of(), 1);
    if (largest >= 0x1p-3F && largest < 0x1p15F)
        return 1;
    return ldexpf(1, ilogbf(fminf(fmaxf(largest, 0x1p-100F), 0x1p127F)) - 14);
}

/* By a whole warp. Gives the group's scale. */
__device__ __forceinline__ float store_fp8(uint8_t *to, quad values)
{
    float scale = fmaxf(reduce_lanes(magnitude_of(values), largest_of()), 0x1p-100F) / HX_FP8_MAX, inverse = 1 / scale;
    uint32_t four = 0;
#pragma unroll
    for (uint32_t i = 0; i < QUAD; i += 2) {
        float2 pair = {values.at[i] * inverse, values.at[i + 1] * inverse};
        four |= static_cast<uint32_t>(__nv_cvt_float2_to_fp8x2(pair, __NV_SATFINITE, __NV_E4M3)) << 8 * i;
    }
    *reinterpret_cast<uint32_t *>(to) = four;
    return scale;
}

template <hx_dtype DTYPE>
__device__ __forceinline__ void write_row(const row_source &source, const float *row, float factor,
                                          const input_rows &to, size_t index)
{
    float inverse = 1;
    if constexpr (DTYPE == HX_FP16) {
        float scale = fp16_scale_of(source, row, factor);
        inverse = 1 / scale;
        if (threadIdx.x == 0)
            to.scales[index] = scale;
    }
    size_t start = index * to.pitch;
    for (uint32_t first = cell_column() * QUAD; first < to.pitch; first += gridDim.y * blockDim.x * QUAD) {
        quad values = produce_quad(source, row, factor, first);
        if constexpr (DTYPE == HX_FP32) {
            store_quad(static_cast<float *>(to.values) + start, first, to.pitch, values);
        } else if constexpr (DTYPE == HX_FP8) {
            float scale = store_fp8(static_cast<uint8_t *>(to.values) + start + first, values);
            if (threadIdx.x % WARP == 0)
                to.scales[static_cast<size_t>(first / FP8_GROUP) * to.rows.count + index] = scale;
        } else {
            *reinterpret_cast<uint2 *>(static_cast<uint16_t *>(to.values) + start +
                                       first) = {narrow_pair(DTYPE, values.at[0] * inverse, values.at[1] * inverse),
                                                 narrow_pair(DTYPE, values.at[2] * inverse, values.at[3] * inverse)};
        }
    }
}

/* A thread reads back only what it wrote itself, so a norm may replace its addend or its residual. */
template <hx_dtype DTYPE>
__global__ void __launch_bounds__(MAX_ROW_THREADS) inputs_kernel(row_source source, input_rows to)
{
    follow_previous_kernel();
    uint32_t from = to.rows.first + blockIdx.x, index = blockIdx.x;
    if (source.kind == row_source::DISPATCH) {
        from = blockIdx.x / source.chosen;
        index = source.choices[blockIdx.x].slot - to.rows.first; /* earlier slots wrap to beyond the rows */
        if (index >= to.rows.count)
            return;
    }
    size_t offset = hx_stride_offset(source.strides, blockIdx.z, from);
    const float *row = (source.kind == row_source::NORM ? source.residual : source.in) + offset;
    for (uint32_t i = cell_column(); i < source.carried; i += gridDim.y * blockDim.x)
        source.carried_out[hx_stride_offset(source.carried_strides, blockIdx.z, from) + i] = row[source.width + i];
    float factor = source.kind == row_source::NORM ? add_and_measure(source, offset) : 1;
    write_row<DTYPE>(source, row, factor, to, static_cast<size_t>(blockIdx.z) * to.rows.count + index);
}

} // namespace

row_source source_of(const hx_kernel &producer)
{
    row_source source = {};
    source.matrices = 1;
    if (producer.kind == HX_NORM) {
        const hx_norm &args = producer.norm;
        source.kind = row_source::NORM;
        source.strides.row = source.width = args.width;
        source.in = args.addend;
        source.residual = args.residual;
        source.norm_weight = args.weight;
        source.epsilon = args.epsilon;
    } else if (producer.kind == HX_SWIGLU) {
        source.kind = row_source::SWIGLU;
        source.width = producer.swiglu.width;
        source.strides.row = 2 * static_cast<size_t>(source.width);
        source.in = producer.swiglu.in;
    } else {
        const hx_dispatch &args = producer.dispatch;
        source.kind = row_source::DISPATCH;
        source.strides.row = source.width = args.width;
        source.in = args.in;
        source.choices = args.choices;
        source.chosen = args.chosen;
        source.choice_count = producer.rows * args.chosen;
    }
    return source;
}

const char *write_inputs(const hx_cuda_launcher &launcher, const row_source &source, const input_rows &to)
{
    bool whole_rows = source.kind == row_source::NORM || to.dtype == HX_FP16;
    uint32_t quads = hx_div_up(HX_MAX(HX_MAX(to.pitch, source.carried), 1), QUAD);
    /* A few rows are done soonest by large blocks. Small ones fill a multiprocessor better. */
    bool few = whole_rows && to.rows.count <= launcher.multiprocessors;
    uint32_t threads = HX_MIN(hx_round_up(quads, WARP), few ? MAX_ROW_THREADS : BLOCK_THREADS);
    dim3 grid(source.kind == row_source::DISPATCH ? source.choice_count : to.rows.count,
              whole_rows ? 1 : hx_div_up(quads, threads), source.matrices);
    auto *kernel = to.dtype == HX_BF16   ? inputs_kernel<HX_BF16>
                   : to.dtype == HX_FP16 ? inputs_kernel<HX_FP16>
                   : to.dtype == HX_FP8  ? inputs_kernel<HX_FP8>
                                         : inputs_kernel<HX_FP32>;
    return HX_LAUNCH(overlapping(launcher, geometry(launcher.stream, grid, threads, sizeof(float) * 2 * WARP)), kernel,
                     source, to);
}

} // namespace hx
