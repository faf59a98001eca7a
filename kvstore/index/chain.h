/* A chain is the keys of a token list's whole blocks. Leftover tokens are ignored. It is for one request: to eviction,
 * all that is done with it is one use, which lasts until it is freed. kvstore/store.h makes one. These need no lock.
 *
 * In a namespace with layer groups, each group has a chain of its own, over the same whole steps of the tokens. The
 * first group's stands for them all, and frees them. */
#ifndef HX_KVSTORE_INDEX_CHAIN_H
#define HX_KVSTORE_INDEX_CHAIN_H

#include "kvstore/schema/spec.h"
#include "tiers/common/tier.h"

typedef struct hx_chain hx_chain;

/* A cached prefix, and the fastest tier that holds each of its blocks. With layer groups it ends at a resume point, and
 * is counted in the first group's blocks. */
typedef struct hx_match {
    size_t blocks;
    size_t blocks_at[HX_TIERS];
    size_t remote_blocks;              /* the rest; see kvstore/remote_source.h */
    size_t full_blocks;                /* with layer groups: how far the full ones reach, */
    size_t remote_blocks_at[HX_TIERS]; /* and the remote blocks by their owners' tiers */
    size_t object_blocks;              /* of `blocks`, those that only the bucket has */
} hx_match;

const hx_chain *hx_chain_group(const hx_chain *chain, uint32_t number);
/* The first block that it takes to resume at the chain's end, or for a pool's shard at its context's: 0, except in a
 * window or state group. */
size_t hx_chain_first_needed(const hx_chain *chain);
/* Whether a call on it is about resume points. If not it is about the chain's own blocks, as it is without layer groups
 * and in one group of a pool's shard. */
bool hx_chain_spans_groups(const hx_chain *chain);
size_t hx_chain_blocks(const hx_chain *chain);
/* Its tokens, less the leftover ones. */
size_t hx_chain_whole_tokens(const hx_chain *chain);
const hx_namespace_spec *hx_chain_spec(const hx_chain *chain);
/* Whether its tenant has device memory to itself, so that it takes none from others nor they from it. */
bool hx_chain_has_own_devices(const hx_chain *chain);
/* How many leading blocks two chains have in common. */
size_t hx_chain_common_blocks(const hx_chain *chain, const hx_chain *other);
/* Leftover ones too. These two live as long as the chain. */
const uint32_t *hx_chain_tokens(const hx_chain *chain, size_t *count_out);
const void *hx_chain_salt(const hx_chain *chain, size_t *size_out);
/* The root, then each block's. */
const hx_key *hx_chain_keys(const hx_chain *chain);
/* Keys from this block on take more than tokens. */
size_t hx_chain_plain_blocks(const hx_chain *chain);
const char *hx_chain_namespace(const hx_chain *chain);

#endif
