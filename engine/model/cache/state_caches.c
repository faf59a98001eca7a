/* Recurrent states, and the inputs that a short convolution still needs. The shapes and dtypes are vLLM's. */
#include "engine/model/cache/layer_caches.h"

#include <string.h>

#define STATE_SIZE_KEYS "mamba_d_state ssm_state_size mamba_state_dim state_size"
#define MAMBA_HEAD_DIM_KEYS "mamba_head_dim mamba_d_head mamba_headdim"
#define MAMBA_GROUP_KEYS "mamba_n_groups mamba_ngroups mamba_num_groups n_groups"
#define KDA_HEAD_KEYS "linear_attn_config.num_heads linear_num_heads"

/* Products of sizes are doubles, which cannot wrap around. */
typedef struct state_shape {
    uint32_t heads, kernel;
    double head_values;
    uint32_t conv_heads; /* the parts that ranks can divide the channels into */
    double conv_channels;
    hx_dtype dtype; /* of the recurrent state, unless the config gives one; 0 for the model's */
} state_shape;

static hx_status read_gated_delta(hx_config_keys *keys, state_shape *shape)
{
    uint32_t key_dim = 0, value_dim = 0;
    HX_TRY(hx_keys_require(keys, "linear_num_value_heads", &shape->heads));
    HX_TRY(hx_keys_require(keys, "linear_num_key_heads", &shape->conv_heads));
    HX_TRY(hx_keys_require(keys, "linear_key_head_dim", &key_dim));
    HX_TRY(hx_keys_require(keys, "linear_value_head_dim", &value_dim));
    shape->head_values = (double)key_dim * value_dim;
    shape->conv_channels = 2.0 * shape->conv_heads * key_dim + (double)shape->heads * value_dim;
    return hx_keys_require(keys, "linear_conv_kernel_dim", &shape->kernel);
}

static hx_status read_kda(hx_config_keys *keys, state_shape *shape)
{
    uint32_t dim = 0;
    HX_TRY(hx_keys_require(keys, KDA_HEAD_KEYS, &shape->heads));
    HX_TRY(hx_keys_require(keys, "linear_attn_config.head_dim linear_head_dim", &dim));
    shape->head_values = (double)dim * dim;
    shape->conv_heads = shape->heads;
    shape->conv_channels = 3.0 * shape->heads * dim;
    shape->dtype = HX_FP32;
    HX_TRY(hx_keys_require(keys,
                           "linear_attn_config.short_conv_kernel_size linear_conv_kernel_dim short_conv_kernel_size",
                           &shape->kernel));
    hx_keys_find(keys, "linear_attn_config.full_attn_layers");
    return hx_keys_check_rest(keys, hx_json_get(keys->text, "linear_attn_config"));
}

static hx_status read_lightning(hx_config_keys *keys, state_shape *shape)
{
    uint32_t dim = 0;
    HX_TRY(hx_keys_require(keys, HX_HEAD_COUNT_KEYS, &shape->heads));
    HX_TRY(hx_keys_require(keys, "head_dim", &dim));
    shape->head_values = (double)dim * dim;
    return HX_OK;
}

/* Channels that have no heads are still divided, so that a rank can take a slice. */
static uint32_t channel_parts(uint32_t channels)
{
    return HX_MIN(channels & -channels, 64);
}

static hx_status read_mamba_channels(hx_config_keys *keys, uint32_t *channels_out)
{
    uint32_t hidden = 0, expand = 0;
    if (hx_keys_find(keys, "mamba_d_ssm"))
        return hx_keys_require(keys, "mamba_d_ssm", channels_out);
    HX_TRY(hx_keys_require(keys, HX_HIDDEN_KEYS, &hidden));
    HX_TRY(hx_keys_require(keys, "mamba_expand expand", &expand));
    if ((uint64_t)hidden * expand > INT32_MAX)
        return hx_keys_refuse(keys, "is too large");
    *channels_out = hidden * expand;
    return HX_OK;
}

static hx_status read_mamba(hx_config_keys *keys, state_shape *shape)
{
    uint32_t state_size = 0, channels = 0, dim = 0;
    HX_TRY(hx_keys_require(keys, STATE_SIZE_KEYS, &state_size));
    HX_TRY(hx_keys_require(keys, "mamba_d_conv conv_kernel", &shape->kernel));
    hx_keys_find(keys, "mamba_expand mamba_d_ssm n_mamba_heads");
    if (!hx_keys_find(keys, MAMBA_HEAD_DIM_KEYS " " MAMBA_GROUP_KEYS " mamba_n_heads mamba_num_heads")) { /* Mamba 1 */
        HX_TRY(read_mamba_channels(keys, &channels));
        shape->heads = shape->conv_heads = channel_parts(channels);
        shape->head_values = (double)channels / shape->heads * state_size;
        shape->conv_channels = channels;
        return HX_OK;
    }
    HX_TRY(hx_keys_require(keys, "mamba_num_heads mamba_n_heads n_mamba_heads num_heads", &shape->heads));
    HX_TRY(hx_keys_require(keys, MAMBA_GROUP_KEYS, &shape->conv_heads));
    const char *dim_keys =
        hx_keys_find(keys, "num_attention_heads") ? MAMBA_HEAD_DIM_KEYS : MAMBA_HEAD_DIM_KEYS " head_dim";
    if (json_is_number(hx_keys_find(keys, dim_keys))) {
        HX_TRY(hx_keys_require(keys, dim_keys, &dim));
    } else { /* absent, or "auto" */
        HX_TRY(read_mamba_channels(keys, &channels));
        dim = channels / shape->heads;
    }
    shape->head_values = (double)dim * state_size;
    shape->conv_channels = (double)shape->heads * dim + 2.0 * shape->conv_heads * state_size;
    return HX_OK;
}

static hx_status read_short_conv(hx_config_keys *keys, state_shape *shape)
{
    uint32_t channels = 0;
    HX_TRY(hx_keys_require(keys, "conv_dim " HX_HIDDEN_KEYS, &channels));
    shape->conv_heads = channel_parts(channels);
    shape->conv_channels = channels;
    return hx_keys_require(keys, "conv_L_cache", &shape->kernel);
}

static hx_status read_shape(hx_config_keys *keys, unsigned kind, state_shape *shape)
{
    if (kind & HX_LAYER_CONVOLVES)
        return read_short_conv(keys, shape);
    if (hx_keys_find(keys, "linear_num_value_heads linear_num_key_heads"))
        return read_gated_delta(keys, shape);
    if (hx_keys_find(keys, KDA_HEAD_KEYS))
        return read_kda(keys, shape);
    if (hx_keys_find(keys, STATE_SIZE_KEYS))
        return read_mamba(keys, shape);
    if (hx_keys_find(keys, "attn_type_list lightning_attention"))
        return read_lightning(keys, shape);
    return HX_FAIL(HX_UNSUPPORTED,
                   "%s: layer %u is recurrent, but no key such as linear_num_value_heads or ssm_state_size gives its "
                   "state's shape; describe the model's groups yourself",
                   keys->path, keys->layer);
}

static hx_status read_dtype(hx_config_keys *keys, const json_t *name, hx_dtype *dtype)
{
    if (!name || !strcmp(hx_json_string(name).bytes, "auto"))
        return HX_OK;
    if (hx_dtype_parse(hx_json_string(name).bytes, dtype) != HX_OK || *dtype == HX_FP8)
        return hx_keys_refuse(keys, "is not float16, bfloat16 or float32");
    return HX_OK;
}

static void add_state(hx_layer_caches *caches, const char *holds, uint32_t heads, double values, hx_dtype dtype)
{
    uint64_t whole = (uint64_t)HX_MIN(values, (double)UINT32_MAX);
    heads = heads && whole % heads == 0 ? heads : 1;
    if (whole)
        hx_add_layer_cache(
            caches, holds,
            (hx_group){
                .kind = HX_GROUP_STATE, .kv_heads = heads, .head_dim = (uint32_t)(whole / heads), .dtype = dtype});
}

hx_status hx_read_state_caches(hx_config_keys *keys, unsigned kind, hx_layer_caches *caches)
{
    state_shape shape = {.kernel = 1};
    HX_TRY(read_shape(keys, kind, &shape));
    hx_config_keys outer = *keys;
    outer.text = keys->root;
    hx_dtype model_dtype = HX_BF16;
    HX_TRY(read_dtype(&outer, hx_keys_find(&outer, "dtype torch_dtype"), &model_dtype));
    HX_TRY(read_dtype(keys, hx_keys_find(keys, "dtype torch_dtype"), &model_dtype));
    hx_dtype dtype = shape.dtype ? shape.dtype : model_dtype;
    HX_TRY(read_dtype(keys, hx_keys_find(keys, "mamba_ssm_cache_dtype mamba_ssm_dtype"), &dtype));
    add_state(caches, "recurrent state", shape.heads, shape.heads * shape.head_values, dtype);
    add_state(caches, "convolution state", shape.conv_heads, shape.conv_channels * (shape.kernel - 1), model_dtype);
    return HX_OK;
}
