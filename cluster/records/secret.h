/* Signatures and encryption under the pool's secret. Any thread. */
#ifndef HX_CLUSTER_RECORDS_SECRET_H
#define HX_CLUSTER_RECORDS_SECRET_H

#include "cluster/records/node.h"
#include "cluster/records/records.h"

/* Signatures for different labels have nothing in common. */
hx_key hx_secret_sign(const hx_node *node, const char *label, hx_span bytes);
bool hx_secret_verify(const hx_node *node, const char *label, hx_span bytes, hx_span signature);
/* Only members can read or forge the result. The caller frees the bytes. */
hx_status hx_secret_encrypt(const hx_node *node, const ProtobufCMessage *message, hx_span *bytes_out);
/* As hx_record_unpack. */
void *hx_secret_decrypt(const hx_node *node, const ProtobufCMessageDescriptor *type, hx_span bytes);

#endif
