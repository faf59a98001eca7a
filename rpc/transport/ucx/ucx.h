/* Moves bytes between two processes with UCX. It knows no calls.
 *
 * A link joins one process to one peer, and shares no UCX worker with another link. The sender registers exactly the
 * bytes of each piece, and the receiver reads them into a place of its own choice. Nobody is ever given a key to write
 * with, UCX caches no registration, and its remote memory operations are off. So a peer can reach a piece only from its
 * send to its completion, or until the link is broken.
 *
 * Any thread or fiber may call, but on a link one at a time. */
#ifndef HX_RPC_TRANSPORT_UCX_UCX_H
#define HX_RPC_TRANSPORT_UCX_UCX_H

#include "rpc/transport/span.h"
#include "rpc/transport/ucx/devices.h"

#include <stdbool.h>

typedef struct hx_ucx hx_ucx;
typedef struct hx_ucx_link hx_ucx_link;

/* Loads the library, and starts the thread that keeps sends going. No UCX_* variable can add a device or a transport.
 */
hx_status hx_ucx_open(const hx_ucx_devices *devices, hx_ucx **ucx_out);
/* After its links. Takes NULL. */
void hx_ucx_close(hx_ucx *ucx);

hx_status hx_ucx_link_open(hx_ucx *ucx, hx_ucx_link **link_out);
/* One for each group of NICs. They last until the link is broken. Returns how many. */
size_t hx_ucx_link_addresses(const hx_ucx_link *link, hx_span addresses_out[HX_MAX_NIC_GROUPS]);
/* Both ends call this with the other's. Groups are paired in order, as far as both have them. */
hx_status hx_ucx_link_connect(hx_ucx_link *link, const hx_span *addresses, size_t count);
/* On return neither the peer nor a NIC can reach any memory, and the link fails all else. It may be repeated. */
void hx_ucx_link_break(hx_ucx_link *link);
/* Breaks it first. Takes NULL. */
void hx_ucx_link_close(hx_ucx_link *link);

typedef enum hx_ucx_goal { HX_UCX_ROOM_TO_SEND, HX_UCX_ALL_SENT, HX_UCX_RECEIVED } hx_ucx_goal;

/* Once there is room. It holds a reference in `refs` until the peer has the bytes. */
void hx_ucx_link_send(hx_ucx_link *link, const hx_span *spans, size_t count, hx_refcount *refs);
/* Of the peer's next send, which must have this size. `place` is the link's until that has been received or the link
 * is broken. */
void hx_ucx_link_receive(hx_ucx_link *link, void *place, size_t size);
/* Works until the goal is reached, or for as long as something happens every `quiet_ms`, and then is HX_TIMEOUT. It
 * blocks the thread. After any other failure, break the link. */
hx_status hx_ucx_link_advance(hx_ucx_link *link, hx_ucx_goal goal, int quiet_ms);

/* In pieces. The two ends are in step if each has received what the other has sent. */
typedef struct hx_ucx_position {
    uint64_t sent, received;
} hx_ucx_position;

hx_ucx_position hx_ucx_link_position(const hx_ucx_link *link);

#endif
