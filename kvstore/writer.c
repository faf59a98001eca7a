#include "kvstore/writer.h"

#include "base/log.h"
#include "base/time_slice.h"
#include "kvstore/chain.h"
#include "kvstore/compaction.h"
#include "kvstore/disk.h"
#include "kvstore/draft.h"
#include "kvstore/eviction.h"
#include "kvstore/journal.h"
#include "kvstore/prefix_index.h"
#include "kvstore/resident.h"

#include <stdlib.h>

#define STAGING_BYTES (HX_MAX_BLOCK_BYTES + 2 * HX_MIB) /* one block and its header, at least */
#define FLYING_BYTES (48 * HX_MIB)                      /* for each drive */
enum { MAX_FLYING = 64, LINGER_MS = 500, MAX_OPEN_DRAFTS = 256, READ_PATIENCE_MS = 2000, READ_POLL_MS = 2 };
enum { SYNC_MS = 30000, COMPACTION_PAUSE_MS = 100, MAX_COMPACTIONS = 8 };

struct hx_writer {
    hx_store *store;
    hx_tier *staging;
    pthread_t thread;
    pthread_cond_t has_work;
    hx_link queued, flying; /* of drafts; the queue in order of ticket */
    size_t flying_count;
    uint64_t flying_bytes;
    uint64_t last_ticket;
    uint64_t recorded_ticket; /* every draft up to this one is in the catalog, or was dropped */
    uint64_t syncs_asked, syncs_done;
    bool runs_asked;          /* the next sync is for blocks too */
    int64_t sync_due_ns;      /* INT64_MAX while every run is synced */
    int64_t compact_from_ns;  /* after a round that failed */
    int64_t blocked_until_ns; /* reads are in the way of the queue, which is dropped then; or 0 */
    bool hurried, stopping;
    unsigned compactions;   /* rounds since a draft last had its turn */
    bool stalled;           /* the flying drafts have been abandoned */
    bool gathering;         /* the thread is reading a draft's blocks */
    bool staging_condemned; /* a device that was given up for hung may yet write to it */
    hx_error sync_error;    /* of the latest sync */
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

static uint64_t spent_bytes(const hx_store *store)
{
    return store->counters.disk_written_bytes + store->counters.dirty_bytes;
}

static bool within_budget(const hx_chain *chain, const hx_block *block)
{
    hx_store *store = chain->store;
    if (!store->options.daily_write_bytes)
        return true;
    const hx_block *parent = block->depth ? hx_chain_block(chain, block->depth - 1) : NULL;
    bool admitted = hx_write_budget_admits(&store->disk->write_budget, hx_now_ns(), spent_bytes(store),
                                           hx_spec_block_bytes(&chain->space->spec), hx_eviction_promise(store, block));
    return admitted && (!block->depth || (parent && (parent->run || parent->dirty)));
}

bool hx_writer_add(const hx_chain *chain, size_t depth, bool durable)
{
    hx_store *store = chain->store;
    hx_writer *writer = writer_of(store);
    hx_block *block = writer ? hx_chain_block(chain, depth) : NULL;
    hx_level source = block && !block->run && !block->dirty ? hx_block_level(block) : HX_LEVELS;
    if (source == HX_LEVELS)
        return true;
    uint64_t dirty_bytes = store->counters.dirty_bytes, bytes = hx_spec_block_bytes(&chain->space->spec);
    bool fits = dirty_bytes + bytes <= store->options.dirty_bytes &&
                (source == HX_DEVICE || hx_background_may_pin(store, dirty_bytes, bytes));
    if (writer->stalled || (dirty_bytes && !fits))
        return false;
    if (!durable && !within_budget(chain, block)) {
        store->counters.disk_refused_blocks++;
        return true;
    }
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
    hx_link *link = writer->queued.prev;
    for (size_t i = 0; i < MAX_OPEN_DRAFTS && link != &writer->queued; i++, link = link->prev) {
        hx_draft *draft = draft_at(link);
        size_t end = draft->first_depth + draft->count;
        if (draft->ripe_ns && end <= hx_chain_blocks(chain) && hx_draft_leads_to(draft, chain, end)) {
            draft->ripe_ns = 0;
            hx_writer_wake(chain->store);
        }
    }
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
        HX_LIST_EACH (link, &writer->flying) {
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

static hx_status time_out(void)
{
    return HX_FAIL(HX_TIMEOUT, "the disk did not finish writing before the deadline");
}

hx_status hx_writer_drain(hx_store *store, int64_t deadline_ns)
{
    hx_writer *writer = writer_of(store);
    if (!writer)
        return HX_OK;
    ripen_all(writer);
    hx_writer_wake(store);
    for (uint64_t ticket = writer->last_ticket; writer->recorded_ticket < ticket;)
        if (!hx_store_wait(store, deadline_ns))
            return time_out();
    return HX_OK;
}

hx_status hx_writer_sync(hx_store *store, bool blocks_too, int64_t deadline_ns)
{
    hx_writer *writer = writer_of(store);
    if (!writer)
        return HX_OK;
    if (blocks_too)
        HX_TRY(hx_writer_drain(store, deadline_ns));
    writer->runs_asked = writer->runs_asked || blocks_too;
    hx_writer_wake(store);
    for (uint64_t sync = ++writer->syncs_asked; writer->syncs_done < sync;)
        if (!hx_store_wait(store, deadline_ns))
            return time_out();
    return hx_error_restore(&writer->sync_error);
}

hx_status hx_writer_last_error(const hx_store *store)
{
    const hx_error *error = &writer_of(store)->last_error;
    return error->status ? hx_error_restore(error) : HX_FAIL(HX_IO, "the disk failed to read some of the blocks");
}

/* Passes the status on. */
static hx_status note_failure(hx_writer *writer, hx_status status)
{
    if (status == HX_OK)
        return status;
    if (strcmp(writer->last_error.text, hx_last_error()) != 0)
        hx_log(HX_LOG_WARNING, "blocks are not reaching the disk: %s", hx_last_error());
    hx_error_save(&writer->last_error, status);
    writer->store->counters.disk_errors++;
    return status;
}

static uint64_t finished_ticket(const hx_writer *writer)
{
    uint64_t ticket = hx_list_empty(&writer->queued) ? writer->last_ticket : draft_at(writer->queued.next)->ticket - 1;
    HX_LIST_EACH (link, &writer->flying)
        ticket = HX_MIN(ticket, draft_at(link)->ticket - 1);
    return ticket;
}

static hx_status flush_records(hx_writer *writer)
{
    uint64_t ticket = finished_ticket(writer);
    hx_status status = note_failure(writer, hx_journal_flush(writer->store, false));
    if (writer->recorded_ticket < ticket)
        hx_store_wake(writer->store);
    writer->recorded_ticket = ticket;
    return status;
}

static void save_write_budget(hx_writer *writer)
{
    hx_store *store = writer->store;
    double credit_bytes = hx_write_budget_credit(&store->disk->write_budget, hx_now_ns(), spent_bytes(store));
    hx_store_unlock(store);
    hx_status status = hx_write_budget_save(&store->disk->write_budget, credit_bytes);
    hx_store_lock(store);
    note_failure(writer, status);
}

/* One sync serves all who have asked so far. */
static void sync_files(hx_writer *writer)
{
    hx_store *store = writer->store;
    uint64_t asked = writer->syncs_asked;
    bool due = writer->stopping || writer->sync_due_ns <= hx_now_ns();
    bool runs = writer->sync_due_ns < INT64_MAX && (writer->runs_asked || due);
    writer->runs_asked = false;
    hx_status status = note_failure(writer, runs ? hx_journal_sync_runs(store) : hx_journal_flush(store, true));
    if (runs)
        writer->sync_due_ns = status == HX_OK || writer->stopping ? INT64_MAX : hx_deadline_in_ms(SYNC_MS);
    hx_error_save(&writer->sync_error, status);
    if (runs && store->options.daily_write_bytes)
        save_write_budget(writer);
    writer->syncs_done = asked;
    hx_store_wake(store);
}

/* Without the lock. */
static void write_done(void *context, hx_status status)
{
    hx_draft *draft = context;
    hx_store *store = draft->store;
    hx_store_lock(store);
    draft->status = note_failure(writer_of(store), status);
    draft->landed = true;
    hx_writer_wake(store);
    hx_store_unlock(store);
}

static size_t run_bytes(const hx_draft *draft)
{
    return hx_run_layout_of(&draft->space->spec, draft->count).total_bytes;
}

static bool finish_landed(hx_writer *writer)
{
    size_t before = writer->flying_count;
    HX_LIST_EACH (link, &writer->flying) {
        hx_draft *draft = draft_at(link);
        if (!draft->landed)
            continue;
        if (draft->status == HX_OK && writer->sync_due_ns == INT64_MAX)
            writer->sync_due_ns = hx_deadline_in_ms(SYNC_MS);
        writer->store->counters.disk_written_bytes += draft->status == HX_OK ? run_bytes(draft) : 0;
        writer->flying_bytes -= run_bytes(draft);
        writer->flying_count--;
        hx_extents_give_back(&writer->staging->extents, draft->staging_offset, draft->staging_bytes);
        hx_draft_finish(writer->store, draft, draft->status == HX_OK);
    }
    writer->stalled = writer->stalled && writer->flying_count;
    return writer->flying_count < before;
}

/* Lets go of the lock meanwhile. */
static hx_status launch(hx_writer *writer, hx_draft *draft)
{
    HX_TRY(flush_records(writer));
    if (draft->released)
        return HX_TIMEOUT;
    if (writer->staging_condemned)
        return note_failure(
            writer,
            HX_FAIL(HX_IO, "a device failed while its blocks were being written; restart to use the disk again"));
    writer->gathering = true;
    hx_store_unlock(writer->store);
    hx_status status = hx_draft_write(draft, writer->staging->memory + draft->staging_offset, write_done);
    hx_store_lock(writer->store);
    writer->gathering = false;
    writer->staging_condemned = status != HX_OK && status != HX_NO_MEMORY;
    return note_failure(writer, status);
}

static hx_status reserve(hx_writer *writer, hx_draft *draft)
{
    draft->staging_bytes = hx_draft_staging_bytes(draft);
    if (!hx_extents_take(&writer->staging->extents, draft->staging_bytes, &draft->staging_offset))
        return HX_NO_SPACE;
    hx_status status = hx_draft_place(writer->store, draft, writer->flying_count > 0);
    if (status != HX_OK)
        hx_extents_give_back(&writer->staging->extents, draft->staging_offset, draft->staging_bytes);
    return status;
}

/* False if it must wait: for a flying draft, whose room may be what it lacks, or for reads. */
static bool start(hx_writer *writer, hx_draft *draft)
{
    if (writer->flying_count == MAX_FLYING || writer->flying_bytes >= FLYING_BYTES * writer->store->disk->drive_count)
        return false;
    hx_status status = reserve(writer, draft);
    if (status != HX_OK && writer->flying_count)
        return false;
    if (status == HX_BUSY && !writer->blocked_until_ns)
        writer->blocked_until_ns = hx_deadline_in_ms(READ_PATIENCE_MS);
    if (status == HX_BUSY && hx_now_ns() < writer->blocked_until_ns)
        return false;
    writer->blocked_until_ns = 0;
    if (status == HX_BUSY) {
        drop_queued(writer);
    } else if (status != HX_OK) {
        hx_draft_finish(writer->store, draft, false);
    } else {
        hx_list_remove(&draft->link);
        hx_list_insert_before(&writer->flying, &draft->link);
        writer->flying_count++;
        writer->flying_bytes += run_bytes(draft);
        status = launch(writer, draft);
        if (status != HX_OK) {
            draft->status = status;
            draft->landed = true;
        }
    }
    return true;
}

/* The first queued draft that is ripe, or else the one that will be soonest. */
static hx_draft *next_draft(hx_writer *writer, int64_t now_ns)
{
    hx_draft *soonest = NULL;
    HX_LIST_EACH (link, &writer->queued) {
        if (draft_at(link)->ripe_ns <= now_ns)
            return draft_at(link);
        soonest = soonest ? soonest : draft_at(link);
    }
    /* While others fly, room is on its way, and cutting this one short would only make small runs. */
    if (soonest && (writer->stopping || (writer->hurried && !writer->flying_count)))
        soonest->ripe_ns = 0;
    return soonest;
}

static bool compact(hx_writer *writer, int64_t now_ns)
{
    hx_store *store = writer->store;
    if (now_ns < writer->compact_from_ns || !hx_compaction_is_due(store) ||
        (store->options.daily_write_bytes &&
         hx_write_budget_credit(&store->disk->write_budget, now_ns, spent_bytes(store)) <= 0))
        return false;
    hx_status status = hx_compact(store);
    note_failure(writer, status == HX_BUSY ? HX_OK : status);
    writer->compact_from_ns = status == HX_OK ? 0 : hx_deadline_in_ms(COMPACTION_PAUSE_MS);
    writer->compactions++;
    return true;
}

/* Starts a draft, or makes room for one. If not, it says when to try again without being woken. */
static bool advance_queue(hx_writer *writer, int64_t *wake_ns)
{
    int64_t now_ns = hx_now_ns();
    hx_draft *draft = next_draft(writer, now_ns);
    if (!draft || draft->ripe_ns > now_ns) {
        writer->hurried = writer->hurried && draft;
        *wake_ns = draft ? HX_MIN(*wake_ns, draft->ripe_ns) : *wake_ns;
        return false;
    }
    if (writer->compactions < MAX_COMPACTIONS && compact(writer, now_ns))
        return true;
    if (start(writer, draft)) {
        writer->compactions = 0;
        writer->hurried = false; /* whoever still lacks room will ask again */
        return true;
    }
    if (!writer->flying_count)
        *wake_ns = hx_deadline_in_ms(READ_POLL_MS);
    return false;
}

static void *serve(void *argument)
{
    hx_writer *writer = argument;
    hx_time_slice_set(HX_SLICE_LONG_US);
    hx_store *store = writer->store;
    hx_store_lock(store);
    for (;;) {
        finish_landed(writer);
        if (writer->syncs_done < writer->syncs_asked || writer->sync_due_ns <= hx_now_ns())
            sync_files(writer);
        int64_t wake_ns = writer->sync_due_ns;
        if (advance_queue(writer, &wake_ns) || finish_landed(writer))
            continue;
        if (hx_journal_has_queued(store) || writer->recorded_ticket < finished_ticket(writer))
            flush_records(writer);
        else if (writer->stopping && !writer->flying_count && hx_list_empty(&writer->queued))
            break;
        else if (writer->syncs_done == writer->syncs_asked)
            hx_wait_until(&writer->has_work, &store->mutex, wake_ns);
    }
    sync_files(writer);
    hx_store_unlock(store);
    return NULL;
}

hx_status hx_writer_start(hx_store *store)
{
    hx_writer *writer = malloc(sizeof *writer);
    if (!writer)
        return HX_OUT_OF_MEMORY();
    *writer = (hx_writer){.store = store, .has_work = PTHREAD_COND_INITIALIZER, .sync_due_ns = INT64_MAX};
    hx_list_init(&writer->queued);
    hx_list_init(&writer->flying);
    uint64_t bytes = HX_MIN(STAGING_BYTES, store->disk->drive_bytes);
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
