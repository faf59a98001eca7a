/* Checks a client's description of its paged tensors (gpu/device/rows.h), and of the blocks in them. Any thread. */
#ifndef HX_GPU_IPC_PAGE_LAYOUT_H
#define HX_GPU_IPC_PAGE_LAYOUT_H

#include "gpu/device/rows.h"

/* Fills in what follows from the rest, and joins the runs that adjoin. It does not read `tensors`. */
hx_status hx_page_layout_complete(hx_page_layout *layout);
/* Refuses a block that would leave a tensor. */
hx_status hx_page_layout_check_blocks(const hx_page_layout *layout, const uint64_t *blocks, size_t count);

#endif
