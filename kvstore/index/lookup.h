/* A chain as the store's own parts see it, and the blocks that the index has of it. With the store's lock, unless a
 * function says otherwise. */
#ifndef HX_KVSTORE_INDEX_LOOKUP_H
#define HX_KVSTORE_INDEX_LOOKUP_H

#include "kvstore/index/block.h"
#include "kvstore/index/chain.h"
#include "kvstore/schema/prefix.h"

struct hx_chain {
    hx_index *index;
    hx_namespace *space; /* held */
    hx_prefix prefix;
    const hx_prefix *steps;             /* what its groups' keys derive from; without groups, `prefix` */
    hx_chain *first_group, *next_group; /* itself and NULL without groups */
    struct hx_tracked_request *request; /* from its first read or write on */
    size_t expected_end;                /* of the blocks that were last brought into the CPU's cache */
    size_t remote_blocks;               /* the prefix that a sequence loads from the pool, whose owners count it */
    bool uses_remote;                   /* see hx_chain_use_remote */
    bool remote_only;                   /* it passes over the store's own copies */
    bool uses_bucket;                   /* see hx_chain_use_remote */
    bool is_shard;       /* of a pool, so not a request: the member that the client asked counts its misses */
    bool counts;         /* its leases are hits */
    bool follows_lookup; /* as a get */
    bool was_counted;    /* as a sequence */
    char namespace_name[HX_MAX_NAME_BYTES + 1];
};

/* How many of its blocks make one step. Needs no lock. */
static inline size_t hx_chain_step_blocks(const hx_chain *chain)
{
    return chain->steps->block_tokens / chain->prefix.block_tokens;
}

/* Brings the index's entries around this depth into the CPU's cache, unless it has just done so. */
void hx_chain_expect(const hx_chain *chain, size_t depth);
/* NULL on a miss. */
hx_block *hx_chain_block(const hx_chain *chain, size_t depth);
/* The fastest tier that could serve the block now, or HX_TIERS. */
hx_tier hx_chain_block_tier(const hx_chain *chain, size_t depth);
/* The longest prefix that the store itself has; blocks before the first that is needed count as there. Lets go of the
 * lock now and then. */
hx_match hx_chain_match(const hx_chain *chain);

#endif
