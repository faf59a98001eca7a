/* What each tenant holds, and how the store's limits are shared among them. A store without quotas has one tenant. */
#ifndef HX_KVSTORE_SCHEMA_TENANT_H
#define HX_KVSTORE_SCHEMA_TENANT_H

#include "kvstore/state.h"

/* A tenant's part of one tier. Its blocks' parents are all its own, so it has an eviction order to itself. */
typedef struct hx_tenant_usage {
    hx_policy policy;
    uint64_t quota_bytes;    /* the most that it can have; UINT64_MAX if that is the whole tier */
    uint64_t reserved_bytes; /* what no other tenant can keep from it; in memory, see kvstore/index/reservation.h */
    bool confined;           /* to its reservation in memory, which is its quota */
    uint64_t common_bytes;   /* of memory, outside its reservation */
    uint64_t share_bytes;    /* its fair part of a full tier */
    size_t private_copies;
    /* Memory counts from when it is taken, private copies too. The disk counts blocks, without their headers. */
    hx_counter used_bytes;
    hx_counter capacity_bytes, pinned_bytes, hit_blocks, hit_bytes, evicted_blocks;
} hx_tenant_usage;

struct hx_tenant {
    hx_quota quota;
    hx_tenant_usage in[HX_TIERS];
    hx_counter blocks, contexts, missed_blocks, written_blocks;
    uint64_t context_file_bytes, segment_metadata_bytes, dirty_bytes;
    struct hx_reservation *reservations; /* one for each of the store's memories, or NULL */
    size_t pin_count, partial_count;
    hx_metrics metrics;
};

/* Once the history exists and the tiers' capacities are set. The caller frees `store->tenants`. */
hx_status hx_tenants_open(hx_store *store);
/* Those that have no quota, but may have blocks from an earlier run, are one last tenant. Needs no lock. */
hx_tenant *hx_tenant_find(const hx_store *store, const char *name);

/* One tenant's part of a limit that nobody may use up for all. At least 1. */
uint64_t hx_tenant_share(const hx_store *store, uint64_t limit);
/* Whether it has a reservation on disk, and no more than that. */
bool hx_tenant_is_within_disk_reservation(const hx_tenant *tenant);
/* The most DRAM, or of the buffer that stands in for it, that a namespace's blocks can have. */
uint64_t hx_tenant_dram_bytes(const hx_store *store, const hx_namespace *space);

#endif
