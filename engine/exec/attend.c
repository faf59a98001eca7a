/* One layer's attention over each rank's own blocks. A launch takes many sequences; only one that is larger than device
 * memory needs launches of its own. */
#include "engine/exec/offload_attention.h"

static hx_kv_view view_of(const hx_step *now, const hx_rank *rank, hx_range sequences)
{
    const hx_model_config *config = now->config;
    const hx_share *share = &rank->weights->share;
    hx_kv_view kv = {.sequences = rank->sequences + sequences.first,
                     .sequence_count = sequences.count,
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

hx_status hx_append_kv(const hx_step *now, hx_rank *rank)
{
    const hx_layer_weights *layer = &rank->weights->layers[now->layer];
    hx_rope rope = {view_of(now, rank, (hx_range){0, now->sequences}),
                    rank->wide,
                    rank->inputs.angles,
                    layer->query_norm,
                    layer->key_norm,
                    now->config->latent.dim ? HX_LATENT_NORM_EPSILON : now->config->norm_epsilon};
    return hx_stream_launch(rank->stream, &(hx_kernel){HX_ROPE, now->rows, .rope = rope});
}

static hx_kernel attention_of(const hx_step *now, const hx_rank *rank, hx_range sequences)
{
    hx_kv_view kv = view_of(now, rank, sequences);
    hx_range rows = hx_rows_of(now, sequences);
    hx_attention attention = {.kv = kv,
                              .qkv = rank->wide + rows.first * hx_kv_qkv_width(&kv),
                              .out = hx_attention_out(now, rank, rows.first),
                              .out_rows = now->micro_batch.count,
                              .scale = now->config->score_scale};
    for (uint32_t i = 0; i < sequences.count; i++)
        attention.decodes += rank->host_sequences[sequences.first + i].rows == 1;
    return (hx_kernel){HX_ATTENTION, rows.count, .attention = attention};
}

static bool is_streamed(const hx_step *now, size_t sequence)
{
    return sequence < now->count && hx_sequence_is_streamed(now->items[sequence].sequence);
}

static hx_status attend_streamed(const hx_step *now, hx_step_item *item, const hx_kernel *attentions)
{
    hx_status status = hx_offload_attention_queue(now, item, attentions);
    if (!now->forward->world || !item->lacks_blocks)
        return status;
    hx_error_save(&now->forward->missing_blocks, status);
    return HX_OK;
}

/* Either one streamed sequence, or any number of others. */
static hx_status attend_together(const hx_step *now, hx_range sequences)
{
    const hx_rank *ranks = now->forward->ranks;
    hx_kernel attentions[HX_MAX_DEVICES];
    for (uint32_t i = 0; i < now->forward->rank_count; i++)
        attentions[i] = attention_of(now, &ranks[i], sequences);
    if (is_streamed(now, sequences.first))
        return attend_streamed(now, &now->items[sequences.first], attentions);
    for (uint32_t i = 0; i < now->forward->rank_count; i++)
        HX_TRY(hx_stream_launch(ranks[i].stream, &attentions[i]));
    return HX_OK;
}

hx_status hx_attend(const hx_step *now, hx_range sequences)
{
    uint32_t first = sequences.first, end = first + sequences.count;
    for (uint32_t next = first + 1; next <= end && now->forward->missing_blocks.status == HX_OK; next++) {
        if (next < end && !is_streamed(now, first) && !is_streamed(now, next))
            continue;
        HX_TRY(attend_together(now, (hx_range){first, next - first}));
        first = next;
    }
    return HX_OK;
}
