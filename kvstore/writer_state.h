/* What the writer's two halves share: writer.c queues blocks and waits for them, and writer_thread.c takes them to the
 * drives. */
#ifndef HX_KVSTORE_WRITER_STATE_H
#define HX_KVSTORE_WRITER_STATE_H

#include "kvstore/disk.h"
#include "kvstore/draft.h"
#include "kvstore/writer.h"

typedef struct hx_writer_errand {
    hx_writer_task *task;
    void *argument;
    bool started, done;
    hx_error result;
} hx_writer_errand;

struct hx_writer {
    hx_store *store;
    hx_tier *staging;
    pthread_t thread;
    pthread_cond_t has_work;
    hx_link queued, flying; /* of drafts; the queue in order of ticket */
    hx_link stuck;          /* abandoned on a drive that has stalled, and no longer counted as flying */
    size_t flying_count;
    uint64_t flying_bytes;
    hx_writer_errand *errand; /* or NULL */
    size_t durable_puts;      /* that are open */
    uint64_t last_ticket;
    uint64_t recorded_ticket; /* every draft up to this one is in the catalog, or was dropped */
    uint64_t syncs_asked, syncs_done;
    bool runs_asked;          /* the next sync is for blocks too */
    int64_t sync_due_ns;      /* INT64_MAX while every run is synced */
    int64_t compact_from_ns;  /* after a round that failed */
    int64_t blocked_until_ns; /* reads are in the way of the queue, whose cache writes are dropped then; or 0 */
    bool hurried, stopping;
    unsigned compactions;   /* rounds since a draft last had its turn */
    bool stalled;           /* the flying drafts have been abandoned */
    bool gathering;         /* the thread is reading a draft's blocks */
    bool staging_condemned; /* a device that was given up for hung may yet write to it */
    hx_error sync_error;    /* of the latest sync */
};

static inline hx_writer *writer_of(const hx_store *store)
{
    return store->disk ? store->disk->writer : NULL;
}

static inline hx_draft *draft_at(hx_link *link)
{
    return HX_CONTAINER(link, hx_draft, link);
}

static inline uint64_t spent_bytes(const hx_store *store)
{
    return store->counters.disk_written_bytes + store->counters.dirty_bytes;
}

bool hx_writer_is_awaited(const hx_writer *writer, const hx_draft *draft);
/* Drops the queued drafts that nobody awaits, or all. */
void hx_writer_drop_queued(hx_writer *writer, bool all);

#endif
