/* Finds out whether a drive works: its maintenance thread writes a sector of its free space, syncs it and reads it
 * back. With the store's lock, which those that wait let go of meanwhile. */
#ifndef HX_KVSTORE_SEGMENT_PROBE_H
#define HX_KVSTORE_SEGMENT_PROBE_H

#include "kvstore/segment/segment.h"

/* At the start: probes every drive, and quarantines those that fail. */
void hx_probe_all(hx_disk *disk);
/* Starts the probes that are due, and lowers `*wake_ns` to the next. It does not wait. */
void hx_probe_quarantined(hx_disk *disk, int64_t *wake_ns);
/* Fails, with the cause, if no drive can take a segment even after a probe now. It waits for no drive that has
 * stalled. */
hx_status hx_probe_await_writable(hx_disk *disk, int64_t deadline_ns);

#endif
