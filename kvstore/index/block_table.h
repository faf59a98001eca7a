/* The hash table from key to block, for every namespace and tier. With the store's lock, unless a function says
 * otherwise. */
#ifndef HX_KVSTORE_INDEX_BLOCK_TABLE_H
#define HX_KVSTORE_INDEX_BLOCK_TABLE_H

#include "kvstore/index/block.h"

hx_status hx_block_table_init(hx_index *index);
/* Once it is empty. */
void hx_block_table_destroy(hx_index *index);

hx_block *hx_index_find(const hx_index *index, const hx_key *key);
/* At each step of a walk over `keys`: starts the memory reads that finding the next ones will need. */
void hx_index_expect(const hx_index *index, const hx_key *keys, size_t count);
/* NULL for a first block, or if the parent is absent. It goes by a prefix of the key, so it is only for eviction. */
hx_block *hx_index_parent(const hx_index *index, const hx_block *child);
/* A block's number is never 0, which stands for NULL. It may be another block's once this one has gone. */
uint32_t hx_index_number(const hx_index *index, const hx_block *block);
hx_block *hx_index_block(const hx_index *index, uint32_t number);
/* One step of a walk that starts with a cursor of 0, and may let go of the lock between steps. It meets every block
 * that lasts throughout. False at the end; a step may give NULL. */
bool hx_index_scan(const hx_index *index, uint32_t *cursor, hx_block **block_out);
/* Writes the keys of the namespace's blocks that no named context keeps, and returns how many. */
size_t hx_index_list_unpinned(const hx_index *index, const hx_namespace *space, hx_key *keys_out);

/* For this folder: a block with no copy yet, under a key that is absent. There must be room for it. */
hx_block *hx_block_table_insert(hx_index *index, hx_namespace *space, const hx_key *key, const hx_key *parent,
                                size_t depth);
/* Frees it. */
void hx_block_table_remove(hx_index *index, hx_namespace *space, hx_block *block);

#endif
