/* The store's share of a pool. It owns shards from the middle of contexts, and keeps each as a chain of its own (see
 * `shard_parent` in hx_chain_source), in a hidden namespace that no user can name. So every block still has its parent
 * here, and shards are written, evicted, pinned and recovered like any context. Any thread, without the lock. */
#ifndef HX_KVSTORE_LOCAL_SHARD_H
#define HX_KVSTORE_LOCAL_SHARD_H

#include "kvstore/index/chain.h"
#include "kvstore/schema/step.h"
#include "kvstore/store.h"

/* The steps that a chain is cut at, the same for all its groups. They live as long as the chain. */
const hx_prefix *hx_chain_steps(const hx_chain *chain);

/* What keeps a shard for a named context of the pool. It lasts only as long as the process. */
typedef struct hx_shard_pin hx_shard_pin;

/* Pins the blocks that the shard's context needs, present or not, on disk and at `tier`. Unless `forced`, within the
 * limits on pins. */
hx_status hx_shard_pin_take(const hx_chain *shard, hx_tier tier, bool forced, hx_shard_pin **pin_out);
/* Takes NULL. */
void hx_shard_pin_release(hx_shard_pin *pin);
/* Brings the blocks into the tier of their pin, as far as it can. */
void hx_local_shard_warm(const hx_chain *shard, hx_tier tier, int64_t deadline_ns);

/* Steps, each of which stands for every group's blocks in it. */
typedef struct hx_key_list {
    const char *tenant, *namespace_name;
    bool of_shards; /* or else of the store's own copies */
    const hx_key *keys;
    size_t count;
    uint32_t step_blocks; /* as in hx_step_layout; a namespace that has another count has none of the blocks */

    /* To delete a named context with layer groups: the number of the first step, and the context's end. Its earlier
     * resume points then stay in the steps that another context has pinned, or with `keeps_earlier` in all. */
    size_t first_step, resume_tokens;
    bool keeps_earlier;
} hx_key_list;

bool hx_store_has_pinned_keys(hx_store *store, const hx_key_list *list);
bool hx_store_has_unpinned_blocks(hx_store *store, const hx_key_list *list);
/* Sets the byte of each block that the store has, as in hx_step_tiers. Unless `children` is NULL, it sets the same
 * byte there to the number of a full group's blocks that follow that one directly. */
void hx_store_find_keys(hx_store *store, const hx_key_list *list, uint8_t *tiers, uint8_t *children);
/* As hx_chain_delete, but for the blocks that are pinned, which stay. Unless `deleted_bits` is NULL, it sets the bit of
 * each block that was there, in the order of hx_step_tiers. */
hx_status hx_store_delete_keys(hx_store *store, const hx_key_list *list, bool purge, int64_t deadline_ns,
                               uint8_t *deleted_bits);
/* The same for all of a tenant's blocks. */
hx_status hx_store_delete_unpinned(hx_store *store, const char *tenant, bool purge, int64_t deadline_ns);

#endif
