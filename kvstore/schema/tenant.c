#include "kvstore/schema/tenant.h"

#include <assert.h>
#include <stdlib.h>
#include <string.h>

enum { LEAST_COMMON_SHARE = 16 };

uint64_t hx_tenant_share(const hx_store_options *options, uint64_t limit)
{
    return HX_MAX(limit / HX_MAX(options->quota_count, 1), 1);
}

uint64_t hx_tenant_dram_bytes(const hx_store_options *options, const hx_tenant *tenant)
{
    return HX_MIN(hx_dram_or_buffer_bytes(options), tenant->in[HX_DRAM].holdable_bytes);
}

bool hx_tenant_is_within_disk_reservation(const hx_tenant *tenant)
{
    const hx_tenant_usage *own = &tenant->in[HX_DISK];
    return own->reserved_bytes && own->used_bytes <= own->reserved_bytes;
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
static uint64_t divide(hx_tenant_table *tenants, const hx_store_options *options, hx_tier tier)
{
    hx_tenant *end = tenants->items + options->quota_count;
    uint64_t capacity = hx_tier_capacity(options, tier), claimed = 0, without = 0;
    for (const hx_tenant *tenant = tenants->items; tenant < end; tenant++) {
        claimed += claim_of(tenant, tier, capacity);
        without += !claim_of(tenant, tier, capacity);
    }
    bool fits = claimed <= capacity;
    uint64_t reserved = fits ? HX_MIN(claimed, capacity - (without ? capacity / LEAST_COMMON_SHARE : 0)) : capacity / 2;
    uint64_t equal_part = hx_tenant_share(options, capacity);
    for (hx_tenant *tenant = tenants->items; tenant < end; tenant++) {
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
static uint64_t reserve_for_transfers(hx_tenant_table *tenants, const hx_store_options *options, uint64_t common_bytes)
{
    hx_tenant *end = tenants->items + options->quota_count;
    uint64_t without = 0;
    for (const hx_tenant *tenant = tenants->items; tenant < end; tenant++)
        without += !tenant->in[HX_DRAM].reserved_bytes;
    uint64_t bytes = without > 1 ? HX_MIN(common_bytes / without / 2, HX_MAX_BLOCK_BYTES) : 0;
    for (hx_tenant *tenant = tenants->items; tenant < end; tenant++) {
        hx_tenant_usage *own = tenant->in;
        if (!own[HX_DRAM].reserved_bytes && (own[HX_DEVICE].reserved_bytes || own[HX_DISK].reserved_bytes)) {
            own[HX_DRAM].reserved_bytes = bytes;
            common_bytes -= bytes;
        }
    }
    return common_bytes;
}

static void set_limits(hx_tenant_table *tenants, const hx_store_options *options, hx_tier tier, uint64_t common_bytes)
{
    uint64_t capacity = hx_tier_capacity(options, tier);
    for (hx_tenant *tenant = tenants->items; tenant < tenants->items + tenants->count; tenant++) {
        hx_tenant_usage *own = &tenant->in[tier];
        uint64_t quota = tenant->quota.bytes[tier] && capacity ? tenant->quota.bytes[tier] : UINT64_MAX;
        own->holdable_bytes = HX_MIN(own->reserved_bytes + (own->confined ? 0 : common_bytes), quota);
        bool borrows = tier == HX_DISK || (tier == HX_DRAM && !own->confined);
        own->capacity_bytes = HX_MIN(borrows ? quota : own->holdable_bytes, capacity);
        own->quota_bytes = own->capacity_bytes < capacity ? own->capacity_bytes : UINT64_MAX;
    }
}

hx_status hx_tenant_table_open(hx_tenant_table *tenants, const hx_store_options *options)
{
    assert(options->quota_count <= HX_MAX_TENANTS);
    if (!(tenants->items = calloc(options->quota_count + 1, sizeof *tenants->items)))
        return HX_OUT_OF_MEMORY();
    tenants->count = options->quota_count + 1;
    for (uint32_t i = 0; i < tenants->count; i++) {
        tenants->items[i].number = i;
        if (i < options->quota_count)
            tenants->items[i].quota = options->quotas[i];
    }
    set_limits(tenants, options, HX_DEVICE, divide(tenants, options, HX_DEVICE));
    set_limits(tenants, options, HX_DISK, divide(tenants, options, HX_DISK));
    uint64_t common_bytes = options->dram_bytes ? divide(tenants, options, HX_DRAM) : hx_dram_or_buffer_bytes(options);
    set_limits(tenants, options, HX_DRAM, reserve_for_transfers(tenants, options, common_bytes));
    return HX_OK;
}

void hx_tenant_table_close(hx_tenant_table *tenants)
{
    free(tenants->items);
}

hx_tenant *hx_tenant_find(const hx_tenant_table *tenants, const char *name)
{
    hx_tenant *tenant = tenants->items;
    while (tenant < tenants->items + tenants->count - 1 && strcmp(tenant->quota.tenant, name) != 0)
        tenant++;
    return tenant;
}
