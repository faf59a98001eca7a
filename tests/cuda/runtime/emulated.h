/* A stand-in for the CUDA driver, the CUDA runtime and NCCL, for tests. Queued work runs on the CPU as late as the API
 * allows: only when something that depends on it is awaited. A call that breaks a rule of the real API, or that would
 * block for ever, ends the process with a message. The environment sets it up:
 *
 *   EMULATED_GPUS         how many (4)
 *   EMULATED_PEER_ACCESS  0 if they cannot reach each other's memory
 *   EMULATED_CAPABILITY   the compute capability, times ten (90)
 *   EMULATED_COHERENT     1 for a host link like Grace's
 *   EMULATED_TAKEN_MIB    what another process has of the last GPU's 1 GiB; allocations must then fit in the rest
 *   EMULATED_PINNABLE_GIB how much host memory can be registered in all
 *   EMULATED_NCCL_VERSION as NCCL_VERSION_CODE
 *   EMULATED_FAIL_CALL    the Nth call fails
 *   EMULATED_FAULT_WORK   the Nth kernel or copy faults, which ends its device
 *   EMULATED_HANG_WORK    the Nth kernel or copy never ends
 *   EMULATED_ABSENT_RANK  a rank never arrives at the Nth NCCL exchange
 *   EMULATED_BROKEN_LINK  the Nth NCCL exchange stops with an asynchronous error
 *   EMULATED_BLOCKED_GROUP the Nth ncclGroupEnd never returns, as when a peer does not come to connect
 *
 * Ranks in other processes are reached through files in the working directory, which the processes must share.
 *
 * It prints "emulator: injected" when a failure is injected. Where the library is preloaded, the monotonic
 * clock jumps ahead by a minute while stuck work is polled, so that the real deadline passes at once. */
#ifndef HX_TESTS_CUDA_EMULATED_H
#define HX_TESTS_CUDA_EMULATED_H

#include <cuda_runtime_api.h>

#ifdef __cplusplus
extern "C" {
#endif

/* Launches a kernel: `run` is called later in stream order, once for each launch if it is captured, and then `release`
 * unless that is NULL. One runs at a time in the process, and only then can device memory be touched. A launch that
 * fails leaves its error for cudaGetLastError. */
void hx_emulated_enqueue(cudaStream_t stream, void (*run)(void *), void *argument, void (*release)(void *));

/* Ends the process unless the current device's kernels can reach the bytes: within one allocation, or in registered
 * ranges that adjoin. */
void hx_emulated_check_range(const void *start, size_t bytes);

/* The Nth call from now on that allocates finds no memory, or with 0 none does. Returns whether the last one that was
 * asked for has come. Kernels count as not loaded yet. */
int hx_emulated_run_out(unsigned place);
/* Comes before a kernel's launch. CUDA loads it the first time on each device, which allocates. */
cudaError_t hx_emulated_load_kernel(const void *kernel, cudaStream_t stream);

/* Makes host memory pass for an allocation on that device, which the host can still touch. An engine on the CPU can
 * then export its tensors by CUDA IPC. */
void hx_emulated_adopt(void *start, size_t bytes, int device);

#ifdef __cplusplus
}
#endif
#endif
