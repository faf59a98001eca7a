/* The DRAM and device tiers. */
#include "base/error.h"
#include "tiers/tier.h"

#include <pthread.h>
#include <stdlib.h>
#include <string.h>

enum { DEVICE_ALIGNMENT = 128, MARKS = 128 };

typedef struct memory_tier {
    hx_tier base;
    hx_gpu *gpu;
    uint64_t bytes;
    int numa_node;
    uint32_t device;
    hx_event *marks[MARKS];
    hx_stream *streams[2]; /* by operation, so that loads never queue behind write-backs */
    pthread_mutex_t mutex; /* one thread at a time queues */
} memory_tier;

void hx_tier_close(hx_tier *tier)
{
    if (!tier)
        return;
    hx_extents_destroy(&tier->extents);
    tier->close(tier);
}

static hx_copy copy_of(const hx_tier *tier, hx_operation operation, const hx_piece *piece)
{
    char *here = tier->memory + piece->offset;
    return operation == HX_READ ? (hx_copy){piece->host, here, piece->bytes}
                                : (hx_copy){here, piece->host, piece->bytes};
}

static void dram_submit(hx_tier *tier, hx_operation operation, const hx_piece *pieces, size_t count, hx_done *done,
                        void *context)
{
    for (size_t i = 0; i < count; i++) {
        hx_copy copy = copy_of(tier, operation, &pieces[i]);
        memcpy(copy.to, copy.from, copy.bytes);
    }
    done(context, HX_OK);
}

static void dram_close(hx_tier *base)
{
    memory_tier *tier = (memory_tier *)base;
    hx_gpu_host_free(tier->gpu, base->memory, tier->bytes);
    free(tier);
}

static void device_submit(hx_tier *base, hx_operation operation, const hx_piece *pieces, size_t count, hx_done *done,
                          void *context)
{
    memory_tier *tier = (memory_tier *)base;
    hx_copy *copies = malloc(count * sizeof *copies + 1);
    if (!copies) {
        done(context, HX_OUT_OF_MEMORY());
        return;
    }
    for (size_t i = 0; i < count; i++)
        copies[i] = copy_of(base, operation, &pieces[i]);
    pthread_mutex_lock(&tier->mutex);
    hx_status status = hx_stream_copy(tier->streams[operation], copies, count);
    if (status == HX_OK)
        status = hx_stream_notify(tier->streams[operation], done, context);
    pthread_mutex_unlock(&tier->mutex);
    free(copies);
    if (status != HX_OK)
        done(context, status);
}

hx_status hx_tier_mark(hx_tier *tier, uint64_t mark)
{
    memory_tier *device = (memory_tier *)tier;
    pthread_mutex_lock(&device->mutex);
    hx_status status = hx_stream_record(device->streams[HX_WRITE], device->marks[mark % MARKS]);
    pthread_mutex_unlock(&device->mutex);
    return status;
}

hx_status hx_tier_hold_stream(hx_tier *tier, uint64_t mark, hx_stream *stream)
{
    return hx_stream_wait(stream, ((memory_tier *)tier)->marks[mark % MARKS]);
}

static void device_close(hx_tier *base)
{
    memory_tier *tier = (memory_tier *)base;
    hx_stream_close(tier->streams[HX_READ]);
    hx_stream_close(tier->streams[HX_WRITE]);
    for (size_t i = 0; i < MARKS; i++)
        hx_event_close(tier->marks[i]);
    hx_gpu_free(tier->gpu, tier->device, base->memory, tier->bytes);
    free(tier);
}

static hx_status acquire_dram(memory_tier *tier)
{
    return hx_gpu_host_alloc(tier->gpu, tier->numa_node, tier->bytes, (void **)&tier->base.memory);
}

static hx_status acquire_device(memory_tier *tier)
{
    HX_TRY(hx_gpu_alloc(tier->gpu, tier->device, tier->bytes, (void **)&tier->base.memory));
    for (size_t i = 0; i < MARKS; i++)
        HX_TRY(hx_event_open(tier->gpu, tier->device, &tier->marks[i]));
    HX_TRY(hx_stream_open(tier->gpu, tier->device, HX_TRANSFER_STREAM, &tier->streams[HX_READ]));
    return hx_stream_open(tier->gpu, tier->device, HX_TRANSFER_STREAM, &tier->streams[HX_WRITE]);
}

static hx_status open_tier(const memory_tier *settings, uint64_t alignment, hx_status (*acquire)(memory_tier *),
                           hx_tier **tier_out)
{
    memory_tier *tier = malloc(sizeof *tier);
    if (!tier)
        return HX_OUT_OF_MEMORY();
    *tier = *settings;
    pthread_mutex_init(&tier->mutex, NULL);
    hx_status status = hx_extents_init(&tier->base.extents, tier->bytes, alignment);
    if (status == HX_OK)
        status = acquire(tier);
    if (status != HX_OK) {
        hx_tier_close(&tier->base);
        return status;
    }
    *tier_out = &tier->base;
    return HX_OK;
}

hx_status hx_tier_open_dram(hx_gpu *gpu, int numa_node, uint64_t bytes, uint64_t alignment, hx_tier **tier_out)
{
    memory_tier settings = {
        .base = {.submit = dram_submit, .close = dram_close}, .gpu = gpu, .numa_node = numa_node, .bytes = bytes};
    return open_tier(&settings, alignment, acquire_dram, tier_out);
}

hx_status hx_tier_open_device(hx_gpu *gpu, uint32_t device, uint64_t bytes, hx_tier **tier_out)
{
    memory_tier settings = {
        .base = {.submit = device_submit, .close = device_close}, .gpu = gpu, .bytes = bytes, .device = device};
    return open_tier(&settings, DEVICE_ALIGNMENT, acquire_device, tier_out);
}
