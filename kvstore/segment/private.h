/* The disk's state, for this folder's files alone. The store's lock guards it, and functions in this folder need that
 * lock unless they say otherwise. */
#ifndef HX_KVSTORE_SEGMENT_PRIVATE_H
#define HX_KVSTORE_SEGMENT_PRIVATE_H

#include "base/worker.h"
#include "kvstore/segment/commit.h"
#include "kvstore/segment/counters.h"
#include "kvstore/segment/data_dirs.h"
#include "kvstore/segment/disk.h"
#include "kvstore/segment/metadata/key_db.h"
#include "kvstore/segment/owner.h"
#include "kvstore/segment/segment.h"

typedef struct hx_catalog hx_catalog;
typedef struct hx_committer hx_committer;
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

/* Values of a segment's `syncs`, and the first count of a drive's. */
enum { HX_FOUND_AT_START = 0, HX_KNOWN_DURABLE = 1, HX_FIRST_SYNCS = 2 };

/* A drive's syncs are numbered, and run one at a time. See kvstore/segment/sync.h. */
typedef struct hx_drive_syncs {
    uint64_t asked, begun, ended;
    uint64_t needed;  /* the first that covers all the segments that have been written */
    uint64_t flushed; /* the last that succeeded */
    uint64_t durable; /* the last after which the catalog has been synced too */
    uint32_t failures;
    bool failed;    /* and no probe has succeeded since */
    bool in_flight; /* the drive has yet to answer one, which may have been given up */
    bool commits;   /* nobody waits to sync the catalog afterwards */
    hx_error answer;
    hx_wait_queue waiting[2]; /* by the parity of the number */
    hx_wait_queue idle;       /* for the close */
    hx_job job;               /* on the owner thread */
    bool posted;
} hx_drive_syncs;

/* A segment is sparse while at most three quarters of its slots are live. */
enum { HX_SPARSE_LISTS = 3 };

typedef struct hx_drive {
    hx_disk *disk;
    hx_arena *arena;

    uint64_t intact_bytes;          /* at the start: segments beyond this are gone */
    hx_worker *owner, *maintenance; /* see hx_drive_owner */
    hx_drive_syncs syncs;

    hx_link freed; /* room that waits for the catalog, oldest first; see kvstore/segment/space.h */
    uint64_t freed_bytes;
    uint64_t unrecorded_round; /* of the catalog's, until whose end some of its free room may not be written */
    uint64_t turn;             /* the lowest is next for a segment */

    hx_link sparse[HX_SPARSE_LISTS]; /* its segments with up to one, two and three quarters live */
    uint64_t dead_bytes;             /* in slots that have lost their blocks */
    hx_job compaction;
    bool compacting;
    int64_t compact_from_ns; /* after a round that failed */

    hx_drive_fault fault;
    unsigned failures;
    int64_t failures_until_ns;
    hx_job probe;
    bool reads_stalled, probing;
} hx_drive;

enum { HX_SLOTS_A_CLASS = 8 };

struct hx_disk {
    hx_lock *lock;
    const hx_store_options *options;
    hx_names *names;
    hx_disk_counters *counters;
    hx_disk_owner owner;

    hx_data_dirs dirs;
    hx_drive drives[HX_MAX_DRIVES]; /* in the same order */
    uint32_t drive_count;
    uint64_t turn;        /* of the drive that took the last segment */
    uint64_t drive_bytes; /* each one's room for segments */
    hx_path key_db_path;
    hx_key_db *key_db;     /* NULL if there is none to be had */
    hx_catalog *catalog;   /* NULL while recovering and closing, when changes need no record */
    hx_recovery *recovery; /* between the open and hx_disk_recover */
    struct hx_disk_loader *loader;
    hx_watchdog *watchdog;
    hx_committer *committer;               /* while the catalog's thread runs */
    uint64_t rounds_begun, recorded_round; /* of that thread; the second is the last that succeeded */
    hx_drive_fault catalog_fault;
    int64_t catalog_busy_ns; /* since when it has been writing, or 0 */
    hx_commit catalog_probe;
    uint64_t catalog_probe_asked; /* `probes_asked` when that began */
    bool catalog_probing;
    uint64_t probes_asked; /* by callers who would not wait for the next */
    hx_wait_queue probe_answers;
    bool exclusive;          /* see hx_disk_set_exclusive */
    hx_job clearing;         /* see kvstore/segment/defragment.h */
    uint64_t clearing_bytes; /* or 0 */
    uint64_t clearings;
    hx_error last_error;
    hx_link segments, cursors;
    const hx_segment *purging;    /* a purge waits until only it has this one pinned, */
    hx_wait_queue purge_unpinned; /* here */
    size_t segment_count;
    hx_link *spare_segments[HX_MAX_SEGMENT_SLOTS / HX_SLOTS_A_CLASS]; /* their memory, linked by `next` */
    uint64_t last_segment_id;

    /* What the catalog and the index may take of the budget, and their worst case for today's segments and contexts. */
    uint64_t metadata_budget_bytes;
    uint64_t segment_metadata_bytes;
    uint64_t catalog_slack_bytes; /* beside that, so that the catalog is seldom rewritten */
};

/* As much as tells the key database which segment is meant. */
static inline hx_segment_record hx_key_db_record(const hx_segment *segment)
{
    return (hx_segment_record){.id = segment->id, .slots = segment->slots, .header_checksum = segment->header_checksum};
}

static inline bool hx_is_quarantined(const hx_drive_fault *fault)
{
    return fault->cause.status != HX_OK;
}

/* The first takes this thread's error text for the cause; in drive_health.c. */
void hx_quarantine_begin(hx_disk *disk, hx_drive_fault *fault, hx_status status);
void hx_quarantine_end(hx_disk *disk, hx_drive_fault *fault);

/* In sync.c: the drive has stalled, so a sync that is under way is given up. */
void hx_drive_give_up_sync(hx_drive *drive);
/* In space.c: room that a segment has left, and a round of the catalog's thread that has succeeded. */
void hx_drive_free_room(hx_drive *drive, uint64_t offset, uint64_t bytes);
void hx_disk_note_recorded(hx_disk *disk, uint64_t round);

#endif
