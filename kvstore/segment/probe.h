/* Finds out whether a drive works: writes a sector of its free space, syncs it and reads it back. With the store's
 * lock, unless a function says otherwise. */
#ifndef HX_KVSTORE_SEGMENT_PROBE_H
#define HX_KVSTORE_SEGMENT_PROBE_H

#include "kvstore/segment/segment.h"

/* All of these may let go of the lock meanwhile. */

/* At the start: probes every drive, and quarantines those that fail. */
void hx_probe_all(hx_disk *disk);
/* For the writer's thread: starts the probes that are due. If there are none, it lowers `*wake_ns` to the next. */
bool hx_probe_quarantined(hx_disk *disk, int64_t *wake_ns);
/* Fails, with the cause, if no drive can take a segment even after a probe now. It waits for no drive that has
 * stalled. */
hx_status hx_probe_await_writable(hx_disk *disk, int64_t deadline_ns);
/* At the close. */
void hx_probe_finish(hx_disk *disk);

#endif
