/* gRPC reads its sockets only while some thread waits on a queue. Without one, a client between calls would miss that
 * the server has restarted, and would look frozen to a server that is still sending for a cancelled call. But a thread
 * that always waits takes the sockets over from the calls' own threads, and handing each message back costs a third of
 * a stream's speed. So the process has one thread that waits only while no call does. Any thread. */
#ifndef HX_RPC_TRANSPORT_BACKGROUND_POLLER_H
#define HX_RPC_TRANSPORT_BACKGROUND_POLLER_H

#include "helixkv/status.h"

/* The thread runs from the first hold to the last release. Both need gRPC to be initialized. */
hx_status hx_background_poller_hold(void);
void hx_background_poller_release(void);
/* A call is about to wait. */
void hx_background_poller_yield(void);

#endif
