#include "rpc/message.h"

#include "base/error.h"
#include "base/size.h"

#include <stdlib.h>

hx_status hx_message_send(hx_call *call, const ProtobufCMessage *message)
{
    size_t size = protobuf_c_message_get_packed_size(message);
    if (size > HX_MAX_MESSAGE_BYTES)
        return HX_FAIL(HX_INVALID, "this %s is larger than a message's limit of %s, or about 4 million tokens",
                       message->descriptor->short_name, hx_size_format(HX_MAX_MESSAGE_BYTES).text);
    uint8_t *bytes = malloc(size + 1);
    if (!bytes)
        return HX_OUT_OF_MEMORY();
    hx_status status = hx_call_send(call, (hx_span){bytes, protobuf_c_message_pack(message, bytes)}, NULL, 0, NULL);
    free(bytes);
    return status;
}

hx_status hx_message_send_last(hx_call *call, const ProtobufCMessage *message)
{
    hx_call_end_with_next_send(call);
    return hx_message_send(call, message);
}

hx_status hx_message_send_data(hx_call *call, const hx_span *data, size_t span_count, hx_loan *loan)
{
    size_t size = 0;
    for (size_t i = 0; i < span_count; i++)
        size += data[i].size;
    hx_data_head head = hx_wire_data_head(size);
    return hx_call_send(call, (hx_span){head.bytes, head.size}, data, span_count, loan);
}

hx_status hx_message_receive(hx_call *call, const ProtobufCMessageDescriptor *type, ProtobufCMessage **message_out,
                             hx_cursor *data_out)
{
    const hx_span *spans;
    size_t span_count;
    HX_TRY(hx_call_receive(call, &spans, &span_count));
    if (spans)
        return hx_wire_decode(type, spans, span_count, message_out, data_out);
    *message_out = NULL;
    *data_out = (hx_cursor){0};
    return HX_OK;
}

void hx_message_free(ProtobufCMessage *message)
{
    protobuf_c_message_free_unpacked(message, NULL);
}
