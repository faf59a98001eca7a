/* Protocol Buffers for messages that carry block bytes. protobuf-c would copy those, so one `bytes` field, the data,
 * is written and found here, and protobuf-c sees only the rest. Pure functions; any thread. */
#ifndef HX_RPC_TRANSPORT_WIRE_H
#define HX_RPC_TRANSPORT_WIRE_H

#include "helixkv/status.h"
#include "rpc/transport/span.h"

#include <protobuf-c/protobuf-c.h>
#include <stdbool.h>

/* The data and its checksum are the fields of these numbers, in any message that declares them. */
enum { HX_DATA_FIELD = 15, HX_CHECKSUM_FIELD = 14 };
/* In place of the data, such a message may refer to it in one of these fields, which are varints. */
enum { HX_STRIPE_FIELD = 16, HX_UCX_FIELD = 17 };
/* In no schema. A message that starts with this field holds there the checksum of all its other bytes. */
enum { HX_MESSAGE_CHECKSUM_FIELD = 2047, HX_MESSAGE_CHECKSUM_BYTES = 10 };
/* With the size of a message, this bounds the memory that decoding it takes. A packed list counts as one field. */
enum { HX_MAX_WIRE_FIELDS = 1 << 20 };

/* `size` bytes that start `offset` bytes into a list of spans, which it borrows. */
typedef struct hx_cursor {
    const hx_span *span;
    size_t offset;
    size_t size;
} hx_cursor;

hx_cursor hx_cursor_over(const hx_span *spans, size_t count);
/* Takes the next adjacent bytes, at most `limit` of them. Empty only at the end. */
hx_span hx_cursor_take(hx_cursor *cursor, size_t limit);

/* What goes before `size` bytes of data to make them a message. */
typedef struct hx_data_head {
    uint8_t bytes[24];
    size_t size;
} hx_data_head;

/* A checksum of 0 is left out. */
hx_data_head hx_wire_data_head(size_t size, uint64_t checksum);

typedef struct hx_data_reference {
    uint32_t field; /* 0 is none */
    uint64_t value;
} hx_data_reference;

/* A whole message. */
hx_data_head hx_wire_reference(hx_data_reference reference, uint64_t checksum);
bool hx_wire_has_data(const ProtobufCMessageDescriptor *type);
/* In a message that has been decoded. */
hx_data_reference hx_wire_find_reference(const ProtobufCMessageDescriptor *type, hx_cursor message);

void hx_wire_write_message_checksum(uint64_t checksum, uint8_t field_out[HX_MESSAGE_CHECKSUM_BYTES]);
/* Takes that field off the front of a message, if it is there. */
bool hx_wire_take_message_checksum(hx_cursor *message, uint64_t *checksum_out);

/* Decodes all but the data, which `*data_out` then points to within `spans`. Bytes that are no such message are
 * HX_INVALID. Free the message with protobuf_c_message_free_unpacked. */
hx_status hx_wire_decode(const ProtobufCMessageDescriptor *type, const hx_span *spans, size_t span_count,
                         ProtobufCMessage **message_out, hx_cursor *data_out);

#endif
