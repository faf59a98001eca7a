#include "kvstore/index/lazy_array.h"

#include "base/error.h"
#include "gpu/device/pages.h"

#include <sys/mman.h>

hx_status hx_lazy_array_map(size_t bytes, void **array_out)
{
    char *mapped;
    bytes = hx_round_up(bytes, HX_LAZY_STEP_BYTES);
    HX_TRY(hx_pages_map(bytes + HX_LAZY_STEP_BYTES, (void **)&mapped));
    size_t skipped = -(uintptr_t)mapped % HX_LAZY_STEP_BYTES;
    if (skipped)
        hx_pages_unmap(mapped, skipped);
    hx_pages_unmap(mapped + skipped + bytes, HX_LAZY_STEP_BYTES - skipped);
    madvise(mapped + skipped, bytes, MADV_NOHUGEPAGE);
    *array_out = mapped + skipped;
    return HX_OK;
}

void hx_lazy_array_unmap(void *array, size_t bytes)
{
    if (array)
        hx_pages_unmap(array, hx_round_up(bytes, HX_LAZY_STEP_BYTES));
}

void hx_lazy_array_back(void *step)
{
    madvise(step, HX_LAZY_STEP_BYTES, MADV_HUGEPAGE);
    /* Before Linux 5.14 it stays on small pages. */
    if (madvise(step, HX_LAZY_STEP_BYTES, MADV_POPULATE_WRITE) != 0)
        madvise(step, HX_LAZY_STEP_BYTES, MADV_NOHUGEPAGE);
}
