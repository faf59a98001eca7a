/* A ring of shared memory whose two ends tell each other their positions over the socket that registered it. A packet
 * there costs microseconds, where a gRPC message may cost a client more than copying a megabyte does. The thread of the
 * one call that has the ring. */
#ifndef HX_RPC_DATAPLANE_SOCKET_RING_H
#define HX_RPC_DATAPLANE_SOCKET_RING_H

#include "kvstore/group_put.h"
#include "rpc/transport/transport.h"

/* One transfer. It borrows the bytes and the socket. */
typedef struct hx_socket_ring {
    uint8_t *bytes;
    uint64_t size;
    int socket;
    uint64_t transfer;
    uint64_t moved_bytes, told_bytes; /* by the server; and as the client was last told */
    uint64_t client_bytes;
    bool is_broken; /* the client has gone, or sent something else */
} hx_socket_ring;

/* Both wait for the client as the call's own sends and receives do. */
hx_status hx_socket_ring_write(hx_socket_ring *ring, hx_call *call, hx_span bytes);
hx_status hx_socket_ring_read(hx_socket_ring *ring, hx_call *call, uint64_t total_bytes, hx_group_put *put);
/* Tells the client the final position, however the call went. If that fails, it ends the registration. */
void hx_socket_ring_end(hx_socket_ring *ring);

#endif
