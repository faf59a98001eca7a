/* What the writer's two halves share: writer.c queues blocks and waits for them, and writer_thread.c takes them to the
 * drives. */
#ifndef HX_KVSTORE_TRANSFER_WRITER_STATE_H
#define HX_KVSTORE_TRANSFER_WRITER_STATE_H

#include "kvstore/transfer/chain.h"
#include "kvstore/transfer/private.h"
#include "kvstore/transfer/write_batch.h"
#include "kvstore/transfer/writer.h"

#include <pthread.h>

typedef struct hx_writer_task {
    hx_task_function *run;
    void *argument;
    bool started, done;
    hx_error result;
} hx_writer_task;

typedef struct hx_writer {
    hx_transfers *transfers;
    hx_arena *staging;
    pthread_t thread;
    hx_wait_queue has_work;
    hx_link queued, inflight; /* of batches; the queue in order of ticket */
    hx_link stuck;            /* abandoned on a drive that has stalled, and no longer counted as in flight */
    size_t inflight_count;
    uint64_t inflight_bytes;
    hx_writer_task *task; /* or NULL */
    size_t durable_puts;  /* that are open */
    uint64_t last_ticket;
    uint64_t recorded_ticket; /* every batch up to this one is in the catalog, or was dropped */
    uint64_t syncs_asked, syncs_done;
    bool segments_asked;      /* the next sync is for blocks too */
    int64_t sync_due_ns;      /* INT64_MAX while every segment is synced */
    int64_t compact_from_ns;  /* after a round that failed */
    int64_t blocked_until_ns; /* reads are in the way of the queue, whose cache writes are dropped then; or 0 */
    bool hurried, stopping;
    unsigned compactions; /* rounds since a batch last had its turn */
    bool stalled;         /* the in-flight batches have been abandoned */
    bool gathering;       /* the thread is reading a batch's blocks */
    bool staging_leaked;  /* a device that was given up for hung may yet write to it */
    hx_error sync_error;  /* of the latest sync */
} hx_writer;

static inline hx_write_batch *batch_at(hx_link *link)
{
    return HX_CONTAINER(link, hx_write_batch, link);
}

static inline uint64_t spent_bytes(const hx_transfers *transfers)
{
    return transfers->disk_counters->written_bytes + transfers->counters->dirty_bytes;
}

bool hx_writer_is_awaited(const hx_writer *writer, const hx_write_batch *batch);
/* Drops the queued batches that nobody awaits, or all. */
void hx_writer_drop_queued(hx_writer *writer, bool all);

#endif
