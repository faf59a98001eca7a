/* Deletes blocks for good, and on request erases every copy of them from the data files. */
#ifndef HX_KVSTORE_TRANSFER_DELETION_H
#define HX_KVSTORE_TRANSFER_DELETION_H

#include "kvstore/delete_listener.h"
#include "kvstore/state.h"

/* Consecutive blocks of one context, unless they are scattered. */
typedef struct hx_delete_set {
    const hx_namespace *space;
    const hx_key *keys;
    hx_range depths;
    bool scattered;   /* as in any opaque namespace: only the count of `depths` means anything */
    bool and_evicted; /* a purge also erases all that the namespace has lost before */
    bool silent;      /* to the delete listener */
} hx_delete_set;

/* As hx_chain_delete, whatever pins they have. Lets go of the lock meanwhile. */
hx_status hx_delete_blocks(hx_store *store, const hx_delete_set *targets, bool purge, int64_t deadline_ns,
                           size_t *deleted_out);

/* The same for all of a namespace that has no pin. */
hx_status hx_delete_unpinned(hx_store *store, const hx_namespace *space, bool purge, bool silent, int64_t deadline_ns);
/* Tells the store's delete listener, if it has one. Lets go of the lock meanwhile. */
hx_status hx_deletion_tell(hx_store *store, const hx_deletion *deletion, int64_t deadline_ns);

#endif
