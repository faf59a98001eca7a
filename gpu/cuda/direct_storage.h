/* GPUDirect Storage, through cuFile. gpu/device/rows.h has the contracts. Any thread. */
#ifndef HX_GPU_CUDA_DIRECT_STORAGE_H
#define HX_GPU_CUDA_DIRECT_STORAGE_H

#include "gpu/device/rows.h"

hx_status hx_cuda_direct_register(hx_gpu *gpu, void *memory, size_t bytes);
void hx_cuda_direct_deregister(hx_gpu *gpu, void *memory);
hx_status hx_cuda_file_open(const char *path, hx_gpu_file **file_out);
void hx_cuda_file_close(hx_gpu_file *file);
hx_status hx_cuda_file_read(hx_gpu *gpu, void *memory, const hx_direct_read *read);

#endif
