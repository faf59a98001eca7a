#include "server/served_model.h"

#include "base/clock.h"
#include "base/log.h"
#include "base/size.h"
#include "engine/hub/hub.h"
#include "engine/model/checkpoint/weight_files.h"
#include "server/processes.h"
#include "server/store_options.h"

#include <stdlib.h>
#include <sys/stat.h>

/* Of the memory that is left beside the weights, and on the CPU beside --dram. */
enum { CARD_SHARES = 2, HOST_SHARES = 4 };

bool hx_serves_model(const hx_options *options)
{
    return hx_option_given(options, HX_OPT_MODEL) &&
           (!hx_option_given(options, HX_OPT_DEVICE_MEM) || hx_option_number(options, HX_OPT_DEVICE_MEM));
}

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

/* For all devices together. */
static uint64_t spare_bytes(const hx_gpu_survey *survey, uint32_t ranks, uint64_t dram_bytes, uint64_t weight_bytes)
{
    uint64_t memory = survey->card_count ? UINT64_MAX : hx_host_memory_bytes() / hx_processes_neighbours();
    for (uint32_t i = 0; i < survey->card_count; i++)
        memory = HX_MIN(memory, survey->cards[i].memory_bytes * HX_MIN(survey->card_count, ranks));
    uint64_t taken = weight_bytes + (survey->card_count ? 0 : dram_bytes);
    return (memory - HX_MIN(taken, memory)) / (survey->card_count ? CARD_SHARES : HOST_SHARES);
}

hx_status hx_served_model_budget(const hx_options *options, const hx_model *model, hx_store_options *budgets)
{
    enum { LEAST_TOKENS = 1024 };
    if (hx_option_given(options, HX_OPT_DEVICE_MEM))
        return HX_OK;
    hx_gpu_survey survey;
    uint64_t weight_bytes;
    HX_TRY(hx_runtime_survey(options, &survey));
    HX_TRY(measure_weights(model, &weight_bytes));
    weight_bytes /= hx_world_count(hx_processes_world());
    uint32_t ranks = budgets->layout.kvp * budgets->layout.tpa;
    uint64_t share = hx_round_down(spare_bytes(&survey, ranks, budgets->dram_bytes, weight_bytes) / ranks, HX_MIB);
    uint64_t least = hx_model_device_bytes(model, budgets->layout, LEAST_TOKENS);
    uint64_t one_context = hx_model_device_bytes(model, budgets->layout, model->config.max_positions);
    uint64_t enough = hx_option_number(options, HX_OPT_MAX_BATCH) * one_context;
    if (!survey.card_count) /* there it is all touched at the start, and DRAM is as near */
        enough = HX_MIN(enough, HX_MAX(one_context, hx_round_up(HX_GIB / ranks, HX_MIB)));
    budgets->device_bytes = HX_MIN(HX_MAX(share, least), enough);
    return HX_OK;
}

/* A model without a tokenizer or a chat template is still of use. */
static hx_status open_text(const hx_model *model, hx_served_model *served)
{
    (void)hx_hub_resolve(model->name, HX_CHAT_FILES, &(hx_path){0}); /* a cache may have only the weights */
    if (hx_tokenizer_open(model->dir.text, &served->tokenizer) != HX_OK) {
        hx_log(HX_LOG_WARNING, "the model will take only token ids, over gRPC: %s", hx_last_error());
        return HX_OK;
    }
    HX_TRY(hx_chat_open(model->name, served->tokenizer, &served->chat));
    if (hx_chat_check(served->chat) != HX_OK)
        hx_log(HX_LOG_WARNING, "chat requests will be refused: %s", hx_last_error());
    return HX_OK;
}

hx_status hx_served_model_open(const hx_options *options, const hx_model *model, const hx_store_options *budgets,
                               hx_runtime *runtime, hx_served_model *served)
{
    HX_TRY(hx_runtime_load(options, model, budgets, true, runtime));
    *served = (hx_served_model){.given_name = model->name,
                                .name = hx_model_name_of(model->name),
                                .loaded_unix_ms = hx_unix_ms(),
                                .config = &model->config,
                                .spec = &model->spec,
                                .store = runtime->store,
                                .scheduler = runtime->scheduler,
                                .max_requests = (uint32_t)(hx_option_number(options, HX_OPT_MAX_BATCH) +
                                                           hx_option_number(options, HX_OPT_MAX_QUEUE))};
    HX_TRY(hx_generation_config_read(model->dir.text, &served->defaults));
    return open_text(model, served);
}

static hx_status follow(const hx_options *options, const hx_tenants *tenants)
{
    hx_model model;
    hx_path data_dir;
    hx_store_options budgets;
    HX_TRY(hx_model_find(options, hx_option_text(options, HX_OPT_MODEL), &model));
    HX_TRY(hx_store_options_from(options, &data_dir, &budgets));
    HX_TRY(hx_served_model_budget(options, &model, &budgets));
    budgets.quotas = tenants ? tenants->quotas : NULL;
    budgets.quota_count = tenants ? tenants->count : 0;
    umask(S_IRWXG | S_IRWXO); /* as in the first process */
    return hx_runtime_follow(options, &model, &budgets, true);
}

hx_status hx_served_model_follow(const hx_options *options)
{
    hx_tenants *tenants = NULL;
    if (hx_option_given(options, HX_OPT_TENANTS))
        HX_TRY(hx_tenants_load(hx_option_text(options, HX_OPT_TENANTS), &tenants));
    hx_status status = follow(options, tenants);
    hx_tenants_free(tenants);
    return status;
}

void hx_served_model_close(hx_served_model *served)
{
    hx_chat_close(served->chat);
    hx_tokenizer_close(served->tokenizer);
}
