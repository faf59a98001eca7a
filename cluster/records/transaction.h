/* Reading and changing the pool's keys on behalf of a user. `change` is what the user asked for, such as "create a
 * namespace", and goes into the error when etcd is out of reach. Any thread. */
#ifndef HX_CLUSTER_RECORDS_TRANSACTION_H
#define HX_CLUSTER_RECORDS_TRANSACTION_H

#include "cluster/records/keys.h"
#include "cluster/records/node.h"

/* A fresh read of one key. */
hx_status hx_keys_read(const hx_node *node, const char *change, const char *key, hx_etcd_list *list_out);
/* hx_etcd_commit of a few steps, with the marks that an open epoch needs; see cluster/records/epoch.h. It waits
 * up to a lease for a rebuild to end. A change of a count of deletes needs a condition on that count. */
hx_status hx_keys_commit(const hx_node *node, const char *change, const hx_etcd_condition *conditions,
                         size_t condition_count, const hx_etcd_change *changes, size_t change_count);
/* Leaves no marks, and takes as many transactions as it needs. */
hx_status hx_keys_remove_all(const hx_node *node, const hx_etcd_list *keys);

#endif
