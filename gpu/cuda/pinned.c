/* Most of the time of a registration goes to zeroing new pages, which the driver does on the calling thread. So a
 * thread on each core backs a piece and then registers it. */
#include "gpu/cuda/pinned.h"

#include "base/arith.h"
#include "base/size.h"
#include "gpu/cuda/failure.h"
#include "gpu/cuda/stream.h"

#include <linux/mman.h>
#include <stdlib.h>
#include <sys/mman.h>

enum { MAX_THREADS = 64 };

typedef struct host_piece {
    hx_job job;
    const hx_cuda_device *device;
    _Atomic cudaError_t *first_error; /* of all the pieces */
    char *start;
    size_t bytes;
    bool registered;
} host_piece;

/* A range that needs no cut gets none, wherever it lies. */
static size_t piece_bytes(const char *memory, size_t bytes, size_t offset)
{
    return bytes <= HX_CUDA_PIECE_BYTES ? bytes : hx_cuda_in_piece(memory + offset, bytes - offset);
}

static void register_piece(hx_job *job)
{
    host_piece *own = (host_piece *)job;
    if (*own->first_error != cudaSuccess)
        return;
    madvise(own->start, own->bytes, MADV_POPULATE_WRITE); /* if it fails, the driver backs the pages or says why not */
    cudaError_t error = cudaSetDevice(own->device->ordinal), none = cudaSuccess;
    if (error == cudaSuccess)
        error = cudaHostRegister(own->start, own->bytes, cudaHostRegisterPortable | cudaHostRegisterMapped);
    cudaGetLastError();
    own->registered = error == cudaSuccess;
    atomic_compare_exchange_strong(own->first_error, &none, error);
}

static void register_pieces(host_piece *pieces, size_t count)
{
    hx_worker *pool = NULL;
    size_t threads = HX_MIN(HX_MIN(count, hx_host_cores()), MAX_THREADS);
    bool pooled = threads > 1 && hx_worker_open_pool("pin", threads, HX_SLICE_UNSET, &pool) == HX_OK;
    for (host_piece *each = pieces; each < pieces + count; each++) {
        if (pooled)
            hx_worker_post(pool, &each->job);
        else
            register_piece(&each->job);
    }
    hx_worker_close(pool, INT64_MAX);
}

hx_status hx_cuda_pin(hx_gpu *gpu, void *memory, size_t bytes)
{
    const hx_cuda_device *device = hx_cuda_device_of(gpu, 0);
    HX_TRY(hx_cuda_enter(device));
    _Atomic cudaError_t error = cudaSuccess;
    host_piece *pieces = calloc(bytes / HX_CUDA_PIECE_BYTES + 2, sizeof *pieces);
    if (!pieces)
        return HX_OUT_OF_MEMORY();
    size_t count = 0;
    for (size_t offset = 0; offset < bytes; offset += pieces[count++].bytes)
        pieces[count] = (host_piece){.job.run = register_piece,
                                     .device = device,
                                     .first_error = &error,
                                     .start = (char *)memory + offset,
                                     .bytes = piece_bytes(memory, bytes, offset)};
    register_pieces(pieces, count);
    if (error != cudaSuccess && count > 1 && hx_cuda_can_release(device))
        for (const host_piece *each = pieces; each < pieces + count; each++)
            if (each->registered)
                HX_CUDA(device, cudaHostUnregister(each->start));
    free(pieces);
    if (error == cudaSuccess)
        return HX_OK;
    return HX_FAIL(HX_NO_MEMORY, "cannot pin %s of host memory for the GPUs: %s; lower --dram",
                   hx_size_format(bytes).text, cudaGetErrorString(error));
}

void hx_cuda_unpin(hx_gpu *gpu, void *memory, size_t bytes)
{
    const hx_cuda_device *device = hx_cuda_device_of(gpu, 0);
    if (!hx_cuda_can_release(device))
        return;
    for (size_t offset = 0; offset < bytes; offset += piece_bytes(memory, bytes, offset))
        HX_CUDA(device, cudaHostUnregister((char *)memory + offset));
}

hx_status hx_cuda_copy_in_pieces(const hx_cuda_device *device, cudaStream_t stream, const hx_copy *copy)
{
    for (size_t done = 0, bytes; done < copy->bytes; done += bytes) {
        char *to = (char *)copy->to + done;
        const char *from = (const char *)copy->from + done;
        bytes = hx_cuda_in_piece(to, hx_cuda_in_piece(from, copy->bytes - done));
        HX_TRY(HX_CUDA(device, cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, stream)));
    }
    return HX_OK;
}
