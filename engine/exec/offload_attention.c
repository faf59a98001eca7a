#include "engine/exec/offload_attention.h"

#include "base/clock.h"
#include "engine/exec/layer_prefetch.h"

#include <assert.h>
#include <stdlib.h>

enum { SPAN_BLOCKS = HX_KERNEL_SPAN_TOKENS / HX_KERNEL_BLOCK_TOKENS, ALIGNMENT = 256 };

typedef struct window {
    void **host_table, **table; /* the address of this layer of each block: here, or where the block is resident */
    char *blocks;
    hx_event *filled, *attended;
} window;

/* One rank's. */
typedef struct lane {
    hx_stream *filler;
    window windows[2];
    size_t first_byte, block_bytes; /* its heads, in one layer of a block */
    char *memory;
    size_t memory_bytes;
} lane;

struct hx_streamer {
    hx_gpu *gpu;
    size_t local_blocks; /* in a window */
    uint32_t turn;       /* the window to fill next */
    hx_copy *copies;
    void **host_tables;
    uint32_t rank_count;
    lane lanes[];
};

static size_t table_bytes(const hx_streamer *streamer)
{
    return hx_round_up(streamer->local_blocks * sizeof(void *), ALIGNMENT);
}

static size_t host_bytes(const hx_streamer *streamer)
{
    return 2 * table_bytes(streamer) * streamer->rank_count;
}

static hx_status open_lane(hx_streamer *streamer, uint32_t rank)
{
    lane *own = &streamer->lanes[rank];
    size_t each_bytes = table_bytes(streamer) + hx_round_up(streamer->local_blocks * own->block_bytes, ALIGNMENT);
    own->memory_bytes = 2 * each_bytes;
    HX_TRY(hx_gpu_alloc(streamer->gpu, rank, own->memory_bytes, (void **)&own->memory));
    for (size_t i = 0; i < 2; i++) {
        window *made = &own->windows[i];
        made->host_table = streamer->host_tables + (2 * (size_t)rank + i) * table_bytes(streamer) / sizeof(void *);
        made->table = (void *)(own->memory + i * each_bytes);
        made->blocks = (char *)made->table + table_bytes(streamer);
        HX_TRY(hx_event_open(streamer->gpu, rank, &made->filled));
        HX_TRY(hx_event_open(streamer->gpu, rank, &made->attended));
    }
    return hx_stream_open(streamer->gpu, rank, HX_TRANSFER_STREAM, &own->filler);
}

static hx_status acquire(const hx_forward *forward, size_t head_bytes, hx_streamer *streamer)
{
    for (uint32_t rank = 0; rank < forward->rank_count; rank++) {
        hx_range heads = forward->ranks[rank].weights->share.kv_heads;
        streamer->lanes[rank] = (lane){.first_byte = heads.first * head_bytes, .block_bytes = heads.count * head_bytes};
    }
    assert(streamer->lanes->block_bytes > 0); /* the first rank has the most heads */
    size_t spans = forward->options.window_bytes / (SPAN_BLOCKS * streamer->lanes->block_bytes);
    streamer->local_blocks = HX_MAX(spans, 1) * SPAN_BLOCKS;
    streamer->copies = malloc(streamer->local_blocks * sizeof(hx_copy));
    if (!streamer->copies)
        return HX_OUT_OF_MEMORY();
    HX_TRY(hx_gpu_host_alloc(streamer->gpu, HX_ANY_NODE, host_bytes(streamer), (void **)&streamer->host_tables));
    for (uint32_t rank = 0; rank < forward->rank_count; rank++)
        HX_TRY(open_lane(streamer, rank));
    return HX_OK;
}

static hx_status open_streamer(hx_forward *forward, const hx_sequence *sequence)
{
    hx_streamer *streamer = calloc(1, sizeof *streamer + forward->rank_count * sizeof(lane));
    if (!streamer)
        return HX_OUT_OF_MEMORY();
    streamer->gpu = forward->options.weights->gpu;
    streamer->rank_count = forward->rank_count;
    hx_status status = acquire(forward, hx_spec_head_bytes(hx_chain_spec(hx_sequence_chain(sequence))), streamer);
    if (status == HX_OK)
        forward->streamer = streamer;
    else
        hx_streamer_close(streamer);
    return status;
}

void hx_streamer_close(hx_streamer *streamer)
{
    if (!streamer)
        return;
    for (uint32_t rank = 0; rank < streamer->rank_count; rank++) {
        lane *own = &streamer->lanes[rank];
        hx_stream_close(own->filler);
        for (size_t i = 0; i < 2; i++) {
            hx_event_close(own->windows[i].filled);
            hx_event_close(own->windows[i].attended);
        }
        hx_gpu_free(streamer->gpu, rank, own->memory, own->memory_bytes);
    }
    hx_gpu_host_free(streamer->gpu, streamer->host_tables, host_bytes(streamer));
    free(streamer->copies);
    free(streamer);
}

/* One item's attention in one layer, at some stretch of this process's blocks. */
typedef struct pass {
    const hx_forward *forward;
    hx_streamer *streamer;
    hx_step_item *item;
    const hx_kernel *kernels;
    hx_layer_prefetch feed;
    size_t first, end;
} pass;

static bool has_away(const pass *now, size_t first, size_t end)
{
    while (first < end && hx_sequence_block_memory(now->item->sequence, first, 0))
        first++;
    return first < end;
}

static size_t first_owned(const pass *now, uint32_t rank, size_t block)
{
    uint32_t kvp = now->forward->stripe.ranks.count;
    return block + (rank / now->forward->options.layout.tpa + kvp - block % kvp) % kvp;
}

static void copied(void *piece, hx_status status)
{
    (void)status; /* the step's own wait reports it */
    hx_prefetch_release(piece);
}

static hx_status copy_piece(const pass *now, uint32_t rank, hx_prefetched_blocks *piece, size_t first, size_t end)
{
    const lane *own = &now->streamer->lanes[rank];
    char *blocks = own->windows[now->streamer->turn].blocks;
    size_t kvp = now->forward->stripe.ranks.count, count = 0;
    for (size_t block = first_owned(now, rank, first); block < end; block += kvp) {
        const char *layer = hx_lease_layer(piece->lease, block - piece->blocks.first, now->feed.layer);
        now->streamer->copies[count++] = (hx_copy){blocks + (block - now->first) / kvp * own->block_bytes,
                                                   layer + own->first_byte, own->block_bytes};
    }
    if (!count)
        return HX_OK;
    hx_status queued = hx_stream_copy(own->filler, now->streamer->copies, count);
    piece->holders++;
    hx_status status = hx_stream_notify(own->filler, copied, piece);
    if (status != HX_OK)
        piece->holders--;
    return queued != HX_OK ? queued : status;
}

static hx_status copy_away_blocks(pass *now)
{
    for (size_t block = now->first; block < now->end;) {
        if (!has_away(now, block, block + 1)) {
            block++;
            continue;
        }
        hx_prefetched_blocks *piece;
        hx_status status = hx_prefetch_get(&now->feed, block, &piece);
        now->item->lacks_blocks = status != HX_OK;
        HX_TRY(status);
        size_t end = HX_MIN(now->end, (size_t)piece->blocks.first + piece->blocks.count);
        for (uint32_t rank = 0; rank < now->forward->rank_count; rank++)
            HX_TRY(copy_piece(now, rank, piece, block, end));
        block = end;
    }
    return HX_OK;
}

static hx_status send_table(const pass *now, uint32_t rank)
{
    const lane *own = &now->streamer->lanes[rank];
    const window *filling = &own->windows[now->streamer->turn];
    size_t count = 0;
    for (size_t block = first_owned(now, rank, now->first); block < now->end;
         block += now->forward->stripe.ranks.count, count++) {
        char *resident =
            hx_sequence_block_memory(now->item->sequence, block, now->forward->ranks[rank].weights->share.tpa_rank);
        filling->host_table[count] = resident ? resident + now->kernels[rank].attention.kv.layer_offset_bytes
                                              : filling->blocks + count * own->block_bytes;
    }
    return hx_stream_copy(own->filler, &(hx_copy){filling->table, filling->host_table, count * sizeof(void *)},
                          count > 0);
}

static hx_kernel kernel_of(const pass *now, uint32_t rank)
{
    size_t kvp = now->forward->stripe.ranks.count;
    hx_kernel kernel = now->kernels[rank];
    hx_attention *attention = &kernel.attention;
    attention->kv.blocks += now->first / kvp;
    attention->resumes = now->first > 0;
    attention->continues = now->end < now->feed.end_block;
    attention->first_local_token = now->first / kvp * HX_KERNEL_BLOCK_TOKENS;
    attention->end_local_token = attention->continues ? now->end / kvp * HX_KERNEL_BLOCK_TOKENS : 0;
    return kernel;
}

static hx_status attend_through_window(pass *now)
{
    hx_streamer *streamer = now->streamer;
    streamer->turn ^= 1;
    for (uint32_t rank = 0; rank < streamer->rank_count; rank++)
        HX_TRY(hx_event_wait(streamer->lanes[rank].windows[streamer->turn].attended,
                             hx_deadline_in_ms(HX_STEP_TIMEOUT_MS)));
    HX_TRY(copy_away_blocks(now));
    for (uint32_t rank = 0; rank < streamer->rank_count; rank++) {
        const window *filled = &streamer->lanes[rank].windows[streamer->turn];
        hx_stream *compute = now->forward->ranks[rank].stream;
        hx_kernel kernel = kernel_of(now, rank);
        kernel.attention.kv.blocks = filled->table;
        kernel.attention.kv.layer_offset_bytes = 0;
        HX_TRY(send_table(now, rank));
        HX_TRY(hx_stream_record(streamer->lanes[rank].filler, filled->filled));
        HX_TRY(hx_stream_wait(compute, filled->filled));
        HX_TRY(hx_stream_launch(compute, &kernel));
        HX_TRY(hx_stream_record(compute, filled->attended));
    }
    return HX_OK;
}

static hx_status attend_in_place(const pass *now)
{
    for (uint32_t rank = 0; rank < now->forward->rank_count; rank++) {
        hx_kernel kernel = kernel_of(now, rank);
        HX_TRY(hx_stream_launch(now->forward->ranks[rank].stream, &kernel));
    }
    return HX_OK;
}

static hx_status attend_next(pass *now)
{
    size_t stride = now->streamer->local_blocks * now->forward->stripe.ranks.count, total = now->feed.end_block;
    now->first = now->end;
    while (now->end < total && !has_away(now, now->end, HX_MIN(now->end + stride, total)))
        now->end = HX_MIN(now->end + stride, total);
    if (now->end > now->first)
        return attend_in_place(now);
    now->end = HX_MIN(now->end + stride, total);
    return attend_through_window(now);
}

hx_status hx_stream_attention(const hx_step *now, hx_step_item *item, const hx_kernel *kernels)
{
    if (!now->forward->streamer)
        HX_TRY(open_streamer(now->forward, item->sequence));
    size_t blocks = hx_shard_map_own_blocks(now->forward->stripe, item->tokens.first + item->tokens.count);
    pass layer = {now->forward, now->forward->streamer, item, kernels,
                  .feed = {item->sequence, blocks, now->layer, now->load_timeout_ms}};
    hx_status status = HX_OK;
    while (status == HX_OK && layer.end < blocks)
        status = attend_next(&layer);
    hx_prefetch_end(&layer.feed);
    return status;
}
