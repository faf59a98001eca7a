/* Deletes blocks for good, and on request erases every copy of them from the data files. With the store's lock. */
#ifndef HX_KVSTORE_TRANSFER_DELETION_H
#define HX_KVSTORE_TRANSFER_DELETION_H

#include "kvstore/schema/deletion.h"
#include "kvstore/transfer/chain.h"

/* As hx_chain_delete, but it leaves those that others pin, rather than refuse. Lets go of the lock meanwhile. */
hx_status hx_delete_blocks(hx_transfers *transfers, const hx_delete_set *set, bool purge, int64_t deadline_ns,
                           size_t *deleted_out);

/* The same for all of a namespace that has no pin. */
hx_status hx_delete_unpinned(hx_transfers *transfers, const hx_namespace *space, bool purge, bool silent,
                             int64_t deadline_ns);
/* Tells the store's delete listener, if it has one. Lets go of the lock meanwhile. */
hx_status hx_deletion_tell(hx_transfers *transfers, const hx_deletion *deletion, int64_t deadline_ns);

#endif
