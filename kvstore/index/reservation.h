/* Keeps memory for the tenants that have quotas. On a device a block needs one range of bytes, and any pin can keep it
 * from one, so a tenant has a range of its own there. In DRAM any free bytes will do, so a reservation is only a count:
 * others may cache blocks in it, but may not hold them, by a pin or a name. With the store's lock, unless a function
 * says otherwise. */
#ifndef HX_KVSTORE_INDEX_RESERVATION_H
#define HX_KVSTORE_INDEX_RESERVATION_H

#include "kvstore/index/block.h"

/* These two are called without the lock: once the memories are open, and once they are empty. */
hx_status hx_reservations_open(hx_index *index);
void hx_reservations_close(hx_index *index);

/* The most that one take could get there if all were free. */
uint64_t hx_device_largest(const hx_index *index, const hx_tenant *tenant, uint32_t device);
/* As hx_extents_take: from the tenant's reservation, or else from what is common, if it may. */
bool hx_device_take(hx_index *index, hx_tenant *tenant, uint32_t device, uint64_t bytes, uint64_t *offset_out);
void hx_device_give_back(hx_index *index, hx_tenant *tenant, uint32_t device, uint64_t offset, uint64_t bytes);

/* What a tenant is about to add to its DRAM. A new copy is both used and pinned. */
typedef struct hx_hold {
    uint64_t used_bytes, pinned_bytes, named_bytes;
} hx_hold;

/* Whether that fits beside what is held already, and leaves the other tenants their reservations. */
bool hx_dram_may_hold(const hx_index *index, const hx_tenant *tenant, hx_hold more);

#endif
