/* What a step gives back. Each rank has the logits of a share of the vocabulary, and finds its best token. For an item
 * that needs more than that, the shares are joined on the first rank of all. */
#include "engine/exec/step.h"

#include <math.h>

static bool needs_whole_logits(const hx_step_item *item)
{
    return item->output == HX_BEST_TOKEN_AND_DEVICE_LOGITS || item->output == HX_BEST_TOKEN_AND_LOGITS;
}

static uint32_t ranks_of(const hx_forward *forward)
{
    return forward->options.layout.kvp * forward->options.layout.tpa;
}

/* The first rank's. Every rank's message has the size of that one's. */
static size_t widest_share_floats(const hx_step *now, size_t rows)
{
    return rows * hx_split(now->config->vocab, ranks_of(now->forward), 0).count;
}

static hx_status gather_shares(const hx_step *now, size_t rows)
{
    const hx_forward *forward = now->forward;
    hx_member members[HX_MAX_DEVICES] = {{.share = widest_share_floats(now, rows)}};
    hx_member *own = &members[(size_t)forward->shard_map.ranks.first * forward->options.layout.tpa];
    for (uint32_t i = 0; i < forward->rank_count; i++) {
        const hx_rank *rank = &forward->ranks[i];
        own[i] = (hx_member){rank->stream, rank->logits, rank->logit_shares, own[i].share};
    }
    return hx_gpu_all_to_all(members, ranks_of(forward), false);
}

static hx_status join_shares(const hx_step *now, size_t rows)
{
    const hx_rank *first = now->forward->ranks;
    hx_copy *next = now->forward->copies;
    for (size_t i = 0, row = 0; i < now->count; row += now->items[i++].output != HX_NO_OUTPUT) {
        for (uint32_t rank = 0; needs_whole_logits(&now->items[i]) && rank < ranks_of(now->forward); rank++) {
            hx_range share = hx_split(now->config->vocab, ranks_of(now->forward), rank);
            *next++ = (hx_copy){first->whole_logits + row * now->config->vocab + share.first,
                                first->logit_shares + rank * widest_share_floats(now, rows) + row * share.count,
                                share.count * sizeof(float)};
        }
    }
    return hx_stream_copy(first->stream, now->forward->copies, next - now->forward->copies);
}

static hx_status hand_over_logits(const hx_step *now)
{
    hx_forward *forward = now->forward;
    size_t vocab = now->config->vocab, count = 0;
    for (size_t i = 0, row = 0; i < now->count; row += now->items[i++].output != HX_NO_OUTPUT) {
        hx_step_item *item = &now->items[i];
        if (needs_whole_logits(item))
            item->device_logits = forward->ranks->whole_logits + row * vocab;
        if (item->output != HX_BEST_TOKEN_AND_LOGITS)
            continue;
        item->logits = forward->logits + row * vocab;
        forward->copies[count++] = (hx_copy){forward->logits + row * vocab, item->device_logits, vocab * sizeof(float)};
    }
    HX_TRY(hx_stream_copy(forward->ranks->stream, forward->copies, count));
    return forward->on_logits
               ? forward->on_logits(forward->on_logits_context, forward->ranks->stream, now->items, now->count)
               : HX_OK;
}

static hx_status send_best(const hx_step *now, hx_rank *rank)
{
    hx_copy copy = {rank->host_best, rank->best, now->output_rows * sizeof(hx_best)};
    return hx_stream_copy(rank->stream, &copy, now->output_rows > 0);
}

hx_status hx_send_outputs(const hx_step *now)
{
    size_t rows = 0; /* up to the last that is needed whole */
    for (size_t i = 0, row = 0; i < now->count; row += now->items[i++].output != HX_NO_OUTPUT)
        rows = needs_whole_logits(&now->items[i]) ? row + 1 : rows;
    bool is_split = ranks_of(now->forward) > 1;
    if (rows && is_split)
        HX_TRY(gather_shares(now, rows));
    HX_TRY(hx_on_each_rank(now, send_best));
    if (!rows || !now->forward->ranks->whole_logits)
        return HX_OK;
    if (is_split)
        HX_TRY(join_shares(now, rows));
    return hand_over_logits(now);
}

void hx_collect_outputs(const hx_step *now)
{
    const hx_forward *forward = now->forward;
    for (size_t i = 0, row = 0; i < now->count; row += now->items[i++].output != HX_NO_OUTPUT) {
        hx_best *best = &now->items[i].best;
        *best = (hx_best){-INFINITY, 0};
        for (uint32_t index = 0; now->items[i].output != HX_NO_OUTPUT && index < forward->rank_count; index++) {
            const hx_rank *rank = &forward->ranks[index];
            if (rank->host_best[row].value > best->value)
                *best = (hx_best){rank->host_best[row].value,
                                  rank->weights->share.vocab.first + rank->host_best[row].index};
        }
    }
}

void hx_forward_on_logits(hx_forward *forward, hx_logits_user *user, void *context)
{
    forward->on_logits = user;
    forward->on_logits_context = context;
}
