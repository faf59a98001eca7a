/* Joins holes that are each too small for a block, where segments that cannot be evicted lie between them. With the
 * store's lock, unless a function says otherwise. */
#ifndef HX_KVSTORE_SEGMENT_DEFRAGMENT_H
#define HX_KVSTORE_SEGMENT_DEFRAGMENT_H

#include "kvstore/segment/segment.h"

/* Starts one bounded round on a maintenance thread, which moves the segments out of a nearly empty range of this size.
 * One at a time. */
void hx_clear_hole_start(hx_disk *disk, uint64_t bytes);
bool hx_is_clearing_hole(const hx_disk *disk);

#endif
