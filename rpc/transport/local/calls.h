/* The server's end of calls that come over the local socket, which cost a client much less than gRPC's. A connection
 * carries one call at a time: a packet with its only request, and then a packet for each response. Blocks never travel
 * there. docs/reference/protocols.md has the protocol. Any thread. */
#ifndef HX_RPC_TRANSPORT_LOCAL_CALLS_H
#define HX_RPC_TRANSPORT_LOCAL_CALLS_H

#include "base/wait_queue.h"
#include "rpc/transport/transport.h"

/* It must outlive its connections and their calls. */
typedef struct hx_local_calls {
    int64_t stall_ms;
    hx_counter arrivals;
    hx_lock lock; /* guards all below, and the connections */
    hx_call_handler *handler;
    void *context;
    size_t running_handlers;
    hx_wait_queue last_handler;
    hx_link connections;
} hx_local_calls;

void hx_local_calls_init(hx_local_calls *calls, int64_t stall_ms);
/* As for a listener, but the handler may run on several threads at once. */
void hx_local_calls_start(hx_local_calls *calls, hx_call_handler *handler, void *context);
void hx_local_calls_stop(hx_local_calls *calls);
void hx_local_calls_cancel(hx_local_calls *calls);

/* Takes this thread until the connection has ended and its last call has been freed. It borrows the socket, whose
 * client must have shown a ticket: that stands for whatever else it takes to reach the server, such as a certificate.
 */
void hx_local_calls_serve(hx_local_calls *calls, int socket);

#endif
