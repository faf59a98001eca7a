/* The kernels for another engine's rows. They queue work and fail as those of gpu/cuda/kernels/kernels.h do, and
 * gpu/device/rows.h says what they compute. */
#ifndef HX_GPU_CUDA_KERNELS_ROWS_H
#define HX_GPU_CUDA_KERNELS_ROWS_H

#include "gpu/cuda/kernels/kernels.h"

#ifdef __cplusplus
extern "C" {
#endif

#include "gpu/device/rows.h"

/* The most in one launch, whose 4 KiB of parameters are the whole description. */
enum { HX_CUDA_MOVED_BLOCKS = 256, HX_CUDA_MOVED_LAYERS = 128 };

const char *hx_cuda_move_plane(cudaStream_t stream, const hx_row_move *move, uint32_t plane_number);
const char *hx_cuda_hash_rows(cudaStream_t stream, const char *rows, size_t row_bytes, size_t count,
                              const uint8_t *secret, uint64_t *seeds);

#ifdef __cplusplus
}
#endif
#endif
