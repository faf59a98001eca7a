/* The disk tier as a whole: its drives, how they share the budget, and its start and stop. It stores segments and knows
 * nothing of the index; see kvstore/segment/owner.h. */
#ifndef HX_KVSTORE_SEGMENT_DISK_H
#define HX_KVSTORE_SEGMENT_DISK_H

#include "base/wait_queue.h"
#include "base/worker.h"
#include "kvstore/segment/counters.h"
#include "kvstore/segment/owner.h"
#include "kvstore/segment/segment.h"

typedef struct hx_disk_sizes {
    uint32_t drive_count;
    uint64_t drive_bytes;    /* each one's room for segments */
    uint64_t metadata_bytes; /* what the catalog, the key database and named contexts' files may take */
} hx_disk_sizes;

/* ---- The start, in this order, and the stop. Without the lock, when no other thread uses the store. */

/* Locks the data directories, and adds the catalog's names. Changes nothing that a store has left there. It borrows its
 * arguments until the close. */
hx_status hx_disk_open(const hx_store_options *options, hx_lock *lock, hx_names *names, hx_disk_counters *counters,
                       hx_disk **disk_out);
void hx_disk_set_owner(hx_disk *disk, const hx_disk_owner *owner);
/* Once named contexts have pinned their blocks, which take `pinned_bytes` of at most `pin_limit_bytes`. Refuses if
 * going on could lose some. Otherwise it opens the drives, and hands the segments that it finds to the owner. */
hx_status hx_disk_recover(hx_disk *disk, uint64_t pinned_bytes, uint64_t pin_limit_bytes);
/* After the owner's reads and writes have ended. `served`: the start succeeded, and not for an inspector. Takes
 * NULL. */
void hx_disk_close(hx_disk *disk, bool served);

/* ---- With the lock. */

/* While it is set, one thread alone places and moves segments, as at the start: a segment's room is free as soon as the
 * segment is, and a stall of any drive may hold that thread. Setting it may let go of the lock. */
void hx_disk_set_exclusive(hx_disk *disk, bool exclusive);
/* After the owner's last write: waits for compactions and probes, syncs all, and records that the stop was clean. */
void hx_disk_finish(hx_disk *disk);

/* ---- These need no lock. */

/* Each drive has two threads. Its owner orders its reads, writes and syncs, and never waits for I/O. The other runs
 * what does wait: compaction, probes and the like. */
hx_worker *hx_drive_owner(const hx_disk *disk, uint32_t drive);
hx_worker *hx_drive_maintenance(const hx_disk *disk, uint32_t drive);

uint32_t hx_disk_drive_count(const char *const *data_dirs);
/* See hx_store_default_disk_bytes. */
uint64_t hx_disk_default_bytes(const char *const *data_dirs);
hx_disk_sizes hx_disk_sizes_of(const hx_disk *disk);
hx_disk_counters *hx_disk_counters_of(const hx_disk *disk);
/* The data directory that holds the catalog. */
const char *hx_disk_first_dir(const hx_disk *disk);
/* For the user: how the drives are reached. */
const char *hx_disk_io_method(const hx_disk *disk);

#endif
