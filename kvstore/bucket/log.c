/* The queue of this server's changes to a bucket, and the thread that adds them to the log and follows the others'. */
#include "base/log.h"
#include "kvstore/bucket/private.h"

#include <stdlib.h>
#include <unistd.h>

enum { POLL_MS = 1000, MAX_BATCH = 256, MAX_BACKOFF_US = 20000 };
/* A start reads the entries after the checkpoint one by one, and a checkpoint may be large. */
enum { FEWEST_LATER_ENTRIES = 128, MOST_LATER_ENTRIES = 1024, CHECKPOINT_SHARE = 8 };
/* Servers that follow the log need not read the checkpoint if they get this long for the entries before it. */
enum { TRIM_DELAY_MS = 10000 };
#define MAX_OVERDUE_BYTES (256 * HX_MIB)

static hx_log_change *change_at(const hx_link *link)
{
    return HX_CONTAINER(link, hx_log_change, link);
}

static void free_change(hx_log_change *change)
{
    free(change->record.bytes);
    free(change);
}

/* ---- For those who wait */

uint64_t hx_log_request_round(hx_bucket *bucket)
{
    hx_wait_queue_wake_one(&bucket->log_wake);
    return bucket->wanted_round = bucket->started_rounds + 1;
}

hx_status hx_log_await_round(hx_bucket *bucket, uint64_t round, int64_t deadline_ns)
{
    while (bucket->ended_rounds < round && bucket->is_up &&
           hx_wait_queue_wait(&bucket->progress, &bucket->lock, deadline_ns))
        continue;
    return bucket->last_good_round >= round ? HX_OK : hx_bucket_fail_away(bucket);
}

/* With the lock. It takes over the bytes, and is NULL when out of memory. */
static hx_log_change *enqueue(hx_bucket *bucket, uint64_t number, hx_buffer record)
{
    hx_log_change *change = malloc(sizeof *change);
    if (!change) {
        free(record.bytes);
        return NULL;
    }
    *change = (hx_log_change){.record = record, .number = bucket->last_change = number, .has_waiter = true};
    hx_list_insert_before(&bucket->changes, &change->link);
    (void)hx_log_request_round(bucket);
    return change;
}

static void await_change(hx_bucket *bucket, const hx_log_change *change, int64_t deadline_ns)
{
    while (!change->is_done && hx_bucket_is_readable(bucket, true) &&
           hx_wait_queue_wait(&bucket->progress, &bucket->lock, deadline_ns))
        continue;
}

static void leave_change(hx_log_change *change)
{
    change->has_waiter = false;
    if (change->is_done)
        free_change(change);
}

hx_status hx_log_append(hx_bucket *bucket, hx_buffer record, int64_t deadline_ns)
{
    hx_lock_acquire(&bucket->lock);
    hx_log_change *change = enqueue(bucket, bucket->last_change + 1, record);
    hx_status status = change ? HX_OK : HX_OUT_OF_MEMORY();
    if (change) {
        await_change(bucket, change, deadline_ns);
        status = change->is_done ? hx_error_restore(&change->result) : hx_bucket_fail_away(bucket);
        leave_change(change);
    }
    hx_lock_release(&bucket->lock);
    return status;
}

hx_status hx_log_append_pieces(hx_bucket *bucket, hx_bucket_record_type type, const hx_digest_field *pieces,
                               size_t count)
{
    hx_buffer record = {0};
    hx_status status = hx_records_add(&record, type, pieces, count);
    if (status == HX_OK) /* each of the thread's requests has a deadline */
        return hx_log_append(bucket, record, INT64_MAX);
    free(record.bytes);
    return status;
}

static void count_overdue(hx_bucket *bucket, hx_log_change *change, int step)
{
    change->is_overdue = step > 0;
    bucket->overdue_changes += (uint64_t)step;
    bucket->overdue_bytes += (uint64_t)step * change->record.size;
    bucket->setup.counters->pending_deletes = bucket->overdue_changes;
}

hx_status hx_log_restore_delete(hx_bucket *bucket, uint64_t number, hx_buffer record)
{
    hx_lock_acquire(&bucket->lock);
    hx_log_change *change = enqueue(bucket, number, record);
    if (change) {
        change->must_arrive = true;
        change->has_waiter = false;
        count_overdue(bucket, change, 1);
    }
    hx_lock_release(&bucket->lock);
    return change ? HX_OK : HX_OUT_OF_MEMORY();
}

/* With the lock, which it lets go of meanwhile. */
static hx_status defer(hx_bucket *bucket, hx_log_change *change)
{
    hx_lock_release(&bucket->lock);
    hx_status status = hx_journal_add(bucket, change);
    hx_lock_acquire(&bucket->lock);
    if (change->is_done) {
        hx_lock_release(&bucket->lock);
        status = hx_journal_remove(bucket, change->number);
        hx_lock_acquire(&bucket->lock);
        return status;
    }
    count_overdue(bucket, change, 1);
    bucket->setup.counters->degraded = 1;
    if (status != HX_OK || *bucket->dir.text || bucket->setup.options->object.is_in_pool)
        return status;
    (void)hx_bucket_fail_away(bucket);
    return HX_FAIL(HX_UNAVAILABLE, "a server without --disk cannot keep a delete for the bucket, so repeat it; %s",
                   hx_last_error());
}

static bool is_last_queued(const hx_bucket *bucket, hx_buffer record)
{
    const hx_log_change *last = hx_list_empty(&bucket->changes) ? NULL : change_at(bucket->changes.prev);
    return last && last->is_overdue && (*bucket->dir.text || bucket->setup.options->object.is_in_pool) &&
           last->record.size == record.size && !memcmp(last->record.bytes, record.bytes, record.size);
}

static hx_status append_delete(hx_bucket *bucket, hx_buffer record)
{
    bool is_repeated = !bucket->is_up && is_last_queued(bucket, record);
    if (is_repeated || bucket->overdue_bytes > MAX_OVERDUE_BYTES) {
        free(record.bytes);
        return is_repeated
                   ? HX_OK
                   : HX_FAIL(HX_BUSY, "busy: too many deletes wait for the bucket; repeat this once it is back");
    }
    hx_log_change *change = enqueue(bucket, bucket->last_change + 1, record);
    if (!change)
        return HX_OUT_OF_MEMORY();
    change->must_arrive = true;
    await_change(bucket, change, hx_deadline_in_ms(bucket->timeout_ms));
    hx_status status = change->is_done ? HX_OK : defer(bucket, change);
    leave_change(change);
    return status;
}

hx_status hx_log_append_delete(hx_bucket *bucket, hx_buffer record)
{
    hx_lock_acquire(&bucket->lock);
    hx_status status = append_delete(bucket, record);
    hx_lock_release(&bucket->lock);
    return status;
}

/* ---- The thread. These have the lock, and let go of it for I/O. */

/* A file that stays behind only repeats its delete after a restart. */
static void finish(hx_bucket *bucket, hx_log_change *change)
{
    if (change->is_overdue) {
        hx_lock_release(&bucket->lock);
        if (hx_journal_remove(bucket, change->number) != HX_OK)
            hx_log(HX_LOG_WARNING, "%s", hx_last_error());
        hx_lock_acquire(&bucket->lock);
        count_overdue(bucket, change, -1);
    }
    hx_list_remove(&change->link);
    change->is_done = true;
    if (!change->has_waiter)
        free_change(change);
}

static hx_status delete_copies(hx_bucket *bucket, const hx_key *digest, const hx_key *keys, size_t count)
{
    hx_bucket_begin_delete(bucket);
    hx_status status = bucket->setup.delete_copies(bucket->setup.context, digest, keys, count);
    hx_bucket_end_delete(bucket);
    return status;
}

/* Without the lock. This server may have copied from the bucket what another has deleted. */
static hx_status apply_others_deletes(hx_bucket *bucket)
{
    const hx_bucket_catalog *catalog = bucket->catalog;
    hx_bucket_state now = {bucket->state.writer, bucket->position.log_id, bucket->position.sequence};
    bool is_new = bucket->state.log_id != now.log_id;
    uint64_t applied = !bucket->state.log_id ? now.applied : is_new ? 0 : bucket->state.applied;
    if (applied < catalog->forgotten) {
        hx_log(HX_LOG_WARNING, "this server missed deletes that are no longer in the bucket's log, so it drops its own "
                               "copies of the blocks that have no name");
        HX_TRY(delete_copies(bucket, NULL, NULL, 0));
    }
    const hx_link *link = &catalog->deletes;
    while (link->prev != &catalog->deletes && HX_CONTAINER(link->prev, hx_past_delete, link)->record.sequence > applied)
        link = link->prev;
    bool has_news = is_new || applied < catalog->forgotten || link != &catalog->deletes;
    for (; link != &catalog->deletes; link = link->next) {
        const hx_past_delete *past = HX_CONTAINER(link, hx_past_delete, link);
        if (past->record.writer != now.writer)
            HX_TRY(delete_copies(bucket, &past->record.digest, past->keys, past->count));
    }
    if (has_news)
        HX_TRY(hx_journal_save_state(bucket, now));
    bucket->state.log_id = now.log_id;
    bucket->state.applied = now.applied;
    return HX_OK;
}

static void publish(hx_bucket *bucket)
{
    const hx_log_position *position = &bucket->position;
    hx_bucket_counters *counters = bucket->setup.counters;
    hx_bucket_catalog_forget(bucket->catalog, bucket->limits.delete_bytes);
    if (bucket->checkpoint != position->checkpoint)
        bucket->trim_due_ns = hx_deadline_in_ms(TRIM_DELAY_MS);
    if (bucket->confirmed != position->sequence || bucket->checkpoint != position->checkpoint) {
        bucket->has_garbage = true;
        hx_wait_queue_wake_one(&bucket->collector_wake);
    }
    bucket->checkpoint = position->checkpoint;
    bucket->confirmed = position->sequence;
    counters->used_bytes = bucket->catalog->pack_bytes + position->checkpoint_bytes + position->later_bytes;
    counters->pinned_bytes = bucket->catalog->pinned_bytes;
    counters->blocks = bucket->catalog->stored_blocks;
    counters->contexts = hx_bucket_context_count(bucket->catalog);
}

/* Catches up, after it has tried to write if `writes`. */
static hx_status exchange(hx_bucket *bucket, bool writes, hx_log_change **changes, size_t count)
{
    bool was_applied = false;
    hx_lock_release(&bucket->lock);
    hx_status status = writes && !count ? hx_log_trim(bucket) : HX_OK; /* the budget has room for two checkpoints */
    if (status == HX_OK)
        status = writes ? hx_log_write(bucket, changes, count, &was_applied) : hx_log_catch_up(bucket, NULL);
    /* Before a reservation is answered, so that its writer does not find what was deleted before it. */
    if (status == HX_OK)
        status = apply_others_deletes(bucket);
    if (status == HX_OK && writes && !was_applied)
        usleep((useconds_t)(hx_bucket_random_id() % MAX_BACKOFF_US));
    hx_lock_acquire(&bucket->lock);
    HX_TRY(status);
    publish(bucket);
    for (size_t i = 0; was_applied && i < count; i++)
        finish(bucket, changes[i]);
    hx_wait_queue_wake_all(&bucket->progress);
    return HX_OK;
}

/* Every member of a pool sends each delete, and the first to reach the log does for all. */
static bool was_sent_by_another(const hx_bucket *bucket, const hx_log_change *change)
{
    const hx_bucket_record *record = change->record.bytes;
    const hx_delete_record *own = (const void *)record->payload;
    if (!bucket->setup.options->object.is_in_pool || record->type != HX_CHANGE_DELETE || record->size == sizeof *own)
        return false;
    const hx_key *keys = (const hx_key *)(own + 1);
    size_t count = (record->size - sizeof *own) / sizeof *keys;
    bool is_logged = false;
    const hx_link *head = &bucket->catalog->deletes, *link = head->prev;
    for (int looked = 0; !is_logged && link != head && looked < MAX_BATCH; looked++, link = link->prev) {
        const hx_past_delete *past = HX_CONTAINER(link, hx_past_delete, link);
        is_logged = past->record.writer != bucket->state.writer && past->count == count &&
                    !memcmp(past->keys, keys, count * sizeof *keys);
    }
    for (size_t i = 0; is_logged && i < count; i++)
        is_logged = !hx_slot_next(bucket->catalog, &keys[i], NULL);
    return is_logged;
}

static size_t take_batch(hx_bucket *bucket, hx_log_change **batch, uint64_t *bytes_out)
{
    size_t count = 0;
    *bytes_out = sizeof(hx_entry_header) + sizeof(uint64_t);
    HX_LIST_EACH (link, &bucket->changes) {
        hx_log_change *change = change_at(link);
        if (count == MAX_BATCH || (count && *bytes_out + change->record.size > bucket->limits.log_bytes / 2))
            break;
        if ((!change->has_waiter && !change->must_arrive) || (!count && was_sent_by_another(bucket, change))) {
            finish(bucket, change);
            hx_wait_queue_wake_all(&bucket->progress);
            continue;
        }
        batch[count++] = change;
        *bytes_out += change->record.size;
    }
    return count;
}

static bool needs_checkpoint(const hx_bucket *bucket, uint64_t added_bytes)
{
    const hx_log_position *position = &bucket->position;
    uint64_t entries = position->sequence - position->checkpoint;
    return entries >= MOST_LATER_ENTRIES ||
           (entries && position->later_bytes + added_bytes > bucket->limits.log_bytes) ||
           (entries >= FEWEST_LATER_ENTRIES && position->later_bytes >= position->checkpoint_bytes / CHECKPOINT_SHARE);
}

static hx_status run_round(hx_bucket *bucket)
{
    uint64_t last = bucket->last_change;
    HX_TRY(exchange(bucket, false, NULL, 0));
    for (;;) {
        hx_log_change *batch[MAX_BATCH];
        uint64_t bytes;
        size_t count = take_batch(bucket, batch, &bytes);
        bool is_done = !count || batch[0]->number > last;
        if (is_done && bucket->checkpoint >= bucket->wanted_checkpoint)
            return HX_OK;
        HX_TRY(exchange(bucket, true, batch, is_done || needs_checkpoint(bucket, bytes) ? 0 : count));
    }
}

static void end_round(hx_bucket *bucket, hx_status status)
{
    if (status != HX_OK && bucket->is_up)
        hx_log(HX_LOG_WARNING, "serving without the object tier for now: %s", hx_last_error());
    else if (status == HX_OK && !bucket->is_up && bucket->ended_rounds && !bucket->stopping)
        hx_log(HX_LOG_INFO, "the object tier is back");
    hx_error_save(&bucket->failure, status);
    bucket->is_up = status == HX_OK && !bucket->stopping;
    bucket->ended_rounds = bucket->started_rounds;
    bucket->last_good_round = status == HX_OK ? bucket->ended_rounds : bucket->last_good_round;
    bucket->setup.counters->errors += status != HX_OK;
    bucket->setup.counters->degraded = !hx_bucket_is_readable(bucket, false);
    hx_wait_queue_wake_all(&bucket->progress);
}

void *hx_log_serve(void *argument)
{
    hx_bucket *bucket = argument;
    hx_lock_acquire(&bucket->lock);
    while (!bucket->stopping) {
        bucket->started_rounds++;
        end_round(bucket, run_round(bucket));
        int64_t due_ns = hx_deadline_in_ms(POLL_MS);
        while (!bucket->stopping && (!bucket->is_up || bucket->wanted_round <= bucket->started_rounds) &&
               hx_wait_queue_wait(&bucket->log_wake, &bucket->lock, due_ns))
            continue;
    }
    hx_lock_release(&bucket->lock);
    return NULL;
}
