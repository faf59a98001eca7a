#include "gpu/ipc/page_layout.h"

#include "base/error.h"

#include <inttypes.h>

/* Adds to a sum, which stays at its highest value once it has overflowed. */
static uint64_t add_product(uint64_t sum, uint64_t count, uint64_t size)
{
    uint64_t product;
    return __builtin_mul_overflow(count, size, &product) || __builtin_add_overflow(sum, product, &sum) ? UINT64_MAX
                                                                                                       : sum;
}

static void join_runs(hx_plane *plane)
{
    uint32_t kept = 0;
    for (uint32_t i = 0; i < plane->axis_count; i++)
        if (plane->axes[i].count > 1)
            plane->axes[kept++] = plane->axes[i];
    while (kept && plane->axes[kept - 1].stride_bytes == plane->run_bytes)
        plane->run_bytes *= plane->axes[--kept].count;
    plane->axis_count = kept;
}

/* Also proves that no sum or product of the plane's sizes overflows. */
static hx_status complete_plane(hx_page_layout *layout, hx_plane *plane)
{
    uint64_t bytes = plane->run_bytes, extent = add_product(bytes, layout->heads - 1, plane->head_stride_bytes);
    for (const hx_axis *axis = plane->axes; axis < plane->axes + plane->axis_count; axis++) {
        bytes = add_product(0, bytes, axis->count);
        extent = add_product(extent, axis->count - 1, axis->stride_bytes);
    }
    layout->row_bytes = add_product(layout->row_bytes, layout->heads, bytes);
    if (!bytes || !layout->heads || layout->row_bytes > HX_MAX_ROW_BYTES)
        return HX_FAIL(HX_INVALID, "a row's heads, axes and run must make 1 to %d bytes", HX_MAX_ROW_BYTES);
    if (extent > plane->tensor_bytes || extent == UINT64_MAX)
        return HX_FAIL(HX_INVALID, "a row's strides reach past its tensor of %" PRIu64 " bytes", plane->tensor_bytes);
    plane->packed_offset = layout->head_bytes;
    plane->packed_bytes = bytes;
    plane->last_start = plane->tensor_bytes - extent;
    layout->head_bytes += bytes;
    join_runs(plane);
    return HX_OK;
}

hx_status hx_page_layout_complete(hx_page_layout *layout)
{
    assert(layout->layers && layout->page_blocks && layout->plane_count);
    layout->head_bytes = layout->row_bytes = 0;
    for (uint32_t i = 0; i < layout->plane_count; i++)
        HX_TRY(complete_plane(layout, &layout->planes[i]));
    return HX_OK;
}

hx_status hx_page_layout_check_blocks(const hx_page_layout *layout, const uint64_t *blocks, size_t count)
{
    for (const hx_plane *plane = layout->planes; plane < layout->planes + layout->plane_count; plane++) {
        for (const uint64_t *block = blocks; block < blocks + count; block++) {
            uint64_t page_start = add_product(0, *block / layout->page_blocks, plane->page_stride_bytes);
            if (add_product(page_start, *block % layout->page_blocks, plane->block_stride_bytes) > plane->last_start)
                return HX_FAIL(HX_INVALID,
                               "the block at %" PRIu64
                               " would leave its tensor; the last that fits starts at byte %" PRIu64,
                               *block, plane->last_start);
        }
    }
    return HX_OK;
}
