#include "cluster/records/records.h"

#include "base/clock.h"
#include "base/error.h"

#include <openssl/sha.h>
#include <stdlib.h>
#include <sys/random.h>

hx_status hx_record_pack(const ProtobufCMessage *message, hx_span *bytes_out)
{
    uint8_t *bytes = malloc(protobuf_c_message_get_packed_size(message) + HX_KEY_BYTES);
    if (!bytes)
        return HX_OUT_OF_MEMORY();
    *bytes_out = (hx_span){bytes, protobuf_c_message_pack(message, bytes)};
    return HX_OK;
}

void *hx_record_unpack(const ProtobufCMessageDescriptor *type, hx_span bytes)
{
    ProtobufCMessage *message;
    return hx_wire_decode(type, &bytes, 1, &message, &(hx_cursor){0}) == HX_OK ? message : NULL;
}

hx_key hx_record_digest(hx_span bytes)
{
    hx_key digest;
    SHA256(bytes.bytes, bytes.size, digest.bytes);
    return digest;
}

uint64_t hx_record_number(const hx_etcd_entry *entry)
{
    uint64_t number = 0;
    if (entry && entry->value.size == sizeof number)
        memcpy(&number, entry->value.bytes, sizeof number);
    return number;
}

uint64_t hx_record_count(const hx_etcd_entry *entry)
{
    return entry ? (uint64_t)entry->version + hx_record_number(entry) : 0;
}

uint64_t hx_record_list_digest(const hx_etcd_list *list)
{
    uint64_t digest = 1;
    for (size_t i = 0; i < list->count; i++)
        digest = hx_mix(digest + (uint64_t)list->entries[i].revision);
    return digest | 1;
}

uint64_t hx_record_draw_id(void)
{
    uint64_t id;
    if (getrandom(&id, sizeof id, 0) != sizeof id)
        id = hx_mix((uint64_t)hx_now_ns());
    return id ? id : 1;
}
