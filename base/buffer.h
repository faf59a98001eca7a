/* Bytes that grow at the end. Zeroed is empty; the owner frees `bytes`, which move when they grow. */
#ifndef HX_BASE_BUFFER_H
#define HX_BASE_BUFFER_H

#include "helixkv/status.h"

#include <stddef.h>

typedef struct hx_buffer {
    void *bytes;
    size_t size, capacity;
} hx_buffer;

/* Adds `size` bytes, or zeros if `bytes` is NULL. After success the buffer's `bytes` is never NULL. */
hx_status hx_buffer_append(hx_buffer *buffer, const void *bytes, size_t size);
void hx_buffer_drop_front(hx_buffer *buffer, size_t size);

#endif
