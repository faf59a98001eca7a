/* A hash table for what is kept by key beside the index: items of one size, each of which starts with its hx_key. It
 * owns them, and tells keys apart as the index does. No call takes longer as it grows, except its destruction. Not
 * thread-safe. */
#ifndef HX_KVSTORE_INDEX_KEY_TABLE_H
#define HX_KVSTORE_INDEX_KEY_TABLE_H

#include "base/lock.h"
#include "helixkv/status.h"
#include "kvstore/index/buckets.h"
#include "kvstore/index/slab.h"
#include "kvstore/schema/key.h"

typedef struct hx_key_table {
    struct hx_key_table_node **first; /* of each bucket */
    hx_buckets buckets;
    size_t most_buckets, count;
    hx_slab nodes;
} hx_key_table;

/* Beyond `expected_items` it only gets slower. */
hx_status hx_key_table_init(hx_key_table *table, size_t item_bytes, size_t expected_items);
/* With its items. Takes one that is zeroed. */
void hx_key_table_destroy(hx_key_table *table);

void *hx_key_table_find(const hx_key_table *table, const hx_key *key);
/* Under a key that is absent, and zeroed but for that. NULL when out of memory. */
void *hx_key_table_add(hx_key_table *table, const hx_key *key);
/* Frees it. */
void hx_key_table_remove(hx_key_table *table, void *item);
/* Brings what finding up to HX_EXPECTED_KEYS keys will need into the cache. */
void hx_key_table_expect(const hx_key_table *table, const hx_key *keys, size_t count);
/* Gives it pages ahead of their use, so that adding items does not fault under the lock that guards it. Lets go of that
 * meanwhile, and the table must outlast the call. */
void hx_key_table_back(hx_key_table *table, hx_lock *lock);

#endif
