/* Deleting from the whole pool. Each delete is logged in etcd, and then sent to every member with its number. Those
 * that do not get it read it from the log. Any thread. */
#ifndef HX_CLUSTER_DELETES_DELETE_BROADCAST_H
#define HX_CLUSTER_DELETES_DELETE_BROADCAST_H

#include "cluster/deletes/deletes.h"

typedef struct hx_delete {
    const char *change; /* for an error */
    const char *tenant;
    const char *context;            /* or NULL */
    const hx_chain *chain;          /* NULL for a namespace, or a context whose tokens are lost */
    const hx_key *namespace_digest; /* of one that loses its last name, or NULL */
    size_t first_block;             /* counts steps */
    bool purge;
    const hx_etcd_condition *conditions; /* the first one's key is removed */
    size_t condition_count;
    int64_t deadline_ns;
} hx_delete;

/* HX_EXISTS if a condition does not hold. */
hx_status hx_delete_broadcast(hx_pool_deletes *deletes, const hx_delete *what, size_t *deleted_out);
/* As `remove` of hx_remote_blocks. */
hx_status hx_pool_blocks_delete(hx_pool_deletes *deletes, const hx_chain *chain, size_t first_block, bool purge,
                                int64_t deadline_ns, size_t *deleted_out);

#endif
