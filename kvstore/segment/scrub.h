/* A power cut can keep a segment's record and lose its write, or keep a later write to its room and lose the record of
 * its eviction. Its room then holds bytes of blocks that no record places there, which a purge would miss. So segments
 * that were found after a crash are `unchecked` until they have been read whole; a clean stop records which still are.
 * With the store's lock, unless a function says otherwise. */
#ifndef HX_KVSTORE_SEGMENT_SCRUB_H
#define HX_KVSTORE_SEGMENT_SCRUB_H

#include "kvstore/segment/segment.h"

/* One bounded round of a task, from the cursor on, letting go of the lock meanwhile. A segment with bytes that are not
 * its own loses its damaged blocks, and the others move out. Once `done_out` is set, no unchecked segment has a block.
 */
hx_status hx_scrub(hx_disk *disk, hx_segment_cursor *cursor, bool *done_out);

#endif
