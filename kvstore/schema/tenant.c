#include "kvstore/schema/tenant.h"

#include "kvstore/counters.h"

#include <stdlib.h>

enum { LEAST_COMMON_SHARE = 16 };

uint64_t hx_tenant_share(const hx_store *store, uint64_t limit)
{
    return HX_MAX(limit / HX_MAX(store->options.quota_count, 1), 1);
}

uint64_t hx_tenant_dram_bytes(const hx_store *store, const hx_namespace *space)
{
    return HX_MIN(store->dram_bytes, space->tenant->in[HX_DRAM].quota_bytes);
}

bool hx_tenant_is_within_disk_reservation(const hx_tenant *tenant)
{
    const hx_tenant_usage *own = &tenant->in[HX_DISK];
    return own->reserved_bytes && own->used_bytes <= own->reserved_bytes;
}

bool hx_chain_has_own_devices(const hx_chain *chain)
{
    return chain->space->tenant->in[HX_DEVICE].confined;
}

/* Its quota, as far as the tier goes. Pins may take three quarters of a quota on disk. */
static uint64_t claim_of(const hx_tenant *tenant, hx_tier tier, uint64_t capacity)
{
    uint64_t quota = tenant->quota.bytes[tier];
    if (!quota && tier == HX_DISK)
        quota = HX_MIN(tenant->quota.pinned_bytes, capacity) / 3 * 4;
    return HX_MIN(quota, capacity);
}

static uint64_t scale(uint64_t bytes, uint64_t numerator, uint64_t denominator)
{
    return denominator ? (uint64_t)((unsigned __int128)bytes * numerator / denominator) : 0;
}

/* Quotas that fit the tier are reserved whole, but for a little that tenants without one need. Those that do not fit
 * share half of it, and the other half is common. Returns what is not reserved. */
static uint64_t divide(hx_store *store, hx_tier tier)
{
    hx_tenant *end = store->tenants + store->options.quota_count;
    uint64_t capacity = store->counters.tiers[tier].capacity_bytes, claimed = 0, without = 0;
    for (const hx_tenant *tenant = store->tenants; tenant < end; tenant++) {
        claimed += claim_of(tenant, tier, capacity);
        without += !claim_of(tenant, tier, capacity);
    }
    bool fits = claimed <= capacity;
    uint64_t reserved = fits ? HX_MIN(claimed, capacity - (without ? capacity / LEAST_COMMON_SHARE : 0)) : capacity / 2;
    uint64_t equal_part = hx_tenant_share(store, capacity);
    for (hx_tenant *tenant = store->tenants; tenant < end; tenant++) {
        hx_tenant_usage *own = &tenant->in[tier];
        uint64_t claim = claim_of(tenant, tier, capacity);
        own->reserved_bytes = scale(claim, reserved, claimed);
        own->confined = fits && claim && tier != HX_DISK;
        if (fits)
            own->share_bytes = claim ? own->reserved_bytes : scale(capacity - reserved, 1, without);
        else
            own->share_bytes = scale(claim ? claim : equal_part, capacity, claimed + without * equal_part);
    }
    return capacity - reserved;
}

/* Blocks reach the disk and the devices through DRAM, so a quota there needs some. Returns what is still common. */
static uint64_t reserve_for_transfers(hx_store *store, uint64_t common_bytes)
{
    hx_tenant *end = store->tenants + store->options.quota_count;
    uint64_t without = 0;
    for (const hx_tenant *tenant = store->tenants; tenant < end; tenant++)
        without += !tenant->in[HX_DRAM].reserved_bytes;
    uint64_t bytes = without > 1 ? HX_MIN(common_bytes / without / 2, HX_MAX_BLOCK_BYTES) : 0;
    for (hx_tenant *tenant = store->tenants; tenant < end; tenant++) {
        hx_tenant_usage *own = tenant->in;
        if (!own[HX_DRAM].reserved_bytes && (own[HX_DEVICE].reserved_bytes || own[HX_DISK].reserved_bytes)) {
            own[HX_DRAM].reserved_bytes = bytes;
            common_bytes -= bytes;
        }
    }
    return common_bytes;
}

static void set_limits(hx_store *store, hx_tier tier, uint64_t common_bytes)
{
    uint64_t capacity = store->counters.tiers[tier].capacity_bytes;
    for (hx_tenant *tenant = store->tenants; tenant < store->tenants + store->tenant_count; tenant++) {
        hx_tenant_usage *own = &tenant->in[tier];
        hx_policy_init(&own->policy, store->options.lru ? HX_POLICY_LRU : HX_POLICY_LEARNED, store->history);
        uint64_t most = tier == HX_DISK ? capacity : own->reserved_bytes + (own->confined ? 0 : common_bytes);
        own->capacity_bytes =
            HX_MIN(HX_MIN(most, capacity), tenant->quota.bytes[tier] ? tenant->quota.bytes[tier] : most);
        own->quota_bytes = own->capacity_bytes < capacity ? own->capacity_bytes : UINT64_MAX;
    }
}

hx_status hx_tenants_open(hx_store *store)
{
    uint32_t listed = store->options.quota_count;
    assert(listed <= HX_MAX_TENANTS);
    store->tenants = calloc(listed + 1, sizeof *store->tenants);
    if (!store->tenants)
        return HX_OUT_OF_MEMORY();
    store->tenant_count = listed + 1;
    for (uint32_t i = 0; i < listed; i++) {
        store->tenants[i].quota = store->options.quotas[i];
        hx_counters_register_tenant(&store->tenants[i]);
    }
    store->options.quotas = NULL; /* the caller's */
    set_limits(store, HX_DEVICE, divide(store, HX_DEVICE));
    set_limits(store, HX_DISK, divide(store, HX_DISK));
    uint64_t common_bytes = store->options.dram_bytes ? divide(store, HX_DRAM) : store->dram_bytes;
    set_limits(store, HX_DRAM, reserve_for_transfers(store, common_bytes));
    return HX_OK;
}

hx_tenant *hx_tenant_find(const hx_store *store, const char *name)
{
    hx_tenant *tenant = store->tenants;
    while (tenant < store->tenants + store->options.quota_count && strcmp(tenant->quota.tenant, name) != 0)
        tenant++;
    return tenant;
}

const hx_metrics *hx_store_tenant_metrics(const hx_store *store, const char *tenant)
{
    return &hx_tenant_find(store, tenant)->metrics;
}

hx_dram_demand hx_store_dram_demand(const hx_store *store, const char *tenant)
{
    const hx_tenant_usage *own = &hx_tenant_find(store, tenant)->in[HX_DRAM];
    uint64_t bytes = HX_MIN(store->dram_bytes, own->quota_bytes), pinned_bytes = own->pinned_bytes;
    return (hx_dram_demand){bytes - HX_MIN(pinned_bytes, bytes), store->counters.room_waits};
}
