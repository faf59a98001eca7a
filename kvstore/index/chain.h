/* What the rest of the folder needs of chains. */
#ifndef HX_KVSTORE_INDEX_CHAIN_H
#define HX_KVSTORE_INDEX_CHAIN_H

#include "kvstore/state.h"

/* Adds tokens and keys the blocks that they complete. Needs no lock. */
hx_status hx_chain_append(hx_chain *chain, const uint32_t *tokens, size_t count);
/* The longest prefix that the store itself has. */
hx_match hx_chain_match(const hx_chain *chain);
/* Extends a match of `blocks` by what a pool has of the rest. Without the lock. */
void hx_chain_match_remote(const hx_chain *chain, hx_range blocks, bool prefetch, hx_match *match);
/* Adds one token. `mark` alone decides the key of the block that it completes. */
hx_status hx_chain_append_marked(hx_chain *chain, uint32_t token, const hx_key *mark);
/* That key, in the namespace with this digest. No chain of tokens has it. */
hx_key hx_key_of_mark(const hx_key *digest, const hx_key *mark);
/* NULL on a miss. */
hx_block *hx_chain_block(const hx_chain *chain, size_t depth);

#endif
