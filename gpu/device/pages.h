/* Large zeroed host allocations, on huge pages where the kernel allows. Pages are backed when first touched. The caller
 * unmaps them. Any thread. */
#ifndef HX_GPU_DEVICE_PAGES_H
#define HX_GPU_DEVICE_PAGES_H

#include "helixkv/status.h"

#include <stdbool.h>
#include <stddef.h>

enum { HX_HUGE_PAGE_BYTES = 2 << 20 };

hx_status hx_pages_map(size_t bytes, void **memory_out);
/* From the pages that the host has reserved in vm.nr_hugepages, backed at once. False if it has too few. The size to
 * unmap is rounded up to whole pages. */
bool hx_pages_map_reserved(size_t bytes, int numa_node, void **memory_out);
void hx_pages_unmap(void *memory, size_t bytes);
/* Before the pages are touched. Only advice: a kernel that refuses it costs speed. */
void hx_pages_prefer_node(void *memory, size_t bytes, int numa_node);
/* Backs the pages now, so that no request pays for their faults. It zeroes some bytes. */
void hx_pages_touch(void *memory, size_t bytes);
/* For memory that is not in use yet: zeroes its first byte, and asks the kernel whether that made a transparent huge
 * page. */
bool hx_pages_are_huge(void *memory, size_t bytes);

#endif
