/* The CUDA back end's kernels, as its C runtime calls them. Each call queues work on the current device and returns
 * NULL, or a constant text that says why it could not. None allocates, synchronises or reads device memory on the
 * host, so all can be captured in a graph. */
#ifndef HX_GPU_CUDA_KERNELS_KERNELS_H
#define HX_GPU_CUDA_KERNELS_KERNELS_H

#include <cuda_runtime_api.h>

#ifdef __cplusplus
extern "C" {
#endif

#include "gpu/device/device.h"

/* What one compute stream's kernels share: scratch memory and a cuBLASLt handle. These two do allocate and free. */
typedef struct hx_cuda_launcher hx_cuda_launcher;
const char *hx_cuda_launcher_open(cudaStream_t stream, hx_cuda_launcher **launcher_out);
void hx_cuda_launcher_close(hx_cuda_launcher *launcher);

/* A matrix lies as gpu/cuda/kernels/weight_rows.h says. */
const char *hx_cuda_launch(hx_cuda_launcher *launcher, const hx_kernel *kernel);
/* As hx_stream_launch_fused, where both have rows. */
const char *hx_cuda_launch_fused(hx_cuda_launcher *launcher, const hx_kernel *producer, const hx_kernel *product);

/* One kernel for the whole batch. The device reads `copies` when it runs, so the list is in pinned memory. */
const char *hx_cuda_copy_batch(cudaStream_t stream, const hx_copy *copies, size_t count, size_t largest_bytes);

/* Floats `first` to `first + floats` of every buffer become their sum, added in order. The list is free on return. */
const char *hx_cuda_sum_buffers(cudaStream_t stream, float *const *buffers, uint32_t count, size_t first,
                                size_t floats);

#ifdef __cplusplus
}
#endif
#endif
