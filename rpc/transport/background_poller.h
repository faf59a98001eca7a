/* gRPC reads its sockets only while some thread waits on a queue. Without one, a client between calls would miss that
 * the server has restarted, and would look frozen to a server that is still sending for a cancelled call. But a thread
 * that always waits takes the sockets over from the calls' own threads, and handing each message back costs a third of
 * a stream's speed. So the process has one thread that waits only while no call does. Any thread. */
#ifndef HX_RPC_TRANSPORT_BACKGROUND_POLLER_H
#define HX_RPC_TRANSPORT_BACKGROUND_POLLER_H

#include "helixkv/status.h"

#include <stddef.h>
#include <stdint.h>

/* The thread runs from the first hold to the last release. Both need gRPC to be initialized. */
hx_status hx_background_poller_hold(void);
void hx_background_poller_release(void);
/* It rests while a listener's thread does its job. The change is 1 or -1. */
void hx_background_poller_count_listener(int change);
/* A call is about to wait on its queue. Returns until when it may, before it asks again. `started_ns` is 0, unless the
 * call mostly waits, as a watch of etcd does. In a server that is streaming, such a call that has waited for long
 * sleeps here instead, and only looks in now and then. */
int64_t hx_background_poller_yield(int64_t started_ns, int64_t deadline_ns);
/* A server's call has sent a message of this size, or any call has received one. */
void hx_background_poller_note_message(size_t size);
/* When that was last a large one. */
int64_t hx_background_poller_last_bulk_ns(void);

#endif
