#include "kvstore/tenant.h"

#include "kvstore/counters.h"

#include <stdlib.h>

uint64_t hx_tenant_portion(const hx_store *store, uint64_t limit)
{
    return HX_MAX(limit / HX_MAX(store->options.quota_count, 1), 1);
}

uint64_t hx_tenant_dram_bytes(const hx_store *store, const hx_namespace *space)
{
    return HX_MIN(store->dram_bytes, space->tenant->in[HX_DRAM].quota_bytes);
}

/* Shares are in proportion to quotas. A tenant without one counts as having an equal part of the tier. */
static void divide(hx_store *store, hx_level level)
{
    uint64_t capacity = store->counters.levels[level].capacity_bytes;
    double total = 1;
    for (hx_tenant *tenant = store->tenants; tenant < store->tenants + store->tenant_count; tenant++) {
        hx_holding *own = &tenant->in[level];
        uint64_t quota = capacity ? tenant->quota.bytes[level] : 0;
        hx_policy_init(&own->policy, store->options.lru ? HX_POLICY_LRU : HX_POLICY_LEARNED, store->history);
        own->quota_bytes = quota && quota < capacity ? quota : UINT64_MAX;
        own->capacity_bytes = HX_MIN(own->quota_bytes, capacity);
        if (tenant < store->tenants + store->options.quota_count)
            own->share_bytes = quota ? own->capacity_bytes : hx_tenant_portion(store, capacity);
        total += (double)own->share_bytes;
    }
    for (hx_tenant *tenant = store->tenants; tenant < store->tenants + store->tenant_count; tenant++)
        tenant->in[level].share_bytes = (uint64_t)((double)tenant->in[level].share_bytes / total * (double)capacity);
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
    for (hx_level level = HX_DEVICE; level < HX_LEVELS; level++)
        divide(store, level);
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
    const hx_holding *own = &hx_tenant_find(store, tenant)->in[HX_DRAM];
    uint64_t bytes = HX_MIN(store->dram_bytes, own->quota_bytes), pinned_bytes = own->pinned_bytes;
    return (hx_dram_demand){bytes - HX_MIN(pinned_bytes, bytes), store->counters.room_waits};
}
