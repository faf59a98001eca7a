#include "rpc/dataplane/client/send_buffer.h"

#include "base/list.h"

#include <stdlib.h>

static void destroy(hx_refcount *refs)
{
    free(HX_CONTAINER(refs, hx_send_buffer, refs));
}

hx_send_buffer *hx_send_buffer_create(size_t capacity)
{
    hx_send_buffer *buffer = malloc(sizeof *buffer + capacity);
    if (buffer)
        *buffer = (hx_send_buffer){.refs = {1, destroy}, .capacity = capacity};
    return buffer;
}
