/* The all-reduce of ranks that can address each other's memory. */
#include "base/arith.h"
#include "gpu/cuda/kernels/hardware.h"

namespace
{

constexpr uint32_t THREADS = 256;

/* Passed by value, so that a graph keeps its own copy. */
struct buffer_list {
    float *starts[HX_MAX_DEVICES];
    uint32_t count;
};

__global__ void sum_kernel(buffer_list buffers, size_t floats)
{
    size_t at = static_cast<size_t>(blockIdx.x) * THREADS + threadIdx.x;
    if (at >= floats)
        return;
    float sum = buffers.starts[0][at];
    for (uint32_t i = 1; i < buffers.count; i++)
        sum += buffers.starts[i][at];
    for (uint32_t i = 0; i < buffers.count; i++)
        buffers.starts[i][at] = sum;
}

} // namespace

const char *hx_cuda_sum_buffers(cudaStream_t stream, float *const *buffers, uint32_t count, size_t first, size_t floats)
{
    if (count > HX_MAX_DEVICES)
        return "more buffers to sum than there can be devices";
    if (count < 2 || floats == 0)
        return nullptr;
    buffer_list list = {{}, count};
    for (uint32_t i = 0; i < count; i++)
        list.starts[i] = buffers[i] + first;
    return HX_LAUNCH(hx::geometry(stream, hx_div_up(floats, THREADS), THREADS), sum_kernel, list, floats);
}
