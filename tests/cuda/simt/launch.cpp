/* Refuses the launches that a GPU would, and queues the rest on the stand-in runtime's streams. */
#include "tests/cuda/runtime/emulated.h"
#include "tests/cuda/simt/grid.h"

#include <map>
#include <mutex>
#include <stdlib.h>

namespace
{

constexpr size_t DEFAULT_SHARED_BYTES = 49152;

/* The shared memory that kernels have asked for, on each device. */
std::mutex allowance_lock;
std::map<std::pair<int, const void *>, size_t> allowances;

size_t &allowance(const void *kernel)
{
    int device = 0;
    cudaGetDevice(&device);
    return allowances.try_emplace({device, kernel}, DEFAULT_SHARED_BYTES).first->second;
}

bool is_hopper()
{
    const char *capability = getenv("EMULATED_CAPABILITY");
    return !capability || !strcmp(capability, "90");
}

/* Other cards get what the smallest of them have. */
size_t most_shared_bytes()
{
    return (is_hopper() ? 227 : 99) * size_t{1024};
}

const char *refusal(const cudaLaunchConfig_t &config, const void *kernel)
{
    dim3 grid = config.gridDim, block = config.blockDim;
    if (!grid.x || !grid.y || !grid.z || grid.x > INT32_MAX || grid.y > UINT16_MAX || grid.z > UINT16_MAX)
        return "the grid is empty or too large";
    if (!block.x || block.x > simt::MAX_THREADS || block.x % hx::WARP || block.y != 1 || block.z != 1)
        return "the block is not one row of 1 to 32 whole warps";
    std::lock_guard<std::mutex> hold(allowance_lock);
    return config.dynamicSmemBytes > allowance(kernel) ? "more shared memory than the kernel is allowed" : nullptr;
}

struct queued_grid {
    cudaLaunchConfig_t config;
    void (*thread)(void *);
    void *call;
    void (*release)(void *);
};

void run_queued(void *argument)
{
    const auto *grid = static_cast<queued_grid *>(argument);
    simt::run_grid(grid->config, grid->thread, grid->call);
}

void release_queued(void *argument)
{
    auto *grid = static_cast<queued_grid *>(argument);
    grid->release(grid->call);
    delete grid;
}

} // namespace

const char *simt::launch(const cudaLaunchConfig_t &config, const void *kernel, void (*thread)(void *), void *call,
                         void (*release)(void *))
{
    if (const char *why = refusal(config, kernel)) {
        release(call);
        return why;
    }
    if (const char *why = hx::failure(hx_emulated_load_kernel(kernel, config.stream))) {
        release(call);
        return why;
    }
    hx_emulated_enqueue(config.stream, run_queued, new queued_grid{config, thread, call, release}, release_queued);
    return hx::failure(cudaGetLastError());
}

/* Only kernels that need sm_90a are asked for their threads. Built for another card, they take one warp. */
cudaError_t cudaFuncGetAttributes(cudaFuncAttributes *attr, const void *)
{
    *attr = {};
    attr->ptxVersion = 90;
    attr->maxThreadsPerBlock = is_hopper() ? simt::MAX_THREADS : hx::WARP;
    return cudaSuccess;
}

cudaError_t cudaFuncSetAttribute(const void *func, cudaFuncAttribute attr, int value)
{
    if (attr != cudaFuncAttributeMaxDynamicSharedMemorySize || static_cast<size_t>(value) > most_shared_bytes())
        return cudaErrorInvalidValue;
    std::lock_guard<std::mutex> hold(allowance_lock);
    allowance(func) = value;
    return cudaSuccess;
}
