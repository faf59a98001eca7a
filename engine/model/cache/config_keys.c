#include "engine/model/cache/config_keys.h"

#include "base/arith.h"
#include "engine/model/config/config_section.h"

#include <fnmatch.h>
#include <stdio.h>
#include <string.h>

/* What transformers or vLLM assume of a family, where its published configs do not say. A text in place of a size makes
 * the key required. */
static const struct {
    const char *model_types, *keys;
} family_defaults[] = {
    {"gemma gemma2 vaultgemma gemma3_text gemma3n_text gemma4_text", "{\"head_dim\": 256}"},
    {"gemma2 vaultgemma gemma3_text",
     "{\"num_attention_heads\": 8, \"num_key_value_heads\": 4, \"sliding_window\": 4096}"},
    {"gemma2 vaultgemma gpt_oss", "{\"sliding_window_pattern\": 2}"},
    {"cohere2 exaone4 olmo3", "{\"sliding_window_pattern\": 4}"},
    {"gemma3n_text", "{\"sliding_window_pattern\": 5}"},
    {"gemma3_text gemma4_text", "{\"sliding_window_pattern\": 6}"},
    {"gemma4_text", "{\"global_head_dim\": 512}"},
    {"qwen3 qwen3_vl_text llama4_text", "{\"head_dim\": 128}"},
    {"llama4_text", "{\"attention_chunk_size\": 8192}"},
    {"qwen3_next qwen3_5_text qwen3_5_moe_text", "{\"full_attention_interval\": 4}"},
    {"falcon gpt_bigcode", "{\"multi_query\": true}"},
    {"falcon_h1", "{\"layer_types\": \"hybrid\"}"},
    {"mamba mamba2 falcon_mamba", "{\"layer_types\": \"mamba\"}"},
    {"minimax", "{\"lightning_attention\": true}"},
    {"nemotron_h", "{\"mamba_ssm_cache_dtype\": \"float32\"}"},
    {"longcat_flash", "{\"attention_sublayers\": 2}"},
    {"mimo_v2_flash", "{\"swa_num_key_value_heads\": \"\"}"},
    {"qwen2_moe smollm3", "{\"use_sliding_window\": false, \"needs_layer_types\": true}"},
};

/* Names that suggest a cache, and those among them that are known to leave its shape alone. */
static const char suspect[] =
    "*window* *sliding* swa_* *kv_* *_kv *key_value* *head_dim* *head_size* *multi_query* *mamba* *ssm* *conv_* "
    "*conv1d* *state* linear_* *_linear_* *lightning* index* *compress* *sparse_att* *cross_att* is_encoder_decoder "
    "*recurren* *loop* *_cycles *_ut_steps hybrid* *local_att* *global_att* *layer_type* *block_type* *mixer_type* "
    "*att*n_layer* attention_type* attn_type* layer_group_size cca_* lru_* use_cla skip *latent_dim* num_sink_tokens";
static const char harmless[] =
    "*bias* *_act *norm* *_eps *dropout* *multiplier* *scal* *_alpha* *_beta* *_factor *theta* *rope_[fit]* *clip* "
    "*init* *_dt_* *_log_* *lower_bound *neg_eigval *chunk_size *kernels use_mambapy *mtp* *moe* *expert* *mlp* "
    "*ffn* output_* *_token_id index_topk* index_n_heads index_block_size index_local_blocks qk_head_dim "
    "swa_num_attention_heads num_sliding_attention_heads hybrid_layer_ids conv_dim_out conv_use_xavier* "
    "use_*cache kv_cache_dtype *quant* compression_config mamba_use_mlp ssm_cfg img_* image_* video_* vision_* audio_*";

/* Moves past the next of some words, and copies it. */
static bool next_word(const char **words, char word[static HX_MAX_KEY_NAME])
{
    int length = 0;
    bool found = sscanf(*words, "%63s%n", word, &length) == 1;
    *words += length;
    return found;
}

static bool matches(const char *patterns, const char *name)
{
    for (char pattern[HX_MAX_KEY_NAME]; next_word(&patterns, pattern);)
        if (fnmatch(pattern, name, 0) == 0)
            return true;
    return false;
}

static json_t *language_model(json_t *config)
{
    const char *nestings = "text_config llm_config language_config thinker_config";
    for (char name[HX_MAX_KEY_NAME]; next_word(&nestings, name);)
        if (json_object_size(json_object_get(config, name)))
            return language_model(json_object_get(config, name));
    return config;
}

hx_status hx_keys_open(hx_config_keys *keys, const char *path, json_t *root)
{
    *keys = (hx_config_keys){.path = path, .root = root, .text = language_model(root), .asked = json_object()};
    bool failed = !keys->asked;
    for (size_t i = 0; !failed && i < HX_COUNT(family_defaults); i++)
        if (matches(family_defaults[i].model_types, hx_json_text(keys->text, "model_type", ""))) {
            json_t *defaults = json_loads(family_defaults[i].keys, 0, NULL);
            failed = json_object_update_missing(keys->text, defaults) != 0;
            json_decref(defaults);
        }
    return failed ? HX_OUT_OF_MEMORY() : HX_OK;
}

void hx_keys_close(hx_config_keys *keys)
{
    json_decref(keys->asked);
}

/* Every spelling counts as asked for, since configs often give two. */
static json_t *find_in(hx_config_keys *keys, const json_t *object, const char *names)
{
    json_t *first = NULL;
    for (char name[HX_MAX_KEY_NAME]; next_word(&names, name);) {
        size_t outer = strcspn(name, ".");
        json_t *value = json_object_getn(object, name, outer);
        if (value)
            json_object_setn(keys->asked, name, outer, json_true());
        if (name[outer] && (value = json_object_get(value, name + outer + 1)))
            json_object_set(keys->asked, name + outer + 1, json_true());
        if (!first && value && !json_is_null(value)) {
            first = value;
            memcpy(keys->found, name, sizeof name);
        }
    }
    return first;
}

json_t *hx_keys_find(hx_config_keys *keys, const char *names)
{
    json_t *shared = find_in(keys, keys->text, names), *own = find_in(keys, keys->overrides, names);
    return own ? own : shared;
}

hx_status hx_keys_refuse(const hx_config_keys *keys, const char *reason)
{
    return HX_FAIL(HX_UNSUPPORTED, "%s: %s %s, so the cache's shape is not known; describe the model's groups yourself",
                   keys->path, keys->found, reason);
}

hx_status hx_keys_entry(hx_config_keys *keys, const char *names, json_t **entry_out)
{
    json_t *list = hx_keys_find(keys, names);
    if (list && json_array_size(list) < keys->layers)
        return HX_FAIL(HX_INVALID, "%s: %s must be a list with an entry for each of the %u layers", keys->path,
                       keys->found, keys->layers);
    *entry_out = json_array_get(list, keys->layer);
    return HX_OK;
}

hx_status hx_keys_size(hx_config_keys *keys, const char *names, uint32_t least, uint32_t *size)
{
    json_t *value = hx_keys_find(keys, names);
    if (json_is_array(value) && keys->layers)
        HX_TRY(hx_keys_entry(keys, names, &value));
    return hx_read_size_value(keys->path, keys->found, json_is_null(value) ? NULL : value, least, INT32_MAX, size);
}

hx_status hx_keys_require(hx_config_keys *keys, const char *names, uint32_t *size_out)
{
    uint32_t size = 0;
    HX_TRY(hx_keys_size(keys, names, 1, &size));
    if (!size)
        return HX_FAIL(HX_INVALID, "%s has no %.*s; add it, or describe the model's groups yourself", keys->path,
                       (int)strcspn(names, " "), names);
    *size_out = size;
    return HX_OK;
}

static bool is_off(const json_t *value)
{
    return json_is_null(value) || json_is_false(value) || (json_is_number(value) && json_number_value(value) == 0) ||
           (json_is_array(value) && !json_array_size(value));
}

hx_status hx_keys_check_rest(const hx_config_keys *keys, json_t *object)
{
    const char *name;
    json_t *value;
    json_object_foreach(object, name, value)
    {
        if (is_off(value) || json_object_get(keys->asked, name) || !matches(suspect, name) || matches(harmless, name))
            continue;
        hx_config_keys at = *keys;
        snprintf(at.found, sizeof at.found, "%s", name);
        return hx_keys_refuse(&at, "is not understood here");
    }
    return HX_OK;
}
