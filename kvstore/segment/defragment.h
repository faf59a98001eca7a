/* Joins holes that are each too small for a block, where segments that cannot be evicted lie between them. With the
 * store's lock, unless a function says otherwise. */
#ifndef HX_KVSTORE_SEGMENT_DEFRAGMENT_H
#define HX_KVSTORE_SEGMENT_DEFRAGMENT_H

#include "kvstore/segment/segment.h"

/* Moves the segments out of the emptiest range of this size. One bounded round, on the writer's thread, letting go of
 * the lock meanwhile. HX_BUSY, without a message, if it could move nothing. */
hx_status hx_clear_hole(hx_disk *disk, uint64_t bytes);

#endif
