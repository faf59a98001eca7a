/* Where new runs go: on the drives in turn, and on a full disk into the holes that eviction leaves. */
#ifndef HX_KVSTORE_PLACEMENT_H
#define HX_KVSTORE_PLACEMENT_H

#include "kvstore/state.h"

/* Makes an empty run for the leading blocks of `slots` that follow `parent`, evicting as needed. It has fewer slots
 * where the free space is in small pieces. HX_BUSY if reads are in the way, HX_NO_SPACE if nothing fits. With
 * `can_wait`, also HX_BUSY rather than evict a block while a colder one is still to be written. */
hx_status hx_place_run(hx_store *store, hx_namespace *space, const hx_key *parent, uint32_t slots, bool can_wait,
                       hx_run **run_out);
uint64_t hx_disk_free_bytes(const hx_store *store);
/* Before a run of new blocks is placed: evicts the tenant's own until its quota has room for them, or for fewer. */
hx_status hx_place_within_quota(hx_store *store, const hx_namespace *space, const hx_key *parent, uint32_t slots,
                                bool can_wait, uint32_t *slots_out);

#endif
