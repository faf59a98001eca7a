#include "kvstore/index/reservation.h"

#include "kvstore/index/private.h"

#include <stdlib.h>

/* A tenant's range of one device. Zeroed is none. */
typedef struct hx_reservation {
    uint64_t offset;
    hx_extents extents; /* from that offset */
} hx_reservation;

/* Each device has an equal part of the reservation. */
static hx_status reserve(hx_index *index, hx_tenant *tenant, uint32_t device)
{
    hx_extents *whole = &index->devices[device]->extents;
    hx_reservation *own = &index->reservations[tenant->number * index->device_count + device];
    uint64_t bytes = (uint64_t)((unsigned __int128)tenant->in[HX_DEVICE].reserved_bytes * whole->capacity_bytes /
                                index->options->device_bytes / index->device_count);
    uint64_t taken = HX_MIN(hx_round_up(bytes, whole->alignment), hx_extents_largest(whole));
    if (!taken || !hx_extents_take(whole, taken, &own->offset))
        return HX_OK;
    index->reserved_bytes[device] += taken;
    return hx_extents_init(&own->extents, taken, whole->alignment);
}

hx_status hx_reservations_open(hx_index *index)
{
    if (!(index->reservations =
              calloc((size_t)index->tenants->count * index->device_count + 1, sizeof *index->reservations)))
        return HX_OUT_OF_MEMORY();
    for (hx_tenant *tenant = index->tenants->items; tenant < index->tenants->items + index->tenants->count; tenant++) {
        index->reserved_dram_bytes += tenant->in[HX_DRAM].reserved_bytes;
        for (uint32_t device = 0; device < index->device_count; device++)
            HX_TRY(reserve(index, tenant, device));
    }
    return HX_OK;
}

void hx_reservations_close(hx_index *index)
{
    for (size_t i = 0; index->reservations && i < (size_t)index->tenants->count * index->device_count; i++)
        hx_extents_destroy(&index->reservations[i].extents);
    free(index->reservations);
}

/* NULL if it has none there. */
static hx_reservation *reservation_of(const hx_index *index, const hx_tenant *tenant, uint32_t device)
{
    hx_reservation *own = &index->reservations[tenant->number * index->device_count + device];
    return own->extents.capacity_bytes ? own : NULL;
}

uint64_t hx_device_largest(const hx_index *index, const hx_tenant *tenant, uint32_t device)
{
    const hx_reservation *own = reservation_of(index, tenant, device);
    uint64_t common_bytes = index->devices[device]->extents.capacity_bytes - index->reserved_bytes[device];
    return HX_MAX(own ? own->extents.capacity_bytes : 0, tenant->in[HX_DEVICE].confined ? 0 : common_bytes);
}

bool hx_device_take(hx_index *index, hx_tenant *tenant, uint32_t device, uint64_t bytes, uint64_t *offset_out)
{
    hx_reservation *own = reservation_of(index, tenant, device);
    if (own && hx_extents_take(&own->extents, bytes, offset_out)) {
        *offset_out += own->offset;
        return true;
    }
    hx_tenant_usage *usage = &tenant->in[HX_DEVICE];
    if (usage->confined || !hx_extents_take(&index->devices[device]->extents, bytes, offset_out))
        return false;
    usage->common_bytes += bytes;
    return true;
}

void hx_device_give_back(hx_index *index, hx_tenant *tenant, uint32_t device, uint64_t offset, uint64_t bytes)
{
    hx_reservation *own = reservation_of(index, tenant, device);
    if (own && offset - own->offset < own->extents.capacity_bytes) {
        hx_extents_give_back(&own->extents, offset - own->offset, bytes);
        return;
    }
    hx_extents_give_back(&index->devices[device]->extents, offset, bytes);
    tenant->in[HX_DEVICE].common_bytes -= bytes;
}

/* The most of its DRAM that could not be evicted, beyond its reservation. A block that is both pinned and named counts
 * twice, as far as the tenant has others. */
static uint64_t common_dram_held(const hx_tenant_usage *own, hx_hold more)
{
    uint64_t pinned = own->held_bytes + more.pinned_bytes,
             used = HX_MIN(own->used_bytes + more.used_bytes, own->quota_bytes);
    uint64_t held = HX_MIN(pinned + own->pinned_bytes + more.named_bytes, HX_MAX(used, pinned));
    return held - HX_MIN(held, own->reserved_bytes);
}

bool hx_dram_may_hold(const hx_index *index, const hx_tenant *tenant, hx_hold more)
{
    uint64_t capacity = hx_dram_or_buffer_bytes(index->options), common = capacity - index->reserved_dram_bytes;
    uint64_t pinned = index->pinned_dram_bytes + more.pinned_bytes;
    const hx_tenant_usage *own = &tenant->in[HX_DRAM];
    if (pinned > capacity || own->held_bytes + more.pinned_bytes > own->quota_bytes)
        return false;
    if (!index->reserved_dram_bytes || pinned + hx_index_named_bytes(index, HX_DRAM) + more.named_bytes <= common)
        return true;
    uint64_t held = common_dram_held(own, more);
    if (held == common_dram_held(own, (hx_hold){0}))
        return true;
    for (const hx_tenant *other = index->tenants->items; other < index->tenants->items + index->tenants->count; other++)
        held += other == tenant ? 0 : common_dram_held(&other->in[HX_DRAM], (hx_hold){0});
    return held <= common;
}
