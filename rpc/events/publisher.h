/* Publishes an event log as KV events over ZeroMQ, with replay, on a thread of its own. docs/reference/protocols.md has
 * the protocol. */
#ifndef HX_RPC_EVENTS_PUBLISHER_H
#define HX_RPC_EVENTS_PUBLISHER_H

#include "kvstore/events/event_log.h"
#include "rpc/transport/address.h"

typedef struct hx_publisher hx_publisher;

enum { HX_MAX_TOPIC_BYTES = 511 };

typedef struct hx_publisher_options {
    hx_address listen, replay; /* numeric; port 0 picks a free one */
    hx_address connect;        /* a subscriber that listens itself; none if the port is 0 */
    char topic[HX_MAX_TOPIC_BYTES + 1];
    int64_t stall_ms; /* how long a subscriber may hold the others up */
} hx_publisher_options;

/* It becomes the log's one reader. Fills in the ports that were 0. */
hx_status hx_publisher_start(hx_event_log *event_log, hx_publisher_options *options, hx_publisher **publisher_out);
/* Tells the subscribers that all blocks are gone. Call it before the store closes. Takes NULL. */
void hx_publisher_stop(hx_publisher *publisher);

#endif
