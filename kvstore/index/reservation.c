#include "kvstore/index/reservation.h"

#include "kvstore/index/private.h"

#include <assert.h>
#include <stdlib.h>

/* A tenant's range of one memory. Zeroed is none. */
typedef struct hx_reservation {
    uint64_t offset;
    hx_extents extents; /* from that offset */
} hx_reservation;

static hx_tier tier_of(const hx_index *index, uint32_t memory)
{
    return memory < index->device_count ? HX_DEVICE : HX_DRAM;
}

/* Each memory has the same part of the reservation as it has of its tier. */
static hx_status reserve(hx_index *index, hx_tenant *tenant, uint32_t memory)
{
    hx_tier tier = tier_of(index, memory);
    hx_extents *whole = &index->memories[memory]->extents;
    hx_reservation *own = &index->reservations[tenant->number * index->memory_count + memory];
    uint64_t tier_bytes =
        tier == HX_DRAM ? hx_dram_or_buffer_bytes(index->options) : hx_tier_capacity(index->options, tier);
    assert(tier_bytes);
    uint64_t bytes =
        (uint64_t)((unsigned __int128)tenant->in[tier].reserved_bytes * whole->capacity_bytes / tier_bytes);
    /* Whole sectors, so that a drive can read into the next one too. The last may come up short for that. */
    uint64_t taken =
        HX_MIN(hx_round_up(bytes, tier == HX_DRAM ? HX_DISK_ALIGNMENT : whole->alignment), hx_extents_largest(whole));
    if (!taken || !hx_extents_take(whole, taken, &own->offset))
        return HX_OK;
    index->reserved_bytes[memory] += taken;
    return hx_extents_init(&own->extents, taken, whole->alignment);
}

hx_status hx_reservations_open(hx_index *index)
{
    if (!(index->reservations =
              calloc((size_t)index->tenants->count * index->memory_count, sizeof *index->reservations)))
        return HX_OUT_OF_MEMORY();
    for (hx_tenant *tenant = index->tenants->items; tenant < index->tenants->items + index->tenants->count; tenant++) {
        if (!tenant->in[HX_DEVICE].reserved_bytes && !tenant->in[HX_DRAM].reserved_bytes)
            continue;

        for (uint32_t memory = 0; memory < index->memory_count; memory++)
            HX_TRY(reserve(index, tenant, memory));
    }
    return HX_OK;
}

void hx_reservations_close(hx_index *index)
{
    for (size_t i = 0; index->reservations && i < (size_t)index->tenants->count * index->memory_count; i++)
        hx_extents_destroy(&index->reservations[i].extents);
    free(index->reservations);
}

/* NULL if it has none there. */
static hx_reservation *reservation_of(const hx_index *index, const hx_tenant *tenant, uint32_t memory)
{
    hx_reservation *own = &index->reservations[tenant->number * index->memory_count + memory];
    return own->extents.capacity_bytes ? own : NULL;
}

uint64_t hx_memory_largest(const hx_index *index, const hx_tenant *tenant, uint32_t memory)
{
    const hx_reservation *own = reservation_of(index, tenant, memory);
    uint64_t common_bytes = index->memories[memory]->extents.capacity_bytes - index->reserved_bytes[memory];
    return HX_MAX(own ? own->extents.capacity_bytes : 0,
                  tenant->in[tier_of(index, memory)].confined ? 0 : common_bytes);
}

bool hx_memory_take(hx_index *index, hx_tenant *tenant, uint32_t memory, uint64_t bytes, uint64_t *offset_out)
{
    hx_reservation *own = reservation_of(index, tenant, memory);
    if (own && hx_extents_take(&own->extents, bytes, offset_out)) {
        *offset_out += own->offset;
        return true;
    }
    hx_tenant_usage *usage = &tenant->in[tier_of(index, memory)];
    if (usage->confined || !hx_extents_take(&index->memories[memory]->extents, bytes, offset_out))
        return false;
    usage->common_bytes += bytes;
    return true;
}

void hx_memory_give_back(hx_index *index, hx_tenant *tenant, uint32_t memory, uint64_t offset, uint64_t bytes)
{
    hx_reservation *own = reservation_of(index, tenant, memory);
    if (own && offset - own->offset < own->extents.capacity_bytes) {
        hx_extents_give_back(&own->extents, offset - own->offset, bytes);
        return;
    }
    hx_extents_give_back(&index->memories[memory]->extents, offset, bytes);
    tenant->in[tier_of(index, memory)].common_bytes -= bytes;
}
