#include "cli/store/model_spec.h"

#include "base/error.h"
#include "base/log.h"
#include "engine/hub/hub.h"
#include "engine/model/checkpoint/checkpoint.h"
#include "engine/model/fingerprint.h"

#include <dirent.h>
#include <stdlib.h>
#include <string.h>

/* Their index and a partial download count too. */
static int names_weights(const struct dirent *entry)
{
    return strstr(entry->d_name, ".safetensors") != NULL;
}

static bool has_weights(const char *dir)
{
    struct dirent **entries = NULL;
    int count = scandir(dir, &entries, names_weights, NULL);
    for (int i = 0; i < count; i++)
        free(entries[i]);
    free(entries);
    return count > 0;
}

hx_status hx_model_spec_find(const char *model, hx_dtype kv_dtype, uint32_t block_tokens, hx_model_groups *groups_out,
                             hx_namespace_spec *spec_out)
{
    hx_path config, dir;
    HX_TRY(hx_hub_find_config(model, &config));
    HX_TRY(hx_model_groups_read(config.text, kv_dtype, block_tokens, groups_out));
    *spec_out = (hx_namespace_spec){0};
    HX_TRY(hx_spec_set_groups(spec_out, &groups_out->list));
    bool is_config = !strcmp(config.text, model);
    if (!is_config)
        HX_TRY(hx_hub_resolve(model, HX_ALL_MODEL_FILES, &dir));
    if (is_config || !has_weights(dir.text)) {
        hx_log(HX_LOG_WARNING,
               "%s has no safetensors weights to take a fingerprint from, so the namespace shares its blocks with no "
               "other, nor with the engine",
               model);
        return HX_OK;
    }
    /* Half-copied weights have a digest too, and would name a namespace that no engine ever uses. */
    hx_checkpoint *checkpoint = NULL;
    HX_TRY(hx_checkpoint_open(dir.text, &checkpoint));
    hx_checkpoint_close(checkpoint);
    return hx_model_fingerprint(dir.text, &spec_out->fingerprint);
}
