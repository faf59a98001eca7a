/* The store: KV blocks of many namespaces in device memory, DRAM and on disk, behind one index. This header opens it
 * and serves callers that move blocks through host memory; kvstore/transfer/sequence.h serves the engine.
 *
 * Any thread may call, but a put or a lease belongs to one thread at a time. A call that takes a deadline may block
 * until then. */
#ifndef HX_KVSTORE_STORE_H
#define HX_KVSTORE_STORE_H

#include "base/error.h"
#include "base/metrics.h"
#include "kvstore/schema/spec.h"

#include <stdbool.h>

typedef struct hx_gpu hx_gpu;
typedef struct hx_store hx_store;
typedef struct hx_chain hx_chain;
typedef struct hx_context_options hx_context_options;
typedef struct hx_inspector hx_inspector;
typedef struct hx_lease hx_lease;
typedef struct hx_put hx_put;
typedef struct hx_delete_listener hx_delete_listener;

/* The tiers, fastest first. */
typedef enum hx_tier { HX_DEVICE, HX_DRAM, HX_DISK, HX_TIERS } hx_tier;
const char *hx_tier_name(hx_tier tier);
/* The option that sets its budget. */
const char *hx_tier_flag(hx_tier tier);

/* How devices share a context: block i lives on KVP rank i % kvp, whose tpa devices split its KV heads. Device
 * numbers run `kvp_rank * tpa + tpa_rank`. */
typedef struct hx_layout {
    uint32_t kvp;
    uint32_t tpa;
} hx_layout;

enum { HX_MAX_DRIVES = 32, HX_DEFAULT_MAX_BLOCKS = 1 << 22 };

enum { HX_MAX_TENANTS = 128, HX_MAX_NAME_BYTES = 128 };

/* What one tenant may use. Zero is no limit of its own. */
typedef struct hx_quota {
    char tenant[HX_MAX_TENANT_BYTES + 1];
    uint64_t bytes[HX_TIERS];
    uint64_t pinned_bytes;
} hx_quota;

/* A namespace whose changes can be followed; see kvstore/events/event_log.h. */
typedef struct hx_event_log_name {
    char tenant[HX_MAX_TENANT_BYTES + 1];
    char name[HX_MAX_NAME_BYTES + 1];
} hx_event_log_name;

/* Zero is off for a budget, and the default for all else. */
typedef struct hx_store_options {
    hx_gpu *gpu; /* borrowed; needed for a device tier, with kvp * tpa devices */
    hx_layout layout;
    uint64_t device_bytes; /* for each device */
    uint64_t dram_bytes;
    uint64_t disk_bytes;                  /* all the data directories, which share it equally */
    const char *data_dirs[HX_MAX_DRIVES]; /* one a drive, up to the first NULL; created if missing */
    uint64_t daily_write_bytes;           /* to the disk: no limit */
    bool attend_in_dram;                  /* sequences read blocks that are not on a device from DRAM, in place */
    bool no_io_uring;                     /* use the thread pool even where io_uring works */
    uint64_t max_blocks;                  /* in the index: 4 Mi */
    uint64_t dirty_bytes;                 /* waiting for the disk: 1 GiB */
    int64_t stall_ms;                     /* a drive that is silent for this long is quarantined: 10 s */
    bool lru;                             /* evict by age alone, rather than by what is learned of reuse */
    const char *trace_path;               /* where to record requests */
    const hx_inspector *inspector;        /* only for kvstore/check.h: the directories are not changed, nor served */
    bool drops_missing;                   /* only for kvstore/drive_drop.h: what is missing is given up */
    bool has_pool_contexts;               /* it holds parts of a pool's named contexts, which are pinned only later */
    hx_delete_listener *delete_listener;  /* borrowed; see kvstore/delete_listener.h */
    const hx_quota *quotas;               /* one for each tenant that shares the store */
    uint32_t quota_count;
    uint32_t event_log_count;
    const hx_event_log_name *event_logs;
} hx_store_options;

/* Locks and recovers the data directories. Refuses budgets that the host cannot hold, and a start without a drive, or
 * without a file that named contexts need. */
hx_status hx_store_open(const hx_store_options *options, hx_store **store_out);
/* Finishes pending writes first. All chains, puts, leases and sequences must have ended. */
void hx_store_close(hx_store *store);
/* A disk budget for a user who gave none: what each directory last had, or a share of the free space. */
uint64_t hx_store_default_disk_bytes(const char *const *data_dirs);

/* Waits until every write accepted so far has reached the lower tiers and been synced, or has been dropped. */
hx_status hx_store_flush(hx_store *store, int64_t deadline_ns);
/* Evicts all that can be evicted from device memory or DRAM, as pressure would. */
void hx_store_evict_all(hx_store *store, hx_tier tier);
/* Lives as long as the store. */
const hx_metrics *hx_store_metrics(const hx_store *store);
/* The figures of one tenant that has a quota, under the store's names for them. They live as long as the store. */
const hx_metrics *hx_store_tenant_metrics(const hx_store *store, const char *tenant);
/* One line for the user: budgets, data directory and I/O path. Lives as long as the store. */
const char *hx_store_describe(const hx_store *store);

typedef struct hx_dram_demand {
    uint64_t unpinned_bytes; /* what the tenant may use of host memory, less what its named contexts keep there */
    uint64_t room_waits;     /* how often any call has waited for room that only other calls were holding */
} hx_dram_demand;

/* Takes no lock. */
hx_dram_demand hx_store_dram_demand(const hx_store *store, const char *tenant);

typedef struct hx_health {
    bool on;
    bool degraded; /* a drive is quarantined, or a copy to or from a device has failed */
    bool writable; /* some of it still takes new blocks */
    char cause[HX_ERROR_BYTES];
} hx_health;

/* Never waits for I/O. */
hx_health hx_store_health(hx_store *store, hx_tier tier);

/* ---- Namespaces. A name is 1 to 128 of the characters A-Z a-z 0-9 . _ - : / @ and never becomes a path.
 * Each tenant has names of its own; a new namespace's tenant is in its spec. */

enum { HX_MAX_NAMESPACES = 1024 };

/* `kind` says whose name it is, for the error, which does not quote the name. */
hx_status hx_name_check(const char *kind, const char *name);

typedef struct hx_namespace_info {
    char name[HX_MAX_NAME_BYTES + 1];
    hx_namespace_spec spec;
    hx_key digest;
    uint64_t blocks; /* in any tier */
} hx_namespace_info;

/* Durable on return. Repeating it is HX_OK; HX_EXISTS means the name has another spec. An all-zero fingerprint
 * stands for hx_fingerprint_of_name(name). */
hx_status hx_store_create_namespace(hx_store *store, const char *name, const hx_namespace_spec *spec,
                                    int64_t deadline_ns);
hx_status hx_store_get_namespace(hx_store *store, const char *tenant, const char *name, hx_namespace_info *info_out);
/* Sorted by name. The caller frees the array. */
hx_status hx_store_list_namespaces(hx_store *store, const char *tenant, hx_namespace_info **infos_out,
                                   size_t *count_out);
/* Durable on return. The blocks go with the last name of their spec; puts in progress there then fail.
 * Refused while a named context is in it. */
hx_status hx_store_delete_namespace(hx_store *store, const char *tenant, const char *name, int64_t deadline_ns);

/* ---- A chain is the keys of a token list's whole blocks. Leftover tokens are ignored. It is for one request: to
 * eviction, all that is done with it is one use, which lasts until it is freed. */

/* Copies the tokens and hashes them, outside the store's lock. */
hx_status hx_chain_create(hx_store *store, const char *tenant, const char *namespace_name, const uint32_t *tokens,
                          size_t token_count, const void *salt, size_t salt_bytes, hx_chain **chain_out);

/* Bytes that belong to one block of a chain. */
typedef struct hx_block_bytes {
    uint64_t block;
    const void *bytes;
    size_t size;
} hx_block_bytes;

/* All that a chain's keys can be made from. */
typedef struct hx_chain_source {
    const uint32_t *tokens;
    size_t token_count;
    const void *salt;
    size_t salt_bytes;
    const hx_block_bytes *extras; /* in rising order of block */
    size_t extra_count;
    /* For an opaque namespace, in place of tokens and extras. Their `block` is not read. */
    const hx_block_bytes *keys;
    size_t key_count;
    hx_block_bytes parent_key; /* may be empty */
    /* If set, in place of a salt: the chain is the shard that follows this key, in the store's share of a pool. */
    const hx_key *shard_parent;
} hx_chain_source;

/* hx_chain_create in full. It keeps no pointer into the source. */
hx_status hx_chain_create_from(hx_store *store, const char *tenant, const char *namespace_name,
                               const hx_chain_source *source, hx_chain **chain_out);
/* After the puts that use it have ended. Leases may outlive it. */
void hx_chain_free(hx_chain *chain);
size_t hx_chain_blocks(const hx_chain *chain);
const hx_namespace_spec *hx_chain_spec(const hx_chain *chain);
/* Whether its tenant has device memory to itself, so that it takes none from others nor they from it. */
bool hx_chain_has_own_devices(const hx_chain *chain);
/* How many leading blocks two chains have in common. */
size_t hx_chain_common_blocks(const hx_chain *chain, const hx_chain *other);
/* Leftover ones too. These two live as long as the chain. */
const uint32_t *hx_chain_tokens(const hx_chain *chain, size_t *count_out);
const void *hx_chain_salt(const hx_chain *chain, size_t *size_out);

/* A cached prefix, and the fastest tier that holds each of its blocks. */
typedef struct hx_match {
    size_t blocks;
    size_t blocks_at[HX_TIERS];
    size_t remote_blocks; /* the rest; see kvstore/remote_source.h */
} hx_match;

/* The longest cached prefix. It has no side effects, and promises nothing about a later lease. */
hx_match hx_chain_lookup(const hx_chain *chain);
/* For a client's lookup that matched this many blocks: counts the rest as missed, once for each request. */
void hx_chain_count_lookup(const hx_chain *chain, size_t matched_blocks);

/* Deletes the chain's blocks from `first_block` on, from every tier, durably. Leases keep the bytes they hold.
 * Refused if a named context has one of them. With `purge`, their bytes and tokens are erased from the data files. */
hx_status hx_chain_delete(const hx_chain *chain, size_t first_block, bool purge, int64_t deadline_ns,
                          size_t *deleted_blocks_out);

/* ---- Reading. Walk a long context with one short lease after another, so that it need not fit in DRAM. */

/* Part of a block. Its bytes are the block's, less the other layers and heads. */
typedef struct hx_slice {
    hx_range layers;
    hx_range heads;
} hx_slice;

/* Around the leases of a client's get; no others count as hits or misses. One that leaves out the first block, layer or
 * head is to eviction part of the request that has those, and of slices only the first counts. A get that fails has no
 * end. */
void hx_chain_begin_get(const hx_chain *chain, hx_range blocks, const hx_slice *slice);
void hx_chain_end_get(const hx_chain *chain, hx_range blocks, size_t found_blocks);
/* Leases up to `max_blocks` cached blocks from `first_block` on, in host memory, and starts loading those that are not
 * there. It takes fewer where room is short, so only an empty lease means a miss. HX_BUSY: all room is leased. */
hx_status hx_lease_start(const hx_chain *chain, size_t first_block, size_t max_blocks, int64_t deadline_ns,
                         hx_lease **lease_out);
/* The same for a walk over a long context: the store chooses how many of `blocks` make a good window for the tier that
 * has them, and loads only `layers`. Blocks that are read in part are not promoted. */
hx_status hx_lease_start_window(const hx_chain *chain, hx_range blocks, hx_range layers, int64_t deadline_ns,
                                hx_lease **lease_out);
/* How many windows a walk should hold at once to keep the drives busy; at least 2. */
size_t hx_chain_windows(const hx_chain *chain);
/* How many blocks the lease took; the next lease may start there before this one has loaded. */
size_t hx_lease_blocks(const hx_lease *lease);
/* Waits for the loads. `*blocks_out` leading blocks are readable; if that is fewer than it took, the next was damaged
 * and is now a miss. */
hx_status hx_lease_wait(hx_lease *lease, int64_t deadline_ns, size_t *blocks_out);
/* Waits only for one of the lease's layers, which arrive in order. `*blocks_out` leading blocks have that layer
 * verified and readable, though a later layer of one may yet turn out to be damaged. */
hx_status hx_lease_wait_layer(hx_lease *lease, uint32_t layer, int64_t deadline_ns, size_t *blocks_out);
/* One of the lease's layers of a block, valid until the release. The lease's later layers follow it in memory. */
const void *hx_lease_layer(const hx_lease *lease, size_t index, uint32_t layer);
/* One whole block in interchange order, of a lease on all layers. */
const void *hx_lease_block(const hx_lease *lease, size_t index);
/* Never waits: memory that a load is still filling is reused only once that ends. */
void hx_lease_release(hx_lease *lease);

/* Starts bringing the cached prefix of `blocks` from disk into DRAM, behind other reads, and never waits. The match
 * covers what is in memory or now on its way, by where it was: it stops at a miss, and where room is short. */
hx_status hx_chain_prefetch(const hx_chain *chain, hx_range blocks, hx_match *match_out);

/* ---- Writing. The first complete write of a key wins; later ones change nothing. */

typedef struct hx_put_options {
    bool durable;        /* finish only when the blocks would survive a power cut */
    int64_t deadline_ns; /* for every wait of this put */
    /* With a slice the put carries only that part of each block. Puts with one write id join, and a block appears when
     * they cover it. Parts still alone at the first one's deadline are discarded. */
    const hx_slice *slice;
    uint64_t write_id;
    int64_t join_ms;    /* if set, a block waits this long for its other slices, whatever the deadline */
    size_t first_block; /* the bytes start at this block; whole blocks are kept only if the one before is cached */
    /* Makes the chain a named context (kvstore/context.h), and the put durable. One that cannot fit is refused at the
     * start. With `first_block` past the end it carries no bytes, and names what is cached. Borrowed until the end. */
    const hx_context_options *context;
} hx_put_options;

typedef struct hx_put_result {
    size_t stored_blocks; /* the chain's cached prefix now; short of the chain where the budgets are */
    size_t new_blocks;    /* completed by this put; the others existed */
} hx_put_result;

hx_status hx_put_start(const hx_chain *chain, const hx_put_options *options, hx_put **put_out);
/* The chain's blocks back to back, cut anywhere. Waits for room while the disk catches up. After a failure, abort. */
hx_status hx_put_append(hx_put *put, const void *bytes, size_t size);
/* Frees the put. Fails if bytes are missing, or if a durable put is not wholly on disk. */
hx_status hx_put_finish(hx_put *put, hx_put_result *result_out);
/* Frees the put. The whole blocks that it received stay. */
void hx_put_abort(hx_put *put);

#endif
