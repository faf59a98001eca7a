#include "engine/hub/hub.h"

#include "base/arith.h"
#include "base/error.h"
#include "engine/hub/hub_cache.h"
#include "engine/model/checkpoint/weight_files.h"
#include "engine/model/config/model_config.h"

#include <ctype.h>
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

enum { MAX_ID_PART = 96 };

const char *const hx_quantization_files[] = {"hf_quant_config.json", "quantize_config.json", "quant_config.json",
                                             "quantization_config.json", NULL};

/* The length of the owner or name at the start of `text`, or 0 if the hub would not allow it. */
static size_t id_part_length(const char *text)
{
    size_t length = 0;
    while (isalnum((unsigned char)text[length]) || text[length] == '_' || text[length] == '-' || text[length] == '.')
        length++;
    return length <= MAX_ID_PART && text[0] != '.' && text[0] != '-' ? length : 0;
}

static bool is_hub_id(const char *model)
{
    size_t owner = id_part_length(model);
    const char *name = owner && model[owner] == '/' ? model + owner + 1 : model;
    return *name && id_part_length(name) == strlen(name) && !strstr(model, "--") && !strstr(model, "..");
}

/* One pass over a model's files, all from one commit. */
typedef struct fetch_pass {
    const hx_hub_cache *cache;
    hx_hub_client *client;             /* NULL to look only in the cache */
    char commit[HX_COMMIT_DIGITS + 1]; /* empty until the hub has said where main is */
    hx_path snapshot;
    bool offline;
} fetch_pass;

static hx_status try_file(fetch_pass *pass, const char *name, bool *found_out)
{
    *found_out = false;
    if (pass->commit[0]) {
        hx_path path;
        HX_TRY(hx_path_format(&path, "%s/%s", pass->snapshot.text, name));
        *found_out = access(path.text, F_OK) == 0;
    }
    if (*found_out || !pass->client)
        return HX_OK;
    hx_hub_file file;
    HX_TRY(hx_hub_client_describe(pass->client, pass->commit[0] ? pass->commit : "main", name, &file));
    if (!file.exists)
        return HX_OK;
    if (!pass->commit[0]) {
        memcpy(pass->commit, file.commit, sizeof pass->commit);
        HX_TRY(hx_hub_cache_snapshot(pass->cache, pass->commit, &pass->snapshot));
    }
    if (strcmp(file.commit, pass->commit) != 0)
        return HX_FAIL(HX_UNAVAILABLE, "the hub offered %s from another commit; try again", name);
    *found_out = true;
    return hx_hub_cache_add(pass->cache, pass->client, name, &file);
}

static hx_status need_file(fetch_pass *pass, const char *name)
{
    bool found = false;
    HX_TRY(try_file(pass, name, &found));
    if (found)
        return HX_OK;
    if (!pass->client)
        return HX_FAIL(HX_NOT_FOUND, "the cache lacks its %s", name);
    return HX_FAIL(HX_NOT_FOUND, "the hub has no %s for it; check the name, and use a release for transformers", name);
}

static hx_status gather_weights(fetch_pass *pass)
{
    bool found = false;
    HX_TRY(try_file(pass, HX_WEIGHTS_FILE, &found));
    if (!found)
        HX_TRY(try_file(pass, HX_WEIGHTS_INDEX, &found));
    if (!found)
        return HX_FAIL(HX_NOT_FOUND, pass->client ? "it has no safetensors weights; use a release that has"
                                                  : "the cache lacks its weights");
    hx_file_name *names = NULL;
    size_t count = 0;
    hx_status status = hx_weight_files(pass->snapshot.text, &names, &count);
    for (size_t i = 0; i < count && status == HX_OK; i++)
        status = need_file(pass, names[i].text);
    free(names);
    return status;
}

/* The one file that nearly every model has comes last, so a cache with it needs no second look for the others. */
static hx_status gather_beside_tokenizer(fetch_pass *pass)
{
    static const char *const OPTIONAL[] = {"chat_template.jinja", "chat_template.json", "special_tokens_map.json",
                                           "added_tokens.json", "tokenizer_config.json"};
    for (size_t i = 0; i < HX_COUNT(OPTIONAL); i++)
        HX_TRY(try_file(pass, OPTIONAL[i], &(bool){false}));
    return HX_OK;
}

/* Others fill the cache too, so a file that it lacks may yet exist, unless it has a note that the hub had none. */
static hx_status gather_quantization(fetch_pass *pass)
{
    for (const char *const *name = hx_quantization_files; *name; name++) {
        bool found = false;
        if (hx_hub_cache_knows_absent(pass->cache, pass->commit, *name))
            continue;
        HX_TRY(try_file(pass, *name, &found));
        if (!found && pass->client)
            hx_hub_cache_note_absent(pass->cache, pass->commit, *name);
        else if (!found && !pass->offline)
            return HX_FAIL(HX_NOT_FOUND, "the cache may lack its %s", *name);
    }
    return HX_OK;
}

static hx_status gather(fetch_pass *pass, hx_model_files files)
{
    if (files == HX_TOKENIZER_FILES || files == HX_CHAT_FILES) {
        HX_TRY(gather_beside_tokenizer(pass));
        return need_file(pass, files == HX_CHAT_FILES ? "tokenizer_config.json" : "tokenizer.json");
    }
    HX_TRY(need_file(pass, "config.json"));
    if (files == HX_CONFIG_FILE || files == HX_PLANNING_FILES)
        return files == HX_CONFIG_FILE ? HX_OK : gather_quantization(pass);
    /* This optional file comes before the weights, so a cache with weights but without it needs no second look. */
    bool found = false;
    HX_TRY(try_file(pass, "generation_config.json", &found));
    hx_model_config config; /* a model that cannot run is refused before its weights are fetched */
    HX_TRY(hx_model_config_read(pass->snapshot.text, &config));
    HX_TRY(need_file(pass, "tokenizer.json"));
    (void)gather_beside_tokenizer(pass); /* whoever needs these asks again, and hears why */
    return gather_weights(pass);
}

static hx_status gather_from_cache(fetch_pass *pass, hx_model_files files)
{
    if (!hx_hub_cache_get_main(pass->cache, pass->commit))
        return HX_FAIL(HX_NOT_FOUND, "the cache lacks it");
    HX_TRY(hx_hub_cache_snapshot(pass->cache, pass->commit, &pass->snapshot));
    return gather(pass, files);
}

static hx_status gather_from_hub(fetch_pass *pass, const hx_hub_settings *settings, const char *model,
                                 hx_model_files files)
{
    /* A template or a config must match the weights in the cache. */
    if (files == HX_TOKENIZER_FILES || files == HX_ALL_MODEL_FILES || !pass->snapshot.text[0])
        pass->commit[0] = '\0';
    HX_TRY(hx_hub_client_open(settings, model, &pass->client));
    hx_status status = gather(pass, files);
    hx_hub_client_close(pass->client);
    /* Last, so that a broken download of a newer commit leaves the older one in use. */
    return status == HX_OK ? hx_hub_cache_set_main(pass->cache, pass->commit) : status;
}

static hx_status resolve_id(const char *model, hx_model_files files, hx_path *model_dir_out)
{
    hx_hub_settings settings;
    hx_hub_cache cache;
    HX_TRY(hx_hub_settings_read(&settings));
    HX_TRY(hx_hub_cache_locate(settings.cache.text, model, &cache));
    fetch_pass pass = {.cache = &cache, .offline = settings.offline};
    hx_status status = gather_from_cache(&pass, files);
    if (status == HX_NOT_FOUND)
        status = settings.offline ? HX_FAIL(status, "%s (looked in %s); unset HF_HUB_OFFLINE to download it",
                                            hx_last_error(), settings.cache.text)
                                  : gather_from_hub(&pass, &settings, model, files);
    if (status == HX_OK) {
        *model_dir_out = pass.snapshot;
        return HX_OK;
    }
    /* Until a commit is known, the name may as well be a mistyped path. */
    return HX_FAIL(status, "model %s%s: %s", model, pass.commit[0] ? "" : " is not a directory here, and as a hub id",
                   hx_last_error());
}

hx_status hx_hub_resolve(const char *model, hx_model_files files, hx_path *model_dir_out)
{
    struct stat info;
    if (stat(model, &info) == 0)
        return S_ISDIR(info.st_mode)
                   ? hx_path_format(model_dir_out, "%s", model)
                   : HX_FAIL(HX_INVALID, "model %s is a file; give the directory that holds config.json", model);
    if (errno != ENOENT && errno != ENOTDIR)
        return hx_file_fail("open the model", model);
    if (!is_hub_id(model))
        return HX_FAIL(HX_NOT_FOUND, "model %s: no such directory; give one, or a hub id in the form OWNER/NAME",
                       model);
    return resolve_id(model, files, model_dir_out);
}

hx_status hx_hub_find_config(const char *model, hx_path *path_out)
{
    struct stat info;
    const char *ending = strrchr(model, '.');
    if (stat(model, &info) == 0 ? !S_ISDIR(info.st_mode) : ending && !strcmp(ending, ".json"))
        return hx_path_format(path_out, "%s", model);
    hx_path dir;
    HX_TRY(hx_hub_resolve(model, HX_PLANNING_FILES, &dir));
    return hx_path_format(path_out, "%s/config.json", dir.text);
}
