/* Where new segments go: on the drive that has least to write, and on a full disk into the holes that eviction leaves.
 * With the store's lock, which a long eviction lets go of meanwhile. */
#ifndef HX_KVSTORE_TRANSFER_PLACEMENT_H
#define HX_KVSTORE_TRANSFER_PLACEMENT_H

#include "kvstore/segment/segment.h"
#include "kvstore/transfer/chain.h"

typedef struct hx_placing {
    hx_namespace *space;
    const hx_key *parent; /* or NULL */
    uint32_t slots;
    uint32_t drives;              /* that can take a write now */
    const uint64_t *queued_bytes; /* see hx_disk_allocate */
    bool has_idle_drive;
    bool can_wait; /* HX_BUSY, rather than evict a block while a colder one is still to be written */
    /* Unless NULL: where plenty is free but no hole takes a block, HX_BUSY and the size of a hole to clear. */
    uint64_t *hole_bytes_out;
} hx_placing;

/* Makes an empty segment for the leading blocks of `slots` that follow `parent`, evicting as needed. It has fewer slots
 * where the free space is in small pieces. HX_BUSY if reads are in the way or the room is on other drives, HX_NO_SPACE
 * if nothing fits. */
hx_status hx_place_segment(hx_transfers *transfers, const hx_placing *placing, hx_segment **segment_out);
/* Before a segment of new blocks is placed: evicts the tenant's own until its quota has room for them, or for fewer. */
hx_status hx_place_within_quota(hx_transfers *transfers, hx_placing *placing);
/* After it: keeps a little of a disk that has filled up free, so that later writes need not wait for the catalog. */
void hx_place_ahead(hx_transfers *transfers, const hx_placing *placing);

#endif
