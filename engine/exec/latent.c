/* MLA's projections. No key or value is ever rebuilt from a latent: a head's key up-projection is applied to its query
 * instead, and its value up-projection to its result. */
#include "engine/exec/step.h"

static hx_status multiply_by_heads(hx_rank *rank, uint32_t rows, const hx_stack_matmul *args)
{
    return hx_stream_launch(rank->stream, &(hx_kernel){HX_STACK_MATMUL, rows, .stack_matmul = *args});
}

/* Leaves [row][head] queries in `latent_heads`. */
static hx_status project_queries(const hx_step *now, hx_rank *rank, const hx_latent_weights *weights)
{
    uint32_t width = now->config->latent.query_dim;
    if (!width)
        return hx_multiply(rank, now->rows, &weights->query, rank->hidden, rank->latent_heads);
    hx_norm norm = {rank->narrow, NULL, weights->query_norm, rank->narrow, width, HX_LATENT_NORM_EPSILON};
    HX_TRY(hx_multiply(rank, now->rows, &weights->query_down, rank->hidden, rank->narrow));
    hx_kernel product = hx_product_of(now->rows, &weights->query, rank->narrow, rank->latent_heads);
    return hx_stream_launch_fused(rank->stream, &(hx_kernel){HX_NORM, now->rows, .norm = norm}, &product);
}

hx_status hx_project_latent(const hx_step *now, hx_rank *rank)
{
    const hx_model_config *config = now->config;
    const hx_latent_weights *weights = &rank->weights->layers[now->layer].latent;
    size_t query_floats = config->latent.key_dim + config->rope_dim, dim = config->head_dim;
    hx_strides qkv = {dim, (config->heads + 1) * dim};
    hx_stack_matmul absorb = {.weights = weights->key_up,
                              .in = rank->latent_heads,
                              .out = rank->wide,
                              .in_strides = {query_floats, config->heads * query_floats},
                              .out_strides = qkv,
                              .carried = config->rope_dim};
    /* With an empty matrix this only moves each token's latent and key to the end of its row. */
    hx_stack_matmul append = {.weights = {.first.dtype = HX_FP32, .count = 1},
                              .in = rank->narrow,
                              .out = rank->wide + config->heads * dim,
                              .in_strides.row = dim,
                              .out_strides = qkv,
                              .carried = config->head_dim};
    HX_TRY(project_queries(now, rank, weights));
    HX_TRY(multiply_by_heads(rank, now->rows, &absorb));
    HX_TRY(hx_multiply(rank, now->rows, &weights->down, rank->hidden, rank->narrow));
    return multiply_by_heads(rank, now->rows, &append);
}

/* The merge is linear in o, so this may come before the exchange, whose messages it shrinks. */
hx_status hx_expand_latent_results(const hx_step *now, hx_rank *rank)
{
    size_t in_floats = now->config->latent.dim + HX_PARTIAL_EXTRA, out_floats = hx_result_floats(now);
    hx_stack_matmul expand = {.weights = rank->weights->layers[now->layer].latent.value_up,
                              .in = rank->latent_heads,
                              .out = hx_results_at(now, rank, now->micro_batch.first),
                              .in_strides = {now->micro_batch.count * in_floats, in_floats},
                              .out_strides = {now->micro_batch.count * out_floats, out_floats},
                              .carried = HX_PARTIAL_EXTRA};
    return multiply_by_heads(rank, now->micro_batch.count, &expand);
}
