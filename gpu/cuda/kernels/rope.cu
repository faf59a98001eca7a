/* RoPE with the KV append. A warp takes one head of one row, and a lane only ever touches its own pairs. */
#include "gpu/cuda/kernels/launcher.h"
#include "gpu/cuda/kernels/narrow.h"
#include "gpu/cuda/kernels/reduce.h"

namespace hx
{
namespace
{

__device__ __forceinline__ void normalise(float *head, uint32_t half, const float *weight, float epsilon)
{
    float squares = 0;
    for (uint32_t i = threadIdx.x % WARP; i < half; i += WARP)
        squares += head[i] * head[i] + head[i + half] * head[i + half];
    float scale = 1 / sqrtf(reduce_lanes(squares, sum_of()) / static_cast<float>(2 * half) + epsilon);
    for (uint32_t i = threadIdx.x % WARP; i < half; i += WARP) {
        head[i] *= scale * weight[i];
        head[i + half] *= scale * weight[i + half];
    }
}

__device__ __forceinline__ void rotate(float *head, uint32_t half, const float *angles)
{
    for (uint32_t i = threadIdx.x % WARP; i < half; i += WARP) {
        float low = head[i], high = head[i + half], cosine = angles[i], sine = angles[i + half];
        head[i] = low * cosine - high * sine;
        head[i + half] = high * cosine + low * sine;
    }
}

__global__ void rope_kernel(hx_rope args)
{
    const hx_kv_view &kv = args.kv;
    uint32_t row = blockIdx.x, index = cell_column() / WARP;
    uint32_t queries = kv.kv_heads * kv.group, half = kv.head_dim / 2;
    if (index >= queries + 2 * kv.kv_heads)
        return;
    float *head = args.qkv + row * hx_kv_qkv_width(&kv) + static_cast<size_t>(index) * kv.head_dim;
    if (index < queries + kv.kv_heads) {
        if (args.query_norm)
            normalise(head, half, index < queries ? args.query_norm : args.key_norm, args.epsilon);
        rotate(head, half, args.angles + static_cast<size_t>(row) * kv.head_dim);
    }
    uint32_t position = kv.positions->first + row;
    if (index < queries || !hx_kv_appends(&kv, position))
        return;
    index -= queries;
    uint16_t *to = hx_kv_at(&kv, index % kv.kv_heads, index / kv.kv_heads, hx_kv_local_tokens(&kv, position));
    for (uint32_t i = threadIdx.x % WARP; i < half; i += WARP) {
        to[i] = narrow(kv.dtype, head[i]);
        to[i + half] = narrow(kv.dtype, head[i + half]);
    }
}

} // namespace

const char *rope(const hx_cuda_launcher &launcher, const hx_rope &args, uint32_t rows)
{
    uint32_t heads = args.kv.kv_heads * (args.kv.group + 2);
    return heads ? HX_LAUNCH(cell_geometry(launcher.stream, rows, heads * WARP), rope_kernel, args) : nullptr;
}

} // namespace hx
