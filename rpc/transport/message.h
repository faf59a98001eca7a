/* The schema's messages over a call, for the server and the client alike. The call's thread. */
#ifndef HX_RPC_TRANSPORT_MESSAGE_H
#define HX_RPC_TRANSPORT_MESSAGE_H

#include "rpc/transport/transport.h"
#include "rpc/transport/wire.h"

/* Of data in one message: large enough to hide the cost of a message, and well under the 4 MiB of stock clients. */
enum { HX_CHUNK_BYTES = 1 << 20 };
/* Where the bytes go through shared memory, a message reports each such share of a ring, or else this much time. */
enum { HX_RING_PIECES = 4, HX_PROGRESS_MS = 20 };

#define HX_STORE_METHOD(name) "/helixkv.v1.Store/" name
#define HX_POOL_METHOD(name) "/helixkv.v1.Pool/" name
#define HX_PEER_METHOD(name) "/helixkv.internal.Peer/" name
#define HX_ENGINE_SERVICE "helixkv.v1.Engine"
#define HX_ENGINE_METHOD(name) "/" HX_ENGINE_SERVICE "/" name

/* On a checked call it starts with its own checksum, since a flipped token id or count means wrong bytes too. */
hx_status hx_message_send(hx_call *call, const ProtobufCMessage *message);
/* The same for this end's last message; see hx_call_end_with_next_send. */
hx_status hx_message_send_last(hx_call *call, const ProtobufCMessage *message);
/* Sends a message that holds only data, and its checksum unless that is 0, without copying it; see hx_call_send. */
hx_status hx_message_send_data(hx_call *call, const hx_span *data, size_t span_count, uint64_t checksum,
                               hx_refcount *refs);

/* The 64-bit XXH3 of the spans' bytes, for a message's `checksum`. 0, which is none, if memory has run out. */
uint64_t hx_spans_checksum(const hx_span *spans, size_t count);
/* HX_CORRUPT unless `checksum` is 0 or that of the data. */
hx_status hx_cursor_verify(hx_cursor data, uint64_t checksum);

/* A message whose data may not have been read yet. */
typedef struct hx_incoming {
    ProtobufCMessage *message; /* NULL once the peer has sent its last */
    hx_cursor data;
    size_t unread_bytes;         /* if its data is still at the sender */
    hx_data_reference reference; /* the transport's own */
} hx_incoming;

/* For a receiver that has a place for the data, which can save a copy. Read any `unread_bytes` before the next receive.
 */
hx_status hx_message_receive_incoming(hx_call *call, const ProtobufCMessageDescriptor *type, hx_incoming *incoming_out);
/* Reads them into `place`, or with NULL into memory that lasts until the next receive, and sets `data`. They have not
 * been verified. Once it has returned, with any result, nothing more is written there. Without any it does nothing. */
hx_status hx_message_read_data(hx_call *call, hx_incoming *incoming, void *place);

/* `*message_out` is NULL once the peer has sent its last. `*data_out` is valid until the next receive. */
hx_status hx_message_receive(hx_call *call, const ProtobufCMessageDescriptor *type, ProtobufCMessage **message_out,
                             hx_cursor *data_out);
/* The same for a call's first request, without which it is HX_INVALID. */
hx_status hx_message_receive_request(hx_call *call, const ProtobufCMessageDescriptor *type,
                                     ProtobufCMessage **request_out, hx_cursor *data_out);
/* Takes NULL. */
void hx_message_free(ProtobufCMessage *message);

#endif
