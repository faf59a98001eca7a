#include "gpu/ipc/imported.h"

#include "base/arith.h"
#include "base/error.h"
#include "gpu/cuda/loader.h"

#include <assert.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

enum { BATCH_COPIES = 8192, HALVES = 2 };

typedef struct tensor {
    void *allocation;
    char *start;
} tensor;

struct hx_imported {
    hx_gpu *gpu;
    hx_stream *stream;
    hx_row_map *map;
    char *staging;
    size_t half_bytes;
    hx_event *copied[HALVES]; /* the GPU is done with that half */

    const uint64_t *block_offsets;
    uint64_t total_bytes;
    uint64_t staged_bytes; /* byte n of those that have entered the buffer lies at n % its size */
    uint64_t read_bytes;   /* of those */
    hx_copy batch[BATCH_COPIES];
    size_t batch_count;

    uint32_t layers;
    tensor tensors[];
};

/* ---- Copies */

static hx_status submit_batch(hx_imported *own)
{
    size_t count = own->batch_count;
    own->batch_count = 0;
    return hx_stream_copy(own->stream, own->batch, count);
}

static hx_event *event_at(const hx_imported *own, uint64_t staged_bytes)
{
    return own->copied[staged_bytes / own->half_bytes % HALVES];
}

static char *staging_at(const hx_imported *own, uint64_t staged_bytes)
{
    return own->staging + staged_bytes % (HALVES * own->half_bytes);
}

static size_t rest_of_half(const hx_imported *own, uint64_t staged_bytes)
{
    return own->half_bytes - staged_bytes % own->half_bytes;
}

/* Pairs the buffer's next bytes, within one half, with the transfer's from `offset` on. */
static hx_status stage(hx_imported *own, uint64_t offset, size_t size, bool to_device)
{
    const hx_row_map *map = own->map;
    uint64_t row = offset / map->row_bytes, run = offset % map->row_bytes / map->run_bytes;
    uint64_t skipped = offset % map->run_bytes;
    char *host = staging_at(own, own->staged_bytes), *end = host + size;
    for (; host < end; row++, run = 0) {
        char *start = own->tensors[row % own->layers].start + own->block_offsets[row / own->layers];
        for (; host < end && run < map->run_count; run++, skipped = 0) {
            char *device = start + map->run_offsets[run] + skipped;
            size_t bytes = HX_MIN((size_t)(end - host), map->run_bytes - skipped);
            own->batch[own->batch_count++] =
                to_device ? (hx_copy){device, host, bytes} : (hx_copy){host, device, bytes};
            host += bytes;
            if (own->batch_count == BATCH_COPIES)
                HX_TRY(submit_batch(own));
        }
    }
    own->staged_bytes += size;
    return HX_OK;
}

/* Hands the half that was staged last to the GPU. */
static hx_status submit_half(hx_imported *own)
{
    HX_TRY(submit_batch(own));
    return hx_stream_record(own->stream, event_at(own, own->staged_bytes - 1));
}

hx_status hx_imported_begin(hx_imported *own, const uint64_t *block_offsets, size_t block_count)
{
    HX_TRY(hx_row_map_check(own->map, block_offsets, block_count));
    own->block_offsets = block_offsets;
    own->total_bytes = block_count * own->layers * own->map->row_bytes;
    own->staged_bytes = own->read_bytes = 0;
    return HX_OK;
}

hx_status hx_imported_write(hx_imported *own, uint64_t offset, const void *bytes, size_t size)
{
    assert(offset <= own->total_bytes && size <= own->total_bytes - offset);
    for (size_t done = 0, count; done < size; done += count) {
        size_t room = rest_of_half(own, own->staged_bytes);
        if (room == own->half_bytes)
            HX_TRY(hx_event_wait(event_at(own, own->staged_bytes), INT64_MAX));
        count = HX_MIN(size - done, room);
        memcpy(staging_at(own, own->staged_bytes), (const char *)bytes + done, count);
        HX_TRY(stage(own, offset + done, count, true));
        if (count == room)
            HX_TRY(submit_half(own));
    }
    return HX_OK;
}

hx_status hx_imported_read(hx_imported *own, size_t *size, const void **bytes_out)
{
    assert(own->read_bytes < own->total_bytes);
    uint64_t ahead = hx_round_down(own->read_bytes, own->half_bytes) + HALVES * own->half_bytes;
    while (own->staged_bytes < HX_MIN(ahead, own->total_bytes)) {
        HX_TRY(stage(own, own->staged_bytes, HX_MIN(own->half_bytes, own->total_bytes - own->staged_bytes), false));
        HX_TRY(submit_half(own));
    }
    size_t rest = rest_of_half(own, own->read_bytes);
    if (rest == own->half_bytes)
        HX_TRY(hx_event_wait(event_at(own, own->read_bytes), INT64_MAX));
    *size = HX_MIN(*size, HX_MIN(rest, own->total_bytes - own->read_bytes));
    *bytes_out = staging_at(own, own->read_bytes);
    own->read_bytes += *size;
    return HX_OK;
}

hx_status hx_imported_flush(hx_imported *own)
{
    HX_TRY(submit_half(own));
    return hx_event_wait(event_at(own, own->staged_bytes - 1), INT64_MAX);
}

/* ---- Opening */

static hx_status open_card(const char *pci_bus_id, hx_gpu **gpu_out)
{
    hx_gpu_survey survey;
    HX_TRY(hx_cuda_find(&survey));
    for (const hx_card *card = survey.cards; card < survey.cards + survey.card_count; card++) {
        hx_place place = {card->ordinal, HX_ANY_NODE};
        /* Not hx_gpu_open: the timeline has tracks only for the engine's ranks. */
        if (!strcasecmp(card->pci_bus_id, pci_bus_id))
            return hx_cuda_open(&(hx_gpu_options){.devices = 1, .places = &place}, &survey, gpu_out);
    }
    return HX_FAIL(HX_NOT_FOUND, "the server sees no usable GPU at '%.32s'; check its CUDA_VISIBLE_DEVICES",
                   pci_bus_id);
}

static hx_status import_tensor(hx_imported *own, const hx_exported_tensor *given, uint64_t tensor_bytes, tensor *opened)
{
    size_t bytes;
    HX_TRY(hx_gpu_import(own->gpu, 0, &given->allocation, &opened->allocation, &bytes));
    if (given->offset > bytes || tensor_bytes > bytes - given->offset)
        return HX_FAIL(HX_INVALID,
                       "a tensor of %" PRIu64 " bytes at offset %" PRIu64 " is outside its allocation of %zu",
                       tensor_bytes, given->offset, bytes);
    opened->start = (char *)opened->allocation + given->offset;
    return HX_OK;
}

static hx_status acquire(hx_imported *own, const hx_imported_options *options)
{
    HX_TRY(hx_row_map_create(&options->shape, &own->map));
    HX_TRY(open_card(options->pci_bus_id, &own->gpu));
    for (uint32_t layer = 0; layer < own->layers; layer++)
        HX_TRY(import_tensor(own, &options->tensors[layer], options->shape.tensor_bytes, &own->tensors[layer]));
    HX_TRY(hx_gpu_host_alloc(own->gpu, HX_ANY_NODE, HALVES * own->half_bytes, (void **)&own->staging));
    HX_TRY(hx_stream_open(own->gpu, 0, HX_TRANSFER_STREAM, &own->stream));
    for (size_t half = 0; half < HALVES; half++)
        HX_TRY(hx_event_open(own->gpu, 0, &own->copied[half]));
    /* A GPU that cannot run the copy is better refused now, while the client can still choose another path. */
    own->batch[own->batch_count++] = (hx_copy){own->staging, own->tensors->start, 1};
    return hx_imported_flush(own);
}

hx_status hx_imported_open(const hx_imported_options *options, hx_imported **imported_out)
{
    assert(options->layers && options->staging_bytes >= HALVES);
    hx_imported *own = calloc(1, sizeof *own + options->layers * sizeof *own->tensors);
    if (!own)
        return HX_OUT_OF_MEMORY();
    own->layers = options->layers;
    own->half_bytes = options->staging_bytes / HALVES;
    hx_status status = acquire(own, options);
    if (status == HX_OK) {
        *imported_out = own;
        return HX_OK;
    }
    hx_error cause;
    hx_error_save(&cause, status);
    hx_imported_close(own);
    return hx_error_restore(&cause);
}

void hx_imported_close(hx_imported *own)
{
    if (!own)
        return;
    hx_stream_close(own->stream);
    for (size_t half = 0; half < HALVES; half++)
        hx_event_close(own->copied[half]);
    for (uint32_t layer = 0; layer < own->layers; layer++)
        hx_gpu_unimport(own->gpu, 0, own->tensors[layer].allocation);
    hx_gpu_host_free(own->gpu, own->staging, HALVES * own->half_bytes);
    hx_gpu_close(own->gpu);
    free(own->map);
    free(own);
}

uint32_t hx_imported_layers(const hx_imported *own)
{
    return own->layers;
}

uint64_t hx_imported_row_bytes(const hx_imported *own)
{
    return own->map->row_bytes;
}
