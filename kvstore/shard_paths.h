/* The shards in the store's share of a pool, as its index has them, so that they can move without their tokens. Shards
 * that start alike form a tree, and a *path* leads from its first step to a leaf. A block of an opaque namespace is a
 * path by itself, and so is a step of a namespace that has no full group. Keys are as hx_block_key gives them. Any
 * thread, without the lock. */
#ifndef HX_KVSTORE_SHARD_PATHS_H
#define HX_KVSTORE_SHARD_PATHS_H

#include "kvstore/index/block_use.h"
#include "kvstore/store.h"

enum { HX_PATH_STEPS = 64 };

/* Finds a path again, for as long as its last block is there. */
typedef struct hx_path_end {
    uint64_t key_prefix;
    uint64_t first_prefix, fork_prefix; /* of its first step, and of that after its last wide branch; or 0 */
    hx_block_worth worth;
    uint32_t number;
} hx_path_end;

typedef struct hx_shard_path {
    hx_key fingerprint; /* of the hidden namespace */
    uint32_t steps;
    hx_key keys[HX_PATH_STEPS]; /* of steps before a lone one, only what its blocks know of their parents */
    hx_block_age ages[HX_PATH_STEPS];
    bool is_lone; /* only its last step counts */
} hx_shard_path;

/* One stretch of a walk that starts with a cursor of 0, and meets each path that lasts throughout. A branch is wide if
 * it has `fork_children`. It may find none, and returns false after the last. */
bool hx_store_scan_paths(hx_store *store, unsigned fork_children, uint32_t *cursor, size_t most, hx_path_end *ends_out,
                         size_t *count_out);
/* False if it has gone. */
bool hx_store_read_path(hx_store *store, const hx_path_end *end, hx_shard_path *path_out);
/* Evicts what no other path and no named context has of it, from every tier. Adds the blocks to `dropped`. */
hx_status hx_store_drop_path(hx_store *store, const hx_path_end *end, int64_t deadline_ns, size_t *dropped);

/* A chain in the share, over steps with these keys. To eviction, nothing that is done with it is a use. */
hx_status hx_path_open(hx_store *store, const char *tenant, const char *namespace_name, const hx_key *keys,
                       size_t steps, hx_chain **chain_out);
/* For blocks that such a chain has put: as hx_block_restore_age, with an age for each of its steps. */
void hx_path_restore_ages(const hx_chain *chain, hx_range blocks, const hx_block_age *ages, uint64_t arrival);

#endif
