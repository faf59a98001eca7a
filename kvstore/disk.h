/* The disk tier as a whole: its drives, how they share the budget, and the state of the threads that use them. */
#ifndef HX_KVSTORE_DISK_H
#define HX_KVSTORE_DISK_H

#include "kvstore/data_dirs.h"
#include "kvstore/state.h"
#include "kvstore/write_budget.h"

typedef struct hx_journal hx_journal;
typedef struct hx_reader hx_reader;
typedef struct hx_run_index hx_run_index;
typedef struct hx_watchdog hx_watchdog;
typedef struct hx_writer hx_writer;

/* What is wrong with a drive or the catalog; see kvstore/drive_health.h. Zeroed is nothing. */
typedef struct hx_ailment {
    hx_error cause;
    bool stalled;
    int64_t probe_ns, pause_ms; /* the next probe, and the time between them */
    int64_t trusted_from_ns;    /* a fault before this is a relapse */
    uint64_t probes_answered;   /* of the disk's `probes_asked` */
} hx_ailment;

typedef struct hx_drive {
    hx_store *store;
    hx_tier *tier;
    hx_reader *reader;
    uint64_t intact_bytes; /* at the start: runs beyond this are gone */
    hx_ailment ailment;
    unsigned strikes;
    int64_t strikes_until_ns;
    bool reads_stalled, probing, syncing;
    bool sync_failed; /* and no probe has succeeded since */
} hx_drive;

/* Runs are listed by how many quarters of their slots are live, rounded up. */
enum { HX_RUN_LISTS = 4 };

struct hx_disk {
    hx_data_dirs dirs;
    hx_drive drives[HX_MAX_DRIVES]; /* in the same order */
    uint32_t drive_count;
    uint32_t next_drive;  /* for a new run */
    uint64_t drive_bytes; /* each one's room for runs */
    hx_path index_path;
    hx_run_index *index; /* NULL if there is none to be had */
    hx_journal *journal; /* NULL while recovering and closing, when changes need no record */
    hx_writer *writer;
    hx_watchdog *watchdog;
    hx_ailment catalog;
    int64_t catalog_busy_ns; /* since when the writer's thread has been writing it, or 0 */
    bool copying;            /* that thread is waiting for a compaction's I/O */
    uint64_t probes_asked;   /* by callers who would not wait for the next */
    hx_error last_error;
    hx_link runs[HX_RUN_LISTS];
    size_t run_count;
    uint64_t last_run_id;
    uint32_t syncs; /* that made all runs so far durable */
    uint32_t failed_syncs;
    uint64_t dead_bytes;              /* in slots that have lost their blocks */
    uint64_t lost_blocks, lost_bytes; /* that the catalog listed, and the start did not find */
    hx_write_budget write_budget;
    /* What the catalog and the index may take of the budget, and their worst case for today's runs and contexts. */
    uint64_t metadata_budget_bytes;
    uint64_t run_metadata_bytes;
    uint64_t catalog_slack_bytes; /* beside that, so that the catalog is seldom rewritten */
};

/* These are called without the lock, when no other thread uses the store. A failed open still needs the close. */
hx_status hx_disk_open(hx_store *store);
void hx_disk_close(hx_store *store);

#endif
