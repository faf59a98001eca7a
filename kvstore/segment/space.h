/* The free space of the drives that are not quarantined, and which of them takes a segment. With the store's lock.
 *
 * A segment's room may be written over only once the catalog has recorded its end. Until then it counts as free, but is
 * handed out only after a reclaim. So while other room is free, no write waits for the catalog. */
#ifndef HX_KVSTORE_SEGMENT_SPACE_H
#define HX_KVSTORE_SEGMENT_SPACE_H

#include "kvstore/segment/segment.h"

uint64_t hx_disk_free_bytes(const hx_disk *disk);
/* The same, but each drive counts for this much at most. */
uint64_t hx_disk_free_bytes_up_to(const hx_disk *disk, uint64_t drive_bytes);
/* Less than an eighth is free. */
bool hx_disk_is_nearly_full(const hx_disk *disk);
/* How many slots, up to `most`, one segment could have now on one of these drives. */
uint32_t hx_disk_slots_that_fit(const hx_disk *disk, uint32_t drives, const hx_namespace_spec *spec, uint32_t most);

/* An empty segment with one pin, on one of `drives` that has room: that with the least of `queued_bytes`, which has an
 * entry for each drive. Among equals they take turns, and one with more free space gets more of them. HX_NO_SPACE,
 * without a message, if none has room. */
hx_status hx_disk_allocate(hx_disk *disk, uint32_t drives, const uint64_t *queued_bytes, hx_namespace *space,
                           uint32_t slots, hx_segment **segment_out);

/* Makes the room of one segment that has gone available early. False if there is none. */
bool hx_disk_reclaim(hx_disk *disk);
/* Lets go of the lock meanwhile. */
void hx_disk_reclaim_all(hx_disk *disk);
/* Whether a segment that has just been given room on this drive may be written only after a commit. */
bool hx_drive_needs_commit(const hx_disk *disk, uint32_t drive);

#endif
