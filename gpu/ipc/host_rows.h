/* Copies rows between the store and an engine's pages in host memory. Any thread. */
#ifndef HX_GPU_IPC_HOST_ROWS_H
#define HX_GPU_IPC_HOST_ROWS_H

#include "gpu/ipc/row_batch.h"

/* Done on return. */
void hx_host_rows_copy(const hx_page_layout *layout, const hx_row_batch *batch);

#endif
