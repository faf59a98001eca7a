/* Forwards each call to the devices' back end. */
#include "gpu/device/rows.h"

#include "gpu/device/backend.h"

hx_status hx_stream_dma(hx_stream *stream, const hx_dma *copies, size_t count, bool to_device)
{
    return stream->gpu->backend->rows->dma(stream, copies, count, to_device);
}

hx_status hx_stream_move_rows(hx_stream *stream, const hx_row_move *move)
{
    return stream->gpu->backend->rows->move_rows(stream, move);
}

hx_status hx_stream_hash_rows(hx_stream *stream, const char *rows, size_t row_bytes, size_t count,
                              const uint8_t *secret, uint64_t *seeds)
{
    assert(count && row_bytes && row_bytes % HX_HASHED_ROW_UNIT == 0);
    return stream->gpu->backend->rows->hash_rows(stream, rows, row_bytes, count, secret, seeds);
}

bool hx_stream_drain(hx_stream *stream)
{
    return stream->gpu->backend->rows->drain(stream);
}

hx_status hx_gpu_pin(hx_gpu *gpu, void *memory, size_t bytes)
{
    return gpu->backend->pin(gpu, memory, bytes);
}

hx_status hx_gpu_direct_register(hx_gpu *gpu, void *memory, size_t bytes)
{
    return gpu->backend->rows->direct_register(gpu, memory, bytes);
}

void hx_gpu_direct_deregister(hx_gpu *gpu, void *memory)
{
    gpu->backend->rows->direct_deregister(gpu, memory);
}

hx_status hx_gpu_file_open(hx_gpu *gpu, const char *path, hx_gpu_file **file_out)
{
    return gpu->backend->rows->file_open(path, file_out);
}

void hx_gpu_file_close(hx_gpu *gpu, hx_gpu_file *file)
{
    gpu->backend->rows->file_close(file);
}

hx_status hx_gpu_file_read(hx_gpu *gpu, void *memory, const hx_direct_read *read)
{
    return gpu->backend->rows->file_read(gpu, memory, read);
}
