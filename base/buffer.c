#include "base/buffer.h"

#include "base/arith.h"
#include "base/error.h"

#include <stdlib.h>
#include <string.h>

hx_status hx_buffer_append(hx_buffer *buffer, const void *bytes, size_t size)
{
    if (!buffer->bytes || size > buffer->capacity - buffer->size) {
        size_t capacity = HX_MAX(buffer->size + size, 2 * buffer->capacity + 64);
        void *grown = realloc(buffer->bytes, capacity);
        if (!grown)
            return HX_OUT_OF_MEMORY();
        buffer->bytes = grown;
        buffer->capacity = capacity;
    }
    char *end = (char *)buffer->bytes + buffer->size;
    if (bytes)
        memcpy(end, bytes, size);
    else
        memset(end, 0, size);
    buffer->size += size;
    return HX_OK;
}

void hx_buffer_drop_front(hx_buffer *buffer, size_t size)
{
    buffer->size -= size;
    if (size && buffer->size)
        memmove(buffer->bytes, (char *)buffer->bytes + size, buffer->size);
}
