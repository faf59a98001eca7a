/* The vector kernel sets of this architecture. Use one only on a CPU that has its instructions. */
#ifndef HX_GPU_HOST_VECTOR_VECTOR_H
#define HX_GPU_HOST_VECTOR_VECTOR_H

#include "gpu/host/kernels/kernels.h"

#if defined(__x86_64__)
extern const hx_host_kernels hx_avx512_kernels, hx_avx2_kernels;
#elif defined(__aarch64__)
extern const hx_host_kernels hx_neon_kernels;
#endif

#endif
