/* Kernels with the faults that the shim promises to expose. `shim_check CASE` prints what came of one. */
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>

namespace
{

__global__ void barrier_in_one_warp()
{
    if (threadIdx.x < hx::WARP)
        __syncthreads();
}

__global__ void shuffle_in_odd_lanes()
{
    if (threadIdx.x % 2)
        __shfl_xor_sync(hx::ALL_LANES, 1.0F, 2);
}

/* What one block leaves behind, the next must not find. */
__global__ void read_unwritten()
{
    if (threadIdx.x == 0) {
        printf("%s ", isnan(*hx::shared_memory<float>()) ? "poison" : "stale");
        *hx::shared_memory<float>() = 1;
    }
}

__global__ void overrun_shared()
{
    hx::shared_memory<uint4>()[1] = {};
}

__global__ void store_misaligned()
{
    *reinterpret_cast<uint2 *>(hx::shared_memory<char>() + 4) = {};
}

__global__ void print_order()
{
    if (threadIdx.x % (hx::WARP - 1) == 0)
        printf("%u:%u ", blockIdx.x, threadIdx.x);
}

const struct {
    const char *name;
    void (*kernel)();
    dim3 grid;
    uint32_t threads, shared_bytes;
} cases[] = {{"barrier", barrier_in_one_warp, 1, 64, 0}, {"shuffle", shuffle_in_odd_lanes, 1, 32, 0},
             {"poison", read_unwritten, 2, 32, 16},      {"overrun", overrun_shared, 1, 32, 16},
             {"alignment", store_misaligned, 1, 32, 16}, {"order", print_order, 2, 64, 0},
             {"grid", print_order, {1, 65536}, 32, 0},   {"threads", print_order, 1, 1056, 0},
             {"shared", print_order, 1, 32, 49153}};

void report_signal(int)
{
    fputs("stopped by a signal\n", stderr); // NOLINT(bugprone-signal-handler): the kernel itself raised it
    _Exit(0);
}

} // namespace

int main(int argc, char **argv)
{
    const int fatal[] = {SIGABRT, SIGSEGV, SIGILL, SIGTRAP};
    for (int number : fatal)
        signal(number, report_signal);
    cudaStream_t stream;
    if (argc != 2 || cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking) != cudaSuccess)
        return 2;
    for (const auto &each : cases)
        if (!strcmp(each.name, argv[1]))
            if (const char *why =
                    HX_LAUNCH(hx::geometry(stream, each.grid, each.threads, each.shared_bytes), each.kernel))
                printf("refused: %s\n", why);
    return cudaStreamSynchronize(stream) != cudaSuccess;
}
