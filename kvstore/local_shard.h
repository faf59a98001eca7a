/* The store's share of a pool. It owns shards from the middle of contexts, and keeps each as a chain of its own (see
 * `shard_parent` in hx_chain_source), in a hidden namespace that no user can name. So every block still has its parent
 * here, and shards are written, evicted, pinned and recovered like any context. Any thread, without the lock. */
#ifndef HX_KVSTORE_LOCAL_SHARD_H
#define HX_KVSTORE_LOCAL_SHARD_H

#include "kvstore/index/chain.h"
#include "kvstore/store.h"

/* What keeps a shard for a named context of the pool. It lasts only as long as the process. */
typedef struct hx_shard_pin hx_shard_pin;

/* Pins the shard's blocks, present or not, on disk and at `tier`. Unless `forced`, within the limits on pins. */
hx_status hx_shard_pin_take(const hx_chain *shard, hx_tier tier, bool forced, hx_shard_pin **pin_out);
/* Takes NULL. */
void hx_shard_pin_release(hx_shard_pin *pin);
/* Brings the blocks into the tier of their pin, as far as it can. */
void hx_local_shard_warm(const hx_chain *shard, hx_tier tier, int64_t deadline_ns);
bool hx_local_shard_is_pinned(hx_store *store, const hx_key *key);

typedef struct hx_key_list {
    const char *tenant, *namespace_name;
    bool of_shards; /* or else of the store's own copies */
    const hx_key *keys;
    size_t count;
} hx_key_list;

/* As hx_chain_delete, but for the blocks that are pinned, which stay. Unless `deleted_bits` is NULL, it sets the bit of
 * each key that had a block. */
hx_status hx_store_delete_keys(hx_store *store, const hx_key_list *list, bool purge, int64_t deadline_ns,
                               uint8_t *deleted_bits);
/* The same for all of a tenant's blocks. */
hx_status hx_store_delete_unpinned(hx_store *store, const char *tenant, bool purge, int64_t deadline_ns);

#endif
