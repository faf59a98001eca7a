/* The batched copy. Every copy is cut into spans, which are dealt round robin to warps, so that small and large pieces
 * keep the same number of bytes in flight. The list itself comes over the host link, so it is read a page of entries at
 * a time, and each page only by the row of blocks that works on it. */
#include "base/arith.h"
#include "gpu/cuda/kernels/hardware.h"

namespace hx
{
namespace
{

/* A warp loads a whole span before it stores any. That makes 2 MiB in flight, enough for 450 GB/s at 4 microseconds,
 * from few enough threads to leave most of the GPU to compute. */
constexpr uint32_t MAX_BLOCKS = 64, WARPS = 8, THREADS = WARPS * WARP, LANE_LOADS = 8, PAGE_COPIES = 64;
constexpr size_t SPAN_BYTES = sizeof(uint4) * WARP * LANE_LOADS;

/* The two addresses are equally far from a multiple of the word's size. */
template <typename Word> __device__ __forceinline__ void move_words(char *to, const char *from, uint32_t bytes)
{
    uint32_t lane = threadIdx.x % WARP, to_boundary = -reinterpret_cast<uintptr_t>(to) % sizeof(Word);
    uint32_t head = HX_MIN(to_boundary, bytes), words = (bytes - head) / sizeof(Word),
             tail = head + words * sizeof(Word);
    for (uint32_t first = lane; first < words; first += WARP * LANE_LOADS) {
        Word held[LANE_LOADS] = {};
#pragma unroll
        for (uint32_t i = 0; i < LANE_LOADS; i++)
            if (first + i * WARP < words)
                held[i] = reinterpret_cast<const Word *>(from + head)[first + i * WARP];
#pragma unroll
        for (uint32_t i = 0; i < LANE_LOADS; i++)
            if (first + i * WARP < words)
                reinterpret_cast<Word *>(to + head)[first + i * WARP] = held[i];
    }
    if (lane < head)
        to[lane] = from[lane];
    if (tail + lane < bytes)
        to[tail + lane] = from[tail + lane];
}

__device__ __forceinline__ void move_span(const hx_copy &copy, size_t offset)
{
    char *to = static_cast<char *>(copy.to) + offset;
    const char *from = static_cast<const char *>(copy.from) + offset;
    uint32_t bytes = HX_MIN(copy.bytes - offset, SPAN_BYTES);
    uintptr_t skew = reinterpret_cast<uintptr_t>(to) ^ reinterpret_cast<uintptr_t>(from);
    if (skew % sizeof(uint4) == 0)
        move_words<uint4>(to, from, bytes);
    else if (skew % sizeof(uint32_t) == 0)
        move_words<uint32_t>(to, from, bytes);
    else
        move_words<char>(to, from, bytes);
}

__global__ void __launch_bounds__(THREADS) copy_kernel(const hx_copy *copies, size_t count)
{
    hx_copy *page = shared_memory<hx_copy>();
    size_t warps = static_cast<size_t>(gridDim.x) * WARPS;
    size_t span = blockIdx.x * WARPS + threadIdx.x / WARP; /* this warp's next, counted from the current copy's first */
    for (size_t number = blockIdx.y; number * PAGE_COPIES < count; number += gridDim.y) {
        uint32_t listed = HX_MIN(count - number * PAGE_COPIES, PAGE_COPIES);
        if (threadIdx.x < listed)
            page[threadIdx.x] = copies[number * PAGE_COPIES + threadIdx.x];
        __syncthreads();
        for (uint32_t i = 0; i < listed; i++) {
            size_t spans = (page[i].bytes + SPAN_BYTES - 1) / SPAN_BYTES;
            for (; span < spans; span += warps)
                move_span(page[i], span * SPAN_BYTES);
            span -= spans;
        }
        __syncthreads();
    }
}

} // namespace
} // namespace hx

const char *hx_cuda_copy_batch(cudaStream_t stream, const hx_copy *copies, size_t count, size_t largest_bytes)
{
    using namespace hx;
    if (count == 0 || largest_bytes == 0)
        return nullptr;
    size_t pages = hx_div_up(count, PAGE_COPIES), spans = hx_div_up(largest_bytes, SPAN_BYTES);
    /* A block for each span of the largest copy keeps the list's traffic under 1% of the bytes. A short list gets more,
     * as far as it has spans for them. */
    size_t wanted = HX_MAX(spans, MAX_BLOCKS / pages), busy = hx_div_up(HX_MIN(count, PAGE_COPIES) * spans, WARPS);
    size_t across = HX_MIN(HX_MIN(wanted, busy), MAX_BLOCKS), down = HX_MIN(hx_div_up(MAX_BLOCKS, across), pages);
    return HX_LAUNCH(geometry(stream, dim3(across, down), THREADS, PAGE_COPIES * sizeof(hx_copy)), copy_kernel, copies,
                     count);
}
