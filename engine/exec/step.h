/* A step while it is being queued: what forward.c shares with the files that queue the parts of a layer. It borrows all
 * that it points to, and stays on the thread that takes the step. */
#ifndef HX_ENGINE_EXEC_STEP_H
#define HX_ENGINE_EXEC_STEP_H

#include "base/error.h"
#include "engine/exec/workspace.h"

/* Only a hung device takes this long: a large model's prefill chunk on a few cores takes minutes. */
enum { HX_STEP_TIMEOUT_MS = 30 * 60 * 1000 };

typedef struct hx_step {
    hx_forward *forward;
    const hx_model_config *config;
    hx_step_item *items;
    size_t count;
    uint32_t rows;
    uint32_t output_rows;
    int64_t load_timeout_ms;
    uint32_t layer;
    hx_range micro_batch; /* during attention: the rows that are exchanged together */
} hx_step;

typedef hx_status hx_rank_work(const hx_step *now, hx_rank *rank);

static inline hx_status hx_on_each_rank(const hx_step *now, hx_rank_work *work)
{
    for (uint32_t i = 0; i < now->forward->rank_count; i++)
        HX_TRY(work(now, &now->forward->ranks[i]));
    return HX_OK;
}

/* What follows the last layer's keys and values matters only to logits. */
static inline bool hx_step_needs_output(const hx_step *now)
{
    return now->output_rows > 0 || now->layer + 1 < now->config->layers;
}

static inline hx_status hx_multiply(hx_rank *rank, uint32_t rows, const hx_linear *linear, const float *in, float *out)
{
    return hx_stream_launch(rank->stream,
                            &(hx_kernel){HX_MATMUL, rows, .matmul = {linear->weights, linear->bias, in, out}});
}

/* Adds the last sublayer's output, if there was one, to the residual, and normalises that for the next. */
static inline hx_status hx_normalise(const hx_step *now, hx_rank *rank, const float *weight, bool first)
{
    hx_norm args = {rank->residual, first ? NULL : rank->hidden, weight,
                    rank->hidden,   now->config->hidden,         now->config->norm_epsilon};
    return hx_stream_launch(rank->stream, &(hx_kernel){HX_NORM, now->rows, .norm = args});
}

/* Of one head's attention result for one row, as it is exchanged. */
static inline size_t hx_result_floats(const hx_step *now)
{
    return now->config->value_dim + HX_PARTIAL_EXTRA;
}

/* Where a row's result for the rank's first head goes. The rows of a micro-batch lie together, as [head][row of the
 * micro-batch]. */
static inline float *hx_results_at(const hx_step *now, const hx_rank *rank, size_t row)
{
    size_t heads = (size_t)rank->weights->share.kv_heads.count * (now->config->heads / now->config->kv_heads);
    return rank->results + (now->micro_batch.first * heads + row - now->micro_batch.first) * hx_result_floats(now);
}

/* Where attention itself puts that result. MLA's is still in the latent's space. */
static inline float *hx_attention_out(const hx_step *now, const hx_rank *rank, size_t row)
{
    size_t latent = now->config->latent.dim;
    return latent ? rank->latent_heads + (row - now->micro_batch.first) * (latent + HX_PARTIAL_EXTRA)
                  : hx_results_at(now, rank, row);
}

/* projection.c: the matrices on either side of attention. */
hx_rank_work hx_project_qkv;
hx_rank_work hx_project_output;

/* latent.c: MLA's part of hx_project_qkv, and the step from a micro-batch's hx_attention_out to its hx_results_at. */
hx_rank_work hx_project_latent;
hx_rank_work hx_expand_latent_results;

/* attend.c: on every rank, appends K and V of one item, whose rows start at `first_row`, and attends. */
hx_status hx_attend(const hx_step *now, size_t item, size_t first_row);

/* exchange.c: attends for every item, and leaves each rank's merged heads in `narrow`. */
hx_status hx_attend_and_exchange(const hx_step *now);
/* How many micro-batches of items that takes. */
uint32_t hx_micro_batch_count(const hx_step *now);

/* feed_forward.c */
hx_rank_work hx_feed_forward;

#endif
