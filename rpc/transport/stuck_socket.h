/* gRPC finishes a write that it has begun before it lets a cancelled call end. If the peer is frozen, the call, its
 * thread and the bytes that it sends would be held for ever, and gRPC has no way to drop one connection. So this finds
 * the socket among the process's descriptors and shuts it down, which gRPC sees as a lost peer. Any thread. */
#ifndef HX_RPC_TRANSPORT_STUCK_SOCKET_H
#define HX_RPC_TRANSPORT_STUCK_SOCKET_H

#include "rpc/transport/address.h"

/* Watches the connections to `peer` for up to `watch_ms`, and shuts down those that could take no byte in all that
 * time. Clients of a Unix socket have no address, so there `peer` is the server's path, for both ends. */
void hx_stuck_sockets_shut_down(const hx_address *peer, int watch_ms);

#endif
