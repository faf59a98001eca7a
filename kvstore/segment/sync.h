/* Syncs of the drives. Each drive's owner thread runs its own, and one sync serves all who had asked when it began. A
 * drive that fails or stalls in one is quarantined, loses its unsynced segments, and is left out until a probe
 * succeeds. With the store's lock, which those that wait let go of meanwhile. */
#ifndef HX_KVSTORE_SEGMENT_SYNC_H
#define HX_KVSTORE_SEGMENT_SYNC_H

#include "kvstore/segment/commit.h"

/* Makes the segments that have been written to these drives survive a power cut. Only drives that have new ones are
 * synced. A durable commit afterwards makes them count as synced. */
hx_status hx_drives_flush(hx_disk *disk, uint32_t drives, int64_t deadline_ns);
/* The same for all drives, with that commit, and without waiting. */
void hx_disk_flush_soon(hx_disk *disk);
/* Syncs every drive, for writes of any kind. The second then makes a durable commit. */
hx_status hx_disk_sync(hx_disk *disk);
hx_status hx_disk_sync_segments(hx_disk *disk);
/* For a probe: syncs the drive even if it has failed. */
hx_status hx_drive_sync_again(hx_disk *disk, uint32_t drive);
/* At the close: until the drives have answered. */
void hx_disk_await_syncs(hx_disk *disk);

/* The system reports a lost write to only one sync, which may be anybody's. So take this count before a write, and
 * check it before relying on the write. */
uint32_t hx_drive_failed_syncs(const hx_disk *disk, uint32_t drive);
hx_status hx_drive_check_kept(const hx_disk *disk, uint32_t drive, uint32_t failed_syncs);

#endif
