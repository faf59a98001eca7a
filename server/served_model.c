#include "server/served_model.h"

#include "base/clock.h"
#include "base/log.h"
#include "engine/hub/hub.h"
#include "server/store_options.h"

#include <sys/stat.h>

bool hx_serves_model(const hx_options *options)
{
    return hx_option_given(options, HX_OPT_MODEL) &&
           (!hx_option_given(options, HX_OPT_DEVICE_MEM) || hx_option_number(options, HX_OPT_DEVICE_MEM));
}

static hx_status read_ids(const char *names, hx_served_model *served)
{
    for (bool more = true; more; served->id_count++) {
        hx_text name = {names, strcspn(names, ",")};
        if (served->id_count == HX_MAX_MODEL_IDS || !name.size || name.size > HX_MAX_NAME_BYTES ||
            hx_utf8_valid_bytes(name) < name.size)
            return HX_FAIL(HX_INVALID,
                           "--served-model-name takes up to %d names of 1 to %d bytes, with commas between them",
                           HX_MAX_MODEL_IDS, HX_MAX_NAME_BYTES);
        memcpy(served->ids[served->id_count].text, name.bytes, name.size);
        more = names[name.size] != '\0';
        names += name.size + more;
    }
    return HX_OK;
}

/* A model without a tokenizer or a chat template is still of use. */
static hx_status open_text(const hx_model *model, const char *template_file, hx_served_model *served)
{
    (void)hx_hub_resolve(model->name, HX_CHAT_FILES, &(hx_path){0}); /* a cache may have only the weights */
    hx_status status = hx_tokenizer_open(model->dir.text, &served->tokenizer);
    if (status != HX_OK && template_file)
        return HX_FAIL(status, "--chat-template needs the model's tokenizer: %s", hx_last_error());
    if (status != HX_OK) {
        hx_log(HX_LOG_WARNING, "the model will take only token ids, over gRPC: %s", hx_last_error());
        return HX_OK;
    }
    HX_TRY(hx_token_index_open(served->tokenizer, model->config.vocab, &served->token_index));
    HX_TRY(hx_chat_open(model->name, template_file, served->tokenizer, &served->chat));
    if (hx_chat_check(served->chat) != HX_OK)
        hx_log(HX_LOG_WARNING, "chat requests will be refused: %s", hx_last_error());
    return HX_OK;
}

hx_status hx_served_model_open(const hx_options *options, const hx_model *model, const hx_store_options *budgets,
                               hx_runtime *runtime, hx_served_model *served)
{
    *served = (hx_served_model){.given_name = model->name,
                                .name = hx_model_name_of(model->name),
                                .config = &model->config,
                                .spec = &model->spec,
                                .max_requests = (uint32_t)(hx_option_number(options, HX_OPT_MAX_BATCH) +
                                                           hx_option_number(options, HX_OPT_MAX_QUEUE))};
    const char *names = hx_option_text(options, HX_OPT_SERVED_MODEL_NAME);
    HX_TRY(read_ids(names ? names : served->name.text, served));
    HX_TRY(hx_runtime_load(options, model, budgets, true, runtime));
    served->loaded_unix_ms = hx_unix_ms();
    served->store = runtime->store;
    served->scheduler = runtime->scheduler;
    HX_TRY(hx_timed_pins_open(served->store, &served->pins));
    HX_TRY(hx_response_store_open(served->store, budgets, &served->responses));
    HX_TRY(hx_generation_config_read(model->dir.text, &served->defaults));
    return open_text(model, hx_option_text(options, HX_OPT_CHAT_TEMPLATE), served);
}

static hx_status follow(const hx_options *options, const hx_tenants *tenants)
{
    hx_model model;
    hx_path data_dir;
    hx_store_options budgets;
    HX_TRY(hx_model_find(options, hx_option_text(options, HX_OPT_MODEL), &model));
    HX_TRY(hx_store_options_from(options, &data_dir, &budgets));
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
    hx_response_store_close(served->responses);
    hx_timed_pins_close(served->pins);
    hx_chat_close(served->chat);
    hx_token_index_close(served->token_index);
    hx_tokenizer_close(served->tokenizer);
}
