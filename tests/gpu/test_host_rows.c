#include "gpu/ipc/host_rows.h"
#include "gpu/ipc/page_layout.h"
#include "tests/support/check.h"

#include <stdlib.h>
#include <string.h>

enum { LAYERS = 3, HEADS = 2, PAGES = 4, MAX_BLOCKS = 80, GAP_BYTES = 64 };

/* A head's keys and then its values, each in half of the head's part of a page. */
typedef struct packing {
    uint32_t page_blocks;
    hx_plane planes[2];
} packing;

#define PLANE(block_stride, run, count, ...)                                                                           \
    {                                                                                                                  \
        .block_stride_bytes = block_stride, .run_bytes = run, .axis_count = count, .axes = { __VA_ARGS__ }             \
    }

static const packing packings[] = {
    /* vLLM's for AVX, in bf16 and in fp32 */
    {8, {PLANE(32, 2, 2, {16, 2}, {64, 256}), PLANE(2048, 2048, 0, {0, 0})}},
    {2, {PLANE(64, 4, 2, {16, 4}, {12, 128}), PLANE(768, 768, 0, {0, 0})}},
    /* for AMX */
    {2, {PLANE(1024, 4, 2, {16, 4}, {16, 64}), PLANE(512, 2, 4, {8, 64}, {2, 2}, {2, 1024}, {16, 4})}},
    /* more blocks in a page than are joined, more tokens in a block than a tile has, and sizes that fit no vector */
    {20, {PLANE(16, 2, 2, {8, 2}, {8, 320}), PLANE(128, 16, 1, {8, 16})}},
    {1, {PLANE(0, 2, 2, {2056, 2}, {8, 4112}), PLANE(0, 8, 2, {2056, 8}, {2, 16448})}},
    {3, {PLANE(10, 2, 2, {5, 2}, {7, 30}), PLANE(70, 1, 2, {10, 1}, {7, 10})}},
};

/* Of one byte of a row, straight from the definition. */
static char *paged_byte(const hx_page_layout *layout, uint32_t layer, uint64_t block, size_t offset)
{
    size_t head = offset / layout->head_bytes, in_head = offset % layout->head_bytes;
    const hx_plane *plane = &layout->planes[in_head >= layout->planes[1].packed_offset];
    size_t in_plane = in_head - plane->packed_offset, run = in_plane / plane->run_bytes;
    char *byte = plane->tensors[layer] + block / layout->page_blocks * plane->page_stride_bytes +
                 block % layout->page_blocks * plane->block_stride_bytes + head * plane->head_stride_bytes;
    for (uint32_t axis = plane->axis_count; axis--; run /= plane->axes[axis].count)
        byte += run % plane->axes[axis].count * plane->axes[axis].stride_bytes;
    return byte + in_plane % plane->run_bytes;
}

static char *random_bytes(size_t size, uint32_t state)
{
    char *bytes = aligned_alloc(64, hx_round_up(size, 64));
    assert_non_null(bytes);
    for (size_t i = 0; i < size; i++)
        bytes[i] = (char)((state = state * 1664525 + 1013904223) >> 24);
    return bytes;
}

/* It moves the last two layers. Every third block has a gap in the store, as where one of the store's pages ends. */
static void check(const packing *given, bool to_pages, size_t misalignment)
{
    size_t plane_bytes = given->page_blocks * given->planes[0].run_bytes;
    plane_bytes *= given->planes[0].axes[0].count * given->planes[0].axes[1].count;
    size_t page_bytes = plane_bytes * 2 * HEADS, tensor_bytes = PAGES * page_bytes;
    size_t paged_bytes = LAYERS * tensor_bytes + misalignment;
    char *paged = random_bytes(paged_bytes, 1), *true_paged = random_bytes(paged_bytes, 1), *tensors[2][LAYERS];
    hx_page_layout layout = {.layers = LAYERS, .heads = HEADS, .page_blocks = given->page_blocks, .plane_count = 2};
    for (size_t i = 0; i < 2; i++) {
        for (size_t layer = 0; layer < LAYERS; layer++)
            tensors[i][layer] = paged + misalignment + layer * tensor_bytes + i * plane_bytes;
        layout.planes[i] = given->planes[i];
        layout.planes[i].tensors = tensors[i];
        layout.planes[i].tensor_bytes = tensor_bytes - i * plane_bytes;
        layout.planes[i].page_stride_bytes = page_bytes;
        layout.planes[i].head_stride_bytes = 2 * plane_bytes;
    }
    assert_ok(hx_page_layout_complete(&layout));

    uint32_t count = 3 * given->page_blocks - 1;
    size_t block_bytes = 2 * layout.row_bytes, packed_bytes = count * (block_bytes + GAP_BYTES);
    char *packed = random_bytes(packed_bytes, 2), *true_packed = random_bytes(packed_bytes, 2);
    uint64_t blocks[MAX_BLOCKS];
    hx_scatter rows[MAX_BLOCKS];
    hx_scatter_range later[MAX_BLOCKS];
    for (size_t i = 0; i < count; i++) {
        blocks[i] = (i + 2 * (size_t)given->page_blocks + 1) % (PAGES * (size_t)given->page_blocks);
        size_t start = i * (block_bytes + GAP_BYTES),
               gap = i % 3 == 1 ? (i * 977 + 1) % (block_bytes - 1) + 1 : block_bytes;
        later[i] = (hx_scatter_range){packed + start + gap + GAP_BYTES, gap};
        rows[i] = (hx_scatter){packed + start, block_bytes, &later[i], gap < block_bytes, 0};
        for (size_t at = 0; at < block_bytes; at++) {
            char *in_pages =
                paged_byte(&layout, 1 + (uint32_t)(at / layout.row_bytes), blocks[i], at % layout.row_bytes);
            char *in_store = true_packed + start + at + (at < gap ? 0 : GAP_BYTES);
            if (to_pages)
                true_paged[in_pages - paged] = *in_store;
            else
                *in_store = *in_pages;
        }
    }
    assert_ok(hx_page_layout_check_blocks(&layout, blocks, count));
    hx_host_rows_copy(&layout, &(hx_row_batch){.to_pages = to_pages,
                                               .layers = {1, 2},
                                               .blocks = blocks,
                                               .block_count = count,
                                               .rows = rows,
                                               .layer_stride = layout.row_bytes});
    assert_true(!memcmp(paged, true_paged, paged_bytes) && !memcmp(packed, true_packed, packed_bytes));
    free(paged);
    free(true_paged);
    free(packed);
    free(true_packed);
}

TEST(every_byte_goes_to_its_place_and_no_other_changes)
{
    for (size_t i = 0; i < HX_COUNT(packings); i++) {
        for (size_t misalignment = 0; misalignment < 4; misalignment += 3) {
            check(&packings[i], true, misalignment);
            check(&packings[i], false, misalignment);
        }
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {cmocka_unit_test(every_byte_goes_to_its_place_and_no_other_changes)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
