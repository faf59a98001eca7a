/* Pinned host memory. gpu/device/device.h has the contracts. Any thread.
 *
 * The driver refuses to register 512 GiB in one call, so a large range is registered in pieces, which end where the
 * address is a multiple of HX_CUDA_PIECE_BYTES. A kernel reads and writes across those ends. A copy by the copy engines
 * must stay within one piece: from the first byte of its first row to the last byte of its last. */
#ifndef HX_GPU_CUDA_PINNED_H
#define HX_GPU_CUDA_PINNED_H

#include "gpu/cuda/state.h"

enum { HX_CUDA_PIECE_BYTES = 1 << 30 };

hx_status hx_cuda_pin(hx_gpu *gpu, void *memory, size_t bytes);
void hx_cuda_unpin(hx_gpu *gpu, void *memory, size_t bytes);

/* How many of the bytes from `start` on lie in its piece. */
static inline size_t hx_cuda_in_piece(const void *start, size_t bytes)
{
    size_t left = HX_CUDA_PIECE_BYTES - (uintptr_t)start % HX_CUDA_PIECE_BYTES;
    return bytes < left ? bytes : left;
}

/* One copy by the copy engines, cut where either side passes from one piece to the next. */
hx_status hx_cuda_copy_in_pieces(const hx_cuda_device *device, cudaStream_t stream, const hx_copy *copy);

#endif
