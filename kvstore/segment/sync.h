/* Syncs of the drives. For the writer's thread, with the store's lock, which a sync lets go of meanwhile. */
#ifndef HX_KVSTORE_SEGMENT_SYNC_H
#define HX_KVSTORE_SEGMENT_SYNC_H

#include "kvstore/segment/segment.h"

/* Makes the writes that have completed survive a power cut, and lets go of the lock meanwhile. A drive that fails or
 * stalls is quarantined, and left out from then on: after a failure the caller must drop the unsynced segments. */
hx_status hx_disk_sync(hx_disk *disk);
/* Makes the segments that have been written durable: first their bytes, and then their records. */
hx_status hx_disk_sync_segments(hx_disk *disk);
/* Waits until the records so far survive the process, and with `durably` a power cut. */
hx_status hx_disk_commit(hx_disk *disk, bool durably);
/* A write that was under way when this rose may be lost, though it reported no error. */
uint32_t hx_disk_failed_syncs(const hx_disk *disk);

#endif
