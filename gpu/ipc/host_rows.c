#include "gpu/ipc/host_rows.h"

#include <string.h>
#ifdef __SSE2__
#include <emmintrin.h>
#endif

/* So that the compiler makes a version for each constant size of value. */
#define FOR_EACH_SIZE static inline __attribute__((always_inline))

enum { VECTOR_BYTES = 16, MAX_SIDE = 8, LINE_BYTES = 64, STRETCH_BYTES = 256 };
enum { MAX_JOINED_BLOCKS = 16, MAX_TILE_ROW_BYTES = 4096 };

typedef uint16_t vector16 __attribute__((vector_size(VECTOR_BYTES)));
typedef uint32_t vector32 __attribute__((vector_size(VECTOR_BYTES)));

/* One plane of one head, in blocks that follow each other in a page. */
typedef struct plane_copy {
    const hx_plane *plane;
    bool to_pages;
    char *paged; /* of the first block */
    uint32_t blocks;
    hx_scatter packed[MAX_JOINED_BLOCKS];
    /* The packed bytes of the plane's next copy. They are too scattered for the CPU to prefetch them by itself. */
    const char *ahead[MAX_JOINED_BLOCKS];
} plane_copy;

static void prefetch(const char *ahead, size_t offset, size_t size)
{
    for (size_t i = 0; ahead && i < size; i += LINE_BYTES)
        __builtin_prefetch(ahead + offset + i, 0, 2);
}

/* Whole lines go past the cache, which spares reading their old bytes. hx_copy_streaming would fence each time. */
static void write_pages(char *to, const char *from, size_t size)
{
#ifdef __SSE2__
    if (((uintptr_t)to | size) % LINE_BYTES == 0) {
#pragma GCC unroll 4
        for (size_t i = 0; i < size; i += VECTOR_BYTES)
            _mm_stream_si128((__m128i *)(to + i), _mm_loadu_si128((const __m128i *)(from + i)));
        return;
    }
#endif
    memcpy(to, from, size);
}

static void end_writes(void)
{
#ifdef __SSE2__
    _mm_sfence();
#endif
}

/* ---- Planes that are transposed, as CPU kernels keep their keys: packed [token][dim], and paged [dim][token] */

FOR_EACH_SIZE void transpose_square(char *to, size_t to_stride, const char *from, size_t from_stride,
                                    size_t value_bytes)
{
    size_t side = VECTOR_BYTES / value_bytes;
    vector16 rows[MAX_SIDE], next[MAX_SIDE];
#pragma GCC unroll 8
    for (size_t i = 0; i < side; i++)
        memcpy(&rows[i], from + i * from_stride, VECTOR_BYTES);
#pragma GCC unroll 3
    for (size_t round = 1; round < side; round *= 2) {
#pragma GCC unroll 4
        for (size_t i = 0; i < side / 2; i++) {
            vector16 a = rows[i], b = rows[i + side / 2];
            if (value_bytes == 2) {
                next[2 * i] = __builtin_shufflevector(a, b, 0, 8, 1, 9, 2, 10, 3, 11);
                next[2 * i + 1] = __builtin_shufflevector(a, b, 4, 12, 5, 13, 6, 14, 7, 15);
            } else {
                next[2 * i] = (vector16)__builtin_shufflevector((vector32)a, (vector32)b, 0, 4, 1, 5);
                next[2 * i + 1] = (vector16)__builtin_shufflevector((vector32)a, (vector32)b, 2, 6, 3, 7);
            }
        }
#pragma GCC unroll 8
        for (size_t i = 0; i < side; i++)
            rows[i] = next[i];
    }
#pragma GCC unroll 8
    for (size_t i = 0; i < side; i++)
        memcpy(to + i * to_stride, &rows[i], VECTOR_BYTES);
}

/* The tile joins the blocks' tokens, since those of one block may be less than a line. */
FOR_EACH_SIZE void copy_transposed(const plane_copy *copy, hx_range blocks, size_t value_bytes)
{
    const hx_plane *plane = copy->plane;
    size_t side = VECTOR_BYTES / value_bytes, tokens = plane->axes[0].count, dims = plane->axes[1].count;
    size_t token_stride = dims * value_bytes, dim_stride = plane->axes[1].stride_bytes;
    size_t row_bytes = blocks.count * tokens * value_bytes;
    _Alignas(LINE_BYTES) char tile[MAX_SIDE * MAX_TILE_ROW_BYTES];
    for (size_t dim = 0; dim < dims; dim += side) {
        char *paged = copy->paged + blocks.first * plane->block_stride_bytes + dim * dim_stride;
        for (size_t block = blocks.first, column = 0; block < blocks.first + blocks.count; block++) {
            prefetch(copy->ahead[block], dim * value_bytes * tokens, tokens * VECTOR_BYTES);
            for (size_t token = 0; token < tokens; token += side, column += VECTOR_BYTES) {
                char *packed = copy->packed[block].bytes + token * token_stride + dim * value_bytes;
                if (copy->to_pages)
                    transpose_square(tile + column, row_bytes, packed, token_stride, value_bytes);
                else
                    transpose_square(packed, token_stride, paged + column, dim_stride, value_bytes);
            }
        }
        for (size_t i = 0; i < side && copy->to_pages; i++)
            write_pages(paged + i * dim_stride, tile + i * row_bytes, row_bytes);
    }
}

/* How many of the blocks from `first` on can be transposed together. */
static uint32_t transposable_blocks(const plane_copy *copy, uint32_t first)
{
    const hx_plane *plane = copy->plane;
    size_t value_bytes = plane->run_bytes, row_bytes = plane->axes[0].count * value_bytes;
    if (plane->axis_count != 2 || (value_bytes != 2 && value_bytes != 4) ||
        plane->axes[0].stride_bytes != value_bytes || row_bytes % VECTOR_BYTES ||
        plane->axes[1].count * value_bytes % VECTOR_BYTES)
        return 0;
    size_t most = plane->block_stride_bytes == row_bytes ? copy->blocks - first : 1;
    uint32_t count = 0;
    while (count < most && (count + 1) * row_bytes <= MAX_TILE_ROW_BYTES && !copy->packed[first + count].later_count)
        count++;
    return count;
}

/* ---- Any other plane */

FOR_EACH_SIZE void copy_values(char *to, size_t to_stride, const char *from, size_t from_stride, size_t count,
                               size_t value_bytes)
{
#pragma GCC unroll 4
    for (size_t i = 0; i < count; i++)
        memcpy(to + i * to_stride, from + i * from_stride, value_bytes);
}

static void copy_run(const plane_copy *copy, uint32_t block, size_t offset, char *paged)
{
    hx_scatter packed = hx_scatter_part(copy->packed[block], offset, copy->plane->run_bytes);
    if (!copy->to_pages) {
        prefetch(copy->ahead[block], offset, HX_MIN(packed.size, MAX_TILE_ROW_BYTES));
        hx_scatter_write(packed, paged);
        return;
    }
    for (struct iovec range; hx_scatter_next(&packed, &range);) {
        for (size_t done = 0, size; done < range.iov_len; done += size, offset += size, paged += size) {
            size = HX_MIN(range.iov_len - done, STRETCH_BYTES);
            prefetch(copy->ahead[block], offset, size);
            write_pages(paged, (const char *)range.iov_base + done, size);
        }
    }
}

/* The runs of the last axis, which start at that offset in the packed plane. */
static void copy_axis(const plane_copy *copy, uint32_t block, size_t offset, char *paged, hx_axis axis)
{
    size_t run_bytes = copy->plane->run_bytes;
    if (copy->packed[block].later_count || (run_bytes != 2 && run_bytes != 4)) {
        for (size_t i = 0; i < axis.count; i++)
            copy_run(copy, block, offset + i * run_bytes, paged + i * axis.stride_bytes);
        return;
    }
    char *packed = copy->packed[block].bytes + offset;
    char *to = copy->to_pages ? paged : packed, *from = copy->to_pages ? packed : paged;
    size_t to_stride = copy->to_pages ? axis.stride_bytes : run_bytes;
    size_t from_stride = copy->to_pages ? run_bytes : axis.stride_bytes;
    if (run_bytes == 2)
        copy_values(to, to_stride, from, from_stride, axis.count, 2);
    else
        copy_values(to, to_stride, from, from_stride, axis.count, 4);
}

static void copy_strided(const plane_copy *copy, uint32_t block)
{
    const hx_plane *plane = copy->plane;
    uint32_t outer = plane->axis_count ? plane->axis_count - 1 : 0;
    hx_axis last = plane->axis_count ? plane->axes[outer] : (hx_axis){1, 0};
    uint64_t index[HX_MAX_ROW_AXES] = {0}, place = block * plane->block_stride_bytes;
    for (size_t offset = 0; offset < plane->packed_bytes; offset += last.count * plane->run_bytes) {
        copy_axis(copy, block, offset, copy->paged + place, last);
        for (uint32_t axis = outer; axis--;) {
            place += plane->axes[axis].stride_bytes;
            if (++index[axis] < plane->axes[axis].count)
                break;
            place -= plane->axes[axis].count * plane->axes[axis].stride_bytes;
            index[axis] = 0;
        }
    }
}

/* ---- A batch */

static void copy_plane(const plane_copy *copy)
{
    for (hx_range blocks = {0}; blocks.first < copy->blocks; blocks.first += HX_MAX(blocks.count, 1)) {
        blocks.count = transposable_blocks(copy, blocks.first);
        if (!blocks.count)
            copy_strided(copy, blocks.first);
        else if (copy->plane->run_bytes == 2)
            copy_transposed(copy, blocks, 2);
        else
            copy_transposed(copy, blocks, 4);
    }
}

static hx_scatter packed_plane(const hx_page_layout *layout, const hx_row_batch *batch, uint32_t block, uint32_t layer,
                               uint32_t head, const hx_plane *plane)
{
    size_t offset = layer * batch->layer_stride + head * layout->head_bytes + plane->packed_offset;
    return hx_scatter_part(batch->rows[block], offset, plane->packed_bytes);
}

static void copy_rows(const hx_page_layout *layout, const hx_row_batch *batch, hx_range blocks, uint32_t layer)
{
    plane_copy copy = {.to_pages = batch->to_pages, .blocks = blocks.count};
    for (uint32_t head = 0; head < layout->heads; head++) {
        uint32_t next_head = (head + 1) % layout->heads, next_first = blocks.first + (next_head ? 0 : blocks.count);
        for (copy.plane = layout->planes; copy.plane < layout->planes + layout->plane_count; copy.plane++) {
            copy.paged = copy.plane->tensors[batch->layers.first + layer] + head * copy.plane->head_stride_bytes +
                         hx_block_start(layout, copy.plane, batch->blocks[blocks.first]);
            for (uint32_t i = 0; i < blocks.count; i++) {
                copy.packed[i] = packed_plane(layout, batch, blocks.first + i, layer, head, copy.plane);
                hx_scatter next = next_first + i < batch->block_count
                                      ? packed_plane(layout, batch, next_first + i, layer, next_head, copy.plane)
                                      : (hx_scatter){0};
                copy.ahead[i] = next.later_count ? NULL : next.bytes;
            }
            copy_plane(&copy);
        }
    }
}

static uint32_t blocks_in_page(const hx_page_layout *layout, const hx_row_batch *batch, uint32_t first)
{
    const uint64_t *blocks = batch->blocks + first;
    uint32_t count = 1, most = HX_MIN(batch->block_count - first, MAX_JOINED_BLOCKS);
    while (count < most && blocks[count] == blocks[0] + count && blocks[count] % layout->page_blocks)
        count++;
    return count;
}

void hx_host_rows_copy(const hx_page_layout *layout, const hx_row_batch *batch)
{
    for (uint32_t layer = 0; layer < batch->layers.count; layer++) {
        for (hx_range blocks = {0}; blocks.first < batch->block_count; blocks.first += blocks.count) {
            blocks.count = blocks_in_page(layout, batch, blocks.first);
            copy_rows(layout, batch, blocks, layer);
        }
    }
    end_writes();
}
