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
    /* These three include the padding of a recorded step: sequences of one row that follow the items. */
    uint32_t sequences;
    uint32_t rows;
    uint32_t output_rows;
    int64_t load_timeout_ms;
    uint32_t layer;
    hx_range micro_batch; /* during attention: the rows that are exchanged together */
} hx_step;

/* The rows of some consecutive sequences, at least one. */
static inline hx_range hx_rows_of(const hx_step *now, hx_range sequences)
{
    const hx_kv_sequence *first = now->forward->ranks->host_sequences + sequences.first,
                         *last = first + sequences.count - 1;
    return (hx_range){first->first_row, last->first_row + last->rows - first->first_row};
}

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

static inline hx_kernel hx_product_of(uint32_t rows, const hx_linear *linear, const float *in, float *out)
{
    return (hx_kernel){HX_MATMUL, rows, .matmul = {linear->weights, linear->bias, in, out}};
}

static inline hx_status hx_multiply(hx_rank *rank, uint32_t rows, const hx_linear *linear, const float *in, float *out)
{
    hx_kernel product = hx_product_of(rows, linear, in, out);
    return hx_stream_launch(rank->stream, &product);
}

/* Adds the last sublayer's output, if there was one, to the residual, and normalises that for the next. */
static inline hx_kernel hx_norm_of(const hx_step *now, const hx_rank *rank, const float *weight, bool first)
{
    hx_norm args = {rank->residual, first ? NULL : rank->hidden, weight,
                    rank->hidden,   now->config->hidden,         now->config->norm_epsilon};
    return (hx_kernel){HX_NORM, now->rows, .norm = args};
}

static inline hx_status hx_normalise(const hx_step *now, hx_rank *rank, const float *weight, bool first)
{
    hx_kernel norm = hx_norm_of(now, rank, weight, first);
    return hx_stream_launch(rank->stream, &norm);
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

/* inputs.c: writes the step's tokens, angles and block tables, and copies them to every rank. */
hx_status hx_send_inputs(const hx_step *now);

/* outputs.c: queues what follows the logits, and once that has ended gives the items their best tokens. */
hx_status hx_send_outputs(const hx_step *now);
void hx_collect_outputs(const hx_step *now);

/* attend.c: rotates the step's queries and keys, and appends K and V. */
hx_rank_work hx_append_kv;
/* Attends for a micro-batch's sequences, on every rank. */
hx_status hx_attend(const hx_step *now, hx_range sequences);

/* exchange.c: attends for every item, and leaves each rank's merged heads in `narrow`. */
hx_status hx_attend_and_exchange(const hx_step *now);
/* How many micro-batches of sequences that takes. */
uint32_t hx_micro_batch_count(const hx_step *now);

/* feed_forward.c */
hx_rank_work hx_feed_forward;

#endif
