/* Some layers of some blocks, on their way between the store and an engine's pages. A batch borrows all that it points
 * to. */
#ifndef HX_GPU_IPC_ROW_BATCH_H
#define HX_GPU_IPC_ROW_BATCH_H

#include "base/scatter.h"
#include "gpu/device/rows.h"

enum { HX_MAX_BATCH_BLOCKS = 1024 };

/* In host memory. Its rows make at most HX_MAX_ROW_BYTES together. */
typedef struct hx_row_batch {
    bool to_pages;
    hx_range layers;        /* among the tensors */
    const uint64_t *blocks; /* the engine's numbers, which have been checked */
    uint32_t block_count;
    const hx_scatter *rows; /* for each block, from the start of its first row to the end of its last */
    size_t layer_stride;    /* from one of those rows to the next */
} hx_row_batch;

/* Of the batch's `block`, and its `layer`, both counted from 0. */
static inline hx_scatter hx_batch_row(const hx_page_layout *layout, const hx_row_batch *batch, uint32_t block,
                                      uint32_t layer)
{
    return hx_scatter_part(batch->rows[block], layer * batch->layer_stride, layout->row_bytes);
}

/* Consecutive blocks in a file, where each layer's rows follow each other. All is in multiples of 4 KiB. */
typedef struct hx_file_run {
    const char *path;
    uint64_t offset, layer_stride; /* of the first block's first row, and from there to its next */
    uint32_t block_count;
} hx_file_run;

typedef struct hx_row_checksum {
    uint64_t seed, value; /* of a 64-bit XXH3 */
} hx_row_checksum;

/* On drives, and bound for the pages. Its rows make at most hx_imported_batch_bytes together. */
typedef struct hx_file_batch {
    hx_range layers;
    const uint64_t *blocks;
    uint32_t block_count;
    const hx_file_run *runs; /* which hold those blocks in turn */
    uint32_t run_count;
    const hx_row_checksum *checksums; /* [block][layer] */
} hx_file_batch;

#endif
