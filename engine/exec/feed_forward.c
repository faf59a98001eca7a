/* A rank's slice of a layer's FFN, or of its mixture of experts. */
#include "engine/exec/step.h"

/* SwiGLU of `width` gates and values in `wide`, and the product that takes the result from `narrow`. */
static hx_status activate_and_multiply(hx_rank *rank, uint32_t width, hx_kernel product)
{
    hx_kernel swiglu = {HX_SWIGLU, product.rows, .swiglu = {rank->wide, rank->narrow, width}};
    return hx_stream_launch_fused(rank->stream, &swiglu, &product);
}

static hx_status project_down(const hx_step *now, hx_rank *rank, const hx_linear *down)
{
    return activate_and_multiply(rank, down->weights.inputs,
                                 hx_product_of(now->rows, down, rank->narrow, rank->hidden));
}

static hx_status run_dense(const hx_step *now, hx_rank *rank, const hx_layer_weights *layer)
{
    hx_kernel norm = hx_norm_of(now, rank, layer->ffn_norm, false);
    hx_kernel up = hx_product_of(now->rows, &layer->gate_up, rank->hidden, rank->wide);
    HX_TRY(hx_stream_launch_fused(rank->stream, &norm, &up));
    return project_down(now, rank, &layer->down);
}

static hx_kernel experts_product(const hx_rank *rank, uint32_t slots, const hx_stack *weights, const float *in,
                                 float *out)
{
    hx_stack_matmul args = {
        *weights, rank->expert_ranges, in, out, {0, weights->first.inputs}, {0, weights->first.outputs}, 0};
    return (hx_kernel){HX_STACK_MATMUL, slots, .stack_matmul = args};
}

/* Every rank holds every row and routes it alike, so no row is sent anywhere: a rank adds up its own experts' part,
 * and the all-reduce that follows any FFN adds up the ranks'. */
static hx_status run_experts(const hx_step *now, hx_rank *rank, const hx_layer_weights *layer)
{
    const hx_expert_config *config = &now->config->experts;
    const hx_share *share = &rank->weights->share;
    uint32_t chosen = config->routing.chosen, width = now->config->hidden;
    hx_router route = {config->routing, rank->wide, layer->experts.choice_bias, rank->choices};
    hx_dispatch dispatch = {rank->choices, chosen,       share->experts.first, share->experts.count,
                            width,         rank->hidden, rank->expert_rows,    rank->expert_ranges};
    hx_combine combine = {rank->choices, chosen, width, rank->expert_rows, config->shared_ffn ? rank->hidden : NULL,
                          rank->hidden};
    uint32_t slots = hx_dispatch_slots(&dispatch, now->rows);
    hx_kernel up = experts_product(rank, slots, &layer->experts.gate_up, rank->expert_rows, rank->wide);
    hx_kernel down = experts_product(rank, slots, &layer->experts.down, rank->narrow, rank->expert_rows);
    HX_TRY(hx_normalise(now, rank, layer->ffn_norm, false));
    HX_TRY(hx_multiply(rank, now->rows, &layer->experts.router, rank->hidden, rank->wide));
    HX_TRY(hx_stream_launch(rank->stream, &(hx_kernel){HX_ROUTE, now->rows, .route = route}));
    HX_TRY(hx_stream_launch_fused(rank->stream, &(hx_kernel){HX_DISPATCH, now->rows, .dispatch = dispatch}, &up));
    HX_TRY(activate_and_multiply(rank, share->expert_ffn.count, down));
    if (config->shared_ffn) {
        HX_TRY(hx_multiply(rank, now->rows, &layer->gate_up, rank->hidden, rank->wide));
        HX_TRY(project_down(now, rank, &layer->down));
    }
    return hx_stream_launch(rank->stream, &(hx_kernel){HX_COMBINE, now->rows, .combine = combine});
}

hx_status hx_feed_forward(const hx_step *now, hx_rank *rank)
{
    const hx_layer_weights *layer = &rank->weights->layers[now->layer];
    return now->config->experts.in_layer[now->layer] ? run_experts(now, rank, layer) : run_dense(now, rank, layer);
}
