/* All that differs between two steps of one shape. It reaches each rank in one batch of copies. */
#include "engine/exec/step.h"

#include <assert.h>
#include <math.h>
#include <string.h>

/* The angles are rounded to float32 before the sine, as transformers does. */
static void write_rows(const hx_step *now)
{
    const hx_step_inputs *inputs = &now->forward->inputs;
    size_t half = now->config->rope_dim / 2, row = 0, length;
    for (const hx_step_item *item = now->items; item < now->items + now->count; item++) {
        const uint32_t *tokens = hx_sequence_tokens(item->sequence, &length);
        uint32_t end = item->tokens.first + item->tokens.count;
        tokens = item->all_tokens ? item->all_tokens : tokens;
        assert(hx_shard_map_own_tokens(now->forward->shard_map, end) <= length && end <= now->config->max_positions);
        for (uint32_t position = item->tokens.first; position < end; position++, row++) {
            float *angles = inputs->angles + row * 2 * half;
            inputs->tokens[row] = tokens[position];
            for (size_t pair = 0; pair < half; pair++)
                sincosf((float)position * now->config->rope_frequencies[pair], &angles[half + pair], &angles[pair]);
            for (size_t at = 0; at < 2 * half; at++)
                angles[at] *= now->config->rope_scale;
        }
    }
    size_t padding = now->rows - row;
    memset(inputs->tokens + row, 0, padding * sizeof(uint32_t));
    memset(inputs->angles + row * 2 * half, 0, padding * 2 * half * sizeof(float));
}

/* Lists the blocks that the rank's table for this place in the step lacks, and gives the copy that adds them. A decode
 * step thus costs the host the same at any length of context. */
static hx_copy extend_table(const hx_step *now, hx_rank *rank, size_t place)
{
    const hx_share *share = &rank->weights->share;
    const hx_step_item *item = &now->items[place];
    hx_range kvp_ranks = now->forward->shard_map.ranks;
    size_t blocks = hx_shard_map_own_blocks(now->forward->shard_map, item->tokens.first + item->tokens.count);
    hx_sent_table *sent = &rank->sent_tables[place];
    if (sent->placement != hx_sequence_placement(item->sequence))
        *sent = (hx_sent_table){hx_sequence_placement(item->sequence), 0};
    size_t table = place * now->forward->table_blocks, first = table + sent->blocks, added = 0;
    size_t first_block = share->kvp_rank - kvp_ranks.first;
#ifdef HX_SANITIZED
    for (size_t i = 0; i < sent->blocks; i++)
        assert(rank->host_tables[table + i] ==
               hx_sequence_block_memory(item->sequence, first_block + i * kvp_ranks.count, share->tpa_rank));
#endif
    for (size_t block = first_block + sent->blocks * kvp_ranks.count; block < blocks; block += kvp_ranks.count)
        rank->host_tables[first + added++] = hx_sequence_block_memory(item->sequence, block, share->tpa_rank);
    sent->blocks += added;
    return (hx_copy){rank->tables + first, rank->host_tables + first, added * sizeof(void *)};
}

static void write_sequences(const hx_step *now, hx_rank *rank)
{
    uint32_t row = 0;
    for (size_t i = 0; i < now->count; row += now->items[i++].tokens.count) {
        const hx_step_item *item = &now->items[i];
        size_t cached_tokens = hx_sequence_match(item->sequence).blocks * HX_KERNEL_BLOCK_TOKENS;
        rank->host_sequences[i] =
            (hx_kv_sequence){rank->tables + i * now->forward->table_blocks, row, item->tokens.count, item->tokens.first,
                             (uint32_t)hx_shard_map_position(now->forward->shard_map, cached_tokens)};
    }
    for (size_t i = now->count; i < now->sequences; i++)
        rank->host_sequences[i] = (hx_kv_sequence){.first_row = row++, .rows = 1};
}

static hx_status send_to_rank(const hx_step *now, hx_rank *rank)
{
    const hx_step_inputs *inputs = &now->forward->inputs;
    hx_copy *next = now->forward->copies;
    write_sequences(now, rank);
    *next++ = (hx_copy){rank->inputs.tokens, inputs->tokens, now->rows * sizeof(uint32_t)};
    *next++ = (hx_copy){rank->inputs.angles, inputs->angles, now->rows * sizeof(float) * now->config->rope_dim};
    *next++ = (hx_copy){rank->sequences, rank->host_sequences, now->sequences * sizeof(hx_kv_sequence)};
    for (size_t i = 0; i < now->count; i++) {
        *next = extend_table(now, rank, i);
        next += next->bytes > 0;
    }
    hx_status status = hx_stream_copy(rank->stream, now->forward->copies, next - now->forward->copies);
    if (status != HX_OK)
        memset(rank->sent_tables, 0, now->count * sizeof(hx_sent_table));
    return status;
}

hx_status hx_send_inputs(const hx_step *now)
{
    write_rows(now);
    return hx_on_each_rank(now, send_to_rank);
}
