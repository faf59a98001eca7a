/* Gets back the space of slots that have lost their blocks while others in their segment live on, as a shared prefix
 * outlives the context that brought it. The survivors are copied to new segments, the emptiest segment's first. With
 * the store's lock, unless a function says otherwise. */
#ifndef HX_KVSTORE_SEGMENT_COMPACTION_H
#define HX_KVSTORE_SEGMENT_COMPACTION_H

#include "kvstore/segment/segment.h"

/* Whether the disk is nearly full, and enough of it is dead. */
bool hx_compaction_is_due(const hx_disk *disk);
/* One bounded round, on the writer's thread, letting go of the lock meanwhile. HX_BUSY, without a message, if it could
 * move nothing. */
hx_status hx_compact(hx_disk *disk);
/* The same for segments that the caller has chosen and pinned. Those that still have blocks need another round. */
hx_status hx_move_segments(hx_disk *disk, hx_segment *const *segments, size_t segment_count);
/* As many rounds as it takes to leave a pinned segment without a block. HX_BUSY, without a message, if there is no
 * room. */
hx_status hx_empty_segment(hx_disk *disk, hx_segment *segment);

#endif
