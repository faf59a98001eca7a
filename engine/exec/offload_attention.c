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
typedef struct rank_windows {
    hx_stream *filler;
    window windows[2];
    size_t first_byte, block_bytes; /* its heads, in one layer of a block */
    char *memory;
    size_t memory_bytes;
} rank_windows;

struct hx_offload_attention {
    hx_gpu *gpu;
    size_t local_blocks; /* in a window */
    uint32_t turn;       /* the window to fill next */
    hx_copy *copies;
    void **host_tables;
    uint32_t rank_count;
    rank_windows ranks[];
};

static size_t table_bytes(const hx_offload_attention *offload)
{
    return hx_round_up(offload->local_blocks * sizeof(void *), ALIGNMENT);
}

static size_t host_bytes(const hx_offload_attention *offload)
{
    return 2 * table_bytes(offload) * offload->rank_count;
}

static hx_status open_windows(hx_offload_attention *offload, uint32_t rank)
{
    rank_windows *own = &offload->ranks[rank];
    size_t each_bytes = table_bytes(offload) + hx_round_up(offload->local_blocks * own->block_bytes, ALIGNMENT);
    own->memory_bytes = 2 * each_bytes;
    HX_TRY(hx_gpu_alloc(offload->gpu, rank, own->memory_bytes, (void **)&own->memory));
    for (size_t i = 0; i < 2; i++) {
        window *made = &own->windows[i];
        made->host_table = offload->host_tables + (2 * (size_t)rank + i) * table_bytes(offload) / sizeof(void *);
        made->table = (void *)(own->memory + i * each_bytes);
        made->blocks = (char *)made->table + table_bytes(offload);
        HX_TRY(hx_event_open(offload->gpu, rank, &made->filled));
        HX_TRY(hx_event_open(offload->gpu, rank, &made->attended));
    }
    return hx_stream_open(offload->gpu, rank, HX_TRANSFER_STREAM, &own->filler);
}

static hx_status acquire(const hx_forward *forward, size_t head_bytes, hx_offload_attention *offload)
{
    for (uint32_t rank = 0; rank < forward->rank_count; rank++) {
        hx_range heads = forward->ranks[rank].weights->share.kv_heads;
        offload->ranks[rank] =
            (rank_windows){.first_byte = heads.first * head_bytes, .block_bytes = heads.count * head_bytes};
    }
    assert(offload->ranks->block_bytes > 0); /* the first rank has the most heads */
    size_t spans = forward->options.window_bytes / (SPAN_BLOCKS * offload->ranks->block_bytes);
    offload->local_blocks = HX_MAX(spans, 1) * SPAN_BLOCKS;
    offload->copies = malloc(offload->local_blocks * sizeof(hx_copy));
    if (!offload->copies)
        return HX_OUT_OF_MEMORY();
    HX_TRY(hx_gpu_host_alloc(offload->gpu, HX_ANY_NODE, host_bytes(offload), (void **)&offload->host_tables));
    for (uint32_t rank = 0; rank < forward->rank_count; rank++)
        HX_TRY(open_windows(offload, rank));
    return HX_OK;
}

static hx_status open_offload(hx_forward *forward, const hx_sequence *sequence)
{
    hx_offload_attention *offload = calloc(1, sizeof *offload + forward->rank_count * sizeof(rank_windows));
    if (!offload)
        return HX_OUT_OF_MEMORY();
    offload->gpu = forward->options.weights->gpu;
    offload->rank_count = forward->rank_count;
    hx_status status = acquire(forward, hx_spec_head_bytes(hx_chain_spec(hx_sequence_chain(sequence))), offload);
    if (status == HX_OK)
        forward->offload = offload;
    else
        hx_offload_attention_close(offload);
    return status;
}

void hx_offload_attention_close(hx_offload_attention *offload)
{
    if (!offload)
        return;
    for (uint32_t rank = 0; rank < offload->rank_count; rank++) {
        rank_windows *own = &offload->ranks[rank];
        hx_stream_close(own->filler);
        for (size_t i = 0; i < 2; i++) {
            hx_event_close(own->windows[i].filled);
            hx_event_close(own->windows[i].attended);
        }
        hx_gpu_free(offload->gpu, rank, own->memory, own->memory_bytes);
    }
    hx_gpu_host_free(offload->gpu, offload->host_tables, host_bytes(offload));
    free(offload->copies);
    free(offload);
}

/* One item's attention in one layer, at some stretch of this process's blocks. */
typedef struct layer_pass {
    const hx_forward *forward;
    hx_offload_attention *offload;
    hx_step_item *item;
    const hx_kernel *kernels;
    hx_layer_prefetch prefetch;
    size_t first, end;
} layer_pass;

static bool has_offloaded(const layer_pass *now, size_t first, size_t end)
{
    while (first < end && hx_sequence_block_memory(now->item->sequence, first, 0))
        first++;
    return first < end;
}

static size_t first_owned(const layer_pass *now, uint32_t rank, size_t block)
{
    uint32_t kvp = now->forward->shard_map.ranks.count;
    return block + (rank / now->forward->options.layout.tpa + kvp - block % kvp) % kvp;
}

static void copied(void *piece, hx_status status)
{
    (void)status; /* the step's own wait reports it */
    hx_prefetch_release(piece);
}

static hx_status copy_piece(const layer_pass *now, uint32_t rank, hx_prefetched_blocks *piece, size_t first, size_t end)
{
    const rank_windows *own = &now->offload->ranks[rank];
    char *blocks = own->windows[now->offload->turn].blocks;
    size_t kvp = now->forward->shard_map.ranks.count, count = 0;
    hx_status queued = HX_OK;
    for (size_t block = first_owned(now, rank, first); block < end; block += kvp) {
        hx_scatter layer =
            hx_lease_layers(piece->lease, block - piece->blocks.first, (hx_range){now->prefetch.layer, 1});
        hx_scatter heads = hx_scatter_part(layer, own->first_byte, own->block_bytes);
        char *to = blocks + (block - now->first) / kvp * own->block_bytes;
        for (struct iovec range; queued == HX_OK && hx_scatter_next(&heads, &range); to += range.iov_len) {
            if (count == now->offload->local_blocks) {
                queued = hx_stream_copy(own->filler, now->offload->copies, count);
                count = 0;
            }
            now->offload->copies[count++] = (hx_copy){to, range.iov_base, range.iov_len};
        }
    }
    if (!count)
        return HX_OK;
    if (queued == HX_OK)
        queued = hx_stream_copy(own->filler, now->offload->copies, count);
    piece->holders++;
    hx_status status = hx_stream_notify(own->filler, copied, piece);
    if (status != HX_OK)
        piece->holders--;
    return queued != HX_OK ? queued : status;
}

static hx_status copy_offloaded_blocks(layer_pass *now)
{
    for (size_t block = now->first; block < now->end;) {
        if (!has_offloaded(now, block, block + 1)) {
            block++;
            continue;
        }
        hx_prefetched_blocks *piece;
        hx_status status = hx_prefetch_get(&now->prefetch, block, &piece);
        now->item->lacks_blocks = status != HX_OK;
        HX_TRY(status);
        size_t end = HX_MIN(now->end, (size_t)piece->blocks.first + piece->blocks.count);
        for (uint32_t rank = 0; rank < now->forward->rank_count; rank++)
            HX_TRY(copy_piece(now, rank, piece, block, end));
        block = end;
    }
    return HX_OK;
}

static hx_status send_table(const layer_pass *now, uint32_t rank)
{
    const rank_windows *own = &now->offload->ranks[rank];
    const window *filling = &own->windows[now->offload->turn];
    size_t count = 0;
    for (size_t block = first_owned(now, rank, now->first); block < now->end;
         block += now->forward->shard_map.ranks.count, count++) {
        char *resident =
            hx_sequence_block_memory(now->item->sequence, block, now->forward->ranks[rank].weights->share.tpa_rank);
        filling->host_table[count] = resident ? resident + now->kernels[rank].attention.kv.layer_offset_bytes
                                              : filling->blocks + count * own->block_bytes;
    }
    return hx_stream_copy(own->filler, &(hx_copy){filling->table, filling->host_table, count * sizeof(void *)},
                          count > 0);
}

static hx_kernel kernel_of(const layer_pass *now, uint32_t rank)
{
    size_t kvp = now->forward->shard_map.ranks.count;
    hx_kernel kernel = now->kernels[rank];
    hx_attention *attention = &kernel.attention;
    attention->resumes = now->first > 0;
    attention->continues = now->end < now->prefetch.end_block;
    attention->first_local_token = now->first / kvp * HX_KERNEL_BLOCK_TOKENS;
    attention->end_local_token = attention->continues ? now->end / kvp * HX_KERNEL_BLOCK_TOKENS : 0;
    return kernel;
}

static hx_status attend_through_window(layer_pass *now)
{
    hx_offload_attention *offload = now->offload;
    offload->turn ^= 1;
    for (uint32_t rank = 0; rank < offload->rank_count; rank++)
        HX_TRY(
            hx_event_wait(offload->ranks[rank].windows[offload->turn].attended, hx_deadline_in_ms(HX_STEP_TIMEOUT_MS)));
    HX_TRY(copy_offloaded_blocks(now));
    for (uint32_t rank = 0; rank < offload->rank_count; rank++) {
        const window *filled = &offload->ranks[rank].windows[offload->turn];
        hx_stream *compute = now->forward->ranks[rank].stream;
        hx_kernel kernel = kernel_of(now, rank);
        kernel.attention.window_blocks = filled->table;
        kernel.attention.kv.layer_offset_bytes = 0;
        HX_TRY(send_table(now, rank));
        HX_TRY(hx_stream_record(offload->ranks[rank].filler, filled->filled));
        HX_TRY(hx_stream_wait(compute, filled->filled));
        HX_TRY(hx_stream_launch(compute, &kernel));
        HX_TRY(hx_stream_record(compute, filled->attended));
    }
    return HX_OK;
}

static hx_status attend_in_place(const layer_pass *now)
{
    for (uint32_t rank = 0; rank < now->forward->rank_count; rank++) {
        hx_kernel kernel = kernel_of(now, rank);
        HX_TRY(hx_stream_launch(now->forward->ranks[rank].stream, &kernel));
    }
    return HX_OK;
}

static hx_status attend_next(layer_pass *now)
{
    size_t stride = now->offload->local_blocks * now->forward->shard_map.ranks.count, total = now->prefetch.end_block;
    now->first = now->end;
    while (now->end < total && !has_offloaded(now, now->end, HX_MIN(now->end + stride, total)))
        now->end = HX_MIN(now->end + stride, total);
    if (now->end > now->first)
        return attend_in_place(now);
    now->end = HX_MIN(now->end + stride, total);
    return attend_through_window(now);
}

hx_status hx_offload_attention_queue(const hx_step *now, hx_step_item *item, const hx_kernel *kernels)
{
    hx_status status = now->forward->offload ? HX_OK : open_offload(now->forward, item->sequence);
    item->lacks_blocks |= status == HX_NO_MEMORY;
    HX_TRY(status);
    size_t blocks = hx_shard_map_own_blocks(now->forward->shard_map, item->tokens.first + item->tokens.count);
    layer_pass layer = {now->forward, now->forward->offload, item, kernels,
                        .prefetch = {item->sequence, blocks, now->layer, now->load_timeout_ms}};
    while (status == HX_OK && layer.end < blocks)
        status = attend_next(&layer);
    hx_prefetch_end(&layer.prefetch);
    return status;
}
