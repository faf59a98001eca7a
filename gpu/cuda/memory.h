/* Device memory, other processes' too, and weights. gpu/device/device.h has the contracts. */
#ifndef HX_GPU_CUDA_MEMORY_H
#define HX_GPU_CUDA_MEMORY_H

#include "gpu/cuda/state.h"

hx_status hx_cuda_free_bytes(hx_gpu *gpu, uint32_t rank, uint64_t *bytes_out);
hx_status hx_cuda_alloc(hx_gpu *gpu, uint32_t rank, size_t bytes, void **memory_out);
void hx_cuda_free(hx_gpu *gpu, uint32_t rank, void *memory, size_t bytes);
hx_status hx_cuda_import(hx_gpu *gpu, uint32_t rank, const hx_ipc_handle *handle, void **memory_out, size_t *bytes_out);
void hx_cuda_unimport(hx_gpu *gpu, uint32_t rank, void *memory);
size_t hx_cuda_matrix_bytes(const hx_gpu *gpu, const hx_matrix *matrix);
hx_status hx_cuda_matrix_write(hx_gpu *gpu, uint32_t rank, const hx_matrix *matrix, uint32_t first_output,
                               uint32_t count, const void *rows, size_t pitch_bytes);

/* Whether the device's kernels can use an address in device or pinned memory. */
bool hx_cuda_reaches(const hx_cuda_device *device, const void *address);

#endif
