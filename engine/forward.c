/* Queues a step on every rank's stream. Within a layer, each rank
 *   1. projects the queries, keys and values of its TPA group, and appends those of the positions that it owns;
 *   2. attends over its own blocks of each sequence;
 *   3. swaps results with its KVP group, so that it has every rank's for a few heads, and merges those exactly;
 *   4. projects them, and then runs its slice of the FFN; an all-reduce follows each.
 * No message grows with the length of the context. */
#include "base/clock.h"
#include "base/error.h"
#include "engine/workspace.h"

#include <assert.h>
#include <math.h>

static_assert((int)HX_DEFAULT_BLOCK_TOKENS == (int)HX_KERNEL_BLOCK_TOKENS, "kernels attend over the store's blocks");
static_assert((int)HX_MAX_HEAD_DIM <= (int)HX_KERNEL_MAX_HEAD_DIM, "kernels take every model that loads");

/* Only a hung device takes this long: a large model's prefill chunk on a few cores takes minutes. */
enum { STEP_TIMEOUT_MS = 30 * 60 * 1000 };

typedef struct step {
    hx_forward *forward;
    const hx_model_config *config;
    hx_step_item *items;
    size_t count;
    uint32_t rows;
    uint32_t output_rows;
    int64_t load_timeout_ms;
    uint32_t layer;
} step;

typedef hx_status rank_work(const step *now, hx_rank *rank);

static hx_status on_each_rank(const step *now, rank_work *work)
{
    for (uint32_t i = 0; i < now->forward->rank_count; i++)
        HX_TRY(work(now, &now->forward->ranks[i]));
    return HX_OK;
}

/* The angles are rounded to float32 before the sine, as transformers does. */
static void write_inputs(const step *now)
{
    const hx_step_inputs *inputs = &now->forward->inputs;
    size_t half = now->config->head_dim / 2, row = 0, length;
    for (size_t i = 0; i < now->count; i++) {
        const hx_step_item *item = &now->items[i];
        const uint32_t *tokens = hx_sequence_tokens(item->sequence, &length);
        uint32_t end = item->tokens.first + item->tokens.count;
        assert(end <= length && end <= now->config->max_positions);
        size_t cached_tokens = hx_sequence_match(item->sequence).blocks * HX_KERNEL_BLOCK_TOKENS;
        inputs->positions[i] = (hx_positions){item->tokens.first, (uint32_t)cached_tokens};
        for (uint32_t position = item->tokens.first; position < end; position++, row++) {
            float *angles = inputs->angles + row * 2 * half;
            inputs->tokens[row] = tokens[position];
            for (size_t pair = 0; pair < half; pair++)
                sincosf((float)position * now->config->rope_frequencies[pair], &angles[half + pair], &angles[pair]);
        }
    }
}

static hx_status send_inputs(const step *now, hx_rank *rank)
{
    const hx_forward *forward = now->forward;
    const hx_share *share = &rank->weights->share;
    const hx_copy common[] = {
        {rank->inputs.tokens, forward->inputs.tokens, now->rows * sizeof(uint32_t)},
        {rank->inputs.angles, forward->inputs.angles, now->rows * sizeof(float) * now->config->head_dim},
        {rank->inputs.positions, forward->inputs.positions, now->count * sizeof(hx_positions)}};
    HX_TRY(hx_stream_copy(rank->stream, common, HX_COUNT(common)));
    for (size_t i = 0; i < now->count; i++) {
        const hx_step_item *item = &now->items[i];
        size_t blocks = hx_div_up(item->tokens.first + item->tokens.count, HX_KERNEL_BLOCK_TOKENS), local_blocks = 0;
        void **table = rank->host_tables + i * forward->table_blocks;
        for (size_t block = share->kvp_rank; block < blocks; block += forward->options.layout.kvp)
            table[local_blocks++] = hx_sequence_shard(item->sequence, block, share->tpa_rank);
        hx_copy copy = {rank->tables + i * forward->table_blocks, table, local_blocks * sizeof *table};
        HX_TRY(hx_stream_copy(rank->stream, &copy, local_blocks > 0));
    }
    return HX_OK;
}

static hx_status embed(const step *now, hx_rank *rank)
{
    hx_embed args = {rank->weights->embedding, rank->weights->share.vocab.first, rank->inputs.tokens, rank->residual};
    return hx_stream_launch(rank->stream, &(hx_kernel){HX_EMBED, now->rows, .embed = args});
}

static hx_status multiply(hx_rank *rank, uint32_t rows, const hx_linear *linear, const float *in, float *out)
{
    return hx_stream_launch(rank->stream,
                            &(hx_kernel){HX_MATMUL, rows, .matmul = {linear->weights, linear->bias, in, out}});
}

/* Adds the last sublayer's output, if there was one, to the residual, and normalises that for the next. */
static hx_status normalise(const step *now, hx_rank *rank, const float *weight, bool first)
{
    hx_norm args = {rank->residual, first ? NULL : rank->hidden, weight,
                    rank->hidden,   now->config->hidden,         now->config->norm_epsilon};
    return hx_stream_launch(rank->stream, &(hx_kernel){HX_NORM, now->rows, .norm = args});
}

static hx_status project_qkv(const step *now, hx_rank *rank)
{
    const hx_layer_weights *layer = &rank->weights->layers[now->layer];
    HX_TRY(normalise(now, rank, layer->attention_norm, now->layer == 0));
    return multiply(rank, now->rows, &layer->qkv, rank->hidden, rank->wide);
}

/* What follows the last layer's keys and values matters only to logits. */
static bool needs_output(const step *now)
{
    return now->output_rows > 0 || now->layer + 1 < now->config->layers;
}

static hx_status attend(const step *now, hx_rank *rank)
{
    const hx_model_config *config = now->config;
    const hx_layer_weights *layer = &rank->weights->layers[now->layer];
    const hx_share *share = &rank->weights->share;
    size_t dim = config->head_dim, head_bytes = 2 * sizeof(uint16_t) * HX_KERNEL_BLOCK_TOKENS * dim, row = 0;
    hx_kv_view kv = {.layer_offset_bytes = head_bytes * share->kv_heads.count * now->layer,
                     .dtype = now->forward->options.kv_dtype,
                     .kv_heads = share->kv_heads.count,
                     .group = config->heads / config->kv_heads,
                     .head_dim = config->head_dim,
                     .kvp = now->forward->options.layout.kvp,
                     .kvp_rank = share->kvp_rank};
    for (size_t i = 0; i < now->count; row += now->items[i++].tokens.count) {
        uint32_t rows = now->items[i].tokens.count;
        float *qkv = rank->wide + row * hx_kv_qkv_width(&kv);
        kv.blocks = rank->tables + i * now->forward->table_blocks;
        kv.positions = rank->inputs.positions + i;
        hx_rope rope = {
            kv, qkv, rank->inputs.angles + row * dim, layer->query_norm, layer->key_norm, config->norm_epsilon};
        hx_attention attention = {kv, qkv, rank->results + row * (dim + HX_PARTIAL_EXTRA), now->rows};
        HX_TRY(hx_stream_launch(rank->stream, &(hx_kernel){HX_ROPE, rows, .rope = rope}));
        if (needs_output(now))
            HX_TRY(hx_stream_launch(rank->stream, &(hx_kernel){HX_ATTENTION, rows, .attention = attention}));
    }
    return HX_OK;
}

/* One all-to-all in each KVP group, with o, m and l in the same message. */
static hx_status exchange_results(const step *now)
{
    hx_layout layout = now->forward->options.layout;
    size_t head_floats = (size_t)now->rows * (now->config->head_dim + HX_PARTIAL_EXTRA);
    for (uint32_t tpa_rank = 0; layout.kvp > 1 && tpa_rank < layout.tpa; tpa_rank++) {
        hx_member members[HX_MAX_DEVICES];
        for (uint32_t i = 0; i < layout.kvp; i++) {
            const hx_rank *rank = &now->forward->ranks[i * layout.tpa + tpa_rank];
            members[i] = (hx_member){rank->stream, rank->results, rank->peer_results,
                                     rank->weights->share.merged_heads.count * head_floats};
        }
        HX_TRY(hx_gpu_all_to_all(members, layout.kvp));
    }
    return HX_OK;
}

static hx_status merge_and_project(const step *now, hx_rank *rank)
{
    hx_merge args = {rank->peer_results, rank->narrow, now->forward->options.layout.kvp,
                     rank->weights->share.merged_heads.count, now->config->head_dim};
    HX_TRY(hx_stream_launch(rank->stream, &(hx_kernel){HX_MERGE, now->rows, .merge = args}));
    return multiply(rank, now->rows, &rank->weights->layers[now->layer].output, rank->narrow, rank->hidden);
}

static hx_status feed_forward(const step *now, hx_rank *rank)
{
    const hx_layer_weights *layer = &rank->weights->layers[now->layer];
    hx_swiglu args = {rank->wide, rank->narrow, rank->weights->share.ffn.count};
    HX_TRY(normalise(now, rank, layer->ffn_norm, false));
    HX_TRY(multiply(rank, now->rows, &layer->gate_up, rank->hidden, rank->wide));
    HX_TRY(hx_stream_launch(rank->stream, &(hx_kernel){HX_SWIGLU, now->rows, .swiglu = args}));
    return multiply(rank, now->rows, &layer->down, rank->narrow, rank->hidden);
}

static hx_status sum_over_ranks(const step *now, bool residuals)
{
    hx_member members[HX_MAX_DEVICES];
    for (uint32_t i = 0; i < now->forward->rank_count; i++) {
        const hx_rank *rank = &now->forward->ranks[i];
        members[i] = (hx_member){.stream = rank->stream, .buffer = residuals ? rank->residual : rank->hidden};
    }
    return hx_gpu_all_reduce(members, now->forward->rank_count, (size_t)now->rows * now->config->hidden);
}

/* Gathers the last row of each item that has an output, so that the output matrix is read once for all. */
static hx_status score_tokens(const step *now, hx_rank *rank)
{
    const hx_model_config *config = now->config;
    size_t end = 0, gathered = 0;
    for (size_t i = 0; i < now->count; i++) {
        end += now->items[i].tokens.count;
        if (now->items[i].output == HX_NO_OUTPUT)
            continue;
        hx_norm args = {rank->residual + (end - 1) * config->hidden,
                        rank->hidden + (end - 1) * config->hidden,
                        rank->weights->final_norm,
                        rank->hidden + gathered++ * config->hidden,
                        config->hidden,
                        config->norm_epsilon};
        HX_TRY(hx_stream_launch(rank->stream, &(hx_kernel){HX_NORM, 1, .norm = args}));
    }
    HX_TRY(multiply(rank, now->output_rows, &rank->weights->head, rank->hidden, rank->logits));
    hx_argmax args = {rank->logits, rank->best, rank->weights->share.vocab.count};
    return hx_stream_launch(rank->stream, &(hx_kernel){HX_ARGMAX, now->output_rows, .argmax = args});
}

static hx_status send_outputs(const step *now, hx_rank *rank)
{
    hx_range vocab = rank->weights->share.vocab;
    hx_copy copy = {rank->host_best, rank->best, now->output_rows * sizeof(hx_best)};
    HX_TRY(hx_stream_copy(rank->stream, &copy, now->output_rows > 0));
    for (size_t i = 0, row = 0; i < now->count; row += now->items[i++].output != HX_NO_OUTPUT) {
        copy = (hx_copy){now->forward->logits + row * now->config->vocab + vocab.first,
                         rank->logits + row * vocab.count, vocab.count * sizeof(float)};
        HX_TRY(hx_stream_copy(rank->stream, &copy, now->items[i].output == HX_BEST_TOKEN_AND_LOGITS));
    }
    return HX_OK;
}

static hx_status order_after_loads(const step *now)
{
    for (hx_step_item *item = now->items; item < now->items + now->count; item++) {
        if (!hx_sequence_is_loading(item->sequence))
            continue;
        hx_status status = hx_sequence_order_layer(item->sequence, now->layer, now->forward->streams,
                                                   hx_deadline_in_ms(now->load_timeout_ms));
        item->lost_prefix = status == HX_CORRUPT;
        HX_TRY(status);
    }
    return HX_OK;
}

static hx_status queue_model(step *now)
{
    HX_TRY(on_each_rank(now, embed));
    HX_TRY(sum_over_ranks(now, true));
    for (now->layer = 0; now->layer < now->config->layers; now->layer++) {
        HX_TRY(on_each_rank(now, project_qkv));
        HX_TRY(order_after_loads(now));
        HX_TRY(on_each_rank(now, attend));
        if (!needs_output(now))
            return HX_OK;
        HX_TRY(exchange_results(now));
        HX_TRY(on_each_rank(now, merge_and_project));
        HX_TRY(sum_over_ranks(now, false));
        HX_TRY(on_each_rank(now, feed_forward));
        HX_TRY(sum_over_ranks(now, false));
    }
    return on_each_rank(now, score_tokens);
}

/* Decode steps differ only in what their inputs hold, so one recording serves them all. */
static bool is_plain_decode(const step *now)
{
    bool plain = now->rows == now->count && now->output_rows == now->count;
    for (size_t i = 0; i < now->count; i++)
        plain = plain && !hx_sequence_is_loading(now->items[i].sequence);
    return plain;
}

static hx_status replay_decode(step *now)
{
    hx_forward *forward = now->forward;
    if (forward->graph_items != now->count) {
        hx_graph_close(forward->decode_graph);
        forward->decode_graph = NULL;
        forward->graph_items = 0;
        HX_TRY(hx_graph_begin(forward->streams, forward->rank_count, &forward->decode_graph));
        hx_error recorded;
        hx_error_save(&recorded, queue_model(now));
        hx_status ended = hx_graph_end(forward->decode_graph);
        HX_TRY(hx_error_restore(&recorded));
        HX_TRY(ended);
        forward->graph_items = now->count;
    }
    return hx_graph_launch(forward->decode_graph);
}

static hx_status queue_step(step *now)
{
    write_inputs(now);
    HX_TRY(on_each_rank(now, send_inputs));
    HX_TRY(is_plain_decode(now) ? replay_decode(now) : queue_model(now));
    return on_each_rank(now, send_outputs);
}

static hx_status drain(const step *now, hx_rank *rank)
{
    (void)now;
    HX_TRY(hx_stream_record(rank->stream, rank->step_done));
    return hx_event_wait(rank->step_done, hx_deadline_in_ms(STEP_TIMEOUT_MS));
}

static void collect_output(const hx_forward *forward, size_t row, hx_step_item *item)
{
    item->best = (hx_best){-INFINITY, 0};
    for (const hx_rank *rank = forward->ranks; rank < forward->ranks + forward->rank_count; rank++)
        if (rank->host_best[row].value > item->best.value)
            item->best =
                (hx_best){rank->host_best[row].value, rank->weights->share.vocab.first + rank->host_best[row].index};
    item->logits = item->output == HX_BEST_TOKEN ? NULL : forward->logits + row * forward->options.config->vocab;
}

hx_status hx_forward_step(hx_forward *forward, hx_step_item *items, size_t count, int64_t load_timeout_ms)
{
    step now = {.forward = forward,
                .config = forward->options.config,
                .items = items,
                .count = count,
                .load_timeout_ms = load_timeout_ms};
    for (hx_step_item *item = items; item < items + count; item++) {
        assert(item->tokens.count > 0);
        now.rows += item->tokens.count;
        now.output_rows += item->output != HX_NO_OUTPUT;
        item->lost_prefix = false;
    }
    assert(now.rows <= forward->options.max_rows && count <= forward->options.max_sequences);
    hx_error queued;
    hx_error_save(&queued, queue_step(&now));
    /* Also after a failure: what was queued may be writing to the sequences' blocks. */
    HX_TRY(on_each_rank(&now, drain));
    HX_TRY(hx_error_restore(&queued));
    for (size_t i = 0, row = 0; i < count; i++)
        if (items[i].output != HX_NO_OUTPUT)
            collect_output(forward, row++, &items[i]);
    return HX_OK;
}
