/* Messages as the bytes of a value in etcd or a file. Any thread. */
#ifndef HX_CLUSTER_RECORDS_RECORDS_H
#define HX_CLUSTER_RECORDS_RECORDS_H

#include "cluster/etcd/etcd.h"
#include "helixkv/internal/peer.pb-c.h"
#include "kvstore/schema/spec.h"
#include "rpc/transport/message.h"

/* The caller frees the bytes, which have room for a key after them. */
hx_status hx_record_pack(const ProtobufCMessage *message, hx_span *bytes_out);
/* NULL if the bytes are no such message. Free it with hx_message_free. */
void *hx_record_unpack(const ProtobufCMessageDescriptor *type, hx_span bytes);
hx_key hx_record_digest(hx_span bytes);
/* The number that a value holds, or 0. Both take NULL. */
uint64_t hx_record_number(const hx_etcd_entry *entry);
/* What a counting key stands for: its version, and the number that a rebuild has added. */
uint64_t hx_record_count(const hx_etcd_entry *entry);
/* Changes whenever one of the keys is written or removed. Never 0, nor is the next. */
uint64_t hx_record_list_digest(const hx_etcd_list *list);
uint64_t hx_record_draw_id(void);

#endif
