/* Runs a kernel's grid, there and then. */
#ifndef HX_TESTS_CUDA_SIMT_GRID_H
#define HX_TESTS_CUDA_SIMT_GRID_H

#include "tests/cuda/simt/simt.h"

namespace simt
{

/* Shared memory is that of the smallest GPUs that run sm_80 code. */
constexpr size_t MAX_THREADS = 1024, MAX_SHARED_BYTES = 101376;

/* Blocks are one-dimensional, and whole warps. One call at a time. */
void run_grid(const cudaLaunchConfig_t &config, void (*thread)(void *), void *call);

} // namespace simt
#endif
