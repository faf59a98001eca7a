/* Keys and values, latents, compressed KV and a sparse indexer's keys. */
#include "engine/model/cache/layer_caches.h"

#include <string.h>

#define KV_HEAD_KEYS "num_key_value_heads num_kv_heads n_head_kv num_attention_groups attn_config.kv_n_heads"

static hx_status read_kv_heads(hx_config_keys *keys, unsigned kind, uint32_t heads, uint32_t *kv_heads_out)
{
    uint32_t kv_heads = heads, heads_in_group = 0;
    /* A nested config may leave out whatever equals its class's default. */
    if (keys->text != keys->root && !json_object_get(keys->text, "num_key_value_heads"))
        HX_TRY(hx_keys_require(keys, KV_HEAD_KEYS, &kv_heads));
    HX_TRY(hx_keys_size(keys, KV_HEAD_KEYS, 1, &kv_heads));
    if (json_is_true(hx_keys_find(keys, "multi_query")) &&
        !json_is_true(hx_keys_find(keys, "new_decoder_architecture")))
        kv_heads = 1;
    if (hx_keys_find(keys, "multi_query_group_num") && json_is_true(hx_keys_find(keys, "multi_query_attention")))
        HX_TRY(hx_keys_size(keys, "multi_query_group_num", 1, &kv_heads));
    const json_t *type = hx_keys_find(keys, "attn_config.attn_type");
    if (!strcmp(hx_json_string(type).bytes, "multiquery_attention"))
        kv_heads = 1;
    HX_TRY(hx_keys_size(keys, "n_heads_in_group", 1, &heads_in_group));
    if (heads_in_group)
        kv_heads = heads % heads_in_group ? 0 : heads / heads_in_group;
    if (!kv_heads || heads % kv_heads)
        return HX_FAIL(HX_INVALID, "%s: num_attention_heads (%u) must be a multiple of %s", keys->path, heads,
                       heads_in_group ? "n_heads_in_group" : "num_key_value_heads");
    /* With attention_k_eq_v, K and V share a projection, but are normed apart, so both are cached. */
    bool has_global =
        hx_keys_find(keys, "num_global_key_value_heads") && !json_is_false(hx_keys_find(keys, "attention_k_eq_v"));
    if (kind & HX_LAYER_SLIDES)
        HX_TRY(hx_keys_size(keys, "swa_num_key_value_heads", 1, &kv_heads));
    else if (has_global)
        HX_TRY(hx_keys_size(keys, "num_global_key_value_heads", 1, &kv_heads));
    *kv_heads_out = kv_heads;
    return HX_OK;
}

static hx_status read_heads(hx_config_keys *keys, unsigned kind, hx_group *group)
{
    uint32_t heads = 0, hidden = 0;
    HX_TRY(hx_keys_require(keys, HX_HEAD_COUNT_KEYS, &heads));
    HX_TRY(read_kv_heads(keys, kind, heads, &group->kv_heads));
    HX_TRY(hx_keys_size(keys, "head_dim attention_head_dim kv_channels", 1, &group->head_dim));
    if (!group->head_dim) {
        HX_TRY(hx_keys_require(keys, HX_HIDDEN_KEYS, &hidden));
        if (hidden % heads)
            return hx_keys_refuse(keys, "is not a multiple of the heads, and there is no head_dim");
        group->head_dim = hidden / heads;
    }
    if (!hx_json_get(keys->overrides, "head_dim"))
        HX_TRY(hx_keys_size(keys, kind & HX_LAYER_SLIDES ? "swa_head_dim" : "global_head_dim", 1, &group->head_dim));
    hx_keys_find(keys, "global_head_dim");
    group->value_dim = group->head_dim;
    return hx_keys_size(keys, kind & HX_LAYER_SLIDES ? "swa_v_head_dim v_head_dim" : "v_head_dim", 1,
                        &group->value_dim);
}

static hx_status read_geometry(hx_config_keys *keys, unsigned kind, hx_group *group)
{
    uint32_t latent_dim = 0, rope_dim = UINT32_MAX;
    bool slides = kind & HX_LAYER_SLIDES;
    HX_TRY(hx_keys_size(keys, slides ? "swa_kv_lora_rank kv_lora_rank" : "kv_lora_rank", 0, &latent_dim));
    if (!latent_dim) {
        HX_TRY(read_heads(keys, kind, group));
        if (hx_keys_find(keys, "compress_ratios compress_rates")) /* one vector is both key and value */
            group->value_dim = 0;
        return HX_OK;
    }
    hx_keys_find(keys, KV_HEAD_KEYS " head_dim v_head_dim qk_nope_head_dim kv_channels"); /* never cached */
    HX_TRY(hx_keys_size(keys, "qk_rope_head_dim", 0, &rope_dim));
    if (rope_dim == UINT32_MAX)
        HX_TRY(hx_keys_require(keys, "qk_rope_head_dim", &rope_dim));
    group->kv_heads = 1;
    group->head_dim = latent_dim + rope_dim;
    group->latent_dim = rope_dim ? latent_dim : 0;
    return HX_OK;
}

/* A window that is switched off, or that no context outgrows, is full attention. */
static hx_status read_window(hx_config_keys *keys, unsigned kind, hx_group *group)
{
    uint32_t window = 0, positions = UINT32_MAX;
    const json_t *size = hx_keys_find(keys, HX_WINDOW_KEYS);
    bool off = json_is_false(hx_keys_find(keys, "use_sliding_window")) ||
               (!size && json_object_get(keys->text, "sliding_window"));
    if (kind & HX_LAYER_CHUNKED)
        HX_TRY(hx_keys_require(keys, "attention_chunk_size", &window));
    else if (kind & HX_LAYER_SLIDES && !off)
        HX_TRY(size ? hx_keys_size(keys, HX_WINDOW_KEYS, 0, &window) : hx_keys_require(keys, HX_WINDOW_KEYS, &window));
    HX_TRY(hx_keys_size(keys, "max_position_embeddings", 1, &positions));
    if (window && window < positions) {
        group->kind = HX_GROUP_WINDOW;
        group->window_tokens = window;
        group->chunked = (kind & HX_LAYER_CHUNKED) != 0;
    }
    return HX_OK;
}

/* Whether the layer takes the tokens that an earlier layer's indexer chose. */
static hx_status shares_indexer(hx_config_keys *keys, bool *shares_out)
{
    uint32_t every = 1, offset = 2;
    json_t *entry = NULL;
    HX_TRY(hx_keys_size(keys, "index_topk_freq", 0, &every));
    HX_TRY(hx_keys_size(keys, "index_skip_topk_offset", 0, &offset));
    hx_text letters = hx_json_string(hx_keys_find(keys, "indexer_types index_topk_pattern"));
    if (letters.size < keys->layers)
        HX_TRY(hx_keys_entry(keys, "indexer_types index_topk_pattern", &entry));
    const char *type = entry          ? hx_json_string(entry).bytes
                       : letters.size ? (char[]){letters.bytes[keys->layer], 0}
                       : keys->layer + 1 > offset && (keys->layer + 1 - offset) % HX_MAX(every, 1) ? "S"
                                                                                                   : "F";
    *shares_out = !strcmp(type, "shared") || !strcmp(type, "S");
    if (!*shares_out && strcmp(type, "full") != 0 && strcmp(type, "F") != 0)
        return hx_keys_refuse(keys, "has an entry other than full and shared");
    return HX_OK;
}

/* 0 for a layer with no indexer of its own. */
static hx_status read_indexer_dim(hx_config_keys *keys, unsigned kind, const hx_group *attention, uint32_t *dim_out)
{
    static const char dim_keys[] = "index_head_dim sparse_attention_config.sparse_index_dim";
    uint32_t sparse = kind & HX_LAYER_INDEXED, keys_only = 1;
    bool shares = false, has_dim = hx_keys_find(keys, dim_keys);
    bool all_latent = has_dim && attention->latent_dim && attention->kind == HX_GROUP_FULL;
    if (hx_json_get(keys->text, "sparse_attention_config") &&
        !json_is_false(hx_keys_find(keys, "sparse_attention_config.use_sparse_attention"))) {
        sparse = 1;
        HX_TRY(hx_keys_size(keys, "sparse_attention_config.sparse_attention_freq", 0, &sparse));
        HX_TRY(hx_keys_size(keys, "sparse_attention_config.sparse_disable_index_value", 0, &keys_only));
        if (sparse && !keys_only)
            return hx_keys_refuse(keys, "gives an indexer values too");
    } else if (has_dim && !all_latent && !hx_keys_find(keys, HX_LAYER_TYPE_KEYS " compress_ratios")) {
        hx_keys_find(keys, dim_keys);
        return hx_keys_refuse(keys, "is for some layers, and no layer_types says which");
    }
    HX_TRY(shares_indexer(keys, &shares));
    *dim_out = 0;
    return (sparse || all_latent) && !shares ? hx_keys_require(keys, dim_keys, dim_out) : HX_OK;
}

/* A resume point is a multiple of the ratio, so no entry is half made there. But where there is an indexer, an entry
 * also takes in the tokens of the one before. Each of those leaves two keys and two scores, in fp32. */
static void add_compressed(hx_layer_caches *caches, const char *holds, const char *state_holds, hx_group group)
{
    hx_add_layer_cache(caches, holds, group);
    uint64_t values = (uint64_t)group.compress_ratio * 4 * group.head_dim;
    if (state_holds)
        hx_add_layer_cache(caches, state_holds,
                           (hx_group){.kind = HX_GROUP_STATE,
                                      .kv_heads = group.kv_heads,
                                      .head_dim = (uint32_t)HX_MIN(values, UINT32_MAX),
                                      .dtype = HX_FP32});
}

hx_status hx_read_attention_caches(hx_config_keys *keys, unsigned kind, hx_layer_caches *caches)
{
    hx_group attention = {.kind = HX_GROUP_FULL}, indexer = {.kind = HX_GROUP_FULL, .kv_heads = 1};
    HX_TRY(read_geometry(keys, kind, &attention));
    hx_group compressed = attention;
    HX_TRY(read_window(keys, kind, &attention));
    HX_TRY(read_indexer_dim(keys, kind, &attention, &indexer.head_dim));
    hx_add_layer_cache(caches, attention.latent_dim ? "latent attention" : "attention", attention);
    if (kind & HX_LAYER_COMPRESSED) {
        bool overlaps = kind & HX_LAYER_INDEXED;
        HX_TRY(hx_keys_require(keys,
                               overlaps ? "compress_ratios compress_rates.compressed_sparse_attention"
                                        : "compress_ratios compress_rates.heavily_compressed_attention",
                               &compressed.compress_ratio));
        indexer.compress_ratio = compressed.compress_ratio;
        add_compressed(caches, "compressed KV", overlaps ? "compressor state" : NULL, compressed);
    }
    if (indexer.head_dim)
        add_compressed(caches, "indexer keys", indexer.compress_ratio ? "indexer's compressor state" : NULL, indexer);
    return HX_OK;
}
