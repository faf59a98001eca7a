/* Tells the eviction policy and the request listener of requests. One request may reach the store as many calls, each
 * with a chain of its own: a prefetch, gets of ranges, layers or heads, and a put of the grown context. Those are
 * joined here into one request, and so are the chains of its layer groups. With the store's lock. Joining, resuming and
 * leaving may let go of it for a moment. */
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
/* With layer groups: marks the resume point that a match found as used, if the chain is in a request. */
void hx_tracker_resume(const hx_chain *chain, size_t first_token, const hx_match *match);
/* When the chain is freed. */
void hx_tracker_leave(hx_chain *chain);
/* How the chain's request uses one of its blocks. */
hx_use hx_tracker_use(const hx_chain *chain, size_t depth);
/* Marks a block of the chain as used, if it is cached: for one that is new since the chain joined. */
void hx_tracker_touch(const hx_chain *chain, size_t depth);
/* The policy has ended a put's first full group before `depth`, or not if that is 0. The other groups then ask whether
 * a block of theirs would be of no use. */
void hx_tracker_note_cut(const hx_chain *chain, size_t depth);
bool hx_tracker_is_cut(const hx_chain *chain, size_t depth);
void hx_tracker_destroy(hx_index *index);

/* Whether the blocks that were last used at `tick` belong to a call in progress, and should go last. */
bool hx_tracker_protects(const hx_index *index, uint64_t tick, hx_tier tier);
/* The same for blocks that lack the rest of their resume point, which a later call of the request may yet bring. */
bool hx_tracker_expects_point(const hx_index *index, uint64_t tick, hx_tier tier);
/* Ends both, for one tier. */
void hx_tracker_unprotect(hx_index *index, uint64_t tick, hx_tier tier);
/* While a request has a durable put open, its blocks may not leave the disk. False if the chain is in no request, and
 * so there is nothing to end. */
bool hx_tracker_begin_durable_put(const hx_chain *chain);
void hx_tracker_end_durable_put(const hx_chain *chain);
bool hx_tracker_has_durable_put(const hx_index *index, uint64_t tick);

#endif
