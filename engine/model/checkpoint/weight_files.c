#include "engine/model/checkpoint/weight_files.h"

#include "base/error.h"
#include "base/text/json.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { MAX_SHARDS = 512 }; /* each stays open, and a process often gets 1,024 descriptors */

static bool is_plain_name(const json_t *value)
{
    const char *name = json_string_value(value);
    size_t length = json_string_length(value);
    return name && length && length <= NAME_MAX && strcspn(name, "/") == length && name[0] != '.';
}

static hx_status collect_shards(const char *path, json_t *weight_map, hx_file_name *names, size_t *count)
{
    if (!json_object_size(weight_map))
        return HX_FAIL(HX_INVALID, "%s has no weight_map; download the model again", path);
    for (void *item = json_object_iter(weight_map); item; item = json_object_iter_next(weight_map, item)) {
        const json_t *value = json_object_iter_value(item);
        if (!is_plain_name(value))
            return HX_FAIL(HX_INVALID, "%s: the shard of %.100s must be a file name in the model's own directory", path,
                           json_object_iter_key(item));
        const char *name = json_string_value(value);
        size_t place = 0;
        while (place < *count && strcmp(names[place].text, name) < 0)
            place++;
        if (place < *count && !strcmp(names[place].text, name))
            continue;
        if (*count == MAX_SHARDS)
            return HX_FAIL(HX_UNSUPPORTED, "%s names more than %d shards; save larger ones", path, MAX_SHARDS);
        memmove(&names[place + 1], &names[place], (*count - place) * sizeof *names);
        snprintf(names[place].text, sizeof names[place].text, "%s", name);
        ++*count;
    }
    return HX_OK;
}

static hx_status list_files(const char *model_dir, hx_file_name *names, size_t *count)
{
    hx_path path;
    HX_TRY(hx_path_format(&path, "%s/" HX_WEIGHTS_FILE, model_dir));
    if (access(path.text, F_OK) == 0) {
        names[(*count)++] = (hx_file_name){HX_WEIGHTS_FILE};
        return HX_OK;
    }
    HX_TRY(hx_path_format(&path, "%s/" HX_WEIGHTS_INDEX, model_dir));
    if (access(path.text, F_OK) != 0)
        return HX_FAIL(HX_NOT_FOUND,
                       "%s has neither " HX_WEIGHTS_FILE " nor " HX_WEIGHTS_INDEX
                       "; use a release with safetensors weights, not .bin or GGUF",
                       model_dir);
    json_t *root = NULL;
    HX_TRY(hx_json_read(path.text, &root));
    hx_status status = collect_shards(path.text, hx_json_get(root, "weight_map"), names, count);
    json_decref(root);
    return status;
}

hx_status hx_weight_files(const char *model_dir, hx_file_name **names_out, size_t *count_out)
{
    hx_file_name *names = calloc(MAX_SHARDS, sizeof *names);
    if (!names)
        return HX_OUT_OF_MEMORY();
    size_t count = 0;
    hx_status status = list_files(model_dir, names, &count);
    if (status != HX_OK) {
        free(names);
        return status;
    }
    *names_out = names;
    *count_out = count;
    return HX_OK;
}
