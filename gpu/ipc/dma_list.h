/* Turns a batch into as few copies as its places in host memory allow. Blocks that were stored together mostly lie at
 * even steps, and one strided copy then moves them all. Any thread. */
#ifndef HX_GPU_IPC_DMA_LIST_H
#define HX_GPU_IPC_DMA_LIST_H

#include "gpu/ipc/pinner.h"
#include "gpu/ipc/row_batch.h"

/* Starts zeroed. Free `copies` at the end. */
typedef struct hx_dma_list {
    hx_dma *copies;
    size_t count, capacity;
} hx_dma_list;

/* Pairs the batch's rows with `packed` on the device, which runs [block][layer][row]. False if some are not in pinned
 * memory, or if the list cannot grow. */
bool hx_dma_list_make(hx_dma_list *list, const hx_pinner *pinner, const hx_page_layout *layout,
                      const hx_row_batch *batch, char *packed);

#endif
