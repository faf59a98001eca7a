/* Queues a step on every rank's stream. Within a layer, each rank
 *   1. projects the queries, keys and values of its TPA group, and appends those of the positions that it owns;
 *   2. attends over its own blocks of each sequence;
 *   3. swaps results with its KVP group, so that it has every rank's for a few heads, and merges those exactly;
 *   4. projects them, and then runs its slice of the FFN; an all-reduce follows each.
 * No message grows with the length of the context. */
#include "base/clock.h"
#include "base/log.h"
#include "base/timeline.h"
#include "engine/exec/step.h"

#include <assert.h>

static_assert((int)HX_DEFAULT_BLOCK_TOKENS == (int)HX_KERNEL_BLOCK_TOKENS, "kernels attend over the store's blocks");
static_assert((int)HX_MAX_HEAD_DIM <= (int)HX_KERNEL_MAX_HEAD_DIM, "kernels take every model that loads");

enum { INTERRUPT_MS = 2, RECORDING_RETRY_STEPS = 4096 };

static hx_status embed(const hx_step *now, hx_rank *rank)
{
    hx_embed args = {rank->weights->embedding, rank->weights->share.vocab.first, rank->inputs.tokens, rank->residual};
    return hx_stream_launch(rank->stream, &(hx_kernel){HX_EMBED, now->rows, .embed = args});
}

static hx_status sum_over_ranks(const hx_step *now, bool residuals)
{
    hx_layout layout = now->forward->options.layout;
    hx_member members[HX_MAX_DEVICES] = {0}, *own = &members[(size_t)now->forward->shard_map.ranks.first * layout.tpa];
    for (uint32_t i = 0; i < now->forward->rank_count; i++) {
        const hx_rank *rank = &now->forward->ranks[i];
        own[i] = (hx_member){.stream = rank->stream, .buffer = residuals ? rank->residual : rank->hidden};
    }
    return hx_gpu_all_reduce(members, layout.kvp * layout.tpa, (size_t)now->rows * now->config->hidden);
}

/* Copies the last row of each item that has an output from `hidden` to the start of `residual`. */
static hx_status gather_output_rows(const hx_step *now, hx_rank *rank)
{
    size_t width = now->config->hidden, end = 0, count = 0;
    for (const hx_step_item *item = now->items; item < now->items + now->count; item++) {
        end += item->tokens.count;
        now->forward->copies[count] =
            (hx_copy){rank->residual + count * width, rank->hidden + (end - 1) * width, width * sizeof(float)};
        count += item->output != HX_NO_OUTPUT;
    }
    return hx_stream_copy(rank->stream, now->forward->copies, count);
}

/* The output matrix is read once for all the items. */
static hx_status score_tokens(const hx_step *now, hx_rank *rank)
{
    bool gathers = now->output_rows < now->rows;
    HX_TRY(hx_normalise(now, rank, rank->weights->final_norm, false));
    if (gathers)
        HX_TRY(gather_output_rows(now, rank));
    HX_TRY(hx_multiply(rank, now->output_rows, &rank->weights->head, gathers ? rank->residual : rank->hidden,
                       rank->logits));
    hx_argmax args = {rank->logits, rank->best, rank->weights->share.vocab.count};
    return hx_stream_launch(rank->stream, &(hx_kernel){HX_ARGMAX, now->output_rows, .argmax = args});
}

static hx_status order_after_load(const hx_step *now, hx_step_item *item)
{
    int64_t deadline_ns = hx_deadline_in_ms(now->load_timeout_ms);
    hx_status status;
    do
        status =
            hx_sequence_order_layer(item->sequence, now->layer, now->forward->streams, hx_deadline_in_ms(INTERRUPT_MS));
    while (status == HX_TIMEOUT && hx_now_ns() < deadline_ns && !(item->interrupt && *item->interrupt));
    item->lacks_blocks = status == HX_CORRUPT || status == HX_TIMEOUT;
    return status;
}

static hx_status order_after_loads(const hx_step *now)
{
    for (hx_step_item *item = now->items; item < now->items + now->count; item++)
        if (hx_sequence_is_loading(item->sequence))
            HX_TRY(order_after_load(now, item));
    return HX_OK;
}

static hx_status queue_model(hx_step *now)
{
    HX_TRY(hx_on_each_rank(now, embed));
    HX_TRY(sum_over_ranks(now, true));
    for (now->layer = 0; now->layer < now->config->layers; now->layer++) {
        HX_TRY(hx_on_each_rank(now, hx_project_qkv));
        HX_TRY(order_after_loads(now));
        HX_TRY(hx_on_each_rank(now, hx_append_kv));
        if (!hx_step_needs_output(now))
            return HX_OK;
        HX_TRY(hx_attend_and_exchange(now));
        HX_TRY(hx_on_each_rank(now, hx_project_output));
        HX_TRY(sum_over_ranks(now, false));
        HX_TRY(hx_on_each_rank(now, hx_feed_forward));
        HX_TRY(sum_over_ranks(now, false));
    }
    return hx_on_each_rank(now, score_tokens);
}

/* Decode steps differ only in what their inputs hold, so one recording serves all those of one shape. NCCL needs
 * every process to replay, or none. */
static bool is_plain_decode(const hx_step *now)
{
    bool plain = now->rows == now->count && now->output_rows == now->count;
    for (size_t i = 0; i < now->count; i++)
        plain = plain && !hx_sequence_is_loading(now->items[i].sequence) &&
                !hx_sequence_is_streamed(now->items[i].sequence) && !now->items[i].is_streamed;
    return plain;
}

/* A few sizes serve every batch: 1, 2, 4, multiples of 8 up to 64, and then four sizes to each doubling. Spare rows
 * cost a GPU far less than a recording does. On a CPU it is the other way round. */
static uint32_t padded_size(const hx_forward_options *options, uint32_t sequences)
{
    if (hx_gpu_uses_host_memory(options->weights->gpu))
        return sequences;
    uint32_t power = 1;
    while (power < sequences)
        power *= 2;
    uint32_t padded = hx_round_up(sequences, HX_MAX(power / 8, HX_MIN(power, 8)));
    return HX_MIN(padded, HX_MIN(options->max_sequences, options->max_rows));
}

/* The step's own recording, or else the one that was used longest ago. */
static hx_recording *find_recording(hx_forward *forward, uint32_t sequences, uint32_t micro_batches)
{
    hx_recording *oldest = forward->recordings;
    for (hx_recording *each = oldest; each < forward->recordings + HX_RECORDINGS; each++) {
        if (each->sequences == sequences && each->micro_batches == micro_batches)
            return each;
        oldest = each->last_use < oldest->last_use ? each : oldest;
    }
    return oldest;
}

static hx_status record_decode(hx_step *now, hx_graph **graph_out)
{
    hx_graph *graph;
    HX_TRY(hx_graph_begin(now->forward->streams, now->forward->rank_count, &graph));
    hx_error result;
    hx_error_save(&result, queue_model(now));
    hx_status ended = hx_graph_end(graph);
    if (result.status == HX_OK)
        hx_error_save(&result, ended);
    if (result.status == HX_OK)
        *graph_out = graph;
    else
        hx_graph_close(graph);
    return hx_error_restore(&result);
}

/* With no memory for a graph, steps of that shape are queued kernel by kernel for a while. */
static hx_status replay_decode(hx_step *now)
{
    hx_forward *forward = now->forward;
    uint32_t micro_batches = hx_micro_batch_count(now);
    hx_recording *recording = find_recording(forward, now->sequences, micro_batches);
    if (recording->sequences != now->sequences || recording->micro_batches != micro_batches) {
        hx_graph_close(recording->graph);
        *recording = (hx_recording){.sequences = now->sequences, .micro_batches = micro_batches};
    }
    recording->last_use = ++forward->replays;
    if (!recording->graph && forward->replays >= forward->next_recording) {
        hx_status status = record_decode(now, &recording->graph);
        if (status != HX_OK && (status != HX_NO_MEMORY || forward->world))
            return status;
        if (status != HX_OK) {
            hx_log(HX_LOG_WARNING, "decoding is slower for now, as a step cannot be recorded: %s", hx_last_error());
            forward->next_recording = forward->replays + RECORDING_RETRY_STEPS;
        }
    }
    return recording->graph ? hx_graph_launch(recording->graph) : queue_model(now);
}

static hx_status queue_step(hx_step *now)
{
    bool replays = is_plain_decode(now) && !hx_timeline_is_on();
    if (replays)
        now->sequences = now->rows = now->output_rows = padded_size(&now->forward->options, now->sequences);
    HX_TRY(hx_send_inputs(now));
    HX_TRY(replays ? replay_decode(now) : queue_model(now));
    return hx_send_outputs(now);
}

static hx_status mark_end(const hx_step *now, hx_rank *rank)
{
    (void)now;
    return hx_stream_record(rank->stream, rank->step_done);
}

static hx_status await_end(const hx_step *now, hx_rank *rank)
{
    (void)now;
    return hx_event_wait(rank->step_done, hx_deadline_in_ms(HX_STEP_TIMEOUT_MS));
}

hx_status hx_forward_step(hx_forward *forward, hx_step_item *items, size_t count, int64_t load_timeout_ms)
{
    hx_step now = {.forward = forward,
                   .config = forward->options.config,
                   .items = items,
                   .count = count,
                   .sequences = (uint32_t)count,
                   .load_timeout_ms = load_timeout_ms};
    for (hx_step_item *item = items; item < items + count; item++) {
        assert(item->tokens.count > 0);
        now.rows += item->tokens.count;
        now.output_rows += item->output != HX_NO_OUTPUT;
        item->lacks_blocks = false;
        item->logits = item->device_logits = NULL;
    }
    assert(now.rows <= forward->options.max_rows && count <= forward->options.max_sequences);
    int64_t start_ns = hx_now_ns();
    forward->missing_blocks.status = HX_OK;
    hx_error queued;
    hx_error_save(&queued, queue_step(&now));
    forward->on_logits = NULL;
    /* Also after a failure: what was queued may be writing to the sequences' blocks. */
    HX_TRY(hx_on_each_rank(&now, mark_end));
    HX_TRY(hx_on_each_rank(&now, await_end));
    hx_timeline_add(&(hx_timeline_span){HX_STEP_TRACK,
                                        now.rows > count ? "prefill" : "decode",
                                        start_ns,
                                        hx_now_ns(),
                                        {{"sequences", count}, {"tokens", now.rows}}});
    HX_TRY(hx_error_restore(&queued));
    HX_TRY(hx_error_restore(&forward->missing_blocks));
    hx_collect_outputs(&now);
    return HX_OK;
}

hx_status hx_forward_missing_blocks(const hx_forward *forward)
{
    return forward->missing_blocks.status;
}
