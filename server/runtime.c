#include "server/runtime.h"

#include "base/error.h"
#include "base/log.h"
#include "base/size.h"
#include "base/timeline.h"
#include "engine/dist/follower.h"
#include "engine/hub/hub.h"
#include "engine/model/fingerprint.h"
#include "engine/model/registration.h"
#include "gpu/gpu.h"
#include "gpu/topology/placement.h"
#include "server/device_budget.h"
#include "server/processes.h"

#include <sched.h>
#include <stdlib.h>

/* A streamed window is this share of --device-mem. */
enum { WINDOW_SHARE = 32, MAX_WINDOW_BYTES = 16 << 20 };

hx_status hx_model_find(const hx_options *options, const char *name, hx_model *model_out)
{
    hx_layout layout = {(uint32_t)hx_option_number(options, HX_OPT_KVP),
                        (uint32_t)hx_option_number(options, HX_OPT_TPA)};
    model_out->name = name;
    HX_TRY(hx_hub_resolve(model_out->name, HX_ALL_MODEL_FILES, &model_out->dir));
    HX_TRY(hx_model_config_read(model_out->dir.text, &model_out->config));
    HX_TRY(hx_layout_check(&model_out->config, layout, (uint32_t)hx_option_number(options, HX_OPT_EP)));
    return hx_model_namespace(model_out->dir.text, (hx_dtype)hx_option_number(options, HX_OPT_KV_DTYPE),
                              &model_out->spec);
}

static hx_layout whole_layout(hx_layout own)
{
    return (hx_layout){own.kvp * hx_world_count(hx_processes_world()), own.tpa};
}

uint64_t hx_model_device_bytes(const hx_model *model, hx_layout layout, size_t global_tokens)
{
    return hx_round_up(hx_sequence_device_bytes(&model->spec, whole_layout(layout), global_tokens), HX_MIB);
}

static hx_status place_ranks(const hx_gpu_survey *survey, hx_layout layout, hx_place *places_out)
{
    hx_topology *topology = NULL;
    hx_bus_id bus_ids[HX_MAX_DEVICES];
    if (hx_topology_discover(&topology) != HX_OK)
        hx_log(HX_LOG_WARNING, "dealing the GPUs out in order: %s", hx_last_error());
    for (uint32_t i = 0; i < survey->card_count; i++)
        bus_ids[i] = hx_bus_id_parse(survey->cards[i].pci_bus_id);
    hx_status status = hx_place_ranks(topology, bus_ids, survey->card_count, layout.kvp, layout.tpa, places_out);
    free(topology);
    for (uint32_t rank = 0; status == HX_OK && rank < layout.kvp * layout.tpa; rank++) {
        const hx_card *card = &survey->cards[places_out[rank].gpu]; /* the survey may have left old cards out */
        places_out[rank].gpu = card->ordinal;
        hx_log(HX_LOG_DEBUG, "rank %u is on GPU %u (%s), near NUMA node %d", rank, card->ordinal, card->pci_bus_id,
               places_out[rank].numa_node);
    }
    return status;
}

/* Finds the processes that would use the same GPUs, or the same cores. */
static hx_status find_sharers(const hx_gpu_survey *survey, hx_range *sharers_out)
{
    *sharers_out = (hx_range){0, 1};
    if (!hx_processes_world())
        return HX_OK;
    if (survey->card_count)
        return hx_world_count_on_host(hx_processes_world(), survey->cards->pci_bus_id,
                                      strlen(survey->cards->pci_bus_id), sharers_out);
    cpu_set_t cores = {0};
    sched_getaffinity(0, sizeof cores, &cores);
    return hx_world_count_on_host(hx_processes_world(), &cores, sizeof cores, sharers_out);
}

static hx_status open_devices(const hx_options *options, hx_layout layout, hx_gpu **gpu_out)
{
    static const char *const backends[] = {"auto", "cpu", "cuda"};
    static const char *const kernel_sets[] = {NULL, "avx512", "avx2", "neon", "scalar"};
    hx_gpu_survey survey;
    hx_place places[HX_MAX_DEVICES];
    HX_TRY(hx_gpu_find(backends[hx_option_number(options, HX_OPT_DEVICE)], &survey));
    hx_range sharers;
    HX_TRY(find_sharers(&survey, &sharers));
    uint32_t ranks = layout.kvp * layout.tpa, threads = (uint32_t)hx_option_number(options, HX_OPT_THREADS);
    if (hx_processes_world() && survey.card_count && survey.card_count < sharers.count * ranks)
        return HX_FAIL(HX_INVALID,
                       "under mpirun each rank needs a GPU of its own, and this host has %u for %u; start fewer "
                       "processes on it",
                       survey.card_count, sharers.count * ranks);
    if (survey.card_count)
        HX_TRY(place_ranks(&survey, (hx_layout){layout.kvp * sharers.count, layout.tpa}, places));
    hx_gpu_options devices = {.backend = survey.backend,
                              .devices = ranks,
                              .places = survey.card_count ? places + (size_t)sharers.first * ranks : NULL,
                              .threads =
                                  threads || sharers.count == 1 ? threads : HX_MAX(hx_host_cores() / sharers.count, 1),
                              .world = hx_processes_world(),
                              .kernels = kernel_sets[hx_option_number(options, HX_OPT_CPU_KERNELS)]};
    return hx_gpu_open(&devices, gpu_out);
}

static hx_status open_timeline(const char *path)
{
    if (!path)
        return HX_OK;
    hx_path own;
    if (hx_world_index(hx_processes_world())) {
        HX_TRY(hx_path_format(&own, "%s.%u", path, hx_world_index(hx_processes_world())));
        path = own.text;
    }
    hx_status status = hx_timeline_open(path, 1024 * HX_MIB);
    if (status != HX_OK)
        return HX_FAIL(status, "--trace: %s; name a regular file that you can write", hx_last_error());

    return HX_OK;
}

hx_status hx_runtime_open(const hx_options *options, const hx_model *model, hx_store_options *budgets,
                          hx_runtime *runtime)
{
    *runtime = (hx_runtime){0};
    HX_TRY(open_timeline(hx_option_text(options, HX_OPT_TRACE)));
    bool needs_budget = model && !budgets->device_bytes && !hx_option_given(options, HX_OPT_DEVICE_MEM);
    if (budgets->device_bytes || needs_budget)
        HX_TRY(open_devices(options, budgets->layout, &runtime->gpu));
    if (needs_budget)
        HX_TRY(hx_choose_device_budget(options, model, runtime->gpu, budgets));
    hx_store_options store = *budgets;
    store.gpu = runtime->gpu;
    store.delete_listener = hx_delete_broadcast_open(hx_processes_world(), &runtime->delete_broadcast);
    HX_TRY(hx_store_open(&store, &runtime->store));
    HX_TRY(hx_delete_broadcast_start(&runtime->delete_broadcast, runtime->store));
    return model ? hx_model_register(runtime->store, hx_model_name_of(model->name), &model->spec, &runtime->space)
                 : HX_OK;
}

/* An H100 reads a matrix in the time that it multiplies it by about 270 rows, so it needs many more to be busy. */
static uint64_t prefill_chunk(const hx_options *options, const hx_gpu *gpu, const hx_model_config *config)
{
    enum { ON_CPUS = 256, ON_GPUS = 2048 };
    uint64_t chunk = hx_gpu_uses_host_memory(gpu) ? ON_CPUS : ON_GPUS;
    if (hx_option_given(options, HX_OPT_PREFILL_CHUNK))
        chunk = hx_option_number(options, HX_OPT_PREFILL_CHUNK);
    return HX_MIN(chunk, config->max_positions);
}

hx_status hx_runtime_load(const hx_options *options, const hx_model *model, const hx_store_options *budgets,
                          bool serving, hx_runtime *runtime)
{
    uint32_t ep = (uint32_t)hx_option_number(options, HX_OPT_EP);
    hx_layout layout = whole_layout(budgets->layout);
    HX_TRY(hx_processes_agree(options, &model->spec, runtime->gpu));
    HX_TRY(hx_weights_load(runtime->gpu, model->dir.text, &model->config, layout, ep, &runtime->weights));
    uint64_t chunk = prefill_chunk(options, runtime->gpu, &model->config);
    uint32_t batch = serving ? (uint32_t)hx_option_number(options, HX_OPT_MAX_BATCH) : 1;
    hx_forward_options forward = {.config = &model->config,
                                  .weights = runtime->weights,
                                  .layout = layout,
                                  .kv_dtype = model->spec.dtype,
                                  .no_hop_b = hx_option_number(options, HX_OPT_HOP_B) != 0,
                                  .max_rows = (uint32_t)chunk + batch - 1,
                                  .max_sequences = batch,
                                  .window_bytes = HX_MIN(budgets->device_bytes / WINDOW_SHARE, MAX_WINDOW_BYTES)};
    HX_TRY(hx_forward_open(&forward, &runtime->forward));
    HX_TRY(hx_processes_share(&(uint64_t){0})); /* all are ready */
    if (hx_world_index(hx_processes_world()))
        return HX_OK;
    hx_scheduler_options scheduler = {.forward = runtime->forward,
                                      .store = runtime->store,
                                      .max_waiting =
                                          serving ? (uint32_t)hx_option_number(options, HX_OPT_MAX_QUEUE) : 0,
                                      .shows_progress = !serving};
    return hx_scheduler_open(&scheduler, &runtime->scheduler);
}

hx_status hx_runtime_follow(const hx_options *options, const hx_model *model, hx_store_options *budgets, bool serving)
{
    hx_runtime runtime;
    hx_status status = hx_runtime_open(options, model, budgets, &runtime);
    if (status == HX_OK)
        status = hx_runtime_load(options, model, budgets, serving, &runtime);
    if (status == HX_OK)
        status = hx_follow(runtime.forward, runtime.store);
    hx_error result;
    hx_error_save(&result, status == HX_OK
                               ? HX_OK
                               : hx_world_fail(hx_processes_world(), status)); /* which ends the delete broadcast */
    hx_runtime_close(&runtime);
    return hx_error_restore(&result);
}

void hx_runtime_close(hx_runtime *runtime)
{
    hx_scheduler_close(runtime->scheduler);
    hx_forward_close(runtime->forward);
    hx_weights_free(runtime->weights);
    hx_delete_broadcast_stop(&runtime->delete_broadcast);
    hx_store_close(runtime->store);
    hx_gpu_close(runtime->gpu);
    hx_timeline_close();
    *runtime = (hx_runtime){0};
}
