/* Gets back the space of slots that have lost their blocks while others in their segment live on, as a shared prefix
 * outlives the context that brought it. The survivors are copied to new segments, the emptiest segment's first. With
 * the store's lock, unless a function says otherwise. */
#ifndef HX_KVSTORE_SEGMENT_COMPACTION_H
#define HX_KVSTORE_SEGMENT_COMPACTION_H

#include "kvstore/segment/segment.h"

/* Once the disk is nearly full: starts a round on the maintenance thread of each drive of which enough is dead. False
 * if it started none. */
bool hx_compaction_start(hx_disk *disk);
/* The drives that are in such a round. */
uint32_t hx_compacting_drives(const hx_disk *disk);

/* ---- These wait for I/O, and let go of the lock meanwhile. */

/* One bounded round over all drives. HX_BUSY, without a message, if it could move nothing. */
hx_status hx_compact(hx_disk *disk);
/* The same for segments that the caller has chosen and pinned. Those that still have blocks need another round. */
hx_status hx_move_segments(hx_disk *disk, hx_segment *const *segments, size_t segment_count);
/* As many rounds as it takes to leave a pinned segment without a block. HX_BUSY, without a message, if there is no
 * room. */
hx_status hx_empty_segment(hx_disk *disk, hx_segment *segment);

#endif
