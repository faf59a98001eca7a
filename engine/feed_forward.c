/* A rank's slice of a layer's FFN. */
#include "engine/step.h"

hx_status hx_feed_forward(const hx_step *now, hx_rank *rank)
{
    const hx_layer_weights *layer = &rank->weights->layers[now->layer];
    hx_swiglu args = {rank->wide, rank->narrow, rank->weights->share.ffn.count};
    HX_TRY(hx_normalise(now, rank, layer->ffn_norm, false));
    HX_TRY(hx_multiply(rank, now->rows, &layer->gate_up, rank->hidden, rank->wide));
    HX_TRY(hx_stream_launch(rank->stream, &(hx_kernel){HX_SWIGLU, now->rows, .swiglu = args}));
    return hx_multiply(rank, now->rows, &layer->down, rank->narrow, rank->hidden);
}
