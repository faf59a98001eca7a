/* Room in a memory tier, by tenant. A block needs one range of bytes, and any pin can keep it from one, so no limit on
 * bytes would keep room for a tenant. What is reserved for it is a range of its own, and the rest is common. With the
 * store's lock, unless a function says otherwise. */
#ifndef HX_KVSTORE_INDEX_RESERVATION_H
#define HX_KVSTORE_INDEX_RESERVATION_H

#include "kvstore/index/block.h"

/* These two are called without the lock: once the memories are open, and once they are empty. */
hx_status hx_reservations_open(hx_index *index);
void hx_reservations_close(hx_index *index);

/* `memory` is an index of the store's. The most that one take could get there if all were free. */
uint64_t hx_memory_largest(const hx_index *index, const hx_tenant *tenant, uint32_t memory);
/* As hx_extents_take: from the tenant's reservation, or else from what is common, if it may. */
bool hx_memory_take(hx_index *index, hx_tenant *tenant, uint32_t memory, uint64_t bytes, uint64_t *offset_out);
void hx_memory_give_back(hx_index *index, hx_tenant *tenant, uint32_t memory, uint64_t offset, uint64_t bytes);

#endif
