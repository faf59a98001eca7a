/* Messages as the bytes of a value in etcd or a file, and what proves that a member wrote them. Any thread. */
#ifndef HX_CLUSTER_RECORDS_RECORDS_H
#define HX_CLUSTER_RECORDS_RECORDS_H

#include "cluster/state.h"

/* The caller frees the bytes, which have room for a key after them. */
hx_status hx_record_pack(const ProtobufCMessage *message, hx_span *bytes_out);
/* NULL if the bytes are no such message. Free it with hx_message_free. */
void *hx_record_unpack(const ProtobufCMessageDescriptor *type, hx_span bytes);
hx_key hx_record_digest(hx_span bytes);
/* By the pool's secret. Signatures for different labels have nothing in common. */
hx_key hx_record_sign(const hx_cluster *cluster, const char *label, hx_span bytes);
bool hx_record_is_signed(const hx_cluster *cluster, const char *label, hx_span bytes, hx_span signature);
/* Encrypts under the pool's secret, so that only members can read or forge it. The caller frees the bytes. */
hx_status hx_record_seal(const hx_cluster *cluster, const ProtobufCMessage *message, hx_span *bytes_out);
/* As hx_record_unpack. */
void *hx_record_unseal(const hx_cluster *cluster, const ProtobufCMessageDescriptor *type, hx_span bytes);
/* The number that a value holds, or 0. Both take NULL. */
uint64_t hx_record_number(const hx_etcd_entry *entry);
/* What a counting key stands for: its version, and the number that a rebuild has added. */
uint64_t hx_record_count(const hx_etcd_entry *entry);
/* Changes whenever one of the keys is written or removed. Never 0, nor is the next. */
uint64_t hx_record_list_digest(const hx_etcd_list *list);
uint64_t hx_record_draw_id(void);

/* hx_etcd_commit of a few steps, with the marks of cluster/records/epoch.h, and an error that says what `change` was
 * refused.
 */
hx_status hx_record_commit(hx_cluster *cluster, const char *change, const hx_etcd_condition *conditions,
                           size_t condition_count, hx_etcd_change *changes, size_t change_count);
/* In as many transactions as it takes. */
hx_status hx_record_remove_all(hx_cluster *cluster, const hx_etcd_list *keys);
/* A fresh read before `change`, with the same error. */
hx_status hx_record_read(hx_cluster *cluster, const char *change, const char *key, hx_etcd_list *list_out);

#endif
