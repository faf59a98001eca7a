/* The matrices on either side of attention. */
#include "engine/step.h"

hx_status hx_project_qkv(const hx_step *now, hx_rank *rank)
{
    const hx_layer_weights *layer = &rank->weights->layers[now->layer];
    HX_TRY(hx_normalise(now, rank, layer->attention_norm, now->layer == 0));
    return hx_multiply(rank, now->rows, &layer->qkv, rank->hidden, rank->wide);
}

hx_status hx_merge_and_project(const hx_step *now, hx_rank *rank)
{
    hx_merge args = {rank->peer_results, rank->narrow, now->forward->options.layout.kvp,
                     rank->weights->share.merged_heads.count, now->config->head_dim};
    HX_TRY(hx_stream_launch(rank->stream, &(hx_kernel){HX_MERGE, now->rows, .merge = args}));
    return hx_multiply(rank, now->rows, &rank->weights->layers[now->layer].output, rank->narrow, rank->hidden);
}
