/* The pool's own record in etcd: its id, its number of replicas, and the proof of its secret. Any thread. */
#ifndef HX_CLUSTER_RECORDS_POOL_RECORD_H
#define HX_CLUSTER_RECORDS_POOL_RECORD_H

#include "cluster/records/node.h"

#define HX_POOL_LOST "etcd has lost the pool's keys; try again when the members have rebuilt them"

enum { HX_MAX_REPLICAS = 8 };

/* With this node's settings. The caller frees the bytes. */
hx_status hx_pool_record_pack(const hx_node *node, uint64_t id, hx_span *bytes_out);
/* 0 if the keys have no such record. */
uint64_t hx_pool_record_id(const hx_etcd_list *keys);
/* Fails unless they have the record of a pool that this node may be in. */
hx_status hx_pool_record_check(const hx_node *node, const hx_etcd_list *keys);
/* At the start: founds the pool if there is none, and takes over its settings. */
hx_status hx_pool_record_adopt(hx_node *node);

/* Fails unless etcd still holds this node's pool. One that was emptied would make all data look deleted. */
hx_status hx_pool_record_check_present(const hx_node *node);

#endif
