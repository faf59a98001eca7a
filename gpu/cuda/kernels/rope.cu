/* RoPE with the KV append. A warp takes one head of one row, and a lane only ever touches its own values. */
#include "gpu/cuda/kernels/narrow.h"
#include "gpu/cuda/kernels/overlap.h"
#include "gpu/cuda/kernels/reduce.h"

#include <cuda_fp8.h>

namespace hx
{
namespace
{

/* Calls `use` with the index of each of this lane's values: of the latent, and of the pairs that it rotates. */
template <typename Use> __device__ __forceinline__ void each_own(const hx_kv_view &kv, Use use)
{
    uint32_t half = hx_kv_rotated_dim(&kv) / 2;
    for (uint32_t i = threadIdx.x % WARP; i < kv.latent_dim; i += WARP)
        use(i);
    for (uint32_t i = threadIdx.x % WARP; i < half; i += WARP) {
        use(kv.latent_dim + i);
        use(kv.latent_dim + half + i);
    }
}

__device__ __forceinline__ void normalise(const hx_kv_view &kv, float *head, const float *weight, float epsilon)
{
    uint32_t width = hx_kv_value_dim(&kv);
    float squares = 0;
    each_own(kv, [&](uint32_t i) { squares += i < width ? head[i] * head[i] : 0; });
    float scale = 1 / sqrtf(reduce_lanes(squares, sum_of()) / static_cast<float>(width) + epsilon);
    each_own(kv, [&](uint32_t i) { head[i] *= i < width ? scale * weight[i] : 1; });
}

__device__ __forceinline__ void rotate(float *head, uint32_t half, const float *angles)
{
    for (uint32_t i = threadIdx.x % WARP; i < half; i += WARP) {
        float low = head[i], high = head[i + half], cosine = angles[i], sine = angles[i + half];
        head[i] = low * cosine - high * sine;
        head[i + half] = high * cosine + low * sine;
    }
}

__device__ __forceinline__ void append(const hx_kv_view &kv, void *const *blocks, uint32_t kv_head, uint32_t plane,
                                       uint32_t local_token, const float *head)
{
    char *to = hx_kv_at(&kv, blocks, kv_head, plane, local_token);
    if (kv.dtype != HX_FP8) {
        each_own(kv, [&](uint32_t i) { reinterpret_cast<uint16_t *>(to)[i] = narrow(kv.dtype, head[i]); });
        return;
    }
    float largest = 0;
    each_own(kv, [&](uint32_t i) { largest = fmaxf(largest, fabsf(head[i])); });
    float scale = hx_kv_scale_for(reduce_lanes(largest, largest_of()));
    each_own(kv, [&](uint32_t i) {
        to[i] = static_cast<char>(__nv_cvt_float_to_fp8(head[i] / scale, __NV_SATFINITE, __NV_E4M3));
    });
    if (threadIdx.x % WARP == 0)
        *hx_kv_scale_at(&kv, blocks, kv_head, plane, local_token) = scale;
}

__global__ void rope_kernel(hx_rope args)
{
    follow_previous_kernel();
    const hx_kv_view &kv = args.kv;
    uint32_t row = blockIdx.x, index = cell_column() / WARP;
    uint32_t queries = kv.kv_heads * kv.group, rotated = hx_kv_rotated_dim(&kv);
    if (index >= queries + hx_kv_planes(&kv) * kv.kv_heads)
        return;
    float *head = args.qkv + row * hx_kv_qkv_width(&kv) + static_cast<size_t>(index) * kv.head_dim;
    if (index < queries + kv.kv_heads) {
        if (const float *weight = index < queries ? args.query_norm : args.key_norm)
            normalise(kv, head, weight, args.epsilon);
        rotate(head + kv.latent_dim, rotated / 2, args.angles + static_cast<size_t>(row) * rotated);
    }
    if (index < queries)
        return;
    const hx_kv_sequence *sequence = hx_kv_sequence_of(&kv, gridDim.x, row);
    uint32_t position = hx_kv_position(&kv, sequence, row);
    if (hx_kv_appends(&kv, sequence, position))
        append(kv, sequence->blocks, (index - queries) % kv.kv_heads, (index - queries) / kv.kv_heads,
               hx_kv_local_tokens(&kv, position), head);
}

} // namespace

const char *rope(const hx_cuda_launcher &launcher, const hx_rope &args, uint32_t rows)
{
    uint32_t heads = args.kv.kv_heads * (args.kv.group + hx_kv_planes(&args.kv));
    return heads
               ? HX_LAUNCH(overlapping(launcher, cell_geometry(launcher.stream, rows, heads * WARP)), rope_kernel, args)
               : nullptr;
}

} // namespace hx
