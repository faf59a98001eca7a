/* Large zeroed host allocations, on huge pages where the kernel allows. Pages are backed when first touched. The caller
 * unmaps them. Any thread. */
#ifndef HX_GPU_DEVICE_PAGES_H
#define HX_GPU_DEVICE_PAGES_H

#include "helixkv/status.h"

#include <stddef.h>

hx_status hx_pages_map(size_t bytes, void **memory_out);
void hx_pages_unmap(void *memory, size_t bytes);
/* Before the pages are touched. Only advice: a kernel that refuses it costs speed. */
void hx_pages_prefer_node(void *memory, size_t bytes, int numa_node);
/* Backs the pages now, so that no request pays for their faults. It zeroes some bytes. */
void hx_pages_touch(void *memory, size_t bytes);

#endif
