#include "kvstore/index/reservation.h"

#include "kvstore/schema/tenant.h"

#include <stdlib.h>

/* A tenant's range of one memory. Zeroed is none. */
typedef struct hx_reservation {
    uint64_t offset;
    hx_extents extents; /* from that offset */
} hx_reservation;

static hx_tier tier_of(const hx_store *store, uint32_t memory)
{
    return memory < store->device_count ? HX_DEVICE : HX_DRAM;
}

/* Each memory has the same part of the reservation as it has of its tier. */
static hx_status reserve(hx_store *store, hx_tenant *tenant, uint32_t memory)
{
    hx_tier tier = tier_of(store, memory);
    hx_extents *whole = &store->memories[memory]->extents;
    hx_reservation *own = &tenant->reservations[memory];
    uint64_t tier_bytes = tier == HX_DRAM ? store->dram_bytes : store->counters.tiers[tier].capacity_bytes;
    uint64_t bytes =
        (uint64_t)((unsigned __int128)tenant->in[tier].reserved_bytes * whole->capacity_bytes / tier_bytes);
    /* Whole sectors, so that a drive can read into the next one too. The last may come up short for that. */
    uint64_t taken =
        HX_MIN(hx_round_up(bytes, tier == HX_DRAM ? HX_DISK_ALIGNMENT : whole->alignment), hx_extents_largest(whole));
    if (!taken || !hx_extents_take(whole, taken, &own->offset))
        return HX_OK;
    store->reserved_bytes[memory] += taken;
    return hx_extents_init(&own->extents, taken, whole->alignment);
}

hx_status hx_reservations_open(hx_store *store)
{
    for (hx_tenant *tenant = store->tenants; tenant < store->tenants + store->tenant_count; tenant++) {
        if (!tenant->in[HX_DEVICE].reserved_bytes && !tenant->in[HX_DRAM].reserved_bytes)
            continue;
        if (!(tenant->reservations = calloc(store->memory_count, sizeof *tenant->reservations)))
            return HX_OUT_OF_MEMORY();
        for (uint32_t memory = 0; memory < store->memory_count; memory++)
            HX_TRY(reserve(store, tenant, memory));
    }
    return HX_OK;
}

void hx_reservations_close(hx_store *store)
{
    for (uint32_t i = 0; i < store->tenant_count; i++) {
        hx_reservation *reservations = store->tenants[i].reservations;
        for (uint32_t memory = 0; reservations && memory < store->memory_count; memory++)
            hx_extents_destroy(&reservations[memory].extents);
        free(reservations);
    }
}

/* NULL if it has none there. */
static hx_reservation *reservation_of(const hx_tenant *tenant, uint32_t memory)
{
    return tenant->reservations && tenant->reservations[memory].extents.capacity_bytes ? &tenant->reservations[memory]
                                                                                       : NULL;
}

uint64_t hx_memory_largest(const hx_store *store, const hx_tenant *tenant, uint32_t memory)
{
    const hx_reservation *own = reservation_of(tenant, memory);
    uint64_t common_bytes = store->memories[memory]->extents.capacity_bytes - store->reserved_bytes[memory];
    return HX_MAX(own ? own->extents.capacity_bytes : 0,
                  tenant->in[tier_of(store, memory)].confined ? 0 : common_bytes);
}

bool hx_memory_take(hx_store *store, hx_tenant *tenant, uint32_t memory, uint64_t bytes, uint64_t *offset_out)
{
    hx_reservation *own = reservation_of(tenant, memory);
    if (own && hx_extents_take(&own->extents, bytes, offset_out)) {
        *offset_out += own->offset;
        return true;
    }
    hx_tenant_usage *usage = &tenant->in[tier_of(store, memory)];
    if (usage->confined || !hx_extents_take(&store->memories[memory]->extents, bytes, offset_out))
        return false;
    usage->common_bytes += bytes;
    return true;
}

void hx_memory_give_back(hx_store *store, hx_tenant *tenant, uint32_t memory, uint64_t offset, uint64_t bytes)
{
    hx_reservation *own = reservation_of(tenant, memory);
    if (own && offset - own->offset < own->extents.capacity_bytes) {
        hx_extents_give_back(&own->extents, offset - own->offset, bytes);
        return;
    }
    hx_extents_give_back(&store->memories[memory]->extents, offset, bytes);
    tenant->in[tier_of(store, memory)].common_bytes -= bytes;
}
