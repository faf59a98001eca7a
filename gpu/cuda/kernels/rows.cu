/* Moves one plane of packed rows into an engine's pages, or back. A thread has one word of the row: it works out once
 * where that lies in a page, and then moves it for several blocks. */
#include "gpu/cuda/kernels/rows.h"

#include "base/arith.h"
#include "gpu/cuda/kernels/hardware.h"

namespace hx
{
namespace
{

constexpr uint32_t THREADS = 256, THREAD_BLOCKS = 8;

struct plane_move {
    char *packed;
    size_t packed_block_stride, packed_layer_stride, packed_head_stride, paged_head_stride;
    uint32_t words, head_words, run_words; /* of the plane, in one row */
    uint32_t block_count, axis_count;
    bool to_pages;
    hx_axis axes[HX_MAX_ROW_AXES];
    char *tensors[HX_CUDA_MOVED_LAYERS];
    uint64_t starts[HX_CUDA_MOVED_BLOCKS];
};
static_assert(sizeof(plane_move) <= 4096, "the limit of a kernel's parameters");

/* The grid is (words, blocks, layers). */
template <typename Word>
__global__ void __launch_bounds__(THREADS) move_plane_kernel(const __grid_constant__ plane_move move)
{
    uint32_t word = blockIdx.x * blockDim.x + threadIdx.x, first = blockIdx.y * THREAD_BLOCKS;
    if (word >= move.words)
        return;
    uint32_t head = word / move.head_words, in_head = word % move.head_words, run = in_head / move.run_words;
    char *packed = move.packed + first * move.packed_block_stride + blockIdx.z * move.packed_layer_stride +
                   head * move.packed_head_stride + in_head * sizeof(Word);
    char *paged = move.tensors[blockIdx.z] + head * move.paged_head_stride + in_head % move.run_words * sizeof(Word);
    for (uint32_t axis = move.axis_count; axis--;) {
        uint32_t count = static_cast<uint32_t>(move.axes[axis].count);
        paged += run % count * move.axes[axis].stride_bytes;
        run /= count;
    }
    auto place = [&](uint32_t i, bool in_page) {
        return reinterpret_cast<Word *>(in_page ? paged + move.starts[first + i]
                                                : packed + i * move.packed_block_stride);
    };
    Word held[THREAD_BLOCKS] = {};
#pragma unroll
    for (uint32_t i = 0; i < THREAD_BLOCKS; i++)
        if (first + i < move.block_count)
            held[i] = *place(i, !move.to_pages);
#pragma unroll
    for (uint32_t i = 0; i < THREAD_BLOCKS; i++)
        if (first + i < move.block_count)
            *place(i, move.to_pages) = held[i];
}

template <typename Word>
const char *launch(cudaStream_t stream, plane_move &move, const hx_row_move &rows, const hx_plane &plane)
{
    move.run_words = plane.run_bytes / sizeof(Word);
    move.head_words = plane.packed_bytes / sizeof(Word);
    move.words = move.head_words * rows.layout->heads;
    uint32_t threads = HX_MIN(hx_round_up(move.words, WARP), THREADS);
    dim3 grid(hx_div_up(move.words, threads), hx_div_up(move.block_count, THREAD_BLOCKS), rows.layers.count);
    return HX_LAUNCH(geometry(stream, grid, threads), move_plane_kernel<Word>, move);
}

} // namespace
} // namespace hx

const char *hx_cuda_move_plane(cudaStream_t stream, const hx_row_move *move, uint32_t plane_number)
{
    using namespace hx;
    const hx_plane &plane = move->layout->planes[plane_number];
    plane_move all = {};
    all.packed = move->packed + plane.packed_offset;
    all.packed_block_stride = move->packed_block_stride;
    all.packed_layer_stride = move->packed_layer_stride;
    all.packed_head_stride = move->layout->head_bytes;
    all.paged_head_stride = plane.head_stride_bytes;
    all.block_count = move->block_count;
    all.axis_count = plane.axis_count;
    all.to_pages = move->to_pages;
    /* The word is the widest that divides every address and size. */
    uint64_t bits = reinterpret_cast<uintptr_t>(all.packed) | all.packed_block_stride | all.packed_layer_stride |
                    all.packed_head_stride | all.paged_head_stride | plane.run_bytes;
    for (uint32_t i = 0; i < plane.axis_count; i++)
        bits |= (all.axes[i] = plane.axes[i]).stride_bytes;
    for (uint32_t i = 0; i < move->layers.count; i++)
        bits |= reinterpret_cast<uintptr_t>(all.tensors[i] = plane.tensors[move->layers.first + i]);
    for (uint32_t i = 0; i < move->block_count; i++)
        bits |= all.starts[i] = hx_block_start(move->layout, &plane, move->blocks[i]);
    if (bits % sizeof(uint4) == 0)
        return launch<uint4>(stream, all, *move, plane);
    if (bits % sizeof(uint32_t) == 0)
        return launch<uint32_t>(stream, all, *move, plane);
    if (bits % sizeof(uint16_t) == 0)
        return launch<uint16_t>(stream, all, *move, plane);
    return launch<uint8_t>(stream, all, *move, plane);
}
