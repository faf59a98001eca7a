/* Bytes in host memory that follow each other but may lie in several ranges. A scatter is a small value that borrows
 * the bytes and the list of ranges. Any thread. */
#ifndef HX_BASE_SCATTER_H
#define HX_BASE_SCATTER_H

#include <stdbool.h>
#include <stddef.h>
#include <sys/uio.h>

typedef struct hx_scatter_range {
    char *bytes;
    size_t position; /* of its first byte, among those of the whole list; it ends where the next one starts */
} hx_scatter_range;

typedef struct hx_scatter {
    char *bytes; /* the first; all of them if `later_count` is 0 */
    size_t size;
    const hx_scatter_range *later; /* the ranges after the one that `bytes` is in */
    size_t later_count;
    size_t position; /* of `bytes` */
} hx_scatter;

static inline hx_scatter hx_scatter_of(const void *bytes, size_t size)
{
    return (hx_scatter){.bytes = (char *)bytes, .size = size};
}

/* How many times hx_scatter_next will succeed. */
static inline size_t hx_scatter_count(hx_scatter scatter)
{
    return scatter.size ? scatter.later_count + 1 : 0;
}

/* Some of its bytes. */
hx_scatter hx_scatter_part(hx_scatter whole, size_t offset, size_t size);
/* Takes the first range off. False if it is empty. */
bool hx_scatter_next(hx_scatter *rest, struct iovec *range_out);

/* These copy all of its bytes. The first returns `to`. */
void *hx_scatter_read(hx_scatter from, void *to);
void hx_scatter_write(hx_scatter to, const void *from);

#endif
