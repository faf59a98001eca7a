/* Collectives, on streams of their own: through NCCL, or by copies where ranks share a GPU, which NCCL refuses.
 * gpu/device/device.h has the contracts. */
#ifndef HX_GPU_CUDA_EXCHANGE_H
#define HX_GPU_CUDA_EXCHANGE_H

#include "gpu/device/backend.h"

enum { HX_CUDA_STAGING_FLOATS = 1 << 18 };

hx_status hx_cuda_collective(const hx_collective *all);

#endif
