/* Memory that the client shares with a server on its host: the caller's buffers, and rings of its own for callbacks.
 * Any thread. */
#ifndef HX_CLIENT_BUFFER_H
#define HX_CLIENT_BUFFER_H

#include "client/connection.h"
#include "rpc/transport/in_process.h"
#include "rpc/transport/local/socket.h"

/* Refuses a range outside the buffer, and another client's buffer. */
hx_status hx_client_buffer_check(const hx_client_buffer *buffer, const hx_client *client, uint64_t offset,
                                 uint64_t size);
/* Keeps the bytes mapped while the transport sends them. */
hx_refcount *hx_client_buffer_refs(hx_client_buffer *buffer);

/* A region that is the server's for one call. It points into itself, so it must not move. */
typedef struct hx_shared_region {
    bool is_shared;           /* or else the bytes must go in messages */
    hx_client_buffer *buffer; /* NULL then, and for a source */
    hx_caller_memory lent;    /* to an embedded store */
    Helixkv__V1__Region region;
    uint8_t handle[HX_SECRET_BYTES];
} hx_shared_region;

/* Shares the transfer's part of its buffer, or else a ring, and registers that if need be. It fails only where gRPC
 * would too, or while the buffer is still the server's. */
hx_status hx_shared_region_begin(const hx_client_task *task, const hx_client_transfer *transfer,
                                 hx_shared_region *shared_out);
/* The same for an embedded store, which reads a source itself. */
void hx_shared_region_lend(hx_caller_memory memory, uint64_t size, hx_shared_region *shared_out);
/* `status` is the call's. After a failure it cancels, and waits a moment for the server to confirm. Returns whether the
 * transfer's bytes are the caller's again. It keeps the thread's error text. */
bool hx_shared_region_end(hx_shared_region *shared, hx_status status);

void hx_rings_free(hx_client *client);

#endif
