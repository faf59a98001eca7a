/* Products on tensor cores with a stack of matrices, in one launch. Which rows go with which matrix is read on the
 * device, so a recorded step serves any choice of experts.
 *
 * A block takes a tile of one matrix's outputs and rows, and streams both factors through shared memory. Weights are
 * the A of each instruction, so that as few as 8 rows fill its B. A sum does not depend on which input is in which
 * place of an instruction, as long as both factors agree. A lane therefore takes 16 adjacent inputs, in 16-byte loads,
 * and feeds them to four instructions. */
#include "gpu/cuda/kernels/products/tile_rows.h"
#include "gpu/cuda/kernels/products/weight_formats.h"

namespace hx
{
namespace
{

constexpr uint32_t WARPS = 4, THREADS = WARPS * WARP;
constexpr uint32_t MMA_OUTPUTS = 16, MMA_ROWS = 8, MMA_LANES = 4; /* four lanes share a row of a factor */
constexpr uint32_t STEP_INPUTS = MMA_LANES * PIECE_INPUTS,
                   INPUT_UNITS = PIECE_INPUTS * sizeof(uint16_t) / sizeof(uint4);

/* A warp holds the sums of OUTPUT_MMAS x ROW_MMAS instructions. A stage has STEPS steps. The warps share out those if
 * there are several, and otherwise the outputs. */
template <uint32_t OUTPUT_MMAS_, uint32_t ROW_MMAS_, uint32_t STEPS_, uint32_t SHARED_KIB> struct tile_shape {
    static constexpr uint32_t OUTPUT_MMAS = OUTPUT_MMAS_, ROW_MMAS = ROW_MMAS_, STEPS = STEPS_;
    static constexpr bool SPLITS_INPUTS = STEPS > 1;
    static constexpr uint32_t OUTPUTS = OUTPUT_MMAS * MMA_OUTPUTS * (SPLITS_INPUTS ? 1 : WARPS);
    static constexpr uint32_t ROWS = ROW_MMAS * MMA_ROWS;
    static constexpr uint32_t PIECES = MMA_LANES * STEPS; /* of a row, in one stage */
    static constexpr size_t MOST_SHARED_BYTES = SHARED_KIB * HX_KIB;
};

/* Four of the smallest fit an H100's multiprocessor, and two of the others. Every supported GPU allows 99 KiB. With
 * narrow weights a stage is longer, or its fixed cost in instructions would bound the product. */
template <typename Format> using small_tile = tile_shape<1, 1, Format::UNITS == 1 ? 2 * WARPS : WARPS, 54>;
using medium_tile = tile_shape<2, 4, WARPS, 99>;
using large_tile = tile_shape<2, 16, 1, 99>;

struct row_cursor {
    const char *row; /* the first of which this thread fetches a part */
    uint32_t row_bytes;
    uint32_t rows; /* from that one on */
};

/* Fetches an fp8 tile's scales, one for each piece, stage after stage. Counting saves a division in each. */
template <uint32_t OUTPUTS, uint32_t PIECES> class scale_cursor
{
    enum : uint32_t { STAGE_INPUTS = PIECES * PIECE_INPUTS, ROWS_AT_ONCE = THREADS / PIECES };
    const float *first, *next;
    uint32_t pitch, rows;
    uint32_t input, inputs, into_block, block_inputs, stage_blocks;

  public:
    __device__ __forceinline__ void start(const hx_matrix &weights, uint32_t first_output)
    {
        hx_matrix scales = hx_scales_of(&weights);
        uint32_t output = HX_MIN(first_output + threadIdx.x / PIECES, weights.outputs);
        pitch = hx_cuda_row_bytes(&scales) / sizeof(float);
        rows = weights.outputs - output;
        input = threadIdx.x % PIECES * PIECE_INPUTS;
        inputs = weights.inputs;
        block_inputs = weights.scales.block_inputs;
        into_block = (weights.scales.skipped_inputs + input) % block_inputs;
        stage_blocks = STAGE_INPUTS / block_inputs;
        first = hx_cuda_row_scales(&weights, output);
        next = first + hx_scale_block_of(&weights.scales, input);
    }

    __device__ __forceinline__ void fetch(float *to)
    {
        bool inside = input < inputs;
#pragma unroll
        for (size_t i = 0; i < OUTPUTS; i += ROWS_AT_ONCE)
            if (i < rows)
                copy_async<sizeof(float)>(to + i * PIECES + threadIdx.x, inside ? next + i * pitch : first, inside);
        input += STAGE_INPUTS;
        into_block += STAGE_INPUTS - stage_blocks * block_inputs;
        next += stage_blocks + (into_block >= block_inputs);
        into_block -= into_block >= block_inputs ? block_inputs : 0;
    }
};

/* ROWS rows of PIECES pieces of UNITS x 16 bytes. Odd rows have their units swapped, so that the eight lanes which load
 * at once, from two rows, use different banks. */
template <uint32_t ROWS, uint32_t PIECES, uint32_t UNITS> struct shared_rows {
    static constexpr uint32_t ROW_UNITS = PIECES * UNITS, SWAP = UNITS > 1 ? 1 : MMA_LANES % ROW_UNITS;
    uint4 units[ROWS * ROW_UNITS];

    __device__ __forceinline__ uint4 &at(uint32_t row, uint32_t unit)
    {
        return units[row * ROW_UNITS + (unit ^ row % 2 * SWAP)];
    }

    /* A thread's part in fetching `rows` rows, which begin at `first`. */
    static __device__ __forceinline__ row_cursor cursor(const void *first, uint32_t row_bytes, uint32_t rows)
    {
        uint32_t row = threadIdx.x / ROW_UNITS;
        return {static_cast<const char *>(first) + static_cast<size_t>(row) * row_bytes, row_bytes,
                rows - HX_MIN(row, rows)};
    }

    /* Starts to copy one stage, with zeros after a row's end. What the other rows hold reaches only unused sums. */
    __device__ __forceinline__ void fetch(const row_cursor &from, uint32_t stage)
    {
        constexpr uint32_t ROWS_AT_ONCE = THREADS / ROW_UNITS, STEP_BYTES = sizeof(uint4) * MMA_LANES * UNITS;
        static_assert(ROWS_AT_ONCE % 2 == 0, "a thread's rows are all swapped alike");
        uint32_t unit = threadIdx.x % ROW_UNITS, offset = (stage * ROW_UNITS + unit) * sizeof(uint4);
        if (offset - offset % STEP_BYTES >= from.row_bytes)
            return;
        bool inside = offset < from.row_bytes;
        uint4 *to = &at(threadIdx.x / ROW_UNITS, unit);
        const char *next = from.row + (inside ? offset : 0);
#pragma unroll
        for (size_t i = 0; i < ROWS; i += ROWS_AT_ONCE, next += static_cast<size_t>(ROWS_AT_ONCE) * from.row_bytes)
            if (i < from.rows)
                copy_async<sizeof(uint4)>(to + i * ROW_UNITS, next, inside);
    }

    __device__ __forceinline__ void read_piece(uint32_t row, uint32_t piece, uint32_t *words)
    {
#pragma unroll
        for (uint32_t i = 0; i < UNITS; i++, words += 4) {
            uint4 unit = at(row, piece * UNITS + i);
            words[0] = unit.x, words[1] = unit.y, words[2] = unit.z, words[3] = unit.w;
        }
    }
};

template <typename Format, typename Shape> class tile
{
    static constexpr uint32_t STAGE_INPUTS = Shape::PIECES * PIECE_INPUTS;
    /* Rows are skipped in groups of instructions, within which the compiler can still order loads freely. */
    static constexpr uint32_t GROUP_MMAS = HX_MIN(Shape::ROW_MMAS, 4);

    using shared_weights = shared_rows<Shape::OUTPUTS, Shape::PIECES, Format::UNITS>;
    using shared_inputs = shared_rows<Shape::ROWS, Shape::PIECES, INPUT_UNITS>;
    struct factors {
        shared_weights weights;
        shared_inputs inputs;
    };
    static constexpr size_t SCALES = Format::SCALED ? Shape::OUTPUTS * Shape::PIECES : 0;
    static constexpr size_t STAGE_BYTES = sizeof(factors) + SCALES * sizeof(float);
    static constexpr uint32_t STAGES = Shape::MOST_SHARED_BYTES / STAGE_BYTES;
    static_assert(STAGES >= 2, "one stage is fetched while another is used");

    const product &job;
    const input_rows &in;
    hx_row_range range; /* this block's, among the input rows */
    hx_matrix weights;
    uint32_t first_output;
    row_cursor weight_cursor, input_cursor;
    scale_cursor<Shape::OUTPUTS, Shape::PIECES> scales = {};
    float2 sums[Shape::OUTPUT_MMAS][Shape::ROW_MMAS][2] = {};

    static __device__ __forceinline__ factors &buffer(uint32_t stage)
    {
        return shared_memory<factors>()[stage % STAGES];
    }

    static __device__ __forceinline__ float *scale_buffer(uint32_t stage)
    {
        return reinterpret_cast<float *>(shared_memory<factors>() + STAGES) + stage % STAGES * SCALES;
    }

    /* Of this block's first row, among all the input rows. */
    __device__ __forceinline__ size_t first_input_row() const
    {
        return static_cast<size_t>(blockIdx.z) * in.rows.count + range.first;
    }

    /* For each stage in turn. */
    __device__ __forceinline__ void fetch_weights(uint32_t stage)
    {
        buffer(stage).weights.fetch(weight_cursor, stage);
        if constexpr (Format::SCALED)
            scales.fetch(scale_buffer(stage));
    }

    __device__ __forceinline__ void fetch_inputs(uint32_t stage)
    {
        buffer(stage).inputs.fetch(input_cursor, stage);
        commit_copies();
    }

    /* Within the tile. */
    static __device__ __forceinline__ uint32_t lane_output(uint32_t mma, uint32_t half)
    {
        uint32_t earlier = Shape::SPLITS_INPUTS ? 0 : threadIdx.x / WARP * Shape::OUTPUT_MMAS;
        return (earlier + mma) * MMA_OUTPUTS + half * (MMA_OUTPUTS / 2) + threadIdx.x % WARP / MMA_LANES;
    }

    __device__ __forceinline__ void read_weights(uint32_t stage, uint32_t output, uint32_t piece, uint32_t *pairs) const
    {
        uint32_t stored[Format::UNITS * 4];
        buffer(stage).weights.read_piece(output, piece, stored);
        Format::widen(stored, Format::SCALED ? scale_buffer(stage)[output * Shape::PIECES + piece] : 1,
                      {weights, first_output + output, stage * STAGE_INPUTS + piece * PIECE_INPUTS}, pairs);
    }

    __device__ __forceinline__ void multiply_step(uint32_t stage, uint32_t step)
    {
        uint32_t piece = step * MMA_LANES + threadIdx.x % MMA_LANES;
        if (stage * STAGE_INPUTS + step * STEP_INPUTS >= weights.inputs)
            return;
        uint32_t a[Shape::OUTPUT_MMAS][2][PIECE_WORDS];
#pragma unroll
        for (uint32_t i = 0; i < 2 * Shape::OUTPUT_MMAS; i++)
            read_weights(stage, lane_output(i / 2, i % 2), piece, a[i / 2][i % 2]);
#pragma unroll
        for (uint32_t group = 0; group < Shape::ROW_MMAS; group += GROUP_MMAS) {
            if (group * MMA_ROWS >= range.count)
                break;
            uint32_t b[GROUP_MMAS][PIECE_WORDS];
#pragma unroll
            for (uint32_t n = 0; n < GROUP_MMAS; n++)
                buffer(stage).inputs.read_piece((group + n) * MMA_ROWS + threadIdx.x % WARP / MMA_LANES, piece, b[n]);
#pragma unroll
            for (uint32_t k = 0; k < PIECE_WORDS; k += 2)
#pragma unroll
                for (uint32_t i = 0; i < Shape::OUTPUT_MMAS * GROUP_MMAS; i++) {
                    uint32_t m = i / GROUP_MMAS, n = i % GROUP_MMAS;
                    multiply_tiles<Format::INPUTS>({a[m][0][k], a[m][1][k], a[m][0][k + 1], a[m][1][k + 1]},
                                                   {b[n][k], b[n][k + 1]}, sums[m][group + n][0],
                                                   sums[m][group + n][1]);
                }
        }
    }

    /* A lane's sums are numbered in the order in which they lie in `sums`. */
    __device__ __forceinline__ float lane_sum(uint32_t index) const
    {
        float2 pair = sums[index / 4 / Shape::ROW_MMAS][index / 4 % Shape::ROW_MMAS][index / 2 % 2];
        return index % 2 ? pair.y : pair.x;
    }

    __device__ __forceinline__ output_column column_of(uint32_t index) const
    {
        uint32_t output = first_output + lane_output(index / 4 / Shape::ROW_MMAS, index / 2 % 2);
        return {job, in.rows, range, lane_row(), output};
    }

    static __device__ __forceinline__ uint32_t lane_row()
    {
        return threadIdx.x % MMA_LANES * 2;
    }

    __device__ __forceinline__ void store(const output_column &to, uint32_t index, float sum) const
    {
        uint32_t row = index / 4 % Shape::ROW_MMAS * MMA_ROWS + index % 2;
        if (Format::INPUTS == HX_FP16 && to.has(row))
            sum *= in.scales[first_input_row() + lane_row() + row];
        to.store(row, sum * Format::GAIN);
    }

  public:
    static constexpr size_t SHARED_BYTES = STAGES * STAGE_BYTES;

    __device__ __forceinline__ tile(const product &whole, const input_rows &inputs, hx_row_range rows)
        : job(whole), in(inputs), range(rows), weights(hx_stack_at(&whole.weights, rows.matrix)),
          first_output(blockIdx.x * Shape::OUTPUTS)
    {
        weight_cursor = shared_weights::cursor(hx_cuda_row(&weights, first_output), hx_cuda_row_bytes(&weights),
                                               weights.outputs - first_output);
        input_cursor = shared_inputs::cursor(static_cast<const uint16_t *>(in.values) + first_input_row() * in.pitch,
                                             in.pitch * sizeof(uint16_t), range.count);
        if constexpr (Format::SCALED)
            scales.start(weights, first_output);
    }

    __device__ __forceinline__ void prefetch_weights()
    {
#pragma unroll 1
        for (uint32_t stage = 0; stage + 1 < STAGES && stage * STAGE_INPUTS < weights.inputs; stage++)
            fetch_weights(stage);
    }

    __device__ __forceinline__ void multiply()
    {
#pragma unroll 1
        for (uint32_t stage = 0; stage + 1 < STAGES; stage++)
            fetch_inputs(stage);
#pragma unroll 1
        for (uint32_t stage = 0; stage * STAGE_INPUTS < weights.inputs; stage++) {
            await_copies<STAGES - 2>();
            __syncthreads();
            if ((stage + STAGES - 1) * STAGE_INPUTS < weights.inputs)
                fetch_weights(stage + STAGES - 1);
            fetch_inputs(stage + STAGES - 1);
#pragma unroll
            for (uint32_t step = 0; step < Shape::STEPS; step += WARPS)
                multiply_step(stage, Shape::SPLITS_INPUTS ? step + threadIdx.x / WARP : 0);
        }
    }

    __device__ __forceinline__ void store_sums() const
    {
        if constexpr (Shape::SPLITS_INPUTS) {
            constexpr uint32_t LANE_SUMS = Shape::OUTPUT_MMAS * Shape::ROW_MMAS * 4;
            float *of_warps = shared_memory<float>(); /* [sum][thread] */
            __syncthreads();
#pragma unroll
            for (uint32_t i = 0; i < LANE_SUMS; i++)
                of_warps[i * THREADS + threadIdx.x] = lane_sum(i);
            __syncthreads();
            for (uint32_t i = threadIdx.x / WARP; i < LANE_SUMS; i += WARPS) {
                float sum = 0;
#pragma unroll
                for (uint32_t warp = 0; warp < WARPS; warp++)
                    sum += of_warps[i * THREADS + warp * WARP + threadIdx.x % WARP];
                store(column_of(i), i, sum);
            }
        } else {
#pragma unroll
            for (uint32_t column = 0; column < 2 * Shape::OUTPUT_MMAS; column++) {
                uint32_t first = column / 2 * 4 * Shape::ROW_MMAS + column % 2 * 2;
                output_column to = column_of(first);
#pragma unroll
                for (uint32_t i = first; i < first + 4 * Shape::ROW_MMAS; i += 4) {
                    store(to, i, lane_sum(i));
                    store(to, i + 1, lane_sum(i + 1));
                }
            }
        }
    }
};

/* Only without ranges are the weights known before the previous kernel has ended. */
template <typename Format, typename Shape>
__global__ void __launch_bounds__(THREADS, 2) grouped_kernel(product job, input_rows in)
{
    if (job.ranges)
        follow_previous_kernel();
    hx_row_range range = find_rows<Shape::ROWS>(job, in.rows);
    if (range.count == 0)
        return;
    tile<Format, Shape> own(job, in, range);
    own.prefetch_weights();
    if (!job.ranges)
        follow_previous_kernel();
    own.multiply();
    own.store_sums();
}

struct variant {
    void (*kernel)(product, input_rows);
    uint32_t outputs, rows;
    size_t shared_bytes;
};

template <typename Format, typename Shape> constexpr variant variant_of()
{
    return {grouped_kernel<Format, Shape>, Shape::OUTPUTS, Shape::ROWS, tile<Format, Shape>::SHARED_BYTES};
}

struct format {
    hx_dtype weights, inputs;
    bool scales_pieces;
    variant small, medium, large;
};

template <typename Format, typename Large = large_tile> constexpr format format_of(hx_dtype weights)
{
    return {weights,
            Format::INPUTS,
            Format::SCALED,
            variant_of<Format, small_tile<Format>>(),
            variant_of<Format, medium_tile>(),
            variant_of<Format, Large>()};
}

/* A matrix takes the first that suits it. The last has too few registers left for large tiles. */
const format formats[] = {format_of<plain_format<HX_BF16>>(HX_BF16), format_of<plain_format<HX_FP16>>(HX_FP16),
                          format_of<fp32_format>(HX_FP32), format_of<fp8_format>(HX_FP8),
                          format_of<ragged_fp8_format, medium_tile>(HX_FP8)};

const format &format_for(const hx_matrix &weights)
{
    const format *found = formats;
    while (found->weights != weights.dtype || (found->scales_pieces && !hx_cuda_scales_align(&weights, PIECE_INPUTS)))
        found++;
    return *found;
}

/* An expert often gets twice the average. Large tiles are worth it only if they keep half of the GPU busy. */
const variant &variant_for(const hx_cuda_launcher &launcher, const product &job)
{
    const format &own = format_for(job.weights.first);
    uint32_t rows = job.rows_each * (job.ranges ? 2 : 1);
    uint64_t large_tiles = hx_div_up(job.weights.first.outputs, own.large.outputs) *
                           hx_div_up(job.rows_each, own.large.rows) * job.weights.count;
    if (rows <= own.small.rows)
        return own.small;
    return rows <= own.medium.rows || 2 * large_tiles < launcher.multiprocessors ? own.medium : own.large;
}

} // namespace

/* Kernels overlap only if their code, which may have been built for an older GPU, has the instructions that wait. */
const char *open_grouped(hx_cuda_launcher *launcher)
{
    for (const format &each : formats)
        for (const variant &own : {each.small, each.medium, each.large})
            if (const char *why = failure(cudaFuncSetAttribute(reinterpret_cast<const void *>(own.kernel),
                                                               cudaFuncAttributeMaxDynamicSharedMemorySize,
                                                               static_cast<int>(own.shared_bytes))))
                return why;
    cudaFuncAttributes built;
    if (const char *why = failure(cudaFuncGetAttributes(&built, reinterpret_cast<const void *>(formats->small.kernel))))
        return why;
    launcher->overlaps_kernels = built.ptxVersion >= OVERLAP_PTX_VERSION;
    return nullptr;
}

hx_dtype grouped_input_dtype(const hx_matrix &weights)
{
    return format_for(weights).inputs;
}

const char *multiply_grouped(const hx_cuda_launcher &launcher, const product &job, const input_rows &in)
{
    if (job.weights.first.outputs == 0)
        return nullptr;
    const variant &own = variant_for(launcher, job);
    dim3 grid = tile_grid(job, in, own.outputs, own.rows);
    return HX_LAUNCH(overlapping(launcher, geometry(launcher.stream, grid, THREADS, own.shared_bytes)), own.kernel, job,
                     in);
}

} // namespace hx
