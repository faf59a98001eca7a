/* Copies of block bytes. Any thread. */
#ifndef HX_BASE_COPY_H
#define HX_BASE_COPY_H

#include <stddef.h>

/* memcpy for a destination that this core will not read soon. It writes past the cache, which spares reading the old
 * bytes first; libc does that only for single copies far larger than a block. */
void hx_copy_streaming(void *to, const void *from, size_t size);

#endif
