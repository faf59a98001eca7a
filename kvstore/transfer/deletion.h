/* Deletes blocks for good, and on request erases every copy of them from the data files. With the store's lock, but for
 * the first. */
#ifndef HX_KVSTORE_TRANSFER_DELETION_H
#define HX_KVSTORE_TRANSFER_DELETION_H

#include "kvstore/index/chain.h"
#include "kvstore/transfer/transfers.h"

/* Deletes the chain's blocks from `first_block` on, from every tier, durably. Leases keep the bytes they hold.
 * Refused if a named context has one of them. With `purge`, their bytes and tokens are erased from the data files. */
hx_status hx_chain_delete(const hx_chain *chain, size_t first_block, bool purge, int64_t deadline_ns,
                          size_t *deleted_blocks_out);

/* As hx_chain_delete, whatever pins they have. Lets go of the lock meanwhile. */
hx_status hx_delete_blocks(hx_transfers *transfers, const hx_delete_set *targets, bool purge, int64_t deadline_ns,
                           size_t *deleted_out);

/* The same for all of a namespace that has no pin. */
hx_status hx_delete_unpinned(hx_transfers *transfers, const hx_namespace *space, bool purge, bool silent,
                             int64_t deadline_ns);
/* Tells the store's delete listener, if it has one. Lets go of the lock meanwhile. */
hx_status hx_deletion_tell(hx_transfers *transfers, const hx_deletion *deletion, int64_t deadline_ns);

#endif
