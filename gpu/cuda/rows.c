#include "gpu/cuda/rows.h"

#include "gpu/cuda/direct_storage.h"
#include "gpu/cuda/failure.h"
#include "gpu/cuda/kernels/rows.h"
#include "gpu/cuda/stream.h"

/* A call of its own costs the host about as much as this many entries of a batch. */
enum { ENTRIES_PER_CALL = 6, BATCH_ENTRIES = 512 };
/* A copy of this size gains nothing from a batch. */
enum { LONG_COPY_BYTES = 4 << 20 };

typedef struct entry_batch {
    hx_cuda_stream *stream;
    size_t count;
    void *to[BATCH_ENTRIES];
    const void *from[BATCH_ENTRIES];
    size_t bytes[BATCH_ENTRIES];
} entry_batch;

static hx_status submit_entries(entry_batch *batch)
{
    size_t count = batch->count, first = 0;
    if (!count)
        return HX_OK;
    batch->count = 0;
    struct cudaMemcpyAttributes attributes = {.srcAccessOrder = cudaMemcpySrcAccessOrderStream,
                                              .flags = cudaMemcpyFlagPreferOverlapWithCompute};
    hx_cuda_stream *stream = batch->stream;
    HX_TRY(hx_cuda_stream_admit(stream, 0));
#if CUDART_VERSION < 13000
    size_t failed;
    return HX_CUDA(stream->device, cudaMemcpyBatchAsync(batch->to, (void **)batch->from, batch->bytes, count,
                                                        &attributes, &first, 1, &failed, stream->handle));
#else
    return HX_CUDA(stream->device, cudaMemcpyBatchAsync(batch->to, batch->from, batch->bytes, count, &attributes,
                                                        &first, 1, stream->handle));
#endif
}

static hx_status add_copy(entry_batch *batch, const hx_dma *copy, bool to_device)
{
    hx_cuda_stream *stream = batch->stream;
    char *to = to_device ? copy->device : copy->host;
    const char *from = to_device ? copy->host : copy->device;
    size_t to_pitch = to_device ? copy->device_pitch : copy->host_pitch;
    size_t from_pitch = to_device ? copy->host_pitch : copy->device_pitch;
    enum cudaMemcpyKind kind = to_device ? cudaMemcpyHostToDevice : cudaMemcpyDeviceToHost;
    if (copy->height == 1 && copy->width >= LONG_COPY_BYTES) {
        HX_TRY(hx_cuda_stream_admit(stream, 0));
        return HX_CUDA(stream->device, cudaMemcpyAsync(to, from, copy->width, kind, stream->handle));
    }
    if (copy->height >= ENTRIES_PER_CALL) {
        HX_TRY(hx_cuda_stream_admit(stream, 0));
        return HX_CUDA(stream->device, cudaMemcpy2DAsync(to, to_pitch, from, from_pitch, copy->width, copy->height,
                                                         kind, stream->handle));
    }
    for (size_t run = 0; run < copy->height; run++) {
        batch->to[batch->count] = to + run * to_pitch;
        batch->from[batch->count] = from + run * from_pitch;
        batch->bytes[batch->count] = copy->width;
        if (++batch->count == BATCH_ENTRIES)
            HX_TRY(submit_entries(batch));
    }
    return HX_OK;
}

static hx_status dma(hx_stream *stream, const hx_dma *copies, size_t count, bool to_device)
{
    entry_batch batch;
    batch.stream = (hx_cuda_stream *)stream;
    batch.count = 0;
    for (size_t i = 0; i < count; i++)
        HX_TRY(add_copy(&batch, &copies[i], to_device));
    return submit_entries(&batch);
}

static hx_status move_rows(hx_stream *base, const hx_row_move *move)
{
    hx_cuda_stream *stream = (hx_cuda_stream *)base;
    for (uint32_t layer = 0; layer < move->layers.count; layer += HX_CUDA_MOVED_LAYERS) {
        for (uint32_t block = 0; block < move->block_count; block += HX_CUDA_MOVED_BLOCKS) {
            hx_row_move some = *move;
            some.layers =
                (hx_range){move->layers.first + layer, HX_MIN(move->layers.count - layer, HX_CUDA_MOVED_LAYERS)};
            some.blocks += block;
            some.block_count = HX_MIN(move->block_count - block, HX_CUDA_MOVED_BLOCKS);
            some.packed += block * move->packed_block_stride + layer * move->packed_layer_stride;
            for (uint32_t plane = 0; plane < move->layout->plane_count; plane++) {
                HX_TRY(hx_cuda_stream_admit(stream, 0));
                HX_TRY(hx_cuda_check_kernel(stream->device, hx_cuda_move_plane(stream->handle, &some, plane)));
            }
        }
    }
    return HX_OK;
}

static hx_status hash_rows(hx_stream *base, const char *rows, size_t row_bytes, size_t count, const uint8_t *secret,
                           uint64_t *seeds)
{
    hx_cuda_stream *stream = (hx_cuda_stream *)base;
    HX_TRY(hx_cuda_stream_admit(stream, 0));
    return hx_cuda_check_kernel(stream->device,
                                hx_cuda_hash_rows(stream->handle, rows, row_bytes, count, secret, seeds));
}

static bool drain(hx_stream *base)
{
    const hx_cuda_stream *stream = (const hx_cuda_stream *)base;
    hx_cuda_await_stream(stream->device, stream->handle);
    bool ended = cudaStreamQuery(stream->handle) != cudaErrorNotReady;
    cudaGetLastError();
    return ended;
}

const hx_row_backend hx_cuda_rows = {
    .dma = dma,
    .move_rows = move_rows,
    .hash_rows = hash_rows,
    .drain = drain,
    .direct_register = hx_cuda_direct_register,
    .direct_deregister = hx_cuda_direct_deregister,
    .file_open = hx_cuda_file_open,
    .file_close = hx_cuda_file_close,
    .file_read = hx_cuda_file_read,
};
