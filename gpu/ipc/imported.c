#include "gpu/ipc/imported.h"

#include "base/clock.h"
#include "base/error.h"
#include "base/list.h"
#include "gpu/cuda/loader.h"
#include "gpu/ipc/host_rows.h"
#include "gpu/ipc/page_layout.h"

#include <inttypes.h>
#include <pthread.h>
#include <stdlib.h>
#include <strings.h>

/* A copy in host memory cannot be interrupted, so it is short. */
enum { HOST_BATCH_BYTES = 4 << 20, TRIAL_MS = 10 * 1000 };

typedef struct open_card {
    hx_link link;
    uint32_t ordinal;
    size_t users;
    hx_gpu *gpu;
    hx_copier *copier;
    atomic_bool hung;
} open_card;

struct hx_importer {
    hx_pinner *pinner;
    bool reads_files;
    hx_copier_counters counters;
    hx_counter pinned_bytes;
    /* A GPU or a read hangs. Freeing a GPU's memory might wait for it, so cards then stay open, and this with them. */
    atomic_bool is_stuck;
    pthread_mutex_t mutex; /* guards the cards */
    hx_link cards;
};

struct hx_imported {
    hx_importer *importer;
    open_card *card; /* NULL in host memory */
    hx_page_layout layout;
    atomic_bool hung;
    size_t tensor_count;
    void **allocations; /* of each tensor on a GPU */
    char *tensors[];
};

/* ---- GPUs */

/* Not hx_gpu_open: the timeline has tracks only for the engine's ranks. */
static hx_status open_gpu(const hx_gpu_survey *survey, uint32_t ordinal, hx_gpu **gpu_out)
{
    return hx_cuda_open(&(hx_gpu_options){.devices = 1, .places = &(hx_place){ordinal, HX_ANY_NODE}}, survey, gpu_out);
}

static void release_card(hx_importer *importer, open_card *card)
{
    pthread_mutex_lock(&importer->mutex);
    bool is_last = --card->users == 0 && !importer->is_stuck;
    if (is_last)
        hx_list_remove(&card->link);
    pthread_mutex_unlock(&importer->mutex);
    if (!is_last)
        return;
    if (hx_copier_close(card->copier))
        hx_gpu_close(card->gpu);
    else
        importer->is_stuck = true;
    free(card);
}

/* Under the mutex. The caller releases `*card_out`, if that is set, also after a failure. */
static hx_status hold_card(hx_importer *importer, const hx_gpu_survey *survey, uint32_t ordinal, open_card **card_out)
{
    HX_LIST_EACH (link, &importer->cards) {
        open_card *card = HX_CONTAINER(link, open_card, link);
        if (card->ordinal == ordinal && card->hung)
            return HX_FAIL(HX_IO, "a copy on GPU %u hangs, so that is out of use until helixkv restarts", ordinal);
        if (card->ordinal == ordinal && card->copier && !hx_copier_has_failed(card->copier)) {
            card->users++;
            *card_out = card;
            return HX_OK;
        }
    }
    open_card *card = *card_out = malloc(sizeof *card);
    if (!card)
        return HX_OUT_OF_MEMORY();
    *card = (open_card){.ordinal = ordinal, .users = 1};
    hx_list_insert_before(&importer->cards, &card->link);
    HX_TRY(open_gpu(survey, ordinal, &card->gpu));
    return hx_copier_open(card->gpu, importer->pinner, &importer->counters, importer->reads_files, &card->copier);
}

static hx_status start_pinning(hx_importer *importer, const hx_gpu_survey *survey, uint32_t ordinal)
{
    hx_gpu *gpu;
    if (!hx_pinner_needs_gpu(importer->pinner))
        return HX_OK;
    HX_TRY(open_gpu(survey, ordinal, &gpu));
    hx_pinner_start(importer->pinner, gpu);
    return HX_OK;
}

static hx_status find_card(const char *pci_bus_id, hx_gpu_survey *survey_out, uint32_t *ordinal_out)
{
    HX_TRY(hx_cuda_find(survey_out));
    for (const hx_card *card = survey_out->cards; card < survey_out->cards + survey_out->card_count; card++) {
        *ordinal_out = card->ordinal;
        if (!strcasecmp(card->pci_bus_id, pci_bus_id))
            return HX_OK;
    }
    return HX_FAIL(HX_NOT_FOUND, "the server sees no usable GPU at '%.32s'; check its CUDA_VISIBLE_DEVICES",
                   pci_bus_id);
}

/* ---- Tensors */

static hx_status place_tensors(hx_imported *own, const hx_imported_options *options)
{
    for (size_t i = 0; i < own->tensor_count; i++) {
        const hx_exported_tensor *given = &options->tensors[i];
        uint64_t tensor_bytes = own->layout.planes[i / own->layout.layers].tensor_bytes;
        struct iovec in = options->host;
        if (own->card) {
            HX_TRY(hx_gpu_import(own->card->gpu, 0, &given->allocation, &in.iov_base, &in.iov_len));
            own->allocations[i] = in.iov_base;
        }
        if (given->offset > in.iov_len || tensor_bytes > in.iov_len - given->offset)
            return HX_FAIL(HX_INVALID,
                           "a tensor of %" PRIu64 " bytes at offset %" PRIu64 " is outside its allocation of %zu",
                           tensor_bytes, given->offset, in.iov_len);
        own->tensors[i] = (char *)in.iov_base + given->offset;
    }
    return HX_OK;
}

/* A GPU that cannot run the copy is better refused now, while the client can still choose another path. */
static hx_status try_copy(hx_imported *own)
{
    hx_scatter row = hx_scatter_of(malloc(own->layout.row_bytes), own->layout.row_bytes);
    if (!row.bytes)
        return HX_OUT_OF_MEMORY();
    hx_row_batch first_row = {false, {0, 1}, &(uint64_t){0}, 1, &row, row.size};
    hx_row_job *job;
    hx_status status = hx_imported_start(own, &first_row, hx_deadline_in_ms(TRIAL_MS), &job);
    if (status == HX_OK)
        status = hx_imported_finish(own, job, INT64_MAX);
    free(row.bytes); /* no GPU has its address, as it is not pinned */
    return status;
}

static hx_status open_on_gpu(hx_imported *own, const hx_imported_options *options)
{
    hx_importer *importer = own->importer;
    hx_gpu_survey survey;
    uint32_t ordinal;
    HX_TRY(find_card(options->pci_bus_id, &survey, &ordinal));
    pthread_mutex_lock(&importer->mutex);
    hx_status status = hold_card(importer, &survey, ordinal, &own->card);
    pthread_mutex_unlock(&importer->mutex);
    HX_TRY(status);
    HX_TRY(place_tensors(own, options));
    HX_TRY(try_copy(own));
    pthread_mutex_lock(&importer->mutex);
    status = start_pinning(importer, &survey, ordinal);
    pthread_mutex_unlock(&importer->mutex);
    return status;
}

hx_status hx_imported_open(hx_importer *importer, const hx_imported_options *options, hx_imported **imported_out)
{
    hx_page_layout layout = options->layout;
    HX_TRY(hx_page_layout_complete(&layout));
    size_t count = (size_t)layout.plane_count * layout.layers;
    hx_imported *own = calloc(1, sizeof *own + count * (sizeof *own->tensors + sizeof *own->allocations));
    if (!own)
        return HX_OUT_OF_MEMORY();
    *own = (hx_imported){importer, .layout = layout, .tensor_count = count,
                         .allocations = (void **)(own->tensors + count)};
    for (size_t plane = 0; plane < layout.plane_count; plane++)
        own->layout.planes[plane].tensors = own->tensors + plane * layout.layers;
    hx_error outcome;
    hx_error_save(&outcome, options->host.iov_base ? place_tensors(own, options) : open_on_gpu(own, options));
    if (outcome.status == HX_OK)
        *imported_out = own;
    else
        hx_imported_close(own);
    return hx_error_restore(&outcome);
}

void hx_imported_close(hx_imported *own)
{
    if (own && own->card) {
        for (size_t i = 0; i < own->tensor_count; i++)
            hx_gpu_unimport(own->card->gpu, 0, own->allocations[i]);
        release_card(own->importer, own->card);
    }
    free(own);
}

/* CUDA gives an allocation that is opened again the same address. */
bool hx_imported_share_allocation(const hx_imported *one, const hx_imported *other)
{
    for (size_t i = 0; one->card && other->card && i < one->tensor_count; i++)
        for (size_t j = 0; j < other->tensor_count; j++)
            if (one->allocations[i] == other->allocations[j])
                return true;
    return false;
}

const hx_page_layout *hx_imported_layout(const hx_imported *own)
{
    return &own->layout;
}

hx_copier *hx_imported_copier(const hx_imported *own)
{
    return own->card ? own->card->copier : NULL;
}

size_t hx_imported_batch_bytes(const hx_imported *own)
{
    return own->card ? HX_SLOT_BYTES : HOST_BATCH_BYTES;
}

hx_status hx_imported_start(hx_imported *own, const hx_row_batch *batch, int64_t deadline_ns, hx_row_job **job_out)
{
    if (own->card)
        return hx_copier_start(own->card->copier, &own->layout, batch, deadline_ns, job_out);
    hx_host_rows_copy(&own->layout, batch);
    *job_out = NULL;
    return HX_OK;
}

hx_status hx_imported_finish(hx_imported *own, hx_row_job *job, int64_t deadline_ns)
{
    bool hung = false;
    hx_status status = job ? hx_row_job_finish(job, deadline_ns, &hung) : HX_OK;
    if (hung)
        own->hung = own->card->hung = own->importer->is_stuck = true;
    return status;
}

bool hx_imported_has_failed(const hx_imported *own)
{
    return own->card && hx_copier_has_failed(own->card->copier);
}

bool hx_imported_has_hung(const hx_imported *own)
{
    return own->hung;
}

/* ---- The importer */

hx_status hx_importer_open(const hx_importer_options *options, hx_importer **importer_out)
{
    hx_importer *importer = malloc(sizeof *importer);
    if (!importer)
        return HX_OUT_OF_MEMORY();
    *importer = (hx_importer){.reads_files = options->reads_files, .mutex = PTHREAD_MUTEX_INITIALIZER};
    hx_list_init(&importer->cards);
    hx_status status = hx_pinner_open(options->memory, options->memory_count, options->is_pinned,
                                      &importer->pinned_bytes, &importer->pinner);
    if (status == HX_OK)
        *importer_out = importer;
    else
        free(importer);
    return status;
}

void hx_importer_add_metrics(hx_importer *importer, hx_metrics *metrics)
{
    hx_metric_group rpc = {.name = "rpc"};
    hx_copier_counters *counters = &importer->counters;
    hx_metrics_add(metrics, rpc, "pinned_bytes", HX_GAUGE, &importer->pinned_bytes, "DRAM that GPUs reach directly.");
    hx_metrics_add(metrics, rpc, "device_copies", HX_COUNTER, &counters->copies, "Copies to and from clients' GPUs.");
    hx_metrics_add(metrics, rpc, "bounced_bytes", HX_COUNTER, &counters->bounced_bytes,
                   "Bytes of those that passed through a host buffer.");
    hx_metrics_add(metrics, rpc, "direct_read_bytes", HX_COUNTER, &counters->direct_read_bytes,
                   "Bytes read by GPUDirect Storage.");
}

void hx_importer_close(hx_importer *importer)
{
    if (!importer)
        return;
    hx_pinner_close(importer->pinner);
    if (!importer->is_stuck)
        free(importer);
}
