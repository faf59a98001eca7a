/* What the rest of the folder needs of leases. */
#ifndef HX_KVSTORE_TRANSFER_LEASE_H
#define HX_KVSTORE_TRANSFER_LEASE_H

#include "kvstore/state.h"

/* For a put that is about to skip a block because the disk has it. If that is unverified, it is read with those that
 * follow, letting go of the lock meanwhile, and is then either known to be good or gone. */
hx_status hx_verify_block(const hx_chain *chain, size_t depth, int64_t deadline_ns);

#endif
