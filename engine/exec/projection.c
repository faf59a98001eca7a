/* The matrices on either side of attention. */
#include "engine/exec/step.h"

hx_status hx_project_qkv(const hx_step *now, hx_rank *rank)
{
    const hx_layer_weights *layer = &rank->weights->layers[now->layer];
    hx_kernel norm = hx_norm_of(now, rank, layer->attention_norm, now->layer == 0);
    if (now->config->latent.dim) {
        HX_TRY(hx_stream_launch(rank->stream, &norm));
        return hx_project_latent(now, rank);
    }
    hx_kernel product = hx_product_of(now->rows, &layer->qkv, rank->hidden, rank->wide);
    return hx_stream_launch_fused(rank->stream, &norm, &product);
}

hx_status hx_project_output(const hx_step *now, hx_rank *rank)
{
    return hx_multiply(rank, now->rows, &rank->weights->layers[now->layer].output, rank->narrow, rank->hidden);
}
