#include "engine/model/cache/layer_kind.h"

#include "kvstore/schema/group.h"

#include <stdio.h>
#include <string.h>

enum {
    NONE = 0,
    FULL = HX_LAYER_ATTENDS,
    SLIDING = FULL | HX_LAYER_SLIDES,
    CHUNKED = FULL | HX_LAYER_CHUNKED,
    INDEXED = FULL | HX_LAYER_INDEXED,
    COMPRESSED = SLIDING | HX_LAYER_COMPRESSED,
    RECURRENT = HX_LAYER_RECURRENT
};

static const struct {
    const char *name;
    unsigned kind;
} layer_types[] = {{"full_attention", FULL},
                   {"attention", FULL},
                   {"global", FULL},
                   {"*", FULL},
                   {"G", FULL},
                   {"sliding_attention", SLIDING},
                   {"local", SLIDING},
                   {"L", SLIDING},
                   {"chunked_attention", CHUNKED},
                   {"indexed_attention", INDEXED},
                   {"deepseek_sparse_attention", INDEXED},
                   {"minimax_m3_sparse", INDEXED},
                   {"compressed_sparse_attention", COMPRESSED | INDEXED},
                   {"heavily_compressed_attention", COMPRESSED},
                   {"linear_attention", RECURRENT},
                   {"mamba", RECURRENT},
                   {"M", RECURRENT},
                   {"hybrid", FULL | RECURRENT},
                   {"conv", HX_LAYER_CONVOLVES},
                   {"moe", NONE},
                   {"mlp", NONE},
                   {"E", NONE},
                   {"-", NONE}};

static hx_status by_name(const hx_config_keys *keys, const char *name, unsigned *kind_out)
{
    for (size_t i = 0; name && i < HX_COUNT(layer_types); i++)
        if (!strcmp(name, layer_types[i].name)) {
            *kind_out = layer_types[i].kind;
            return HX_OK;
        }
    char reason[128];
    snprintf(reason, sizeof reason, "gives layer %u the unknown type '%.60s'", keys->layer, name ? name : "");
    return hx_keys_refuse(keys, reason);
}

/* Each of these reads one form of pattern. Its two kinds are for the layers that it picks, and for the rest. */
typedef struct pattern {
    const char *names;
    hx_status (*read)(hx_config_keys *keys, const struct pattern *pattern, unsigned *kind_out);
    unsigned picked, rest;
} pattern;

static hx_status read_names(hx_config_keys *keys, const pattern *form, unsigned *kind_out)
{
    json_t *entry = hx_keys_find(keys, form->names);
    if (!json_is_string(entry))
        HX_TRY(hx_keys_entry(keys, form->names, &entry));
    return by_name(keys, json_string_value(entry), kind_out);
}

static hx_status read_letters(hx_config_keys *keys, const pattern *form, unsigned *kind_out)
{
    hx_text letters = hx_json_string(hx_keys_find(keys, form->names));
    if (letters.size != keys->layers)
        return HX_FAIL(HX_INVALID, "%s: %s must have a letter for each of the %u layers", keys->path, keys->found,
                       keys->layers);
    return by_name(keys, (char[]){letters.bytes[keys->layer], 0}, kind_out);
}

static hx_status read_flags(hx_config_keys *keys, const pattern *form, unsigned *kind_out)
{
    json_t *entry = NULL;
    uint64_t flag = 0;
    HX_TRY(hx_keys_entry(keys, form->names, &entry));
    if (!hx_json_unsigned(entry, 1, &flag))
        return hx_keys_refuse(keys, "has an entry other than 0 and 1");
    *kind_out = flag ? form->picked : form->rest;
    return HX_OK;
}

static hx_status is_listed(hx_config_keys *keys, const char *names, uint32_t first_number, bool *listed_out)
{
    const json_t *list = hx_keys_find(keys, names);
    bool valid = !list || json_is_array(list), listed = false;
    for (size_t i = 0; valid && i < json_array_size(list); i++) {
        uint64_t number = 0;
        valid = hx_json_unsigned(json_array_get(list, i), keys->layers, &number) && number >= first_number;
        listed |= number == keys->layer + first_number;
    }
    *listed_out = listed;
    return valid ? HX_OK : HX_FAIL(HX_INVALID, "%s: %s must be a list of layer numbers", keys->path, keys->found);
}

static hx_status read_numbers(hx_config_keys *keys, const pattern *form, unsigned *kind_out)
{
    bool listed = false;
    HX_TRY(is_listed(keys, form->names, 0, &listed));
    *kind_out = listed ? form->picked : form->rest;
    return HX_OK;
}

/* These two lists count from 1. */
static hx_status read_kda_layers(hx_config_keys *keys, const pattern *form, unsigned *kind_out)
{
    bool recurrent = false, full = false;
    HX_TRY(is_listed(keys, "linear_attn_config.full_attn_layers", 1, &full));
    HX_TRY(is_listed(keys, form->names, 1, &recurrent));
    if (full == recurrent)
        return hx_keys_refuse(keys, "and full_attn_layers do not name each layer once, counting from 1");
    *kind_out = recurrent ? RECURRENT : FULL;
    return HX_OK;
}

static hx_status read_interval(hx_config_keys *keys, const pattern *form, unsigned *kind_out)
{
    hx_text letters = hx_json_string(hx_keys_find(keys, form->names));
    if (letters.size)
        return by_name(keys, (char[]){letters.bytes[keys->layer % letters.size], 0}, kind_out);
    uint32_t interval = 0;
    HX_TRY(hx_keys_require(keys, form->names, &interval));
    *kind_out = (keys->layer + 1) % interval == 0 ? form->picked : form->rest;
    return HX_OK;
}

static hx_status read_period(hx_config_keys *keys, const pattern *form, unsigned *kind_out)
{
    uint32_t period = 0, offset = UINT32_MAX;
    HX_TRY(hx_keys_size(keys, "attn_layer_offset", 0, &offset));
    HX_TRY(hx_keys_require(keys, form->names, &period));
    if (offset >= period)
        return hx_keys_refuse(keys, "has no attn_layer_offset below it");
    *kind_out = keys->layer % period == offset ? form->picked : form->rest;
    return HX_OK;
}

static hx_status read_ratios(hx_config_keys *keys, const pattern *form, unsigned *kind_out)
{
    uint32_t ratio = 0;
    HX_TRY(hx_keys_size(keys, form->names, 0, &ratio));
    if (ratio != 0 && ratio != 4 && ratio != 128) /* only a model's code says which others have an indexer */
        return hx_keys_refuse(keys, "has a ratio other than 0, 4 and 128");
    *kind_out = ratio == 4 ? COMPRESSED | INDEXED : ratio ? COMPRESSED : SLIDING;
    return HX_OK;
}

/* Layers without RoPE attend to everything. Despite its name, no_rope_layers has a 1 for those with it. */
static hx_status read_chunks(hx_config_keys *keys, const pattern *form, unsigned *kind_out)
{
    if (json_array_size(hx_keys_find(keys, "no_rope_layers")))
        return read_flags(keys, &(pattern){"no_rope_layers", NULL, form->rest, form->picked}, kind_out);
    uint32_t interval = 4;
    if (strcmp(hx_json_text(keys->text, "model_type", ""), "llama4_text") != 0)
        HX_TRY(hx_keys_require(keys, "no_rope_layer_interval", &interval));
    HX_TRY(hx_keys_size(keys, "no_rope_layer_interval", 1, &interval));
    *kind_out = (keys->layer + 1) % interval == 0 ? form->picked : form->rest;
    return HX_OK;
}

/* With no pattern, a window is in every layer from max_window_layers on. */
static hx_status read_window(hx_config_keys *keys, const pattern *form, unsigned *kind_out)
{
    uint32_t full_layers = 0;
    HX_TRY(hx_keys_size(keys, "max_window_layers", 0, &full_layers));
    const char *model_type = hx_json_text(keys->text, "model_type", "");
    bool on = hx_json_flag(keys->text, "use_sliding_window", !hx_keys_find(keys, "max_window_layers"));
    bool mixed = hx_keys_find(keys, "needs_layer_types") ||
                 !strcmp(hx_json_text(keys->text, "cache_implementation", ""), "hybrid");
    if (on && mixed && hx_keys_find(keys, form->names))
        return hx_keys_refuse(keys, "is for some layers, and no layer_types says which");
    *kind_out = on && (keys->layer >= full_layers || !strcmp(model_type, "qwen3_moe")) ? SLIDING : FULL;
    return HX_OK;
}

/* The first that a config has decides. */
static const pattern patterns[] = {
    {HX_LAYER_TYPE_KEYS, read_names, 0, 0},
    {"hybrid_override_pattern", read_letters, 0, 0},
    {"hybrid_layer_pattern", read_flags, SLIDING, FULL},
    {"attn_type_list", read_flags, FULL, RECURRENT},
    {"linear_attn_config.kda_layers", read_kda_layers, 0, 0},
    {"compress_ratios", read_ratios, 0, 0},
    {"full_attn_idxs", read_numbers, FULL, HX_LAYER_CONVOLVES},
    {"attn_layer_indices", read_numbers, FULL, RECURRENT},
    {"attn_layer_period", read_period, FULL, RECURRENT},
    {"full_attention_interval", read_interval, FULL, RECURRENT},
    {"global_attn_every_n_layers sliding_window_pattern _sliding_window_pattern", read_interval, FULL, SLIDING},
    {"attention_chunk_size", read_chunks, FULL, CHUNKED},
    {HX_WINDOW_KEYS, read_window, 0, 0},
};

hx_status hx_count_layers(hx_config_keys *keys, uint32_t *count_out)
{
    static const char names[] = "num_hidden_layers num_layers n_layer n_layers";
    uint32_t count = (uint32_t)json_array_size(hx_keys_find(keys, HX_LAYER_TYPE_KEYS)), sublayers = 1;
    if (!count)
        count = (uint32_t)hx_json_string(hx_keys_find(keys, "hybrid_override_pattern")).size;
    if (!count || hx_keys_find(keys, names))
        HX_TRY(hx_keys_require(keys, names, &count));
    if (!hx_json_get(keys->text, "num_hidden_layers"))
        HX_TRY(hx_keys_size(keys, "attention_sublayers", 1, &sublayers));
    if ((uint64_t)count * sublayers > HX_MAX_LAYERS)
        return HX_FAIL(HX_UNSUPPORTED, "%s: num_hidden_layers is above the limit of %d", keys->path, HX_MAX_LAYERS);
    *count_out = count * sublayers;
    return HX_OK;
}

/* A layer that reads another's KV, or whose attention was pruned away. */
static hx_status caches_nothing(hx_config_keys *keys, bool *nothing_out)
{
    uint32_t sharing = 0;
    json_t *mode = NULL;
    HX_TRY(hx_keys_size(keys, "num_kv_shared_layers", 0, &sharing));
    if (sharing >= keys->layers)
        return hx_keys_refuse(keys, "leaves no layer with KV of its own");
    HX_TRY(hx_keys_entry(keys, "kv_sharing_modes", &mode));
    *nothing_out = keys->layer >= keys->layers - sharing ||
                   (json_is_string(mode) && !strcmp(json_string_value(mode), "reuse")) ||
                   json_is_true(hx_keys_find(keys, "no_op")) || json_is_true(hx_keys_find(keys, "replace_with_linear"));
    return HX_OK;
}

hx_status hx_read_layer_kind(hx_config_keys *keys, unsigned *kind_out)
{
    const pattern *chosen = NULL;
    for (size_t i = HX_COUNT(patterns); i-- > 0;)
        if (hx_keys_find(keys, patterns[i].names))
            chosen = &patterns[i];
    hx_keys_find(keys, "use_sliding_window max_window_layers attn_layer_offset needs_layer_types");
    if (chosen == patterns) /* these only said how to make the list, or are for types that it may not use */
        hx_keys_find(keys, "attention_types layer_group_size global_attention_every_n_layers "
                           "prefix_dense_sliding_window_pattern mamba_d_conv mamba_d_head mamba_d_state mamba_expand "
                           "mamba_n_groups mamba_n_heads conv_L_cache conv_dim");
    unsigned kind = FULL;
    bool nothing = false;
    if (chosen)
        HX_TRY(chosen->read(keys, chosen, &kind));
    HX_TRY(caches_nothing(keys, &nothing));
    *kind_out = nothing ? NONE : kind;
    return HX_OK;
}
