/* Batched copies. gpu/device/device.h has the contracts. */
#ifndef HX_GPU_CUDA_COPY_H
#define HX_GPU_CUDA_COPY_H

#include "gpu/cuda/stream.h"

hx_status hx_cuda_copy(hx_cuda_stream *stream, const hx_copy *copies, size_t count);

#endif
