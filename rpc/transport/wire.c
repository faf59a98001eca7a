#include "rpc/transport/wire.h"

#include "base/arith.h"
#include "base/error.h"

#include <stdlib.h>
#include <string.h>

/* protobuf-c copies all that it has each time it merges another part of a submessage. */
enum { MAX_SUBMESSAGE_PARTS = 16 };
enum { MAX_FIELD_NUMBER = (1 << 29) - 1 };

typedef struct wire_field {
    uint32_t number;
    bool delimited;
    hx_cursor whole; /* from the tag on */
    hx_cursor value;
} wire_field;

hx_cursor hx_cursor_over(const hx_span *spans, size_t count)
{
    hx_cursor all = {.span = spans};
    for (size_t i = 0; i < count; i++)
        all.size += spans[i].size;
    return all;
}

hx_span hx_cursor_take(hx_cursor *cursor, size_t limit)
{
    if (!cursor->size)
        return (hx_span){NULL, 0};
    for (; cursor->offset == cursor->span->size; cursor->span++)
        cursor->offset = 0;
    size_t adjacent = HX_MIN(cursor->span->size - cursor->offset, cursor->size);
    hx_span piece = {cursor->span->bytes + cursor->offset, HX_MIN(adjacent, limit)};
    cursor->offset += piece.size;
    cursor->size -= piece.size;
    return piece;
}

/* Both return how many bytes they wrote. */
static size_t write_varint(uint64_t value, uint8_t *out)
{
    size_t size = 0;
    for (; value >= 0x80; value >>= 7)
        out[size++] = (uint8_t)(value | 0x80);
    out[size++] = (uint8_t)value;
    return size;
}

static size_t write_fixed64(uint32_t number, uint64_t value, uint8_t *out)
{
    size_t size = write_varint(number << 3 | PROTOBUF_C_WIRE_TYPE_64BIT, out);
    for (unsigned shift = 0; shift < 64; shift += 8)
        out[size++] = (uint8_t)(value >> shift);
    return size;
}

hx_data_head hx_wire_data_head(size_t size, uint64_t checksum)
{
    hx_data_head head = {0};
    if (checksum)
        head.size = write_fixed64(HX_CHECKSUM_FIELD, checksum, head.bytes);
    head.bytes[head.size++] = HX_DATA_FIELD << 3 | PROTOBUF_C_WIRE_TYPE_LENGTH_PREFIXED;
    head.size += write_varint(size, head.bytes + head.size);
    return head;
}

hx_data_head hx_wire_reference(hx_data_reference reference, uint64_t checksum)
{
    hx_data_head head = {0};
    head.size = write_varint(reference.field << 3 | PROTOBUF_C_WIRE_TYPE_VARINT, head.bytes);
    head.size += write_varint(reference.value, head.bytes + head.size);
    if (checksum)
        head.size += write_fixed64(HX_CHECKSUM_FIELD, checksum, head.bytes + head.size);
    return head;
}

void hx_wire_write_message_checksum(uint64_t checksum, uint8_t field_out[HX_MESSAGE_CHECKSUM_BYTES])
{
    write_fixed64(HX_MESSAGE_CHECKSUM_FIELD, checksum, field_out);
}

static bool read_varint(hx_cursor *in, uint64_t *value_out)
{
    uint64_t value = 0;
    for (unsigned shift = 0; shift < 64 && in->size; shift += 7) {
        uint8_t byte = *hx_cursor_take(in, 1).bytes;
        value |= (uint64_t)(byte & 0x7f) << shift;
        if (byte < 0x80) {
            *value_out = value;
            return true;
        }
    }
    return false;
}

bool hx_wire_take_message_checksum(hx_cursor *message, uint64_t *checksum_out)
{
    hx_cursor rest = *message;
    uint64_t tag, checksum = 0;
    if (!read_varint(&rest, &tag) || tag != (HX_MESSAGE_CHECKSUM_FIELD << 3 | PROTOBUF_C_WIRE_TYPE_64BIT) ||
        rest.size < sizeof checksum)
        return false;
    for (unsigned shift = 0; shift < 64; shift += 8)
        checksum |= (uint64_t)*hx_cursor_take(&rest, 1).bytes << shift;
    *message = rest;
    *checksum_out = checksum;
    return true;
}

static hx_status read_field(hx_cursor *in, wire_field *field_out)
{
    hx_cursor start = *in;
    uint64_t tag, size = 0, ignored;
    if (!read_varint(in, &tag) || tag >> 3 == 0 || tag >> 3 > MAX_FIELD_NUMBER)
        return HX_FAIL(HX_INVALID, "a field has no valid tag");
    uint32_t number = (uint32_t)(tag >> 3), kind = tag & 7;
    bool whole = true;
    if (kind == PROTOBUF_C_WIRE_TYPE_VARINT)
        whole = read_varint(in, &ignored);
    else if (kind == PROTOBUF_C_WIRE_TYPE_LENGTH_PREFIXED)
        whole = read_varint(in, &size);
    else if (kind == PROTOBUF_C_WIRE_TYPE_32BIT || kind == PROTOBUF_C_WIRE_TYPE_64BIT)
        size = kind == PROTOBUF_C_WIRE_TYPE_32BIT ? 4 : 8;
    else
        return HX_FAIL(HX_INVALID, "field %u has wire type %u, which proto3 does not have", number, kind);
    if (!whole || size > in->size)
        return HX_FAIL(HX_INVALID, "field %u is cut short", number);
    *field_out = (wire_field){number, kind == PROTOBUF_C_WIRE_TYPE_LENGTH_PREFIXED, start, *in};
    field_out->value.size = size;
    while (size)
        size -= hx_cursor_take(in, size).size;
    field_out->whole.size -= in->size;
    return HX_OK;
}

bool hx_wire_has_data(const ProtobufCMessageDescriptor *type)
{
    return protobuf_c_message_descriptor_get_field(type, HX_DATA_FIELD) != NULL;
}

hx_data_reference hx_wire_find_reference(const ProtobufCMessageDescriptor *type, hx_cursor message)
{
    hx_data_reference found = {0};
    for (wire_field next; hx_wire_has_data(type) && message.size && read_field(&message, &next) == HX_OK;) {
        uint64_t tag = 0, value = 0;
        if ((next.number == HX_STRIPE_FIELD || next.number == HX_UCX_FIELD) && read_varint(&next.whole, &tag) &&
            (tag & 7) == PROTOBUF_C_WIRE_TYPE_VARINT && read_varint(&next.whole, &value) && value)
            found = (hx_data_reference){next.number, value};
    }
    return found;
}

static bool holds_nul(hx_cursor text)
{
    while (text.size) {
        hx_span piece = hx_cursor_take(&text, SIZE_MAX);
        if (memchr(piece.bytes, 0, piece.size))
            return true;
    }
    return false;
}

/* Refuses what protobuf-c would take badly. The schema has no cycles, so it bounds the recursion. */
static hx_status check_message(const ProtobufCMessageDescriptor *type, hx_cursor in, size_t *fields_seen)
{
    for (size_t parts = 0; in.size;) {
        wire_field next;
        HX_TRY(read_field(&in, &next));
        if (++*fields_seen > HX_MAX_WIRE_FIELDS)
            return HX_FAIL(HX_INVALID, "it has more than %d fields; pack its lists", HX_MAX_WIRE_FIELDS);
        const ProtobufCFieldDescriptor *known = protobuf_c_message_descriptor_get_field(type, next.number);
        if (!known || !next.delimited)
            continue;
        /* As a C string, "a\0b" would name the namespace "a". */
        if (known->type == PROTOBUF_C_TYPE_STRING && holds_nul(next.value))
            return HX_FAIL(HX_INVALID, "its %s holds a NUL", known->name);
        if (known->type != PROTOBUF_C_TYPE_MESSAGE)
            continue;
        if (known->label != PROTOBUF_C_LABEL_REPEATED && ++parts > MAX_SUBMESSAGE_PARTS)
            return HX_FAIL(HX_INVALID, "its %s comes in more than %d parts", known->name, MAX_SUBMESSAGE_PARTS);
        HX_TRY(check_message(known->descriptor, next.value, fields_seen));
    }
    return HX_OK;
}

/* Copies every field but the data to `rest`. Where the data comes twice the last counts, as for any field. */
static hx_status split(bool has_data, hx_cursor in, uint8_t *rest, size_t *rest_size, hx_cursor *data)
{
    while (in.size) {
        wire_field next;
        HX_TRY(read_field(&in, &next));
        if (has_data && next.number == HX_DATA_FIELD && next.delimited) {
            *data = next.value;
            continue;
        }
        while (next.whole.size) {
            hx_span piece = hx_cursor_take(&next.whole, SIZE_MAX);
            memcpy(rest + *rest_size, piece.bytes, piece.size);
            *rest_size += piece.size;
        }
    }
    return HX_OK;
}

static hx_status decode(const ProtobufCMessageDescriptor *type, hx_cursor in, ProtobufCMessage **message_out,
                        hx_cursor *data_out)
{
    size_t fields_seen = 0, rest_size = 0;
    hx_wire_take_message_checksum(&in, &(uint64_t){0}); /* or protobuf-c would keep it, and send it on */
    HX_TRY(check_message(type, in, &fields_seen));
    uint8_t *rest = malloc(in.size + 1);
    if (!rest)
        return HX_OUT_OF_MEMORY();
    hx_cursor data = {0};
    hx_status status = split(hx_wire_has_data(type), in, rest, &rest_size, &data);
    ProtobufCMessage *message = status == HX_OK ? protobuf_c_message_unpack(type, NULL, rest_size, rest) : NULL;
    free(rest);
    if (!message)
        return HX_FAIL(HX_INVALID, "a field does not have the type that the schema gives it");
    *message_out = message;
    *data_out = data;
    return HX_OK;
}

hx_status hx_wire_decode(const ProtobufCMessageDescriptor *type, const hx_span *spans, size_t span_count,
                         ProtobufCMessage **message_out, hx_cursor *data_out)
{
    hx_status status = decode(type, hx_cursor_over(spans, span_count), message_out, data_out);
    return status == HX_INVALID ? HX_FAIL(status, "malformed %s: %s", type->short_name, hx_last_error()) : status;
}
