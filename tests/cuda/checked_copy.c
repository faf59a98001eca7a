/* The emulated module is linked with this around hx_cuda_copy_batch. Page protection cannot tell pinned memory from
 * any other, so each list and piece is checked here, when the kernel is about to read them. */
#include "gpu/cuda/kernels/kernels.h"
#include "tests/cuda/runtime/emulated.h"

#include <stdlib.h>

typedef struct batch {
    const hx_copy *copies;
    size_t count;
} batch;

typedef const char *copy_batch(cudaStream_t stream, const hx_copy *copies, size_t count, size_t largest_bytes);
copy_batch real_copy_batch __asm__("__real_hx_cuda_copy_batch");
copy_batch checked_copy_batch __asm__("__wrap_hx_cuda_copy_batch");

static void check_batch(void *argument)
{
    const batch *due = argument;
    hx_emulated_check_range(due->copies, due->count * sizeof(hx_copy));
    for (const hx_copy *copy = due->copies; copy < due->copies + due->count; copy++) {
        hx_emulated_check_range(copy->to, copy->bytes);
        hx_emulated_check_range(copy->from, copy->bytes);
    }
}

const char *checked_copy_batch(cudaStream_t stream, const hx_copy *copies, size_t count, size_t largest_bytes)
{
    batch *due = malloc(sizeof *due);
    if (!due)
        return "out of memory";
    *due = (batch){copies, count};
    hx_emulated_enqueue(stream, check_batch, due, free);
    return real_copy_batch(stream, copies, count, largest_bytes);
}
