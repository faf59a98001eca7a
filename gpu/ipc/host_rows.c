#include "gpu/ipc/host_rows.h"

static void copy_plane(const hx_plane *plane, hx_scatter packed, char *paged, bool to_pages)
{
    for (uint64_t run = 0; run * plane->run_bytes < plane->packed_bytes; run++) {
        char *place = paged;
        for (uint64_t rest = run, axis = plane->axis_count; axis--; rest /= plane->axes[axis].count)
            place += rest % plane->axes[axis].count * plane->axes[axis].stride_bytes;
        hx_scatter bytes = hx_scatter_part(packed, run * plane->run_bytes, plane->run_bytes);
        if (to_pages)
            hx_scatter_read(bytes, place);
        else
            hx_scatter_write(bytes, place);
    }
}

static void copy_row(const hx_page_layout *layout, const hx_row_batch *batch, uint32_t block, uint32_t layer)
{
    hx_scatter row = hx_batch_row(layout, batch, block, layer);
    for (const hx_plane *plane = layout->planes; plane < layout->planes + layout->plane_count; plane++) {
        char *start = plane->tensors[batch->layers.first + layer] + hx_block_start(layout, plane, batch->blocks[block]);
        for (uint32_t head = 0; head < layout->heads; head++)
            copy_plane(plane,
                       hx_scatter_part(row, head * layout->head_bytes + plane->packed_offset, plane->packed_bytes),
                       start + head * plane->head_stride_bytes, batch->to_pages);
    }
}

void hx_host_rows_copy(const hx_page_layout *layout, const hx_row_batch *batch)
{
    for (uint32_t block = 0; block < batch->block_count; block++)
        for (uint32_t layer = 0; layer < batch->layers.count; layer++)
            copy_row(layout, batch, block, layer);
}
