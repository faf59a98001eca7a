/* Preloaded ahead of the CUDA emulator, this drops every copy and kernel, so that only the host's work is left. */
#include "tests/cuda/runtime/emulated.h"

#pragma GCC diagnostic ignored "-Wunused-parameter"
// NOLINTBEGIN(misc-unused-parameters, readability-non-const-parameter): the signatures are CUDA's

cudaError_t cudaMemcpyAsync(void *dst, const void *src, size_t count, enum cudaMemcpyKind kind, cudaStream_t stream)
{
    return cudaSuccess;
}

cudaError_t cudaMemcpy2DAsync(void *dst, size_t dpitch, const void *src, size_t spitch, size_t width, size_t height,
                              enum cudaMemcpyKind kind, cudaStream_t stream)
{
    return cudaSuccess;
}

/* Its parameters differ between releases of CUDA. */
cudaError_t skip_batch(void) __asm__("cudaMemcpyBatchAsync");
cudaError_t skip_batch(void)
{
    return cudaSuccess;
}

void hx_emulated_enqueue(cudaStream_t stream, void (*run)(void *), void *argument, void (*release)(void *))
{
    if (release)
        release(argument);
}
// NOLINTEND(misc-unused-parameters, readability-non-const-parameter)
