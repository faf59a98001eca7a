/* One message's data, for a sender whose own bytes do not last until the transport has sent them. Any thread. */
#ifndef HX_RPC_DATAPLANE_CLIENT_SEND_BUFFER_H
#define HX_RPC_DATAPLANE_CLIENT_SEND_BUFFER_H

#include "rpc/transport/span.h"

typedef struct hx_send_buffer {
    hx_refcount refs; /* the last drop frees the buffer */
    size_t size, capacity;
    uint8_t bytes[];
} hx_send_buffer;

/* Empty, with one reference, which is the caller's. NULL when out of memory. */
hx_send_buffer *hx_send_buffer_create(size_t capacity);

#endif
