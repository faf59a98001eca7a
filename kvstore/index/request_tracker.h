/* Tells the eviction policy and the request listener of requests. One request may reach the store as many calls, each
 * with a chain of its own: a prefetch, gets of ranges, layers or heads, and a put of the grown context. Those are
 * joined here into one request. With the store's lock, unless a function says otherwise. */
#ifndef HX_KVSTORE_INDEX_REQUEST_TRACKER_H
#define HX_KVSTORE_INDEX_REQUEST_TRACKER_H

#include "kvstore/index/block.h"
#include "kvstore/index/chain.h"
#include "kvstore/policy/policy.h"

typedef enum hx_access {
    HX_ACCESS_READ,      /* from the first block and the first layer */
    HX_ACCESS_READ_PART, /* any other read, or a prefetch */
    HX_ACCESS_WRITE,
    HX_ACCESS_WRITE_PART /* a slice, or from a later block */
} hx_access;

/* Call it before using a chain's blocks. The first call puts the chain in a request and marks its whole cached prefix
 * as used. Later reads cost nothing; a later write makes the context young again, with what it has grown by. */
void hx_tracker_join(const hx_chain *chain, hx_access access);
/* When the chain is freed. */
void hx_tracker_leave(hx_chain *chain);
/* How the chain's request uses one of its blocks. */
hx_use hx_tracker_use(const hx_chain *chain, size_t depth);
/* Marks a block of the chain as used, if it is cached: for one that is new since the chain joined. */
void hx_tracker_touch(const hx_chain *chain, size_t depth);
void hx_tracker_destroy(hx_index *index);

/* Whether the blocks that were last used at `tick` belong to a call in progress, and should go last. */
bool hx_tracker_protects(const hx_index *index, uint64_t tick, hx_tier tier);
/* Ends that, for one tier. */
void hx_tracker_unprotect(hx_index *index, uint64_t tick, hx_tier tier);

#endif
