/* Lets a C++ compiler build the CUDA kernels: included ahead of each, it defines CUDA's built-in names and all that
 * gpu/cuda/kernels/hardware.h leaves to nvcc. One block runs at a time, and each of its threads is a fiber. */
#ifndef HX_TESTS_CUDA_SIMT_SIMT_H
#define HX_TESTS_CUDA_SIMT_SIMT_H

#include "gpu/cuda/kernels/hardware.h"

#include <math.h>
#include <string.h>

namespace simt
{

extern uint3 thread_index, block_index;
extern dim3 block_size, grid_size;
extern char *shared;

/* Where in the source a thread waits. */
struct site {
    const char *file;
    int line;
};

inline site caller(const char *file = __builtin_FILE(), int line = __builtin_LINE())
{
    return {file, line};
}

/* Prints what a kernel did wrong, and aborts. */
[[noreturn]] void fail(const char *what, site where = {"", 0});
void meet_block(site where);
/* Once a warp's lanes have all come, `exchange` runs on their 32 operands. */
void meet_warp(void (*exchange)(void *const *operands), void *operand, site where);

/* `call` is one thread's work. It is kept until `release`. */
const char *launch(const cudaLaunchConfig_t &config, const void *kernel, void (*thread)(void *), void *call,
                   void (*release)(void *));

template <typename... Parameters, typename... Arguments>
const char *bind_and_launch(const cudaLaunchConfig_t &config, void (*kernel)(Parameters...), Arguments... arguments)
{
    auto bound = [=] { kernel(arguments...); };
    using call = decltype(bound);
    return launch(
        config, reinterpret_cast<const void *>(kernel), [](void *it) { (*static_cast<call *>(it))(); }, new call(bound),
        [](void *it) { delete static_cast<call *>(it); });
}

uint32_t shuffle_xor(uint32_t mask, uint32_t bits, uint32_t distance, site where);
void multiply_tiles(hx_dtype dtype, uint4 a, uint2 b, float2 &top, float2 &bottom, site where);
void copy_async(void *to, const void *from, uint32_t bytes, bool wanted);
void commit_copies();
void await_copies(uint32_t newest);
/* Drops the copies that this thread never waited for. */
void forget_copies();

} // namespace simt

#define HX_LAUNCH(...) simt::bind_and_launch(__VA_ARGS__)

inline const uint3 &threadIdx = simt::thread_index, &blockIdx = simt::block_index;
inline const dim3 &blockDim = simt::block_size, &gridDim = simt::grid_size;

// NOLINTBEGIN(bugprone-reserved-identifier): these are CUDA's names
#define __launch_bounds__(...)

inline void __syncthreads(simt::site where = simt::caller())
{
    simt::meet_block(where);
}

template <typename T> T __shfl_xor_sync(uint32_t mask, T value, int distance, simt::site where = simt::caller())
{
    return __builtin_bit_cast(T, simt::shuffle_xor(mask, __builtin_bit_cast(uint32_t, value), distance, where));
}

/* Each hex digit of `choice` picks one of the eight bytes. */
inline uint32_t __byte_perm(uint32_t low, uint32_t high, uint32_t choice)
{
    uint64_t bytes = static_cast<uint64_t>(high) << 32 | low;
    auto pick = [=](uint32_t i) { return static_cast<uint32_t>(bytes >> (choice >> 4 * i & 7) * 8 & 0xff) << 8 * i; };
    return pick(0) | pick(1) | pick(2) | pick(3);
}
// NOLINTEND(bugprone-reserved-identifier)

/* One thread runs at a time. */
inline uint32_t atomicAdd(uint32_t *sum, uint32_t value)
{
    return (*sum += value) - value;
}

namespace hx
{

using simt::commit_copies;

template <typename T> T *shared_memory()
{
    return reinterpret_cast<T *>(simt::shared);
}

template <uint32_t BYTES> void copy_async(void *to, const void *from, bool wanted)
{
    simt::copy_async(to, from, BYTES, wanted);
}

template <uint32_t NEWEST> void await_copies()
{
    simt::await_copies(NEWEST);
}

template <hx_dtype DTYPE>
void multiply_tiles(uint4 a, uint2 b, float2 &top, float2 &bottom, simt::site where = simt::caller())
{
    simt::multiply_tiles(DTYPE, a, b, top, bottom, where);
}

} // namespace hx

#include "tests/cuda/simt/tensor_cores.h"

#endif
