/* The disk's state, for this folder's files alone. The store's lock guards it, and functions in this folder need that
 * lock unless they say otherwise. */
#ifndef HX_KVSTORE_SEGMENT_PRIVATE_H
#define HX_KVSTORE_SEGMENT_PRIVATE_H

#include "kvstore/segment/counters.h"
#include "kvstore/segment/data_dirs.h"
#include "kvstore/segment/disk.h"
#include "kvstore/segment/key_db.h"
#include "kvstore/segment/owner.h"
#include "kvstore/segment/segment.h"

typedef struct hx_catalog hx_catalog;
typedef struct hx_recovery hx_recovery;
typedef struct hx_watchdog hx_watchdog;

/* What is wrong with a drive or the catalog; see kvstore/segment/drive_health.h. Zeroed is nothing. */
typedef struct hx_drive_fault {
    hx_error cause;
    bool stalled;
    int64_t probe_ns, pause_ms; /* the next probe, and the time between them */
    int64_t trusted_from_ns;    /* a fault before this is a relapse */
    uint64_t probes_answered;   /* of the disk's `probes_asked` */
} hx_drive_fault;

/* A segment is sparse while at most three quarters of its slots are live. */
enum { HX_SPARSE_LISTS = 3 };

typedef struct hx_drive {
    hx_disk *disk;
    hx_arena *arena;

    uint64_t intact_bytes;           /* at the start: segments beyond this are gone */
    hx_link sparse[HX_SPARSE_LISTS]; /* its segments with up to one, two and three quarters live */
    hx_drive_fault fault;
    unsigned failures;
    int64_t failures_until_ns;
    bool reads_stalled, probing, syncing;
    bool sync_failed; /* and no probe has succeeded since */
} hx_drive;

struct hx_disk {
    hx_lock *lock;
    const hx_store_options *options;
    hx_names *names;
    hx_disk_counters *counters;
    hx_disk_owner owner;

    hx_data_dirs dirs;
    hx_drive drives[HX_MAX_DRIVES]; /* in the same order */
    uint32_t drive_count;
    uint32_t next_drive;  /* for a new segment */
    uint64_t drive_bytes; /* each one's room for segments */
    hx_path key_db_path;
    hx_key_db *key_db;     /* NULL if there is none to be had */
    hx_catalog *catalog;   /* NULL while recovering and closing, when changes need no record */
    hx_recovery *recovery; /* between the open and hx_disk_recover */
    hx_watchdog *watchdog;
    hx_drive_fault catalog_fault;
    int64_t catalog_busy_ns; /* since when the writer's thread has been writing it, or 0 */
    bool copying;            /* that thread is waiting for a compaction's I/O */
    uint64_t probes_asked;   /* by callers who would not wait for the next */
    hx_error last_error;
    hx_link segments, cursors;
    const hx_segment *purging;    /* a purge waits until only it has this one pinned, */
    hx_wait_queue purge_unpinned; /* here */
    size_t segment_count;
    uint64_t last_segment_id;
    uint32_t syncs; /* that made all segments so far durable */
    uint32_t failed_syncs;
    uint64_t dead_bytes; /* in slots that have lost their blocks */

    /* What the catalog and the index may take of the budget, and their worst case for today's segments and contexts. */
    uint64_t metadata_budget_bytes;
    uint64_t segment_metadata_bytes;
    uint64_t catalog_slack_bytes; /* beside that, so that the catalog is seldom rewritten */
};

static inline bool hx_is_quarantined(const hx_drive_fault *fault)
{
    return fault->cause.status != HX_OK;
}

/* The first takes this thread's error text for the cause; in drive_health.c. */
void hx_quarantine_begin(hx_disk *disk, hx_drive_fault *fault, hx_status status);
void hx_quarantine_end(hx_disk *disk, hx_drive_fault *fault);

#endif
