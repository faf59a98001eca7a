/* What the kernels' files share on the host. Each function queues work and fails as those of gpu/cuda/kernels/kernels.h
 * do. `rows` is never zero. */
#ifndef HX_GPU_CUDA_KERNELS_LAUNCHER_H
#define HX_GPU_CUDA_KERNELS_LAUNCHER_H

#include "base/arith.h"
#include "gpu/cuda/kernels/hardware.h"

struct hx_cuda_launcher {
    cudaStream_t stream;
    uint32_t multiprocessors; /* that grids are sized for */
    bool uses_wgmma;
    bool overlaps_kernels; /* see overlap.h */
    struct cublasLtContext *blas;
    void *blas_workspace;
    void *scratch; /* holds nothing from one hx_cuda_launch to the next */
    size_t scratch_bytes;
};

namespace hx
{

constexpr uint32_t MAX_ROW_THREADS = 1024;

/* For a block that walks one row: whole warps, and about four values a thread. */
inline uint32_t row_threads(uint32_t width)
{
    return HX_MIN(WARP * (width / (4 * WARP) + 1), MAX_ROW_THREADS);
}

/* A grid with a thread for each of `width` columns in each of `rows` rows. */
inline cudaLaunchConfig_t cell_geometry(cudaStream_t stream, uint32_t rows, uint32_t width)
{
    uint32_t threads = HX_MIN(hx_round_up(width, WARP), 256);
    return geometry(stream, dim3(rows, hx_div_up(width, threads)), threads);
}

__device__ __forceinline__ uint32_t cell_column()
{
    return blockIdx.y * blockDim.x + threadIdx.x;
}

/* These two prepare the current device, and queue nothing. */
const char *open_attention(hx_cuda_launcher *launcher);
const char *open_products(hx_cuda_launcher *launcher);
void close_products(hx_cuda_launcher *launcher);

const char *embed(const hx_cuda_launcher &launcher, const hx_embed &args, uint32_t rows);
const char *rope(const hx_cuda_launcher &launcher, const hx_rope &args, uint32_t rows);
const char *attention(const hx_cuda_launcher &launcher, const hx_attention &args, uint32_t rows);
const char *route(const hx_cuda_launcher &launcher, const hx_router &args, uint32_t rows);
const char *assign_slots(const hx_cuda_launcher &launcher, const hx_dispatch &args, uint32_t rows);
/* A norm, a SwiGLU or a dispatch; and a product with a matrix or a stack. */
const char *produce(const hx_cuda_launcher &launcher, const hx_kernel &producer);
const char *matmul(const hx_cuda_launcher &launcher, const hx_kernel &kernel);
const char *combine(const hx_cuda_launcher &launcher, const hx_combine &args, uint32_t rows);
const char *sample(const hx_cuda_launcher &launcher, const hx_sample &args, uint32_t rows);
const char *argmax(const hx_cuda_launcher &launcher, const hx_argmax &args, uint32_t rows);
const char *merge(const hx_cuda_launcher &launcher, const hx_merge &args, uint32_t rows);

} // namespace hx
#endif
