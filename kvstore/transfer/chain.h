/* The life of a chain (kvstore/index/chain.h), and what the tiers have of it. Any thread, without the store's lock. */
#ifndef HX_KVSTORE_TRANSFER_CHAIN_H
#define HX_KVSTORE_TRANSFER_CHAIN_H

#include "base/wait_queue.h"
#include "kvstore/index/chain.h"
#include "kvstore/schema/prefix.h"
#include "kvstore/schema/selection.h"

typedef struct hx_transfers hx_transfers; /* see kvstore/transfer/transfers.h */

/* For the store's own parts. Takes over a hold on the namespace, even on failure. */
hx_status hx_chain_open(hx_transfers *transfers, hx_namespace *space, const char *namespace_name,
                        const hx_chain_source *source, hx_chain **chain_out);
/* A new chain of at most its first `steps`, with all its groups, which uses only the store's own tiers. Not of a shard.
 */
hx_status hx_chain_clone(const hx_chain *chain, size_t steps, hx_chain **clone_out);
/* With all its groups, after the puts that use it have ended. Leases may outlive it. */
void hx_chain_free(hx_chain *chain);
/* The longest cached prefix. It has no side effects, and promises nothing about a later lease. */
hx_match hx_chain_lookup(const hx_chain *chain);
/* With layer groups: the same for some of them, up to a limit. It is counted from the selection's first token. */
hx_match hx_chain_resume(const hx_chain *chain, const hx_selection *selection, size_t limit_tokens);
/* Starts bringing the blocks of that match into DRAM, as hx_chain_prefetch does. The match is whole even where room is
 * short. */
hx_status hx_chain_prefetch_groups(const hx_chain *chain, const hx_selection *selection, size_t limit_tokens,
                                   hx_match *match_out);
/* Deletes the chain's blocks from `first_block` on, which with layer groups counts steps, from every tier, durably.
 * Leases keep the bytes they hold. Refused if a named context has one of them. With `purge`, their bytes and tokens are
 * erased from the data files. */
hx_status hx_chain_delete(const hx_chain *chain, size_t first_block, bool purge, int64_t deadline_ns,
                          size_t *deleted_blocks_out);
/* Whether all would survive a power cut. Blocks that have not been read since a restart count only if `trusted`. */
bool hx_chain_is_durable(const hx_chain *chain, bool trusted);

/* Its store's, for the store's own parts. */
hx_lock *hx_chain_lock(const hx_chain *chain);

#endif
