/* The free space of the drives that are not quarantined. With the store's lock. */
#ifndef HX_KVSTORE_SEGMENT_SPACE_H
#define HX_KVSTORE_SEGMENT_SPACE_H

#include "kvstore/segment/segment.h"

uint64_t hx_disk_free_bytes(const hx_disk *disk);
/* How many slots, up to `most`, one segment could have now. */
uint32_t hx_disk_slots_that_fit(const hx_disk *disk, const hx_namespace_spec *spec, uint32_t most);
/* An empty segment with one pin, on the next drive that has room. HX_NO_SPACE, without a message, if none has. */
hx_status hx_disk_allocate(hx_disk *disk, hx_namespace *space, uint32_t slots, hx_segment **segment_out);

#endif
