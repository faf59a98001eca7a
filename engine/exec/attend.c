/* One sequence's attention in one layer, over each rank's own blocks. */
#include "engine/exec/offload_attention.h"

static hx_kv_view view_of(const hx_step *now, const hx_rank *rank, size_t item)
{
    const hx_model_config *config = now->config;
    const hx_share *share = &rank->weights->share;
    hx_kv_view kv = {.blocks = rank->tables + item * now->forward->table_blocks,
                     .positions = rank->inputs.positions + item,
                     .dtype = now->forward->options.kv_dtype,
                     .kv_heads = share->kv_heads.count,
                     .group = config->heads / config->kv_heads,
                     .head_dim = config->head_dim,
                     .kvp = now->forward->options.layout.kvp,
                     .kvp_rank = share->kvp_rank,
                     .latent_dim = config->latent.dim};
    kv.layer_offset_bytes = hx_kv_head_bytes(&kv) * kv.kv_heads * now->layer;
    return kv;
}

static hx_kernel rope_of(const hx_step *now, const hx_rank *rank, size_t item, size_t first_row)
{
    const hx_layer_weights *layer = &rank->weights->layers[now->layer];
    hx_kv_view kv = view_of(now, rank, item);
    hx_rope rope = {kv,
                    rank->wide + first_row * hx_kv_qkv_width(&kv),
                    rank->inputs.angles + first_row * now->config->rope_dim,
                    layer->query_norm,
                    layer->key_norm,
                    kv.latent_dim ? HX_LATENT_NORM_EPSILON : now->config->norm_epsilon};
    return (hx_kernel){HX_ROPE, now->items[item].tokens.count, .rope = rope};
}

static hx_kernel attention_of(const hx_step *now, const hx_rank *rank, size_t item, size_t first_row)
{
    hx_kv_view kv = view_of(now, rank, item);
    hx_attention attention = {.kv = kv,
                              .qkv = rank->wide + first_row * hx_kv_qkv_width(&kv),
                              .out = hx_attention_out(now, rank, first_row),
                              .out_rows = now->micro_batch.count,
                              .scale = now->config->score_scale};
    return (hx_kernel){HX_ATTENTION, now->items[item].tokens.count, .attention = attention};
}

static hx_status attend_streamed(const hx_step *now, hx_step_item *item, const hx_kernel *attentions)
{
    hx_status status = hx_offload_attention_queue(now, item, attentions);
    if (!now->forward->world || !item->lacks_blocks)
        return status;
    hx_error_save(&now->forward->missing_blocks, status);
    return HX_OK;
}

hx_status hx_attend(const hx_step *now, size_t item, size_t first_row)
{
    const hx_rank *ranks = now->forward->ranks;
    hx_kernel attentions[HX_MAX_DEVICES];
    for (uint32_t i = 0; i < now->forward->rank_count; i++) {
        hx_kernel rope = rope_of(now, &ranks[i], item, first_row);
        HX_TRY(hx_stream_launch(ranks[i].stream, &rope));
        attentions[i] = attention_of(now, &ranks[i], item, first_row);
    }
    if (!hx_step_needs_output(now) || now->forward->missing_blocks.status != HX_OK)
        return HX_OK;
    if (hx_sequence_is_streamed(now->items[item].sequence))
        return attend_streamed(now, &now->items[item], attentions);
    for (uint32_t i = 0; i < now->forward->rank_count; i++)
        HX_TRY(hx_stream_launch(ranks[i].stream, &attentions[i]));
    return HX_OK;
}
