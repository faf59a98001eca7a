/* The hash table from key to block, for every namespace and tier. With the store's lock, unless a function says
 * otherwise. */
#ifndef HX_KVSTORE_INDEX_BLOCK_TABLE_H
#define HX_KVSTORE_INDEX_BLOCK_TABLE_H

#include "kvstore/index/block.h"

hx_status hx_block_table_init(hx_index *index);
/* Once it is empty. */
void hx_block_table_destroy(hx_index *index);

/* It never finds a block of a namespace that has been deleted. */
hx_block *hx_index_find(const hx_index *index, const hx_key *key);
/* Brings what finding these keys will need into the cache. It works best on HX_EXPECTED_KEYS or more. */
void hx_index_expect(const hx_index *index, const hx_key *keys, size_t count);
/* NULL for a first block, or if the parent is absent. It goes by a prefix of the key, so it is only for eviction. */
hx_block *hx_index_parent(const hx_index *index, const hx_block *child);
/* The same for a child that may have lost its last copy. */
hx_block *hx_index_parent_in(const hx_index *index, const hx_namespace *space, const hx_block *child);
/* A block's number is never 0, which stands for NULL. It may be another block's once this one has gone. */
uint32_t hx_index_number(const hx_index *index, const hx_block *block);
hx_block *hx_index_block(const hx_index *index, uint32_t number);
/* One step of a walk that starts with a cursor of 0, and may let go of the lock between steps. It meets every block
 * that lasts throughout. False at the end; a step may give NULL. */
bool hx_index_scan(const hx_index *index, uint32_t *cursor, hx_block **block_out);

/* While it is empty: so many blocks are about to come. Lets go of the lock meanwhile. */
void hx_index_reserve(hx_index *index, uint64_t blocks);

/* Gives the table one more huge page ahead of its use, letting go of the lock meanwhile. False if it needs none. */
bool hx_block_table_back(hx_index *index);
/* For this folder: a block with no copy yet, under a key that is absent. There must be room for it. */
hx_block *hx_block_table_insert(hx_index *index, hx_namespace *space, const hx_key *key, const hx_key *parent,
                                size_t depth);
/* Frees it. */
void hx_block_table_remove(hx_index *index, hx_namespace *space, hx_block *block);

#endif
