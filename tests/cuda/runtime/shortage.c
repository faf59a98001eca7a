/* Makes one allocation fail, of all those that the real runtime makes, also behind the caller's back. */
#include "tests/cuda/runtime/emulator.h"

enum { MAX_KERNELS = 1024 };

static unsigned countdown;
static bool has_run_out;
static struct {
    size_t count;
    const void *kernels[MAX_KERNELS];
} loaded[MAX_GPUS];

int hx_emulated_run_out(unsigned place)
{
    LOCKED();
    bool had_run_out = has_run_out;
    countdown = place;
    has_run_out = false;
    for (size_t device = 0; place && device < MAX_GPUS; device++)
        loaded[device].count = 0;
    return had_run_out;
}

bool runs_out(void)
{
    if (!countdown || --countdown)
        return false;
    return has_run_out = true;
}

cudaError_t hx_emulated_load_kernel(const void *kernel, cudaStream_t stream)
{
    LOCKED();
    for (size_t i = 0; i < loaded[current_device].count; i++)
        if (loaded[current_device].kernels[i] == kernel)
            return cudaSuccess;
    if (runs_out()) {
        invalidate_capture(stream);
        return reply(cudaErrorMemoryAllocation);
    }
    if (loaded[current_device].count == MAX_KERNELS)
        misuse("there are more kernels than the emulator has room for");
    loaded[current_device].kernels[loaded[current_device].count++] = kernel;
    return cudaSuccess;
}
