/* The one index: key to block, for every namespace and tier. */
#ifndef HX_KVSTORE_INDEX_BLOCK_TABLE_H
#define HX_KVSTORE_INDEX_BLOCK_TABLE_H

#include "kvstore/state.h"

hx_status hx_index_init(hx_store *store);
hx_block *hx_index_find(const hx_store *store, const hx_key *key);
/* At each step of a walk over `keys`: starts the memory reads that finding the next ones will need. */
void hx_index_expect(const hx_store *store, const hx_key *keys, size_t count);
/* NULL for a first block, or if the parent is absent. It goes by a prefix of the key, so it is only for eviction. */
hx_block *hx_index_parent(const hx_store *store, const hx_block *child);
/* Adds a key that is absent, evicting if the index is at its cap. The caller gives the block a copy at once. */
hx_status hx_index_add(hx_store *store, hx_namespace *space, const hx_key *key, const hx_key *parent, size_t depth,
                       hx_block **block_out);
/* After it has lost a copy: frees the block if no tier holds it any more. */
void hx_index_prune(hx_store *store, hx_namespace *space, hx_block *block);
/* Takes the block out of every tier. */
void hx_index_delete(hx_store *store, hx_block *block);
void hx_index_delete_namespace(hx_store *store, const hx_namespace *space);
/* Writes the keys of the namespace's blocks that no named context keeps, and returns how many. */
size_t hx_index_list_unpinned(const hx_store *store, const hx_namespace *space, hx_key *keys_out);
/* At close, when nothing is pinned and the disk has let go of its blocks. */
void hx_index_destroy(hx_store *store);

/* The fastest tier that has all of the block's bytes now, or HX_TIERS if they are only on their way. */
hx_tier hx_block_tier(const hx_block *block);
const hx_namespace *hx_block_space(const hx_block *block);

#endif
