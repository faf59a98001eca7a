/* Grouped products in fp8 arithmetic, for experts that get many rows. Only sm_90a's warpgroup instructions have it:
 * there, and on sm_100, mma.sync widens fp8 to fp16.
 *
 * A block is one warpgroup, with a tile of 128 outputs and 128 rows. A stage is one group of 128 inputs, in which each
 * output and each row has one scale. Tensor cores keep few bits of a sum in fp8, so each stage's sums are scaled and
 * added up outside them. Two blocks share a multiprocessor, and one does that while the other multiplies. */
#include "gpu/cuda/kernels/products/tile_rows.h"
#include "gpu/cuda/kernels/tensor_cores.h"
#include "gpu/cuda/kernels/weight_rows.h"

namespace hx
{
namespace
{

constexpr uint32_t THREADS = 4 * WARP, TILE = 128, STAGES = 3;
constexpr uint32_t SWIZZLE_ROWS = 8, SWIZZLE_BYTES = SWIZZLE_ROWS * FP8_GROUP;
constexpr size_t STAGE_BYTES = size_t{2} * (TILE * FP8_GROUP + SWIZZLE_BYTES);
constexpr size_t SHARED_BYTES = STAGES * STAGE_BYTES + SWIZZLE_BYTES; /* with room to align it */

#if HX_HAS_WGMMA

constexpr uint32_t ROW_UNITS = FP8_GROUP / sizeof(uint4);

/* In the 128-byte swizzle. */
struct swizzled_rows {
    uint4 units[TILE][ROW_UNITS];
    float scales[TILE];
    char padding[SWIZZLE_BYTES - sizeof scales];

    __device__ __forceinline__ uint4 *at(uint32_t row, uint32_t unit)
    {
        return &units[row][unit ^ row % SWIZZLE_ROWS];
    }

    /* Starts to copy one group of `rows` rows, with the scale of this thread's row. What the other rows hold reaches
     * only unused sums. */
    __device__ __forceinline__ void fetch(const char *first, uint32_t row_bytes, uint32_t rows, const float *scale)
    {
        constexpr uint32_t ROWS_AT_ONCE = THREADS / ROW_UNITS;
        uint32_t row = threadIdx.x / ROW_UNITS, unit = threadIdx.x % ROW_UNITS;
        uint4 *to = at(row, unit);
        first += static_cast<size_t>(row) * row_bytes + unit * sizeof(uint4);
#pragma unroll
        for (uint32_t i = 0; i < TILE; i += ROWS_AT_ONCE, first += static_cast<size_t>(ROWS_AT_ONCE) * row_bytes)
            if (row + i < rows)
                copy_async<sizeof(uint4)>(to + static_cast<size_t>(i) * ROW_UNITS, first, true);
        if (threadIdx.x < rows)
            copy_async<sizeof(float)>(scales + threadIdx.x, scale, true);
    }
};

struct fp8_stage {
    swizzled_rows weights, inputs;
};
static_assert(sizeof(fp8_stage) == STAGE_BYTES);

/* One instruction takes 16 of each warp's outputs, 64 rows and 32 inputs. */
constexpr uint32_t MMA_OUTPUTS = 16, MMA_ROWS = 64, MMA_INPUTS = 32, STEPS = FP8_GROUP / MMA_INPUTS;
constexpr uint32_t OUTPUT_MMAS = TILE / (THREADS / WARP) / MMA_OUTPUTS, ROW_MMAS = TILE / MMA_ROWS,
                   PAIRS = MMA_ROWS / 4;

using tile_sums = float2[OUTPUT_MMAS][ROW_MMAS][PAIRS];

__device__ __forceinline__ uint32_t warp_output(uint32_t mma)
{
    return (threadIdx.x / WARP * OUTPUT_MMAS + mma) * MMA_OUTPUTS;
}

/* A lane's pair of sums is for this output, and for that row and the next. */
__device__ __forceinline__ uint32_t pair_output(uint32_t mma, uint32_t pair)
{
    return warp_output(mma) + pair % 2 * 8 + threadIdx.x % WARP / 4;
}

__device__ __forceinline__ uint32_t pair_row(uint32_t mma, uint32_t pair)
{
    return mma * MMA_ROWS + pair / 2 * 8 + threadIdx.x % 4 * 2;
}

/* PTX's matrix descriptor, in units of 16 bytes: the start, the stride from eight rows to the next, and the swizzle. */
__device__ __forceinline__ uint64_t describe(const uint4 *start)
{
    constexpr uint64_t UNUSED_LEADING_OFFSET = 1, STRIDE = SWIZZLE_BYTES / 16, SWIZZLE_128 = 1;
    return (shared_address(start) & 0x3ffff) / 16 | UNUSED_LEADING_OFFSET << 16 | STRIDE << 32 | SWIZZLE_128 << 62;
}

/* Byte for byte, 32 inputs in fp8 lie in registers as 16 do in bf16. */
__device__ __forceinline__ void multiply_stage(fp8_stage &stage, uint32_t rows, tile_sums &sums)
{
    uint32_t lane = threadIdx.x % WARP;
    float2 part[PAIRS] = {};
#pragma unroll
    for (uint32_t m = 0; m < OUTPUT_MMAS; m++) {
        uint4 weights[STEPS];
#pragma unroll
        for (uint32_t k = 0; k < STEPS; k++)
            weights[k] = load_matrices<false>(
                shared_address(stage.weights.at(warp_output(m) + lane % MMA_OUTPUTS, 2 * k + lane / MMA_OUTPUTS)));
        float weight_scales[2] = {stage.weights.scales[pair_output(m, 0)], stage.weights.scales[pair_output(m, 1)]};
#pragma unroll
        for (uint32_t n = 0; n < ROW_MMAS; n++) {
            if (n * MMA_ROWS >= rows)
                break;
            pin_registers(weights);
            pin_registers(part);
            begin_products();
#pragma unroll
            for (uint32_t k = 0; k < STEPS; k++)
                start_product<HX_FP8, false>(weights[k], describe(stage.inputs.at(n * MMA_ROWS, 2 * k)), part, k > 0);
            commit_products();
            await_products<0>();
            pin_registers(part);
#pragma unroll
            for (uint32_t i = 0; i < PAIRS; i++) {
                float2 row_scales = reinterpret_cast<const float2 &>(stage.inputs.scales[pair_row(n, i)]);
                sums[m][n][i].x += part[i].x * weight_scales[i % 2] * row_scales.x;
                sums[m][n][i].y += part[i].y * weight_scales[i % 2] * row_scales.y;
            }
        }
    }
}

__device__ __forceinline__ void store_sums(const product &job, const input_rows &in, hx_row_range range,
                                           const tile_sums &sums)
{
#pragma unroll
    for (uint32_t column = 0; column < 2 * OUTPUT_MMAS; column++) {
        uint32_t m = column / 2, half = column % 2;
        output_column to(job, in.rows, range, pair_row(0, 0), blockIdx.x * TILE + pair_output(m, half));
#pragma unroll
        for (uint32_t row = 0; row < TILE; row += 8) {
            float2 pair = sums[m][row / MMA_ROWS][row % MMA_ROWS / 4 + half];
            to.store(row, pair.x);
            to.store(row + 1, pair.y);
        }
    }
}

__device__ __forceinline__ void multiply_tile(const product &job, const input_rows &in, hx_row_range range)
{
    char *memory = shared_memory<char>();
    auto *stages = reinterpret_cast<fp8_stage *>(memory + (-shared_address(memory) & (SWIZZLE_BYTES - 1)));
    hx_matrix weights = hx_stack_at(&job.weights, range.matrix);
    uint32_t first_output = blockIdx.x * TILE, outputs = weights.outputs - first_output, groups = in.pitch / FP8_GROUP;
    const char *weight_rows = hx_cuda_row(&weights, first_output);
    const char *rows = static_cast<const char *>(in.values) + static_cast<size_t>(range.first) * in.pitch;
    const float *weight_scales = hx_cuda_row_scales(&weights, first_output + threadIdx.x);
    auto fetch = [&](uint32_t group) {
        if (uint32_t input = group * FP8_GROUP; group < groups) {
            fp8_stage &to = stages[group % STAGES];
            to.weights.fetch(weight_rows + input, in.pitch, outputs,
                             weight_scales + hx_scale_block_of(&weights.scales, input));
            to.inputs.fetch(rows + input, in.pitch, range.count,
                            in.scales + static_cast<size_t>(group) * in.rows.count + range.first + threadIdx.x);
        }
        commit_copies();
    };
    tile_sums sums = {};
    for (uint32_t group = 0; group + 1 < STAGES; group++)
        fetch(group);
#pragma unroll 1
    for (uint32_t group = 0; group < groups; group++) {
        await_copies<STAGES - 2>();
        publish_shared();
        __syncthreads();
        fetch(group + STAGES - 1);
        multiply_stage(stages[group % STAGES], range.count, sums);
    }
    store_sums(job, in, range, sums);
}

#endif

__global__ void __launch_bounds__(THREADS, 2)
    grouped_fp8_kernel([[maybe_unused]] product job, [[maybe_unused]] input_rows in)
{
#if HX_HAS_WGMMA
    follow_previous_kernel();
    if (hx_row_range range = find_rows<TILE>(job, in.rows); range.count)
        multiply_tile(job, in, range);
#endif
}

} // namespace

const char *open_grouped_fp8(const hx_cuda_launcher &launcher)
{
    if (!launcher.uses_wgmma)
        return nullptr;
    return failure(cudaFuncSetAttribute(reinterpret_cast<const void *>(grouped_fp8_kernel),
                                        cudaFuncAttributeMaxDynamicSharedMemorySize, SHARED_BYTES));
}

const char *multiply_grouped_fp8(const hx_cuda_launcher &launcher, const product &job, const input_rows &in)
{
    cudaLaunchConfig_t config = geometry(launcher.stream, tile_grid(job, in, TILE, TILE), THREADS, SHARED_BYTES);
    return HX_LAUNCH(overlapping(launcher, config), grouped_fp8_kernel, job, in);
}

} // namespace hx
