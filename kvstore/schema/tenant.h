/* What each tenant holds, and how the store's limits are shared among them. A store without quotas has one tenant. The
 * store owns them, and its lock guards what is not a counter. */
#ifndef HX_KVSTORE_SCHEMA_TENANT_H
#define HX_KVSTORE_SCHEMA_TENANT_H

#include "base/metrics.h"
#include "kvstore/schema/store_options.h"

/* A tenant's part of one tier. */
typedef struct hx_tenant_usage {
    uint64_t quota_bytes;    /* the most that it can have; UINT64_MAX if that is the whole tier */
    uint64_t reserved_bytes; /* what no other tenant can keep from it; in memory, see kvstore/index/reservation.h */
    bool confined;           /* to its reservation in memory, which is its quota */
    uint64_t common_bytes;   /* of devices, outside its reservation */
    uint64_t holdable_bytes; /* of memory, the most that it can pin: its reservation and what is common */
    uint64_t held_bytes;     /* of DRAM, in its pinned copies */
    uint64_t share_bytes;    /* its fair part of a full tier */
    size_t private_copies;
    /* Memory counts from when it is taken, private copies too. The disk counts blocks, without their headers. */
    hx_counter used_bytes;
    hx_counter capacity_bytes, pinned_bytes, hit_blocks, hit_bytes, evicted_blocks;
} hx_tenant_usage;

typedef struct hx_tenant {
    uint32_t number; /* among the store's */
    hx_quota quota;
    hx_tenant_usage in[HX_TIERS];
    hx_counter blocks, contexts, missed_blocks, written_blocks;
    uint64_t timed_pin_bytes, context_file_bytes, segment_metadata_bytes, dirty_bytes;

    size_t pin_count, partial_count;
    hx_metrics metrics;
} hx_tenant;

/* One for each quota, and then one for all who have none. */
typedef struct hx_tenant_table {
    hx_tenant *items;
    uint32_t count;
} hx_tenant_table;

hx_status hx_tenant_table_open(hx_tenant_table *tenants, const hx_store_options *options);
void hx_tenant_table_close(hx_tenant_table *tenants);
/* Those that have no quota, but may have blocks from an earlier start, are one last tenant. Needs no lock. */
hx_tenant *hx_tenant_find(const hx_tenant_table *tenants, const char *name);

/* One tenant's part of a limit that nobody may use up for all. At least 1. */
uint64_t hx_tenant_share(const hx_store_options *options, uint64_t limit);
/* Whether it has a reservation on disk, and no more than that. */
bool hx_tenant_is_within_disk_reservation(const hx_tenant *tenant);
/* The most DRAM, or of the buffer that stands in for it, that it can pin at once. */
uint64_t hx_tenant_dram_bytes(const hx_store_options *options, const hx_tenant *tenant);

#endif
