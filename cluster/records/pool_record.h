/* The pool's own record in etcd: its id, its number of replicas, and the proof of its secret. Any thread. */
#ifndef HX_CLUSTER_RECORDS_POOL_RECORD_H
#define HX_CLUSTER_RECORDS_POOL_RECORD_H

#include "cluster/state.h"

/* With this node's settings. The caller frees the bytes. */
hx_status hx_pool_record_pack(const hx_cluster *cluster, uint64_t id, hx_span *bytes_out);
/* 0 if the keys have no such record. */
uint64_t hx_pool_record_id(const hx_etcd_list *keys);
/* Fails unless they have the record of a pool that this node may be in. */
hx_status hx_pool_record_check(const hx_cluster *cluster, const hx_etcd_list *keys);
/* At the start: founds the pool if there is none, and takes over its settings. */
hx_status hx_pool_record_adopt(hx_cluster *cluster);

#endif
