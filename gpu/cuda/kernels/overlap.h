/* Lets a kernel start while the one before it on the stream still runs: CUDA's programmatic dependent launch, from
 * compute capability 9.0. That hides the gap between two small kernels, and lets a product fetch weights early. */
#ifndef HX_GPU_CUDA_KERNELS_OVERLAP_H
#define HX_GPU_CUDA_KERNELS_OVERLAP_H

#include "gpu/cuda/kernels/launcher.h"

namespace hx
{

constexpr int OVERLAP_PTX_VERSION = 90;

/* For a kernel whose every thread calls follow_previous_kernel. */
inline cudaLaunchConfig_t overlapping(const hx_cuda_launcher &launcher, cudaLaunchConfig_t config)
{
    static cudaLaunchAttribute early = [] {
        cudaLaunchAttribute attribute = {};
        attribute.id = cudaLaunchAttributeProgrammaticStreamSerialization;
        attribute.val.programmaticStreamSerializationAllowed = 1;
        return attribute;
    }();
    config.attrs = &early;
    config.numAttrs = launcher.overlaps_kernels;
    return config;
}

/* Waits until the previous kernel has ended, and lets the next one start. Before this, a thread may touch no global
 * memory but weights, and may not return. */
__device__ __forceinline__ void follow_previous_kernel()
{
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.wait;" ::: "memory");
    asm volatile("griddepcontrol.launch_dependents;");
#endif
}

} // namespace hx
#endif
