/* Fits the disk into a budget that has been lowered: the policy's victims go, and the segments that lie beyond the new
 * end of a file are moved before it is cut. A crash meanwhile loses nothing more. With the store's lock, unless a
 * function says otherwise. */
#ifndef HX_KVSTORE_SEGMENT_SHRINK_H
#define HX_KVSTORE_SEGMENT_SHRINK_H

#include "kvstore/segment/segment.h"

/* After recovery, before the disk's threads start. */
hx_status hx_disk_shrink(hx_disk *disk);
bool hx_disk_must_shrink(const hx_disk *disk);

#endif
