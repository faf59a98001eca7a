#include "rpc/transport/message.h"

#include "base/error.h"
#include "base/size.h"
#include "rpc/transport/faults.h"

#include <stdlib.h>
#include <string.h>
#include <xxhash.h>
#ifdef HX_XXHASH_DISPATCH
#include <xxh_x86dispatch.h> /* the same function, in the widest vectors that the CPU has */
#endif

static const hx_transport *outermost(const hx_call *call)
{
    return call->faults ? &hx_faulty_transport : hx_transport_of(call);
}

hx_status hx_message_send(hx_call *call, const ProtobufCMessage *message)
{
    size_t lead = hx_call_is_checked(call) ? HX_MESSAGE_CHECKSUM_BYTES : 0;
    size_t size = lead + protobuf_c_message_get_packed_size(message);
    if (size > HX_MAX_MESSAGE_BYTES)
        return HX_FAIL(HX_INVALID, "this %s is larger than a message's limit of %s, or about 4 million tokens",
                       message->descriptor->short_name, hx_size_format(HX_MAX_MESSAGE_BYTES).text);
    uint8_t *bytes = malloc(size + 1);
    if (!bytes)
        return HX_OUT_OF_MEMORY();
    protobuf_c_message_pack(message, bytes + lead);
    if (lead)
        hx_wire_write_message_checksum(XXH3_64bits(bytes + lead, size - lead), bytes);
    hx_status status = hx_call_send(call, (hx_span){bytes, size}, NULL, 0, NULL);
    free(bytes);
    return status;
}

hx_status hx_message_send_last(hx_call *call, const ProtobufCMessage *message)
{
    hx_call_end_with_next_send(call);
    return hx_message_send(call, message);
}

hx_status hx_message_send_data(hx_call *call, const hx_span *data, size_t span_count, uint64_t checksum,
                               hx_refcount *refs)
{
    hx_outgoing outgoing = {data, span_count, hx_cursor_over(data, span_count).size, checksum, refs};
    return outermost(call)->send(call, &outgoing);
}

hx_status hx_send_inline(hx_call *call, const hx_outgoing *data)
{
    hx_data_head head = hx_wire_data_head(data->size, data->checksum);
    return hx_call_send(call, (hx_span){head.bytes, head.size}, data->spans, data->span_count, data->refs);
}

hx_status hx_send_reference(hx_call *call, hx_data_reference reference, uint64_t checksum)
{
    hx_data_head fields = hx_wire_reference(reference, checksum);
    uint8_t bytes[HX_MESSAGE_CHECKSUM_BYTES + sizeof fields.bytes];
    size_t lead = hx_call_is_checked(call) ? HX_MESSAGE_CHECKSUM_BYTES : 0;
    if (lead)
        hx_wire_write_message_checksum(XXH3_64bits(fields.bytes, fields.size), bytes);
    memcpy(bytes + lead, fields.bytes, fields.size);
    return hx_call_send(call, (hx_span){bytes, lead + fields.size}, NULL, 0, NULL);
}

static hx_status hash(hx_cursor data, uint64_t *hash_out)
{
    hx_span piece = hx_cursor_take(&data, SIZE_MAX);
    if (!data.size) {
        *hash_out = XXH3_64bits(piece.bytes, piece.size);
        return HX_OK;
    }
    XXH3_state_t *state = XXH3_createState();
    if (!state)
        return HX_OUT_OF_MEMORY();
    for (XXH3_64bits_reset(state); piece.size; piece = hx_cursor_take(&data, SIZE_MAX))
        XXH3_64bits_update(state, piece.bytes, piece.size);
    *hash_out = XXH3_64bits_digest(state);
    XXH3_freeState(state);
    return HX_OK;
}

uint64_t hx_spans_checksum(const hx_span *spans, size_t count)
{
    uint64_t checksum = 0;
    hash(hx_cursor_over(spans, count), &checksum);
    return checksum;
}

hx_status hx_cursor_verify(hx_cursor data, uint64_t checksum)
{
    uint64_t found = 0;
    if (checksum)
        HX_TRY(hash(data, &found));
    return found == checksum
               ? HX_OK
               : HX_FAIL(HX_CORRUPT, "the network damaged a message: its %zu bytes do not match its checksum",
                         data.size);
}

hx_status hx_receive_inline(hx_call *call, const ProtobufCMessageDescriptor *type, hx_incoming *incoming_out)
{
    const hx_span *spans;
    size_t span_count;
    *incoming_out = (hx_incoming){0};
    HX_TRY(hx_call_receive(call, &spans, &span_count));
    if (!spans)
        return HX_OK;
    hx_cursor rest = hx_cursor_over(spans, span_count);
    uint64_t checksum;
    if (hx_wire_take_message_checksum(&rest, &checksum)) {
        hx_call_set_checked(call);
        if (hx_cursor_verify(rest, checksum) != HX_OK)
            return HX_FAIL(HX_CORRUPT, "the network damaged a %s: it does not match its checksum", type->short_name);
    }
    HX_TRY(hx_wire_decode(type, spans, span_count, &incoming_out->message, &incoming_out->data));
    if (!call->memory.decoded_bytes)
        call->memory.decoded_bytes = hx_cursor_over(spans, span_count).size - incoming_out->data.size;
    incoming_out->reference = hx_wire_find_reference(type, rest);
    if (incoming_out->reference.field && incoming_out->data.size)
        return HX_FAIL(HX_INVALID, "a %s both carries data and refers to some; send one or the other",
                       type->short_name);
    return HX_OK;
}

hx_status hx_message_receive_incoming(hx_call *call, const ProtobufCMessageDescriptor *type, hx_incoming *incoming_out)
{
    hx_incoming incoming = {0};
    hx_status status = outermost(call)->receive(call, type, &incoming);
    if (status == HX_OK && incoming.reference.field)
        status = HX_FAIL(HX_INVALID, "a %s refers to data on a transport that its call does not have; send the data",
                         type->short_name);
    if (status == HX_OK)
        *incoming_out = incoming;
    else
        hx_message_free(incoming.message);
    return status;
}

hx_status hx_message_read_data(hx_call *call, hx_incoming *incoming, void *place)
{
    if (incoming->unread_bytes)
        HX_TRY(outermost(call)->read(call, incoming->unread_bytes, place, &incoming->data));
    incoming->unread_bytes = 0;
    return HX_OK;
}

hx_status hx_message_receive(hx_call *call, const ProtobufCMessageDescriptor *type, ProtobufCMessage **message_out,
                             hx_cursor *data_out)
{
    hx_incoming incoming;
    HX_TRY(hx_message_receive_incoming(call, type, &incoming));
    hx_status status = hx_message_read_data(call, &incoming, NULL);
    if (status != HX_OK) {
        hx_message_free(incoming.message);
        return status;
    }
    *message_out = incoming.message;
    *data_out = incoming.data;
    return HX_OK;
}

hx_status hx_message_receive_request(hx_call *call, const ProtobufCMessageDescriptor *type,
                                     ProtobufCMessage **request_out, hx_cursor *data_out)
{
    HX_TRY(hx_message_receive(call, type, request_out, data_out));
    return *request_out ? HX_OK : HX_FAIL(HX_INVALID, "the call ended without a %s", type->short_name);
}

void hx_message_free(ProtobufCMessage *message)
{
    protobuf_c_message_free_unpacked(message, NULL);
}
