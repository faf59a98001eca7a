/* Runs a kernel's grid, there and then. */
#ifndef HX_TESTS_CUDA_SIMT_GRID_H
#define HX_TESTS_CUDA_SIMT_GRID_H

#include "tests/cuda/simt/simt.h"

namespace simt
{

constexpr size_t MAX_THREADS = 1024;

extern size_t shared_bytes; /* of the running block */

/* Blocks are one-dimensional, and whole warps. One call at a time. */
void run_grid(const cudaLaunchConfig_t &config, void (*thread)(void *), void *call);

} // namespace simt
#endif
