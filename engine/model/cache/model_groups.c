#include "engine/model/cache/model_groups.h"

#include "engine/model/cache/layer_caches.h"
#include "engine/model/config/model_config.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

void hx_add_layer_cache(hx_layer_caches *caches, const char *holds, hx_group group)
{
    group.layers = 1;
    group.compress_ratio = HX_MAX(group.compress_ratio, 1);
    group.block_tokens = (uint32_t)hx_round_up(caches->block_tokens, group.compress_ratio);
    group.dtype = group.dtype ? group.dtype : caches->kv_dtype;
    caches->items[caches->count].holds = holds;
    caches->items[caches->count++].group = group;
}

/* A layer joins the group of its shape, unless that would make a snapshot too large. Groups stay in order of kind. */
static hx_status add_to_group(const char *path, uint32_t layer, const char *holds, const hx_group *part,
                              hx_model_groups *groups)
{
    hx_group_list *list = &groups->list;
    uint32_t at = 0;
    for (; at < list->count && list->items[at].kind <= part->kind; at++) {
        hx_group same = *part;
        same.layers = list->items[at].layers;
        bool fits =
            part->kind != HX_GROUP_STATE || hx_group_block_bytes(part) * (same.layers + 1) <= HX_MAX_BLOCK_BYTES;
        if (fits && !strcmp(holds, groups->origins[at].holds) && !memcmp(&same, &list->items[at], sizeof same)) {
            groups->origins[at].layers[list->items[at].layers++] = (uint16_t)layer;
            return HX_OK;
        }
    }
    if (list->count == HX_MAX_GROUPS)
        return HX_FAIL(HX_UNSUPPORTED, "%s: the model's layers need more than the %d groups that a namespace may have",
                       path, HX_MAX_GROUPS);
    for (uint32_t i = list->count++; i > at; i--) {
        list->items[i] = list->items[i - 1];
        groups->origins[i] = groups->origins[i - 1];
    }
    list->items[at] = *part;
    groups->origins[at] = (hx_group_origin){holds, {(uint16_t)layer}};
    return HX_OK;
}

/* Sets the keys that only this layer has. */
static hx_status find_overrides(hx_config_keys *keys)
{
    json_t *block = NULL, *value;
    const char *number;
    keys->overrides = NULL;
    HX_TRY(hx_keys_entry(keys, "block_configs", &block));
    if (block && !json_is_object(keys->overrides = json_object_get(block, "attention")))
        return hx_keys_refuse(keys, "has an entry without attention");
    json_t *by_layer = hx_keys_find(keys, "per_layer_config");
    if (by_layer && !json_is_object(by_layer))
        return hx_keys_refuse(keys, "is not an object");
    json_object_foreach(by_layer, number, value)
    {
        if (strtoul(number, NULL, 10) == keys->layer)
            keys->overrides = value;
    }
    return HX_OK;
}

static hx_status read_layer(hx_config_keys *keys, hx_layer_caches *caches)
{
    unsigned kind = 0;
    HX_TRY(find_overrides(keys));
    HX_TRY(hx_read_layer_kind(keys, &kind));
    if (kind & HX_LAYER_SLIDES && !keys->overrides)
        keys->overrides = hx_json_get(keys->text, "attention_other_setting");
    hx_keys_find(keys, "attention_other_setting.attention_type attention_other_setting.true_head_dim");
    if (kind & HX_LAYER_ATTENDS)
        HX_TRY(hx_read_attention_caches(keys, kind, caches));
    if (kind & (HX_LAYER_RECURRENT | HX_LAYER_CONVOLVES))
        HX_TRY(hx_read_state_caches(keys, kind, caches));
    return kind ? hx_keys_check_rest(keys, keys->overrides) : HX_OK;
}

static hx_status refuse_bidirectional(hx_config_keys *keys)
{
    const json_t *both_ways = hx_keys_find(keys, "use_bidirectional_attention");
    if (json_is_true(both_ways) || !strcmp(hx_json_string(both_ways).bytes, "all") ||
        json_is_false(hx_keys_find(keys, "is_causal")))
        return HX_FAIL(HX_UNSUPPORTED, "%s: with this %s, a prefix's KV depends on what follows; use a causal model",
                       keys->path, keys->found);
    return HX_OK;
}

static hx_status read_layers(hx_config_keys *keys, const hx_layer_caches *empty, hx_model_groups *groups)
{
    HX_TRY(refuse_bidirectional(keys));
    HX_TRY(hx_count_layers(keys, &keys->layers));
    for (keys->layer = 0; keys->layer < keys->layers; keys->layer++) {
        hx_layer_caches caches = *empty;
        HX_TRY(read_layer(keys, &caches));
        for (uint32_t i = 0; i < caches.count; i++)
            HX_TRY(add_to_group(keys->path, keys->layer, caches.items[i].holds, &caches.items[i].group, groups));
    }
    hx_keys_find(keys, "qk_rope_head_dim"); /* which values are rotated changes no size */
    HX_TRY(hx_keys_check_rest(keys, hx_json_get(keys->text, "attn_config")));
    return hx_keys_check_rest(keys, keys->text);
}

/* The engine's reading of a model that it runs is the last word, so that both name one namespace. */
static bool read_as_engine(const char *path, const json_t *root, hx_layer_caches caches, hx_model_groups *groups)
{
    const json_t *types = hx_json_get(root, "layer_types");
    for (size_t i = 0; i < json_array_size(types); i++)
        if (strcmp(hx_json_string(json_array_get(types, i)).bytes, "full_attention") != 0)
            return false;
    hx_model_config config;
    if (hx_model_config_read_shape(path, &config) != HX_OK)
        return false;
    hx_add_layer_cache(&caches, config.latent.dim ? "latent attention" : "attention",
                       (hx_group){.kind = HX_GROUP_FULL,
                                  .kv_heads = config.kv_heads,
                                  .head_dim = config.head_dim,
                                  .value_dim = config.latent.dim ? 0 : config.head_dim,
                                  .latent_dim = config.latent.dim});
    for (uint32_t layer = 0; layer < config.layers; layer++)
        add_to_group(path, layer, caches.items[0].holds, &caches.items[0].group, groups);
    return true;
}

static hx_status check(const char *path, const hx_group_list *list)
{
    if (!list->count)
        return HX_FAIL(HX_INVALID, "%s: no layer has a cache; is it the config of a language model?", path);
    if (hx_groups_check(list) == HX_OK)
        return HX_OK;
    char cause[256];
    snprintf(cause, sizeof cause, "%s", hx_last_error());
    return HX_FAIL(HX_INVALID, "%s: %s", path, cause);
}

hx_status hx_model_groups_read(const char *config_path, hx_dtype kv_dtype, uint32_t block_tokens,
                               hx_model_groups *groups_out)
{
    const hx_layer_caches empty = {.kv_dtype = kv_dtype, .block_tokens = block_tokens};
    hx_config_keys keys = {0};
    json_t *root = NULL;
    HX_TRY(hx_json_read(config_path, &root));
    groups_out->list = (hx_group_list){0};
    hx_status status = HX_OK;
    if (!read_as_engine(config_path, root, empty, groups_out) &&
        (status = hx_keys_open(&keys, config_path, root)) == HX_OK)
        status = read_layers(&keys, &empty, groups_out);
    hx_keys_close(&keys);
    json_decref(root);
    return status == HX_OK ? check(config_path, &groups_out->list) : status;
}
