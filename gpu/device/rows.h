/* The part of the device interface that moves KV between host memory or a file and another engine's paged tensors. Only
 * CUDA has it. gpu/device/device.h has the rules for streams and threads. All lists are free on return.
 *
 * A row is one layer of one block. It is *packed* in the store's order, and *paged* as the engine keeps it. */
#ifndef HX_GPU_DEVICE_ROWS_H
#define HX_GPU_DEVICE_ROWS_H

#include "gpu/device/device.h"

/* docs/reference/protocols.md states these limits. */
enum { HX_MAX_ROW_AXES = 8, HX_MAX_PLANES = 4, HX_MAX_ROW_BYTES = 64 << 20 };

typedef struct hx_axis {
    uint64_t count, stride_bytes;
} hx_axis;

/* One piece of every head, such as its keys. That is a run of adjacent bytes for each index of the axes, of which the
 * last counts fastest. */
typedef struct hx_plane {
    char **tensors; /* one for each layer */
    uint64_t tensor_bytes;
    uint64_t page_stride_bytes, block_stride_bytes, head_stride_bytes;
    hx_axis axes[HX_MAX_ROW_AXES];
    uint32_t axis_count;
    uint64_t run_bytes;
    /* These follow from the rest. */
    uint64_t packed_offset, packed_bytes; /* within a head */
    uint64_t last_start;                  /* the furthest offset in a tensor at which a block still fits */
} hx_plane;

/* A packed row is, for each head, each plane in turn. */
typedef struct hx_page_layout {
    uint32_t layers, heads, page_blocks, plane_count;
    hx_plane planes[HX_MAX_PLANES];
    uint64_t head_bytes, row_bytes; /* packed; these follow from the rest */
} hx_page_layout;

/* Where the engine's block of this number starts in each of the plane's tensors. */
static inline uint64_t hx_block_start(const hx_page_layout *layout, const hx_plane *plane, uint64_t block)
{
    if (layout->page_blocks == 1)
        return block * plane->page_stride_bytes;
    return block / layout->page_blocks * plane->page_stride_bytes +
           block % layout->page_blocks * plane->block_stride_bytes;
}

/* `height` runs of `width` bytes. On the host, all that it spans lies within one pinned piece. */
typedef struct hx_dma {
    char *host, *device;
    size_t width, height, host_pitch, device_pitch;
} hx_dma;

/* By the copy engines, which go on while another process's kernels have the GPU. They run in any order. */
hx_status hx_stream_dma(hx_stream *stream, const hx_dma *copies, size_t count, bool to_device);

/* Rows that are packed in device memory, and their places in tensors on the same device. */
typedef struct hx_row_move {
    const hx_page_layout *layout;
    bool to_pages;
    hx_range layers;
    const uint64_t *blocks; /* the engine's numbers */
    uint32_t block_count;
    char *packed;
    size_t packed_block_stride, packed_layer_stride;
} hx_row_move;

hx_status hx_stream_move_rows(hx_stream *stream, const hx_row_move *move);

enum { HX_HASHED_ROW_UNIT = 1024, HX_HASH_SECRET_BYTES = 192 };

/* Replaces each seed, in pinned memory, with the 64-bit XXH3 of its row under that seed. The rows follow each other in
 * device memory, and are a multiple of the unit. `secret` is XXH3's default one. */
hx_status hx_stream_hash_rows(hx_stream *stream, const char *rows, size_t row_bytes, size_t count,
                              const uint8_t *secret, uint64_t *seeds);

/* After a failure: waits for the stream's work. False if that hangs, and so may yet touch its memory. */
bool hx_stream_drain(hx_stream *stream);

/* Pins host memory for all GPUs. Unlike hx_gpu_host_adopt, it leaves it mapped after a failure. */
hx_status hx_gpu_pin(hx_gpu *gpu, void *memory, size_t bytes);

/* ---- GPUDirect Storage, for device 0. A failure here leaves the device in use. */

typedef struct hx_gpu_file hx_gpu_file;

/* Lets drives write to this device memory. HX_UNSUPPORTED where the host has no GPUDirect Storage. */
hx_status hx_gpu_direct_register(hx_gpu *gpu, void *memory, size_t bytes);
void hx_gpu_direct_deregister(hx_gpu *gpu, void *memory);
/* After a registration. */
hx_status hx_gpu_file_open(hx_gpu *gpu, const char *path, hx_gpu_file **file_out);
void hx_gpu_file_close(hx_gpu *gpu, hx_gpu_file *file);

typedef struct hx_direct_read {
    hx_gpu_file *file;
    uint64_t file_offset;
    size_t memory_offset, bytes; /* like the file's offset, multiples of 4 KiB */
} hx_direct_read;

/* Into registered memory. It blocks with no deadline, and work that is queued afterwards sees the bytes. */
hx_status hx_gpu_file_read(hx_gpu *gpu, void *memory, const hx_direct_read *read);

/* ---- For back ends */

typedef struct hx_row_backend {
    hx_status (*dma)(hx_stream *stream, const hx_dma *copies, size_t count, bool to_device);
    hx_status (*move_rows)(hx_stream *stream, const hx_row_move *move);
    hx_status (*hash_rows)(hx_stream *stream, const char *rows, size_t row_bytes, size_t count, const uint8_t *secret,
                           uint64_t *seeds);
    bool (*drain)(hx_stream *stream);
    hx_status (*direct_register)(hx_gpu *gpu, void *memory, size_t bytes);
    void (*direct_deregister)(hx_gpu *gpu, void *memory);
    hx_status (*file_open)(const char *path, hx_gpu_file **file_out);
    void (*file_close)(hx_gpu_file *file);
    hx_status (*file_read)(hx_gpu *gpu, void *memory, const hx_direct_read *read);
} hx_row_backend;

#endif
