#include "base/scatter.h"

#include <assert.h>
#include <string.h>

/* How many of the ranges start before `position`. */
static size_t count_before(const hx_scatter_range *ranges, size_t count, size_t position)
{
    size_t low = 0;
    while (low < count) {
        size_t middle = (low + count) / 2;
        if (ranges[middle].position < position)
            low = middle + 1;
        else
            count = middle;
    }
    return low;
}

hx_scatter hx_scatter_part(hx_scatter whole, size_t offset, size_t size)
{
    assert(offset <= whole.size && size <= whole.size - offset);
    if (!whole.later_count)
        return hx_scatter_of(whole.bytes + offset, size);
    size_t position = whole.position + offset;
    size_t passed = count_before(whole.later, whole.later_count, position + 1);
    const hx_scatter_range *later = whole.later + passed;
    char *bytes = passed ? later[-1].bytes + (position - later[-1].position) : whole.bytes + offset;
    return (hx_scatter){bytes, size, later, count_before(later, whole.later_count - passed, position + size), position};
}

bool hx_scatter_next(hx_scatter *rest, struct iovec *range_out)
{
    if (!rest->size)
        return false;
    const hx_scatter_range *next = rest->later;
    *range_out = (struct iovec){rest->bytes, rest->later_count ? next->position - rest->position : rest->size};
    *rest = rest->later_count ? (hx_scatter){next->bytes, rest->size - range_out->iov_len, next + 1,
                                             rest->later_count - 1, next->position}
                              : (hx_scatter){0};
    return true;
}

void *hx_scatter_read(hx_scatter from, void *to)
{
    char *next = to;
    for (struct iovec range; hx_scatter_next(&from, &range);)
        next = mempcpy(next, range.iov_base, range.iov_len);
    return to;
}

void hx_scatter_write(hx_scatter to, const void *from)
{
    const char *next = from;
    for (struct iovec range; hx_scatter_next(&to, &range); next += range.iov_len)
        memcpy(range.iov_base, next, range.iov_len);
}
