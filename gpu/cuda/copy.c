/* A call to the copy engines costs microseconds, which is more than a block's slice takes to move. So one kernel moves
 * a whole batch, and the engines get only a few large pieces and those that the kernel cannot reach. */
#include "gpu/cuda/copy.h"

#include "base/arith.h"
#include "gpu/cuda/failure.h"
#include "gpu/cuda/memory.h"
#include "gpu/cuda/pinned.h"

enum { FEW_PIECES = 8, LARGE_BYTES = 256 << 10 };

static bool suits_engines(const hx_copy *copies, size_t count)
{
    if (count > FEW_PIECES)
        return false;
    size_t bytes = 0;
    for (size_t i = 0; i < count; i++)
        bytes += copies[i].bytes;
    return bytes >= count * LARGE_BYTES;
}

/* The driver goes through host memory between GPUs that have no peer access. */
static hx_status copy_by_engine(hx_cuda_stream *stream, const hx_copy *copy)
{
    HX_TRY(hx_cuda_stream_admit(stream, 0));
    return hx_cuda_copy_in_pieces(stream->device, stream->handle, copy);
}

static bool kernel_reaches(const hx_cuda_stream *stream, const hx_copy *copy)
{
    return hx_cuda_reaches(stream->device, copy->to) && hx_cuda_reaches(stream->device, copy->from);
}

static hx_status copy_by_kernel(hx_cuda_stream *stream, const hx_copy *copies, size_t count)
{
    HX_TRY(hx_cuda_stream_admit(stream, count));
    hx_copy *list = stream->copy_lists + stream->slot * HX_CUDA_SLOT_COPIES + stream->slot_copies;
    size_t listed = 0, largest_bytes = 0;
    for (const hx_copy *copy = copies; copy < copies + count; copy++) {
        if (copy->bytes && kernel_reaches(stream, copy)) {
            list[listed++] = *copy;
            largest_bytes = HX_MAX(largest_bytes, copy->bytes);
        }
    }
    stream->slot_copies += listed;
    if (listed)
        HX_TRY(hx_cuda_check_kernel(stream->device, hx_cuda_copy_batch(stream->handle, list, listed, largest_bytes)));
    for (const hx_copy *copy = copies; listed < count && copy < copies + count; copy++)
        if (copy->bytes && !kernel_reaches(stream, copy))
            HX_TRY(copy_by_engine(stream, copy));
    return HX_OK;
}

hx_status hx_cuda_copy(hx_cuda_stream *stream, const hx_copy *copies, size_t count)
{
    if (suits_engines(copies, count)) {
        for (size_t i = 0; i < count; i++)
            HX_TRY(copy_by_engine(stream, &copies[i]));
        return HX_OK;
    }
    for (size_t first = 0; first < count; first += HX_CUDA_SLOT_COPIES)
        HX_TRY(copy_by_kernel(stream, copies + first, HX_MIN(count - first, (size_t)HX_CUDA_SLOT_COPIES)));
    return HX_OK;
}
