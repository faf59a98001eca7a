/* The store: KV blocks of many namespaces in device memory, DRAM and on disk, behind one index. This header opens it,
 * and includes all that a caller needs to put, read and delete blocks through host memory; kvstore/transfer/sequence.h
 * serves the engine.
 *
 * Any thread may call, but a put or a lease belongs to one thread at a time. A call that takes a deadline may block
 * until then. */
#ifndef HX_KVSTORE_STORE_H
#define HX_KVSTORE_STORE_H

#include "gpu/topology/memory_nodes.h"
#include "kvstore/events/event_log.h"
#include "kvstore/group_put.h"
#include "kvstore/index/chain.h"
#include "kvstore/index/hit_rate.h"
#include "kvstore/transfer/chain.h"
#include "kvstore/transfer/lease.h"
#include "kvstore/transfer/put.h"

#include <stdbool.h>

typedef struct hx_store hx_store;

/* Locks and recovers the data directories. Refuses budgets that the host cannot hold, and a start without a drive, or
 * without a file that named contexts need. */
hx_status hx_store_open(const hx_store_options *options, hx_store **store_out);
/* Finishes pending writes first. All chains, puts, leases and sequences must have ended. */
void hx_store_close(hx_store *store);

/* A disk budget for a user who gave none: what each directory last had, or a share of the free space. */
uint64_t hx_store_default_disk_bytes(const char *const *data_dirs);

/* Waits until every write accepted so far has reached the lower tiers and been synced, or has been dropped. */
hx_status hx_store_flush(hx_store *store, int64_t deadline_ns);
/* A large store serves while it loads the keys of its blocks on disk. Until then some of them are misses. */
hx_status hx_store_await_loaded(hx_store *store, int64_t deadline_ns);
/* Evicts all that can be evicted from device memory or DRAM, as pressure would. */
void hx_store_evict_all(hx_store *store, hx_tier tier);
/* Lives as long as the store. */
const hx_metrics *hx_store_metrics(const hx_store *store);
/* The figures of one tenant that has a quota, under the store's names for them. They live as long as the store. */
const hx_metrics *hx_store_tenant_metrics(const hx_store *store, const char *tenant);
/* One line for the user: budgets, data directory and I/O path. Lives as long as the store. */
const char *hx_store_describe(const hx_store *store);

/* For those who copy its blocks to other processes' GPUs. */
typedef struct hx_store_memory {
    struct iovec ranges[HX_MAX_MEMORY_NODES]; /* of the DRAM tier, or of the buffer in its place */
    size_t count;
    bool is_pinned, has_disk;
} hx_store_memory;

void hx_store_describe_memory(const hx_store *store, hx_store_memory *memory_out);

typedef struct hx_dram_demand {
    uint64_t unpinned_bytes; /* what the tenant may use of host memory, less what its named contexts keep there */
    uint64_t room_waits;     /* how often any call has waited for room that only other calls were holding */
    bool has_waiters;        /* for such room, now */
} hx_dram_demand;

/* Takes no lock. */
hx_dram_demand hx_store_dram_demand(const hx_store *store, const char *tenant);

/* Never waits for I/O. */
hx_health hx_store_health(hx_store *store, hx_tier tier);

/* One of the options' `event_logs`. It lives as long as the store. */
hx_event_log *hx_store_event_log(hx_store *store, size_t number);

/* ---- Namespaces. A name is 1 to 128 of the characters A-Z a-z 0-9 . _ - : / @ and never becomes a path.
 * Each tenant has names of its own; a new namespace's tenant is in its spec. */

typedef struct hx_namespace_info {
    char name[HX_MAX_NAME_BYTES + 1];
    hx_namespace_spec spec;
    hx_key digest;
    uint64_t blocks; /* in any tier */
} hx_namespace_info;

/* Durable on return. Repeating it is HX_OK; HX_EXISTS means the name has another spec. An all-zero fingerprint stands
 * for hx_fingerprint_of_name(name). */
hx_status hx_store_create_namespace(hx_store *store, const char *name, const hx_namespace_spec *spec,
                                    int64_t deadline_ns);
hx_status hx_store_get_namespace(hx_store *store, const char *tenant, const char *name, hx_namespace_info *info_out);
/* Sorted by name. The caller frees the array. */
hx_status hx_store_list_namespaces(hx_store *store, const char *tenant, hx_namespace_info **infos_out,
                                   size_t *count_out);
/* Durable on return. The blocks go with the last name of their spec; puts in progress there then fail. Refused while a
 * named context is in it. */
hx_status hx_store_delete_namespace(hx_store *store, const char *tenant, const char *name, int64_t deadline_ns);

/* ---- Chains, which every put, lease and delete starts from. Free one with hx_chain_free. */

/* Copies the tokens and hashes them, outside the store's lock. */
hx_status hx_chain_create(hx_store *store, const char *tenant, const char *namespace_name, const uint32_t *tokens,
                          size_t token_count, const void *salt, size_t salt_bytes, hx_chain **chain_out);

/* hx_chain_create in full. It keeps no pointer into the source. */
hx_status hx_chain_create_from(hx_store *store, const char *tenant, const char *namespace_name,
                               const hx_chain_source *source, hx_chain **chain_out);

#endif
