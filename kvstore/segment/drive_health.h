/* Which drives may take new segments. One that fails repeatedly, is full or stalls is quarantined: what it holds stays
 * in the index and is still read, and it is taken back when a probe succeeds (kvstore/segment/probe.h). The catalog can
 * be quarantined in the same way, and then no drive takes segments, since none could be recorded. With the store's
 * lock, unless a function says otherwise. */
#ifndef HX_KVSTORE_SEGMENT_DRIVE_HEALTH_H
#define HX_KVSTORE_SEGMENT_DRIVE_HEALTH_H

#include "kvstore/segment/segment.h"

/* Counts a read or write that failed, with this thread's error text for the cause. */
void hx_drive_note_failure(hx_disk *disk, uint32_t drive, hx_status status);
/* The result of a write to the catalog, good or bad. */
void hx_catalog_note(hx_disk *disk, hx_status status);

/* Fails, with the cause, if no drive can take a segment. */
hx_status hx_disk_check_writable(const hx_disk *disk);
/* The same if any drive is quarantined. */
hx_status hx_disk_check_all(const hx_disk *disk);
/* The same if there is no use in waiting for any write: the catalog has stalled, or a drive has while the disk is
 * exclusive. */
hx_status hx_disk_check_unblocked(const hx_disk *disk);

/* Sets of drives. */
uint32_t hx_disk_healthy_drives(const hx_disk *disk);
uint32_t hx_disk_stalled_drives(const hx_disk *disk);
bool hx_drive_is_quarantined(const hx_disk *disk, uint32_t drive);
bool hx_drive_reads_stalled(const hx_disk *disk, uint32_t drive);
/* A value that changes when drives' blocks go offline or come back. */
uint64_t hx_disk_drive_states(const hx_disk *disk);

/* Counts and logs a failure that keeps blocks from the disk. Passes the status on, which may be HX_OK. */
hx_status hx_disk_note_write_error(hx_disk *disk, hx_status status);
/* A write was given up because this drive has stalled. */
void hx_disk_note_stalled_write(hx_disk *disk, uint32_t drive);
/* For a wait that has reached its deadline. */
static inline hx_status hx_disk_time_out(void)
{
    return HX_FAIL(HX_TIMEOUT, "the disk did not finish writing before the deadline");
}
/* Why the last failed write failed. */
hx_status hx_disk_last_error(const hx_disk *disk);

#endif
