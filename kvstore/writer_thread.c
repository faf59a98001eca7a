/* The thread that keeps several drafts on their way to the drives, and records, syncs and compacts between them. */
#include "base/log.h"
#include "base/thread.h"
#include "base/time_slice.h"
#include "kvstore/compaction.h"
#include "kvstore/defragment.h"
#include "kvstore/drive_health.h"
#include "kvstore/journal.h"
#include "kvstore/probe.h"
#include "kvstore/tenant.h"
#include "kvstore/writer_state.h"

#include <stdlib.h>

#define STAGING_BYTES (HX_MAX_BLOCK_BYTES + 2 * HX_MIB) /* one block and its header, at least */
#define FLYING_BYTES (48 * HX_MIB)                      /* for each drive */
enum { MAX_FLYING = 64, READ_PATIENCE_MS = 2000, READ_POLL_MS = 2 };
enum { SYNC_MS = 30000, COMPACTION_PAUSE_MS = 100, MAX_COMPACTIONS = 8, MAX_ATTEMPTS = 4 };

/* Passes the status on. */
static hx_status note_failure(hx_writer *writer, hx_status status)
{
    if (status == HX_OK)
        return status;
    if (strcmp(writer->store->disk->last_error.text, hx_last_error()) != 0)
        hx_log(HX_LOG_WARNING, "blocks are not reaching the disk: %s", hx_last_error());
    hx_error_save(&writer->store->disk->last_error, status);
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
    /* What was at risk has been dropped, and the drives that are left owe their callers an answer. */
    if (status != HX_OK && runs && hx_disk_check_writable(store->disk) == HX_OK)
        status = note_failure(writer, hx_journal_sync_runs(store));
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
    hx_drive_note_failure(store, draft->run->drive, status);
    draft->landed = true;
    hx_writer_wake(store);
    hx_store_unlock(store);
}

static size_t run_bytes(const hx_draft *draft)
{
    return hx_run_layout_of(&draft->space->spec, draft->count).total_bytes;
}

static hx_status open_staging(hx_writer *writer)
{
    const hx_store *store = writer->store;
    uint64_t bytes = HX_MIN(STAGING_BYTES, store->disk->drive_bytes);
    return hx_tier_open_dram(store->options.gpu, HX_ANY_NODE, bytes, HX_DISK_ALIGNMENT, &writer->staging);
}

static void give_back_staging(hx_writer *writer, const hx_draft *draft)
{
    hx_extents_give_back(&draft->staging->extents, draft->staging_offset, draft->staging_bytes);
    if (draft->staging != writer->staging && !draft->staging->extents.used_bytes && !writer->staging_condemned)
        hx_tier_close(draft->staging);
}

static void stop_counting(hx_writer *writer, hx_draft *draft)
{
    writer->flying_bytes -= run_bytes(draft);
    writer->flying_count--;
    hx_list_remove(&draft->link);
}

/* To its old place. */
static void requeue(hx_writer *writer, hx_draft *draft)
{
    draft->landed = false;
    draft->capacity = draft->count;
    hx_link *next = writer->queued.next;
    while (next != &writer->queued && draft_at(next)->ticket < draft->ticket)
        next = next->next;
    hx_list_insert_before(next, &draft->link);
}

/* So that the other drives do not wait for it. It keeps its staging buffer, and they get a new one. */
static void shelve(hx_writer *writer, hx_draft *draft)
{
    stop_counting(writer, draft);
    hx_list_insert_before(&writer->stuck, &draft->link);
    writer->store->counters.disk_errors += !draft->released;
    writer->store->disk->last_error = writer->store->disk->drives[draft->run->drive].ailment.cause;
    bool has_other_drive = hx_disk_check_writable(writer->store->disk) == HX_OK;
    hx_draft *again = has_other_drive && hx_writer_is_awaited(writer, draft) ? hx_draft_hand_over(draft) : NULL;
    if (again)
        requeue(writer, again);
    hx_draft_abandon(writer->store, draft);
    if (draft->staging == writer->staging && !draft->in_place && has_other_drive)
        (void)open_staging(writer); /* or they share what is left of the old */
}

/* A write that failed goes back to its place in the queue, for the next drive. */
static bool try_again(hx_writer *writer, hx_draft *draft)
{
    if (draft->status == HX_OK || draft->released || writer->staging_condemned || ++draft->attempts == MAX_ATTEMPTS ||
        hx_disk_check_writable(writer->store->disk) != HX_OK)
        return false;
    hx_draft_leave_run(writer->store, draft);
    requeue(writer, draft);
    return true;
}

static void finish(hx_writer *writer, hx_draft *draft)
{
    if (draft->status == HX_OK && hx_draft_replaces(draft))
        draft->status = note_failure(writer, hx_journal_sync_runs(writer->store));
    if (draft->failed_syncs != writer->store->disk->failed_syncs)
        draft->status = HX_IO; /* the sync may have been the only word of its loss */
    if (draft->status == HX_OK && writer->sync_due_ns == INT64_MAX)
        writer->sync_due_ns = hx_deadline_in_ms(SYNC_MS);
    writer->store->counters.disk_written_bytes += draft->status == HX_OK ? run_bytes(draft) : 0;
    stop_counting(writer, draft);
    give_back_staging(writer, draft);
    if (!try_again(writer, draft))
        hx_draft_finish(writer->store, draft, draft->status == HX_OK);
}

static bool finish_landed(hx_writer *writer)
{
    size_t before = writer->flying_count;
    HX_LIST_EACH (link, &writer->flying) {
        hx_draft *draft = draft_at(link);
        if (draft->landed)
            finish(writer, draft);
        else if (writer->store->disk->drives[draft->run->drive].ailment.stalled)
            shelve(writer, draft);
    }
    HX_LIST_EACH (link, &writer->stuck) {
        if (draft_at(link)->landed) {
            give_back_staging(writer, draft_at(link));
            hx_draft_finish(writer->store, draft_at(link), false);
        }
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
    hx_status status = hx_draft_write(draft, draft->staging->memory + draft->staging_offset, write_done);
    hx_store_lock(writer->store);
    writer->gathering = false;
    writer->staging_condemned = status != HX_OK && status != HX_NO_MEMORY;
    return note_failure(writer, status);
}

static hx_status reserve(hx_writer *writer, hx_draft *draft, uint64_t *hole_bytes_out)
{
    draft->staging = writer->staging;
    draft->staging_bytes = hx_draft_staging_bytes(draft);
    if (!hx_extents_take(&writer->staging->extents, draft->staging_bytes, &draft->staging_offset))
        return HX_NO_SPACE;
    hx_status status = hx_draft_place(writer->store, draft, writer->flying_count > 0, hole_bytes_out);
    if (status != HX_OK)
        hx_extents_give_back(&writer->staging->extents, draft->staging_offset, draft->staging_bytes);
    return status;
}

/* A block that is unwritten keeps all before it on disk, so a long put can leave nothing to evict. Drops the queued
 * drafts that have less claim to the room than this one. True if there was one. */
static bool drop_lesser_writes(hx_writer *writer, const hx_draft *draft)
{
    uint64_t dirty_bytes = writer->store->counters.dirty_bytes;
    if (hx_draft_lacks_parent(draft))
        return false;
    bool awaited = hx_writer_is_awaited(writer, draft),
         entitled = hx_tenant_is_within_disk_reservation(draft->space->tenant);
    HX_LIST_EACH (link, &writer->queued) {
        hx_draft *other = draft_at(link);
        bool other_entitled = hx_tenant_is_within_disk_reservation(other->space->tenant);
        if (entitled == other_entitled ? awaited && !hx_writer_is_awaited(writer, other) : entitled)
            hx_draft_finish(writer->store, other, false);
    }
    return writer->store->counters.dirty_bytes < dirty_bytes;
}

/* False if it must wait: for a flying draft, whose room may be what it lacks, or for reads. */
static bool start(hx_writer *writer, hx_draft *draft)
{
    if (writer->flying_count == MAX_FLYING || writer->flying_bytes >= FLYING_BYTES * writer->store->disk->drive_count)
        return false;
    uint64_t hole_bytes = 0;
    hx_status status = reserve(writer, draft, &hole_bytes);
    if (hole_bytes) {
        draft->clearings++;
        status = hx_clear_hole(writer->store, hole_bytes);
        note_failure(writer, status == HX_BUSY ? HX_OK : status);
        return true;
    }
    if (status != HX_OK && writer->flying_count)
        return false;
    if (status == HX_BUSY && !writer->blocked_until_ns)
        writer->blocked_until_ns = hx_deadline_in_ms(READ_PATIENCE_MS);
    if (status == HX_BUSY && hx_now_ns() < writer->blocked_until_ns)
        return false;
    writer->blocked_until_ns = 0;
    if (status == HX_BUSY) {
        hx_writer_drop_queued(writer, false);
    } else if (status != HX_OK) {
        if (status != HX_NO_SPACE || !drop_lesser_writes(writer, draft))
            hx_draft_finish(writer->store, draft, false);
    } else {
        hx_list_remove(&draft->link);
        hx_list_insert_before(&writer->flying, &draft->link);
        draft->failed_syncs = writer->store->disk->failed_syncs;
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

static bool run_errand(hx_writer *writer)
{
    hx_writer_errand *errand = writer->errand;
    if (!errand || errand->started)
        return false;
    errand->started = true;
    hx_error_save(&errand->result, errand->task(writer->store, errand->argument));
    errand->done = true;
    hx_store_wake(writer->store);
    return true;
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
        if ((!writer->stopping && hx_probe_ailing(store, &wake_ns)) || run_errand(writer) ||
            advance_queue(writer, &wake_ns) || finish_landed(writer))
            continue;
        if (hx_journal_has_queued(store) || writer->recorded_ticket < finished_ticket(writer))
            flush_records(writer);
        else if (writer->stopping && !writer->flying_count && hx_list_empty(&writer->queued) &&
                 hx_list_empty(&writer->stuck))
            break;
        else if (writer->syncs_done == writer->syncs_asked)
            hx_wait_until(&writer->has_work, &store->mutex, wake_ns);
    }
    sync_files(writer);
    if (writer->sync_error.status == HX_OK && hx_disk_check_all(store->disk) == HX_OK)
        hx_journal_mark_clean_stop(store);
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
    hx_list_init(&writer->stuck);
    hx_status status = open_staging(writer);
    hx_store_lock(store);
    store->disk->writer = writer;
    if (status == HX_OK)
        status = hx_thread_start("disk writer", serve, writer, &writer->thread);
    if (status != HX_OK) {
        hx_tier_close(writer->staging);
        free(writer);
        store->disk->writer = NULL;
    }
    hx_store_unlock(store);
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
    hx_store_lock(store);
    store->disk->writer = NULL;
    hx_store_unlock(store);
    hx_tier_close(writer->staging);
    free(writer);
}
