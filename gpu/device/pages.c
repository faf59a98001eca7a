#include "gpu/device/pages.h"

#include "base/error.h"
#include "base/size.h"

#include <errno.h>
#include <linux/mempolicy.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

hx_status hx_pages_map(size_t bytes, void **memory_out)
{
    void *memory = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (memory == MAP_FAILED)
        return HX_FAIL(HX_NO_MEMORY, "cannot map %s of memory: %s", hx_size_format(bytes).text, strerror(errno));
    madvise(memory, bytes, MADV_HUGEPAGE); /* only advice: small pages work too */
    *memory_out = memory;
    return HX_OK;
}

void hx_pages_unmap(void *memory, size_t bytes)
{
    munmap(memory, bytes);
}

void hx_pages_prefer_node(void *memory, size_t bytes, int numa_node)
{
    enum { WORD_BITS = 64, MAX_NODES = 1024 };
    uint64_t nodes[MAX_NODES / WORD_BITS] = {0};
    if (numa_node < 0 || numa_node >= MAX_NODES)
        return;
    nodes[numa_node / WORD_BITS] = (uint64_t)1 << numa_node % WORD_BITS;
    syscall(SYS_mbind, memory, bytes, MPOL_PREFERRED, nodes, MAX_NODES + 1, 0);
}

void hx_pages_touch(void *memory, size_t bytes)
{
    size_t page_bytes = (size_t)sysconf(_SC_PAGESIZE);
    for (size_t offset = 0; offset < bytes; offset += page_bytes)
        ((volatile char *)memory)[offset] = 0;
}
