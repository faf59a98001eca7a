/* Attention for a step's items, and the exchange of its results within each KVP group.
 *
 * HOP-B cuts the items into micro-batches, and sends the results of one micro-batch while the ranks attend for the
 * next. Each micro-batch has its own part of the buffers, laid out as a whole step's would be, so no sum changes. */
#include "engine/exec/step.h"

/* With n micro-batches, all but 1/n of the exchange is hidden. */
enum { MAX_MICRO_BATCHES = 8 };

/* A micro-batch must last long enough to pay for its exchange. Powers of two keep the number of recorded graphs small.
 */
uint32_t hx_micro_batch_count(const hx_step *now)
{
    const hx_forward_options *options = &now->forward->options;
    if (options->no_hop_b || options->layout.kvp == 1)
        return 1;
    uint64_t scores = 0; /* for each query head */
    for (const hx_step_item *item = now->items; item < now->items + now->count; item++)
        scores += (uint64_t)item->tokens.count * (item->tokens.first + item->tokens.count);
    const hx_model_config *config = now->config;
    hx_kv_view kv = {.dtype = options->kv_dtype, .head_dim = config->head_dim, .latent_dim = config->latent.dim};
    uint64_t token_bytes = hx_kv_head_bytes(&kv) * config->kv_heads / HX_KERNEL_BLOCK_TOKENS;
    uint64_t least_bytes = options->hop_b_bytes ? options->hop_b_bytes : hx_gpu_overlap_bytes(options->weights->gpu);
    uint64_t worthwhile = scores * token_bytes / options->layout.kvp / options->layout.tpa / least_bytes;
    uint32_t micro_batches = 1;
    while (micro_batches < MAX_MICRO_BATCHES && 2ULL * micro_batches <= worthwhile)
        micro_batches *= 2;
    return (uint32_t)HX_MIN(micro_batches, now->sequences);
}

static float *peer_results_of(const hx_step *now, const hx_rank *rank)
{
    size_t heads = (size_t)now->forward->options.layout.kvp * rank->weights->share.merged_heads.count;
    return rank->peer_results + now->micro_batch.first * heads * hx_result_floats(now);
}

/* One all-to-all in each KVP group, with o, m and l in the same message. */
static hx_status exchange_results(const hx_step *now, bool overlaps)
{
    hx_layout layout = now->forward->options.layout;
    hx_range own = now->forward->shard_map.ranks;
    size_t head_floats = now->micro_batch.count * hx_result_floats(now);
    for (uint32_t tpa_rank = 0; layout.kvp > 1 && tpa_rank < layout.tpa; tpa_rank++) {
        hx_member members[HX_MAX_DEVICES];
        for (uint32_t i = 0; i < layout.kvp; i++) {
            hx_share share = hx_share_of(now->config, layout, 1, i * layout.tpa + tpa_rank);
            members[i] = (hx_member){.share = share.merged_heads.count * head_floats};
        }
        for (uint32_t i = 0; i < own.count; i++) {
            const hx_rank *rank = &now->forward->ranks[i * layout.tpa + tpa_rank];
            hx_member *member = &members[own.first + i];
            *member = (hx_member){rank->stream, hx_results_at(now, rank, now->micro_batch.first),
                                  peer_results_of(now, rank), member->share};
        }
        HX_TRY(hx_gpu_all_to_all(members, layout.kvp, overlaps));
    }
    return HX_OK;
}

static hx_status merge_results(const hx_step *now, hx_rank *rank)
{
    uint32_t heads = rank->weights->share.merged_heads.count, dim = hx_result_floats(now) - HX_PARTIAL_EXTRA;
    hx_merge args = {peer_results_of(now, rank), rank->narrow + (size_t)now->micro_batch.first * heads * dim,
                     now->forward->options.layout.kvp, heads, dim};
    return hx_stream_launch(rank->stream, &(hx_kernel){HX_MERGE, now->micro_batch.count, .merge = args});
}

/* Moves to the rows of a micro-batch, and gives its sequences. */
static hx_range enter_micro_batch(hx_step *now, uint32_t micro_batches, uint32_t index)
{
    hx_range sequences = hx_split(now->sequences, micro_batches, index);
    now->micro_batch = hx_rows_of(now, sequences);
    return sequences;
}

static hx_status attend_micro_batch(const hx_step *now, hx_range sequences)
{
    HX_TRY(hx_attend(now, sequences));
    return now->config->latent.dim ? hx_on_each_rank(now, hx_expand_latent_results) : HX_OK;
}

hx_status hx_attend_and_exchange(const hx_step *now)
{
    hx_step part = *now;
    uint32_t micro_batches = hx_micro_batch_count(now);
    for (uint32_t i = 0; i < micro_batches; i++) {
        hx_status status = attend_micro_batch(&part, enter_micro_batch(&part, micro_batches, i));
        /* Also after a failure, so that no exchange outlives the step. */
        HX_TRY(exchange_results(&part, status == HX_OK && i + 1 < micro_batches));
        HX_TRY(status);
    }
    for (uint32_t i = 0; i < micro_batches; i++) {
        enter_micro_batch(&part, micro_batches, i);
        HX_TRY(hx_on_each_rank(&part, merge_results));
    }
    return HX_OK;
}
