#include "kvstore/writer.h"

#include "base/log.h"
#include "kvstore/chain.h"
#include "kvstore/disk.h"
#include "kvstore/draft.h"
#include "kvstore/journal.h"
#include "kvstore/prefix_index.h"

#include <stdlib.h>

#define STAGING_BYTES (HX_MAX_BLOCK_BYTES + 2 * HX_MIB) /* a batch, which may be one block and its header */
enum { LINGER_MS = 500, MAX_OPEN_DRAFTS = 256, READ_PATIENCE_MS = 2000 };

struct hx_writer {
    hx_store *store;
    hx_tier *staging;
    pthread_t thread;
    pthread_cond_t has_work;
    hx_link queued, batch; /* of drafts, each list in order of ticket */
    uint64_t last_ticket;
    uint64_t syncs_asked, syncs_done;
    uint64_t recorded_ticket; /* every draft up to this one is in the synced catalog, or was dropped */
    bool hurried, stopping;
    bool stalled;           /* the batch has been abandoned */
    atomic_bool gathering;  /* the batch's blocks are being read; set under the lock */
    bool staging_condemned; /* a device that was given up for hung may yet write to it */
    hx_error journal_error; /* of the latest flush */
    hx_error last_error;
};

static hx_writer *writer_of(const hx_store *store)
{
    return store->disk ? store->disk->writer : NULL;
}

static hx_draft *draft_at(hx_link *link)
{
    return HX_CONTAINER(link, hx_draft, link);
}

void hx_writer_wake(hx_store *store)
{
    if (writer_of(store))
        pthread_cond_signal(&writer_of(store)->has_work);
}

/* The queued draft that this block would continue. */
static hx_draft *draft_before(const hx_writer *writer, const hx_chain *chain, size_t depth)
{
    hx_link *link = writer->queued.prev;
    for (size_t i = 0; i < MAX_OPEN_DRAFTS && link != &writer->queued; i++, link = link->prev)
        if (hx_draft_leads_to(draft_at(link), chain, depth))
            return draft_at(link);
    return NULL;
}

bool hx_writer_add(const hx_chain *chain, size_t depth)
{
    hx_store *store = chain->store;
    hx_writer *writer = writer_of(store);
    hx_block *block = writer ? hx_chain_block(chain, depth) : NULL;
    hx_level source = block && !block->run && !block->dirty ? hx_block_level(block) : HX_LEVELS;
    if (source == HX_LEVELS)
        return true;
    uint64_t dirty_bytes = store->counters.dirty_bytes;
    if (writer->stalled ||
        (dirty_bytes && dirty_bytes + hx_spec_block_bytes(&chain->space->spec) > store->options.dirty_bytes))
        return false;
    hx_draft *draft = draft_before(writer, chain, depth);
    if (!draft || draft->count == draft->capacity) {
        draft = hx_draft_create(chain, depth);
        if (!draft) {
            store->counters.dropped_writes++;
            return true;
        }
        draft->ticket = ++writer->last_ticket;
        draft->ripe_ns = hx_deadline_in_ms(LINGER_MS);
        hx_list_insert_before(&writer->queued, &draft->link);
    }
    hx_draft_add(draft, chain, block->in[source]);
    if (draft->count == draft->capacity)
        draft->ripe_ns = 0;
    if (draft->count == 1 || draft->count == draft->capacity)
        hx_writer_wake(store);
    return true;
}

void hx_writer_end_chain(const hx_chain *chain)
{
    hx_writer *writer = writer_of(chain->store);
    if (!writer)
        return;
    HX_LIST_EACH (link, &writer->queued) {
        hx_draft *draft = draft_at(link);
        size_t end = draft->first_depth + draft->count;
        if (end <= hx_chain_blocks(chain) && hx_draft_leads_to(draft, chain, end))
            draft->ripe_ns = 0;
    }
    hx_writer_wake(chain->store);
}

void hx_writer_hurry(hx_store *store)
{
    if (writer_of(store))
        writer_of(store)->hurried = true;
    hx_writer_wake(store);
}

static void drop_queued(hx_writer *writer)
{
    HX_LIST_EACH (link, &writer->queued)
        hx_draft_finish(writer->store, draft_at(link), false);
}

bool hx_writer_give_up(hx_store *store)
{
    hx_writer *writer = writer_of(store);
    uint64_t dirty_bytes = store->counters.dirty_bytes;
    if (!writer)
        return false;
    drop_queued(writer);
    if (!writer->gathering) {
        HX_LIST_EACH (link, &writer->batch) {
            hx_draft_abandon(store, draft_at(link));
            writer->stalled = true;
        }
    }
    hx_writer_wake(store);
    return store->counters.dirty_bytes < dirty_bytes;
}

static void ripen_all(hx_writer *writer)
{
    HX_LIST_EACH (link, &writer->queued)
        draft_at(link)->ripe_ns = 0;
}

hx_status hx_writer_sync(hx_store *store, bool blocks_too, int64_t deadline_ns)
{
    hx_writer *writer = writer_of(store);
    if (!writer)
        return HX_OK;
    uint64_t sync = ++writer->syncs_asked, ticket = blocks_too ? writer->last_ticket : 0;
    if (blocks_too)
        ripen_all(writer);
    hx_writer_wake(store);
    while (writer->syncs_done < sync || writer->recorded_ticket < ticket)
        if (!hx_store_wait(store, deadline_ns))
            return HX_FAIL(HX_TIMEOUT, "the disk did not finish writing before the deadline");
    return hx_error_restore(&writer->journal_error);
}

hx_status hx_writer_last_error(const hx_store *store)
{
    const hx_error *error = &writer_of(store)->last_error;
    return error->status ? hx_error_restore(error) : HX_FAIL(HX_IO, "the disk failed to read some of the blocks");
}

static void note_failure(hx_writer *writer, hx_status status)
{
    if (strcmp(writer->last_error.text, hx_last_error()) != 0)
        hx_log(HX_LOG_WARNING, "blocks are not reaching the disk: %s", hx_last_error());
    hx_error_save(&writer->last_error, status);
    writer->store->counters.disk_errors++;
}

static uint64_t finished_ticket(const hx_writer *writer)
{
    uint64_t ticket = writer->last_ticket;
    if (!hx_list_empty(&writer->queued))
        ticket = draft_at(writer->queued.next)->ticket - 1;
    if (!hx_list_empty(&writer->batch))
        ticket = HX_MIN(ticket, draft_at(writer->batch.next)->ticket - 1);
    return ticket;
}

static hx_status flush_records(hx_writer *writer)
{
    uint64_t sync = writer->syncs_asked, ticket = finished_ticket(writer);
    hx_status status = hx_journal_flush(writer->store);
    hx_error_save(&writer->journal_error, status);
    if (status != HX_OK)
        note_failure(writer, status);
    writer->syncs_done = sync;
    writer->recorded_ticket = ticket;
    hx_store_wake(writer->store);
    return status;
}

/* When the first queued draft is due. */
static int64_t next_ripe_ns(const hx_writer *writer)
{
    int64_t next = INT64_MAX;
    HX_LIST_EACH (link, &writer->queued)
        next = HX_MIN(next, draft_at(link)->ripe_ns);
    return next;
}

/* Moves ripe drafts to the batch and gives them places. False if reads are in the way of the first. */
static bool fill_batch(hx_writer *writer)
{
    uint64_t room = writer->staging->extents.capacity_bytes;
    int64_t now_ns = hx_now_ns();
    for (hx_link *link = writer->queued.next, *next; link != &writer->queued; link = next) {
        hx_draft *draft = draft_at(link);
        next = link->next;
        if (draft->ripe_ns > now_ns)
            continue;
        bool first = hx_list_empty(&writer->batch);
        if (!first && hx_run_layout_of(&draft->space->spec, draft->count).total_bytes > room)
            break;
        hx_status status = hx_draft_place(writer->store, draft, !first);
        next = link->next; /* it may have been split */
        if (status == HX_OK) {
            room -= draft->run->extent->bytes;
            hx_list_remove(link);
            hx_list_insert_before(&writer->batch, link);
        } else if (!first) {
            break; /* the room that this batch holds may be what it lacks */
        } else if (status == HX_BUSY) {
            return false;
        } else {
            hx_draft_finish(writer->store, draft, false);
        }
    }
    return true;
}

/* Without the lock. */
static hx_status start_writes(hx_writer *writer, hx_waiter *writes)
{
    char *staging = writer->staging->memory;
    if (writer->staging_condemned)
        return HX_FAIL(HX_IO, "a device failed while its blocks were being written; restart to use the disk again");
    HX_LIST_EACH (link, &writer->batch) {
        hx_status status = hx_draft_write(writer->store, draft_at(link), staging, writes);
        writer->staging_condemned = status != HX_OK && status != HX_NO_MEMORY;
        HX_TRY(status);
        staging += draft_at(link)->run->extent->bytes;
    }
    return HX_OK;
}

/* Lets go of the lock meanwhile. */
static hx_status write_batch(hx_writer *writer)
{
    hx_store *store = writer->store;
    hx_tier *drive = store->disk->tier;
    hx_waiter writes = HX_WAITER_INIT;
    writer->gathering = true;
    hx_store_unlock(store);
    hx_waiter_done(hx_waiter_add(&writes), start_writes(writer, &writes));
    writer->gathering = false;
    if (hx_waiter_wait(&writes) == HX_OK) /* a sync is not ordered after writes that are still in flight */
        drive->submit(drive, HX_SYNC, NULL, 0, hx_waiter_done, hx_waiter_add(&writes));
    hx_status status = hx_waiter_wait(&writes);
    hx_store_lock(store);
    if (status != HX_OK)
        note_failure(writer, status);
    return status;
}

static void run_batch(hx_writer *writer)
{
    hx_store *store = writer->store;
    for (int64_t patience_ns = hx_deadline_in_ms(READ_PATIENCE_MS); !fill_batch(writer);)
        if (!hx_store_wait(store, patience_ns))
            drop_queued(writer);
    bool recorded = flush_records(writer) == HX_OK;
    if (hx_list_empty(&writer->batch))
        return;
    bool synced = recorded && !writer->stalled && write_batch(writer) == HX_OK;
    HX_LIST_EACH (link, &writer->batch)
        hx_draft_finish(store, draft_at(link), synced);
    writer->hurried = writer->stalled = false; /* whoever still lacks room will ask again */
    flush_records(writer);
}

static void *serve(void *argument)
{
    hx_writer *writer = argument;
    hx_store *store = writer->store;
    hx_store_lock(store);
    for (;;) {
        if (writer->stopping || (writer->hurried && next_ripe_ns(writer) > hx_now_ns()))
            ripen_all(writer);
        writer->hurried = false;
        int64_t ripe_ns = next_ripe_ns(writer);
        if (ripe_ns <= hx_now_ns() || hx_journal_has_queued(store) || writer->syncs_done < writer->syncs_asked ||
            writer->recorded_ticket < finished_ticket(writer))
            run_batch(writer);
        else if (writer->stopping)
            break;
        else
            hx_wait_until(&writer->has_work, &store->mutex, ripe_ns);
    }
    hx_store_unlock(store);
    return NULL;
}

hx_status hx_writer_start(hx_store *store)
{
    hx_writer *writer = malloc(sizeof *writer);
    if (!writer)
        return HX_OUT_OF_MEMORY();
    *writer = (hx_writer){.store = store, .has_work = PTHREAD_COND_INITIALIZER};
    hx_list_init(&writer->queued);
    hx_list_init(&writer->batch);
    uint64_t bytes = HX_MIN(STAGING_BYTES, store->disk->tier->extents.capacity_bytes);
    hx_status status = hx_tier_open_dram(store->options.gpu, HX_ANY_NODE, bytes, HX_DISK_ALIGNMENT, &writer->staging);
    store->disk->writer = writer;
    if (status == HX_OK && pthread_create(&writer->thread, NULL, serve, writer) != 0)
        status = HX_FAIL(HX_NO_MEMORY, "cannot start the disk's writing thread");
    if (status != HX_OK) {
        hx_tier_close(writer->staging);
        free(writer);
        store->disk->writer = NULL;
    }
    return status;
}

void hx_writer_stop(hx_store *store)
{
    hx_writer *writer = writer_of(store);
    if (!writer)
        return;
    hx_store_lock(store);
    writer->stopping = true;
    hx_writer_wake(store);
    hx_store_unlock(store);
    pthread_join(writer->thread, NULL);
    hx_tier_close(writer->staging);
    free(writer);
    store->disk->writer = NULL;
}
