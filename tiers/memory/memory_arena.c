#include "tiers/memory/memory_arena.h"

#include "base/error.h"

#include <pthread.h>
#include <stdlib.h>
#include <string.h>

enum { DEVICE_ALIGNMENT = 128, MARKS = 128 };

typedef struct memory_arena {
    hx_arena base;
    hx_gpu *gpu;
    uint64_t bytes;
    int numa_node;
    uint32_t device;
    hx_event *marks[MARKS];
    hx_stream *streams[2]; /* by operation, so that loads never queue behind write-backs */
    pthread_mutex_t mutex; /* one thread at a time queues */
} memory_arena;

static hx_copy copy_of(const hx_arena *arena, hx_operation operation, const hx_piece *piece)
{
    char *here = arena->memory + piece->offset;
    return operation == HX_READ ? (hx_copy){piece->host, here, piece->bytes}
                                : (hx_copy){here, piece->host, piece->bytes};
}

static void dram_submit(hx_arena *arena, hx_operation operation, const hx_piece *pieces, size_t count, hx_done *done,
                        void *context)
{
    for (size_t i = 0; i < count; i++) {
        hx_copy copy = copy_of(arena, operation, &pieces[i]);
        memcpy(copy.to, copy.from, copy.bytes);
    }
    done(context, HX_OK);
}

static void dram_close(hx_arena *base)
{
    memory_arena *arena = (memory_arena *)base;
    hx_gpu_host_free(arena->gpu, base->memory, arena->bytes);
    free(arena);
}

static void device_submit(hx_arena *base, hx_operation operation, const hx_piece *pieces, size_t count, hx_done *done,
                          void *context)
{
    memory_arena *arena = (memory_arena *)base;
    hx_copy *copies = malloc(count * sizeof *copies + 1);
    if (!copies) {
        done(context, HX_OUT_OF_MEMORY());
        return;
    }
    for (size_t i = 0; i < count; i++)
        copies[i] = copy_of(base, operation, &pieces[i]);
    pthread_mutex_lock(&arena->mutex);
    hx_status status = hx_stream_copy(arena->streams[operation], copies, count);
    if (status == HX_OK)
        status = hx_stream_notify(arena->streams[operation], done, context);
    pthread_mutex_unlock(&arena->mutex);
    free(copies);
    if (status != HX_OK)
        done(context, status);
}

hx_status hx_arena_mark(hx_arena *arena, uint64_t mark)
{
    memory_arena *device = (memory_arena *)arena;
    pthread_mutex_lock(&device->mutex);
    hx_status status = hx_stream_record(device->streams[HX_WRITE], device->marks[mark % MARKS]);
    pthread_mutex_unlock(&device->mutex);
    return status;
}

hx_status hx_arena_hold_stream(hx_arena *arena, uint64_t mark, hx_stream *stream)
{
    return hx_stream_wait(stream, ((memory_arena *)arena)->marks[mark % MARKS]);
}

static void device_close(hx_arena *base)
{
    memory_arena *arena = (memory_arena *)base;
    hx_stream_close(arena->streams[HX_READ]);
    hx_stream_close(arena->streams[HX_WRITE]);
    for (size_t i = 0; i < MARKS; i++)
        hx_event_close(arena->marks[i]);
    hx_gpu_free(arena->gpu, arena->device, base->memory, arena->bytes);
    free(arena);
}

static hx_status acquire_dram(memory_arena *arena)
{
    return hx_gpu_host_alloc(arena->gpu, arena->numa_node, arena->bytes, (void **)&arena->base.memory);
}

static hx_status acquire_device(memory_arena *arena)
{
    HX_TRY(hx_gpu_alloc(arena->gpu, arena->device, arena->bytes, (void **)&arena->base.memory));
    for (size_t i = 0; i < MARKS; i++)
        HX_TRY(hx_event_open(arena->gpu, arena->device, &arena->marks[i]));
    HX_TRY(hx_stream_open(arena->gpu, arena->device, HX_TRANSFER_STREAM, &arena->streams[HX_READ]));
    return hx_stream_open(arena->gpu, arena->device, HX_TRANSFER_STREAM, &arena->streams[HX_WRITE]);
}

static hx_status open_arena(const memory_arena *settings, uint64_t alignment, hx_status (*acquire)(memory_arena *),
                            hx_arena **arena_out)
{
    memory_arena *arena = malloc(sizeof *arena);
    if (!arena)
        return HX_OUT_OF_MEMORY();
    *arena = *settings;
    pthread_mutex_init(&arena->mutex, NULL);
    hx_status status = hx_extents_init(&arena->base.extents, arena->bytes, alignment);
    if (status == HX_OK)
        status = acquire(arena);
    if (status != HX_OK) {
        hx_arena_close(&arena->base);
        return status;
    }
    *arena_out = &arena->base;
    return HX_OK;
}

hx_status hx_arena_open_dram(hx_gpu *gpu, int numa_node, uint64_t bytes, uint64_t alignment, hx_arena **arena_out)
{
    memory_arena settings = {
        .base = {.submit = dram_submit, .close = dram_close}, .gpu = gpu, .numa_node = numa_node, .bytes = bytes};
    return open_arena(&settings, alignment, acquire_dram, arena_out);
}

hx_status hx_arena_open_device(hx_gpu *gpu, uint32_t device, uint64_t bytes, hx_arena **arena_out)
{
    memory_arena settings = {
        .base = {.submit = device_submit, .close = device_close}, .gpu = gpu, .bytes = bytes, .device = device};
    return open_arena(&settings, DEVICE_ALIGNMENT, acquire_device, arena_out);
}
