/* Finds the GPUs and opens them. */
#include "gpu/cuda/module.h"

#include "gpu/cuda/communicator.h"
#include "gpu/cuda/exchange.h"
#include "gpu/cuda/failure.h"
#include "gpu/cuda/graph.h"
#include "gpu/cuda/memory.h"
#include "gpu/cuda/pinned.h"
#include "gpu/cuda/rows.h"
#include "gpu/cuda/stream.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>

enum {
    OLDEST_CAPABILITY = 8,
    OVERLAP_BYTES = 64 << 20 /* about 20 microseconds of HBM */
};

static void (*_Atomic program_set_error)(const char *text);

static void send_errors_to(void (*set_error)(const char *text))
{
    program_set_error = set_error;
}

/* Takes the place of base/error.c in the module. */
void hx_error_set(const char *format, ...)
{
    char text[HX_ERROR_BYTES];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);
    program_set_error(text);
}

static hx_status check_listing(cudaError_t error)
{
    if (error == cudaErrorInsufficientDriver)
        return HX_FAIL(HX_UNSUPPORTED, "the NVIDIA driver is too old for CUDA %d; update it", CUDART_VERSION / 1000);
    if (error != cudaSuccess)
        return HX_FAIL(HX_IO, "CUDA cannot list the GPUs: %s; check nvidia-smi", cudaGetErrorString(error));
    return HX_OK;
}

/* These calls create no context, so they take no memory on any GPU. */
static hx_status find_cards(hx_gpu_survey *survey_out)
{
    int count;
    struct cudaDeviceProp found = {0};
    hx_gpu_survey survey = {.backend = "cuda"};
    HX_TRY(check_listing(cudaGetDeviceCount(&count)));
    for (int ordinal = 0; ordinal < count && survey.card_count < HX_MAX_DEVICES; ordinal++) {
        HX_TRY(check_listing(cudaGetDeviceProperties(&found, ordinal)));
        if (found.major < OLDEST_CAPABILITY)
            continue;
        hx_card *card = &survey.cards[survey.card_count++];
        *card = (hx_card){.ordinal = (uint32_t)ordinal, .memory_bytes = found.totalGlobalMem};
        snprintf(card->name, sizeof card->name, "%.*s", (int)sizeof card->name - 1, found.name);
        snprintf(card->pci_bus_id, sizeof card->pci_bus_id, "%04x:%02x:%02x.0", (unsigned)found.pciDomainID,
                 (uint8_t)found.pciBusID, (uint8_t)found.pciDeviceID);
    }
    if (!survey.card_count)
        return HX_FAIL(HX_UNSUPPORTED,
                       "%s has compute capability %d.%d, below the %d.0 that is needed; use a newer GPU", found.name,
                       found.major, found.minor, OLDEST_CAPABILITY);
    *survey_out = survey;
    return HX_OK;
}

static void close_gpus(hx_gpu *gpu)
{
    hx_cuda *cuda = (hx_cuda *)gpu;
    for (const hx_cuda_device *device = cuda->devices; device < cuda->devices + gpu->devices; device++)
        if (device->upload && !cuda->failed)
            HX_CUDA(device, cudaStreamDestroy(device->upload));
    hx_cuda_communicator_close(cuda->communicator);
    if (!cuda->hung)
        free(cuda);
}

static const hx_backend cuda_backend = {
    .close = close_gpus,
    .free_bytes = hx_cuda_free_bytes,
    .alloc = hx_cuda_alloc,
    .free = hx_cuda_free,
    .pin = hx_cuda_pin,
    .unpin = hx_cuda_unpin,
    .import = hx_cuda_import,
    .unimport = hx_cuda_unimport,
    .rows = &hx_cuda_rows,
    .matrix_bytes = hx_cuda_matrix_bytes,
    .matrix_write = hx_cuda_matrix_write,
    .stream_open = hx_cuda_stream_open,
    .stream_close = hx_cuda_stream_close,
    .submit = hx_cuda_submit,
    .collective = hx_cuda_collective,
    .event_open = hx_cuda_event_open,
    .event_close = hx_cuda_event_close,
    .event_wait = hx_cuda_event_wait,
    .graph_begin = hx_cuda_graph_begin,
    .graph_end = hx_cuda_graph_end,
    .graph_launch = hx_cuda_graph_launch,
    .graph_close = hx_cuda_graph_close,
};

static const hx_card *card_with(const hx_gpu_survey *survey, uint32_t ordinal)
{
    for (const hx_card *card = survey->cards; card < survey->cards + survey->card_count; card++)
        if (card->ordinal == ordinal)
            return card;
    return NULL;
}

/* Returns through `cards_out` how many different GPUs the ranks are on. */
static hx_status place_ranks(hx_cuda *cuda, const hx_place *places, const hx_gpu_survey *survey, uint32_t *cards_out)
{
    uint64_t used = 0;
    for (uint32_t rank = 0; rank < cuda->base.devices; rank++) {
        const hx_card *card = places ? card_with(survey, places[rank].gpu) : &survey->cards[rank % survey->card_count];
        if (!card)
            return HX_FAIL(HX_INVALID, "rank %u is placed on GPU %u, which is not visible or is too old", rank,
                           places[rank].gpu);
        used |= (uint64_t)1 << (card - survey->cards);
        cuda->devices[rank] = (hx_cuda_device){.cuda = cuda, .rank = rank, .ordinal = (int)card->ordinal};
        cuda->base.numa_nodes[rank] = places ? places[rank].numa_node : HX_ANY_NODE;
    }
    *cards_out = (uint32_t)__builtin_popcountll(used);
    return HX_OK;
}

/* On the current device. A link that the driver refuses only costs speed. */
static bool enable_peer_access(int own, int peer)
{
    int possible = 0;
    cudaError_t error = cudaDeviceCanAccessPeer(&possible, own, peer);
    if (error == cudaSuccess && possible)
        error = cudaDeviceEnablePeerAccess(peer, 0);
    cudaGetLastError();
    return possible && (error == cudaSuccess || error == cudaErrorPeerAccessAlreadyEnabled);
}

static hx_status open_device(hx_cuda_device *device)
{
    hx_cuda *cuda = device->cuda;
    int same_pointers, host_page_tables;
    HX_TRY(hx_cuda_enter(device));
    HX_TRY(HX_CUDA(
        device, cudaDeviceGetAttribute(&same_pointers, cudaDevAttrCanUseHostPointerForRegisteredMem, device->ordinal)));
    if (!same_pointers)
        return HX_FAIL(HX_UNSUPPORTED, "GPU %d cannot use pinned host memory at its host address; use --device cpu",
                       device->ordinal);
    /* Not cudaDevAttrPageableMemoryAccess, which is also set where the kernel only migrates pages over PCIe. */
    HX_TRY(HX_CUDA(device, cudaDeviceGetAttribute(&host_page_tables, cudaDevAttrPageableMemoryAccessUsesHostPageTables,
                                                  device->ordinal)));
    cuda->base.coherent &= host_page_tables != 0;
    for (const hx_cuda_device *peer = cuda->devices; peer < cuda->devices + cuda->base.devices; peer++) {
        if (peer->ordinal == device->ordinal || enable_peer_access(device->ordinal, peer->ordinal))
            device->reachable |= (uint64_t)1 << peer->rank;
        else
            cuda->all_reachable = false;
    }
    return HX_CUDA(device, cudaStreamCreateWithFlags(&device->upload, cudaStreamNonBlocking));
}

static hx_status open_devices(hx_cuda *cuda, const hx_place *places, const hx_gpu_survey *survey)
{
    uint32_t ranks = cuda->base.devices, cards;
    HX_TRY(place_ranks(cuda, places, survey, &cards));
    for (uint32_t rank = 0; rank < ranks; rank++)
        HX_TRY(open_device(&cuda->devices[rank]));
    char sharing[32] = "";
    if (cards < ranks)
        snprintf(sharing, sizeof sharing, "%u ranks on ", ranks);
    snprintf(cuda->base.description, sizeof cuda->base.description, "cuda (%s%u x %s)", sharing, cards,
             card_with(survey, (uint32_t)cuda->devices->ordinal)->name);
    if (cuda->world.handle && cards < ranks)
        return HX_FAIL(HX_INVALID, "across processes, each rank needs a GPU of its own");
    return ranks * cuda->world.count > 1 && cards == ranks ? hx_cuda_communicator_open(cuda, &cuda->communicator)
                                                           : HX_OK;
}

static hx_status open_gpus(const hx_gpu_options *options, const hx_gpu_survey *survey, const hx_cuda_world *world,
                           hx_gpu **gpu_out)
{
    hx_cuda *cuda = malloc(sizeof *cuda);
    if (!cuda)
        return HX_OUT_OF_MEMORY();
    *cuda = (hx_cuda){.base = {.backend = &cuda_backend,
                               .devices = options->devices,
                               .coherent = true,
                               .fuses_products = true,
                               .overlap_bytes = OVERLAP_BYTES},
                      .all_reachable = true,
                      .world = *world,
                      .allocations_mutex = PTHREAD_MUTEX_INITIALIZER,
                      .streams_mutex = PTHREAD_MUTEX_INITIALIZER,
                      .failure_mutex = PTHREAD_MUTEX_INITIALIZER};
    hx_list_init(&cuda->allocations);
    hx_list_init(&cuda->streams);
    hx_status status = open_devices(cuda, options->places, survey);
    if (status == HX_OK)
        *gpu_out = &cuda->base;
    else
        close_gpus(&cuda->base);
    return status;
}

__attribute__((visibility("default")))
const hx_cuda_module hx_cuda_exports = {HX_VERSION, HX_CUDA_INTERFACE_BYTES, send_errors_to, find_cards, open_gpus};
