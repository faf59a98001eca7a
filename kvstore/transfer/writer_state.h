/* What the writer's files share. writer.c keeps the queue, and writer_waits.c those who wait for it. writer_thread.c
 * gives each batch its place on a drive, and drive_writer.c sees it through from there. The store's lock guards it all,
 * unless a comment says otherwise. */
#ifndef HX_KVSTORE_TRANSFER_WRITER_STATE_H
#define HX_KVSTORE_TRANSFER_WRITER_STATE_H

#include "kvstore/transfer/chain.h"
#include "kvstore/transfer/private.h"
#include "kvstore/transfer/write_batch.h"
#include "kvstore/transfer/writer.h"

#include <pthread.h>

enum { HX_OPEN_BATCH_BUCKETS = 1024 };

typedef struct hx_writer_task {
    hx_link link;
    hx_task_function *run;
    void *argument;
    bool started, done;
    hx_wait_queue caller;
    hx_error result;
} hx_writer_task;

typedef struct hx_drive_writer {
    hx_link inflight; /* of batches */
    size_t inflight_count;
    /* The owner thread's own: */
    hx_arena *staging;
    hx_link unstaged; /* batches that wait for room in it */
} hx_drive_writer;

/* Walks the ready batches, and outlasts the lock. `next` is NULL when it is not in use. */
typedef struct hx_queue_scan {
    hx_link *next;
} hx_queue_scan;

typedef struct hx_writer {
    hx_transfers *transfers;
    pthread_t thread;
    hx_wait_queue has_work;
    bool woken, stopping;

    /* A queued batch is in one of these two, and also in a bucket by its last key while it can take more blocks. */
    hx_link lingering; /* soonest first */
    hx_link ready;
    hx_link open[HX_OPEN_BATCH_BUCKETS];
    hx_link latest;     /* the one open batch that is in no bucket yet, as the next block most likely continues it */
    hx_link unfinished; /* queued or in flight, in order of ticket */
    uint64_t last_ticket;
    size_t durable_puts; /* that are open */
    hx_queue_scan lesser, dropping;
    uint64_t dropping_ticket; /* the last that the second is for */
    bool dropping_all;

    hx_drive_writer drives[HX_MAX_DRIVES];
    uint64_t inflight_bytes[HX_MAX_DRIVES];
    size_t inflight_count;
    size_t stuck_count; /* abandoned on a drive that has stalled, and no longer counted as in flight */
    hx_worker *workers;
    bool stalled;        /* the in-flight batches have been abandoned, and no drive has finished its own since */
    bool staging_leaked; /* a device that was given up for hung may yet write to it */

    hx_link waiting_puts, waiting_drains, tasks; /* each in order of arrival */
    uint32_t starts_before_task;                 /* so that writes go on between tasks */
    int64_t sync_due_ns;                         /* INT64_MAX if nothing has been written since the last */
    int64_t blocked_until_ns; /* reads are in the way of the queue, whose cache writes are dropped then; or 0 */
    unsigned compactions;     /* rounds since a batch last had its turn */
    bool hurried, saving_budget;
    hx_commit budget_saver;
} hx_writer;

static inline hx_write_batch *batch_at(hx_link *link)
{
    return HX_CONTAINER(link, hx_write_batch, link);
}

static inline uint64_t spent_bytes(const hx_transfers *transfers)
{
    return transfers->disk_counters->written_bytes + transfers->counters->dirty_bytes;
}

/* ---- writer.c */

/* What a put wants of the limit on dirty bytes, and what is kept for those that came before it. */
typedef struct hx_dirty_claim {
    const hx_tenant *tenant;
    hx_tier source;
    uint64_t bytes;
    uint64_t ahead_bytes;
    const hx_tenant *ahead_tenant; /* the first of those */
} hx_dirty_claim;

bool hx_writer_has_room(const hx_writer *writer, const hx_dirty_claim *claim);
/* As hx_writer_add. The caller sets the claim's last two fields, and after false it has the others. */
bool hx_writer_try_add(const hx_chain *chain, size_t depth, bool durable, hx_dirty_claim *claim);
void hx_writer_dequeue(hx_writer *writer, hx_write_batch *batch);
/* To the front. */
void hx_writer_requeue(hx_writer *writer, hx_write_batch *batch);
void hx_writer_make_ready(hx_writer *writer, hx_write_batch *batch);
void hx_writer_make_all_ready(hx_writer *writer);
/* Frees a batch that is neither queued nor in flight, as hx_write_batch_finish does. */
void hx_writer_end_batch(hx_writer *writer, hx_write_batch *batch, bool written);
bool hx_writer_is_awaited(const hx_writer *writer, const hx_write_batch *batch);
/* NULL at the end. */
hx_write_batch *hx_queue_scan_next(hx_writer *writer, hx_queue_scan *scan);
/* Starts to drop the queued batches that nobody awaits, or all. The second goes on until the lock is due. */
void hx_writer_start_dropping(hx_writer *writer, bool all);
void hx_writer_drop_some(hx_writer *writer);
/* The healthy drives that have fewer batches and bytes in flight than these. */
uint32_t hx_writer_drives_below(const hx_writer *writer, size_t batches, uint64_t bytes);

/* ---- writer_waits.c */

/* Wakes the puts and drains that can go on now. */
void hx_writer_wake_waiters(hx_writer *writer);
/* Whether the first put that waits still lacks room. */
bool hx_writer_holds_up_puts(const hx_writer *writer);

/* ---- drive_writer.c */

/* Without the lock. Close after a failure too. */
hx_status hx_drive_writers_open(hx_writer *writer);
void hx_drive_writers_close(hx_writer *writer);
/* Takes over a batch that has its segment. It does not wait. */
void hx_drive_write(hx_writer *writer, hx_write_batch *batch);
/* So that nobody waits for a drive that has stalled. True if it did something, and may have let go of the lock. */
bool hx_drive_writes_abandon(hx_writer *writer, uint32_t drive);

#endif
