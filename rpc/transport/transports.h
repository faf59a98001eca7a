/* The table of transports. A call's messages always travel in the call, and its transport decides how the blocks do:
 *
 *   in process, shared memory   in a region of the caller's memory, which the request names (rpc/dataplane/region.h)
 *   UCX, stripes                beside the call, in which a short message refers to each piece
 *   gRPC                        in the messages
 *
 * The client takes the first row that suits its transfer, and the server the row that the client offered. Any message
 * may still carry its own data, so an offer that the server declines costs nothing. Only this folder includes it. The
 * call's thread. */
#ifndef HX_RPC_TRANSPORT_TRANSPORTS_H
#define HX_RPC_TRANSPORT_TRANSPORTS_H

#include "rpc/transport/call.h"
#include "rpc/transport/message.h"

/* One message's data. See hx_call_send for `refs`. */
typedef struct hx_outgoing {
    const hx_span *spans;
    size_t span_count, size;
    uint64_t checksum;
    hx_refcount *refs;
} hx_outgoing;

/* Those that are NULL have nothing to do. A row keeps its state in the call's `transport_state`. */
typedef struct hx_transport {
    hx_transport_kind kind;
    /* Whether it takes the call: a client's before its first send, or a server's before its first receive. */
    bool (*offer)(hx_call *call, const hx_data_plan *plan);
    bool (*accept)(hx_call *call, const void *owner);
    hx_status (*send)(hx_call *call, const hx_outgoing *data);
    /* It clears a reference that it has followed. The caller frees the message, even after a failure. */
    hx_status (*receive)(hx_call *call, const ProtobufCMessageDescriptor *type, hx_incoming *incoming_out);
    /* As hx_message_read_data, for a row whose receive leaves `unread_bytes`. */
    hx_status (*read)(hx_call *call, size_t size, void *place, hx_cursor *data_out);
    /* Waits until it needs none of the bytes that it was given. */
    hx_status (*flush)(hx_call *call);
    /* A server's, after the flush and before its status. */
    void (*finish)(hx_call *call);
    /* Just before the call is freed. */
    void (*close)(hx_call *call);
} hx_transport;

extern const hx_transport hx_ucx_transport, hx_stripes_transport;

const hx_transport *hx_transport_of(const hx_call *call);
/* Closes it. The call's blocks are in its messages from here on. */
void hx_call_drop_transport(hx_call *call);

/* The gRPC row, on which the others build. */
hx_status hx_send_inline(hx_call *call, const hx_outgoing *data);
hx_status hx_receive_inline(hx_call *call, const ProtobufCMessageDescriptor *type, hx_incoming *incoming_out);
/* Sends the message that stands for data with this checksum. */
hx_status hx_send_reference(hx_call *call, hx_data_reference reference, uint64_t checksum);

#endif
