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

/* Returns how many blocks it has put in the rank's tables. */
static size_t write_sequences(const hx_step *now, hx_rank *rank)
{
    const hx_share *share = &rank->weights->share;
    hx_shard_map shard_map = now->forward->shard_map;
    size_t listed = 0;
    uint32_t row = 0;
    for (size_t i = 0; i < now->count; row += now->items[i++].tokens.count) {
        const hx_step_item *item = &now->items[i];
        size_t cached_tokens = hx_sequence_match(item->sequence).blocks * HX_KERNEL_BLOCK_TOKENS;
        size_t blocks = hx_shard_map_own_blocks(shard_map, item->tokens.first + item->tokens.count);
        rank->host_sequences[i] = (hx_kv_sequence){rank->tables + listed, row, item->tokens.count, item->tokens.first,
                                                   (uint32_t)hx_shard_map_position(shard_map, cached_tokens)};
        for (size_t block = share->kvp_rank - shard_map.ranks.first; block < blocks; block += shard_map.ranks.count)
            rank->host_tables[listed++] = hx_sequence_block_memory(item->sequence, block, share->tpa_rank);
    }
    for (size_t i = now->count; i < now->sequences; i++)
        rank->host_sequences[i] = (hx_kv_sequence){.first_row = row++, .rows = 1};
    return listed;
}

static hx_status send_to_rank(const hx_step *now, hx_rank *rank)
{
    const hx_step_inputs *inputs = &now->forward->inputs;
    size_t blocks = write_sequences(now, rank);
    const hx_copy copies[] = {{rank->inputs.tokens, inputs->tokens, now->rows * sizeof(uint32_t)},
                              {rank->inputs.angles, inputs->angles, now->rows * sizeof(float) * now->config->rope_dim},
                              {rank->sequences, rank->host_sequences, now->sequences * sizeof(hx_kv_sequence)},
                              {rank->tables, rank->host_tables, blocks * sizeof(void *)}};
    return hx_stream_copy(rank->stream, copies, HX_COUNT(copies));
}

hx_status hx_send_inputs(const hx_step *now)
{
    write_rows(now);
    return hx_on_each_rank(now, send_to_rank);
}
