#include "server/device_budget.h"

#include "base/size.h"
#include "engine/model/checkpoint/weight_files.h"
#include "server/processes.h"

#include <stdlib.h>
#include <sys/stat.h>

/* Of the memory that is left beside the weights, and on the CPU beside --dram. */
enum { CARD_SHARES = 2, HOST_SHARES = 4 };
enum { LEAST_TOKENS = 1024 };

static hx_status measure_weights(const hx_model *model, uint64_t *bytes_out)
{
    hx_file_name *names;
    size_t count;
    HX_TRY(hx_weight_files(model->dir.text, &names, &count));
    *bytes_out = 0;
    for (size_t i = 0; i < count; i++) {
        hx_path path;
        struct stat file;
        if (hx_path_format(&path, "%s/%s", model->dir.text, names[i].text) == HX_OK && stat(path.text, &file) == 0)
            *bytes_out += (uint64_t)file.st_size;
    }
    free(names);
    return HX_OK;
}

/* Every device gets the same budget, so the one with the least decides. */
static hx_status measure_memory(hx_gpu *gpu, uint64_t dram_bytes, uint64_t *device_bytes_out)
{
    if (hx_gpu_uses_host_memory(gpu)) {
        uint64_t bytes = hx_host_memory_bytes() / hx_processes_neighbours();
        *device_bytes_out = (bytes - HX_MIN(dram_bytes, bytes)) / hx_gpu_devices(gpu);
        return HX_OK;
    }
    uint64_t least = UINT64_MAX, bytes;
    for (uint32_t device = 0; device < hx_gpu_devices(gpu); device++) {
        HX_TRY(hx_gpu_free_bytes(gpu, device, &bytes));
        least = HX_MIN(least, bytes);
    }
    *device_bytes_out = least;
    return HX_OK;
}

hx_status hx_choose_device_budget(const hx_options *options, const hx_model *model, hx_gpu *gpu,
                                  hx_store_options *budgets)
{
    uint64_t weight_bytes, memory_bytes;
    HX_TRY(measure_weights(model, &weight_bytes));
    HX_TRY(measure_memory(gpu, budgets->dram_bytes, &memory_bytes));
    uint32_t ranks = hx_gpu_devices(gpu);
    bool on_cpu = hx_gpu_uses_host_memory(gpu);
    weight_bytes /= (uint64_t)ranks * hx_world_count(hx_processes_world());
    uint64_t spare_bytes = memory_bytes - HX_MIN(weight_bytes, memory_bytes);
    uint64_t share = hx_round_down(spare_bytes / (on_cpu ? HOST_SHARES : CARD_SHARES), HX_MIB);
    uint64_t least = hx_model_device_bytes(model, budgets->layout, LEAST_TOKENS);
    uint64_t one_context = hx_model_device_bytes(model, budgets->layout, model->config.max_positions);
    uint64_t enough = hx_option_number(options, HX_OPT_MAX_BATCH) * one_context;
    if (on_cpu) /* there it is all touched at the start, and DRAM is as near */
        enough = HX_MIN(enough, HX_MAX(one_context, hx_round_up(HX_GIB / ranks, HX_MIB)));
    budgets->device_bytes = HX_MIN(HX_MAX(share, least), enough);
    return HX_OK;
}
