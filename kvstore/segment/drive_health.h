/* Which drives may take new segments. One that fails repeatedly, is full or stalls is quarantined: what it holds stays
 * in the index and is still read, and it is taken back when a probe succeeds (kvstore/segment/probe.h). The catalog can
 * ail in the same way, and then no drive takes segments, since none could be recorded. */
#ifndef HX_KVSTORE_SEGMENT_DRIVE_HEALTH_H
#define HX_KVSTORE_SEGMENT_DRIVE_HEALTH_H

#include "kvstore/segment/disk.h"

static inline bool hx_is_quarantined(const hx_drive_fault *fault)
{
    return fault->cause.status != HX_OK;
}

/* These three take this thread's error text for the cause. The first counts a read or write that failed. */
void hx_drive_note_failure(hx_store *store, uint32_t drive, hx_status status);
void hx_quarantine_begin(hx_store *store, hx_drive_fault *fault, hx_status status);
/* The result of a write to the catalog, good or bad. */
void hx_catalog_note(hx_store *store, hx_status status);
void hx_quarantine_end(hx_store *store, hx_drive_fault *fault);

/* Fails, with the cause, if no drive can take a segment. */
hx_status hx_disk_check_writable(const hx_disk *disk);
/* The same if any drive is quarantined. */
hx_status hx_disk_check_all(const hx_disk *disk);
/* The same if the writer's thread is itself caught in a stall, so that there is no use in waiting for it. */
hx_status hx_disk_check_unblocked(const hx_disk *disk);

/* Makes the writes that have completed survive a power cut, and lets go of the lock meanwhile. A drive that fails or
 * stalls is quarantined, and left out from then on: after a failure the caller must drop the unsynced segments. */
hx_status hx_disk_sync(hx_store *store);

/* ---- Blocks that cannot be read now. They stay on disk, since the fault may pass, until a new copy has been written.
 */

void hx_block_mark_unreadable(hx_block *block);
/* Its copy on disk failed its last read, or is on a drive whose reads have stalled. */
bool hx_block_is_unreadable(const hx_store *store, const hx_block *block);
/* And no other tier has it, so a write may supply its bytes again. */
bool hx_block_wants_bytes(const hx_store *store, const hx_block *block);
/* And its drive is still quarantined, so it counts as a miss. */
bool hx_block_is_offline(const hx_store *store, const hx_block *block);

#endif
