#include "gpu/ipc/dma_list.h"

#include <stdlib.h>

enum { FIRST_COPIES = 16 };

typedef struct builder {
    hx_dma_list *list;
    const hx_pinner *pinner;
    const hx_page_layout *layout;
    const hx_row_batch *batch;
    char *packed;
    struct iovec piece; /* the last that was looked up */
} builder;

/* How many bytes from here on one copy may span. */
static size_t reach_from(builder *work, const char *host)
{
    if ((uintptr_t)host - (uintptr_t)work->piece.iov_base >= work->piece.iov_len)
        work->piece = hx_pinner_piece(work->pinner, host);
    return work->piece.iov_len ? (size_t)((char *)work->piece.iov_base + work->piece.iov_len - host) : 0;
}

static bool add(hx_dma_list *list, hx_dma copy)
{
    if (copy.height == 1 || (copy.width == copy.host_pitch && copy.width == copy.device_pitch))
        copy = (hx_dma){copy.host, copy.device, copy.width * copy.height, .height = 1};
    if (list->count == list->capacity) {
        size_t capacity = 2 * list->capacity + FIRST_COPIES;
        hx_dma *copies = realloc(list->copies, capacity * sizeof *copies);
        if (!copies)
            return false;
        *list = (hx_dma_list){copies, list->count, capacity};
    }
    list->copies[list->count++] = copy;
    return true;
}

static char *packed_at(const builder *work, uint32_t block, uint32_t layer)
{
    return work->packed + ((size_t)block * work->batch->layers.count + layer) * work->layout->row_bytes;
}

static bool add_scatter(builder *work, hx_scatter host, char *device)
{
    for (struct iovec range; hx_scatter_next(&host, &range);) {
        for (size_t done = 0, width; done < range.iov_len; done += width, device += width) {
            char *next = (char *)range.iov_base + done;
            size_t reach = reach_from(work, next);
            width = HX_MIN(range.iov_len - done, reach);
            if (!width || !add(work->list, (hx_dma){next, device, width, .height = 1}))
                return false;
        }
    }
    return true;
}

static bool has_adjacent_rows(const builder *work)
{
    return work->batch->layers.count == 1 || work->batch->layer_stride == work->layout->row_bytes;
}

/* For one that lies in several ranges or pieces. */
static bool add_split_block(builder *work, uint32_t block)
{
    if (has_adjacent_rows(work))
        return add_scatter(work, work->batch->rows[block], packed_at(work, block, 0));
    for (uint32_t layer = 0; layer < work->batch->layers.count; layer++)
        if (!add_scatter(work, hx_batch_row(work->layout, work->batch, block, layer), packed_at(work, block, layer)))
            return false;
    return true;
}

/* How many blocks from this one on are each one range, at even steps within one piece. */
static uint32_t even_run(builder *work, uint32_t first, size_t *step_out)
{
    const hx_scatter *rows = work->batch->rows + first;
    uint32_t most = work->batch->block_count - first, count = 0;
    size_t reach = reach_from(work, rows->bytes);
    size_t step = most > 1 ? (uintptr_t)rows[1].bytes - (uintptr_t)rows->bytes : 0;
    if (step < rows->size || step > reach) {
        most = 1;
        step = 0;
    }
    while (count < most && !rows[count].later_count && count * step + rows->size <= reach &&
           (uintptr_t)rows[count].bytes == (uintptr_t)rows->bytes + count * step)
        count++;
    *step_out = step;
    return count;
}

/* A slice of the heads has three strides and a copy has two, so it takes a copy for each block or for each layer. */
static bool add_run(builder *work, hx_range blocks, size_t step)
{
    const hx_row_batch *batch = work->batch;
    char *host = batch->rows[blocks.first].bytes, *device = packed_at(work, blocks.first, 0);
    size_t layers = batch->layers.count, stride = batch->layer_stride;
    size_t row_bytes = work->layout->row_bytes, block_bytes = layers * row_bytes;
    if (has_adjacent_rows(work))
        return add(work->list, (hx_dma){host, device, block_bytes, blocks.count, step, block_bytes});
    if (step == layers * stride)
        return add(work->list, (hx_dma){host, device, row_bytes, blocks.count * layers, stride, row_bytes});
    bool added = true;
    for (size_t i = 0; added && i < HX_MIN(blocks.count, layers); i++)
        added =
            add(work->list,
                blocks.count < layers
                    ? (hx_dma){host + i * step, device + i * block_bytes, row_bytes, layers, stride, row_bytes}
                    : (hx_dma){host + i * stride, device + i * row_bytes, row_bytes, blocks.count, step, block_bytes});
    return added;
}

bool hx_dma_list_make(hx_dma_list *list, const hx_pinner *pinner, const hx_page_layout *layout,
                      const hx_row_batch *batch, char *packed)
{
    builder work = {list, pinner, layout, batch, packed, {0}};
    for (uint32_t block = 0, count; block < batch->block_count; block += HX_MAX(count, 1)) {
        size_t step;
        count = even_run(&work, block, &step);
        if (!(count ? add_run(&work, (hx_range){block, count}, step) : add_split_block(&work, block)))
            return false;
    }
    return true;
}
