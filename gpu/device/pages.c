#include "gpu/device/pages.h"

#include "base/arith.h"
#include "base/error.h"
#include "base/size.h"

#include <errno.h>
#include <linux/mempolicy.h>
#include <linux/mman.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

/* Older kernels put a mapping anywhere, which leaves small pages at both of its ends. */
hx_status hx_pages_map(size_t bytes, void **memory_out)
{
    size_t length = hx_round_up(bytes, (size_t)sysconf(_SC_PAGESIZE));
    size_t spare = length >= HX_HUGE_PAGE_BYTES ? HX_HUGE_PAGE_BYTES : 0;
    char *start =
        mmap(NULL, length + spare, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (start == MAP_FAILED)
        return HX_FAIL(HX_NO_MEMORY, "cannot map %s of memory: %s", hx_size_format(bytes).text, strerror(errno));
    size_t before = spare ? -(uintptr_t)start % HX_HUGE_PAGE_BYTES : 0;
    if (before)
        munmap(start, before);
    if (spare)
        munmap(start + before + length, spare - before);
    madvise(start + before, length, MADV_HUGEPAGE); /* only advice: small pages work too */
    *memory_out = start + before;
    return HX_OK;
}

bool hx_pages_map_reserved(size_t bytes, int numa_node, void **memory_out)
{
    size_t length = hx_round_up(bytes, HX_HUGE_PAGE_BYTES);
    void *memory = bytes < HX_HUGE_PAGE_BYTES ? MAP_FAILED
                                              : mmap(NULL, length, PROT_READ | PROT_WRITE,
                                                     MAP_PRIVATE | MAP_ANONYMOUS | MAP_HUGETLB | MAP_HUGE_2MB, -1, 0);
    if (memory == MAP_FAILED)
        return false;
    hx_pages_prefer_node(memory, length, numa_node);
    /* The mapping ignores a container's limit and its cpuset, which a later touch would meet as SIGBUS. After a fork,
     * a write would need a spare page too. */
    if (madvise(memory, length, MADV_POPULATE_WRITE) != 0 || madvise(memory, length, MADV_DONTFORK) != 0) {
        munmap(memory, length);
        return false;
    }
    *memory_out = memory;
    return true;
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

bool hx_pages_are_huge(void *memory, size_t bytes)
{
    static const char field[] = "AnonHugePages:";
    if (bytes < HX_HUGE_PAGE_BYTES)
        return false;
    hx_pages_touch(memory, 1);
    FILE *maps = fopen("/proc/self/smaps", "re");
    if (!maps)
        return false;
    char *line = NULL;
    size_t capacity = 0;
    bool inside = false, huge = false;
    while (getline(&line, &capacity, maps) > 0) {
        char *after;
        uintptr_t start = strtoull(line, &after, 16);
        if (*after == '-') {
            inside = start <= (uintptr_t)memory && (uintptr_t)memory < strtoull(after + 1, NULL, 16);
        } else if (inside && !strncmp(line, field, sizeof field - 1)) {
            huge = strtoull(line + sizeof field - 1, NULL, 10) > 0;
            break;
        }
    }
    free(line);
    fclose(maps);
    return huge;
}
