#include "kvstore/bucket/bucket.h"

#include "base/log.h"
#include "base/size.h"
#include "base/thread.h"
#include "kvstore/bucket/private.h"

#include <stdlib.h>
#include <sys/random.h>

#define LEAST_BUDGET_BYTES (64 * HX_MIB)
#define MAX_PACK_BYTES (16 * HX_MIB)
#define MAX_LOG_BYTES HX_GIB
#define MAX_DELETE_BYTES (16 * HX_MIB)
/* One connection to S3 gives about 100 MB/s. */
enum { READERS = 32 };
enum { START_MS = 30000, SLOW_TIMEOUTS = 2 };

uint64_t hx_bucket_random_id(void)
{
    uint64_t id;
    if (getrandom(&id, sizeof id, 0) != sizeof id)
        id = hx_mix((uint64_t)hx_now_ns());
    return HX_MAX(id, 1);
}

/* ---- The start and the stop */

static hx_bucket_limits limits_of(uint64_t budget_bytes)
{
    uint64_t log_bytes = HX_MIN(budget_bytes / 32, MAX_LOG_BYTES);
    return (hx_bucket_limits){.pack_bytes = HX_MIN(budget_bytes / 16, MAX_PACK_BYTES),
                              .all_packs_bytes = budget_bytes - 4 * log_bytes,
                              .log_bytes = log_bytes,
                              .pack_record_bytes = log_bytes / 2,
                              .context_record_bytes = log_bytes / 4,
                              .delete_bytes = HX_MIN(log_bytes / 8, MAX_DELETE_BYTES),
                              .pinned_bytes = budget_bytes / 4 * 3};
}

/* A bucket that this data directory has used may be missing for a while, but otherwise that is a typing error. */
static hx_status await_first_round(hx_bucket *bucket, bool was_used)
{
    hx_lock_acquire(&bucket->lock);
    int64_t deadline_ns = hx_deadline_in_ms(START_MS);
    while (!bucket->ended_rounds && hx_wait_queue_wait(&bucket->progress, &bucket->lock, deadline_ns))
        continue;
    hx_status status = hx_error_restore(&bucket->failure);
    hx_lock_release(&bucket->lock);
    if (status == HX_DENIED || status == HX_UNSUPPORTED || (status == HX_INVALID && !was_used))
        return HX_FAIL(HX_INVALID, "--object-url: %s", hx_last_error());
    if (status != HX_OK)
        hx_log(HX_LOG_WARNING, "serving without the object tier for now: %s", hx_last_error());
    return HX_OK;
}

static hx_status start(hx_bucket *bucket)
{
    const hx_object_options *options = &bucket->setup.options->object;
    if (options->bytes < LEAST_BUDGET_BYTES)
        return HX_FAIL(HX_INVALID, "--object-url needs an --object-budget of at least %s",
                       hx_size_format(LEAST_BUDGET_BYTES).text);
    if (hx_s3_open(options->url, options->timeout_ms, &bucket->s3) != HX_OK)
        return HX_FAIL(HX_INVALID, "--object-url: %s", hx_last_error());
    if (!(bucket->catalog = hx_bucket_catalog_create()))
        return HX_OUT_OF_MEMORY();
    bucket->setup.counters->capacity_bytes = options->bytes;
    bucket->setup.counters->degraded = 1;
    HX_TRY(hx_journal_open(bucket, bucket->setup.data_dir));
    bool was_used = bucket->state.log_id != 0;
    HX_TRY(hx_worker_open_pool("object read", READERS, HX_SLICE_UNSET, &bucket->readers));
    HX_TRY(hx_thread_start("object log", hx_log_serve, bucket, &bucket->log_thread));
    bucket->has_log_thread = true;
    HX_TRY(await_first_round(bucket, was_used));
    HX_TRY(hx_thread_start("object gc", hx_collector_serve, bucket, &bucket->collector_thread));
    bucket->has_collector_thread = true;
    return HX_OK;
}

hx_status hx_bucket_open(const hx_bucket_setup *setup, hx_bucket **bucket_out)
{
    hx_bucket *bucket = malloc(sizeof *bucket);
    if (!bucket)
        return HX_OUT_OF_MEMORY();
    *bucket = (hx_bucket){.setup = *setup,
                          .timeout_ms = setup->options->object.timeout_ms,
                          .limits = limits_of(setup->options->object.bytes),
                          .collecting = PTHREAD_MUTEX_INITIALIZER,
                          .lock = HX_LOCK_INIT};
    hx_list_init(&bucket->changes);
    hx_list_init(&bucket->uploads);
    hx_error result;
    hx_error_save(&result, start(bucket));
    if (result.status == HX_OK)
        *bucket_out = bucket;
    else
        hx_bucket_close(bucket);
    return hx_error_restore(&result);
}

void hx_bucket_cancel(hx_bucket *bucket)
{
    hx_lock_acquire(&bucket->lock);
    bucket->stopping = true;
    bucket->is_up = false;
    hx_wait_queue_wake_all(&bucket->log_wake);
    hx_wait_queue_wake_all(&bucket->collector_wake);
    hx_wait_queue_wake_all(&bucket->progress);
    hx_lock_release(&bucket->lock);
    if (bucket->s3)
        hx_s3_cancel(bucket->s3);
}

void hx_bucket_close(hx_bucket *bucket)
{
    if (!bucket)
        return;
    hx_bucket_cancel(bucket);
    if (bucket->has_collector_thread)
        pthread_join(bucket->collector_thread, NULL);
    if (bucket->has_log_thread)
        pthread_join(bucket->log_thread, NULL);
    hx_worker_close(bucket->readers, INT64_MAX);
    HX_LIST_EACH (link, &bucket->changes) {
        hx_log_change *change = HX_CONTAINER(link, hx_log_change, link);
        free(change->record.bytes);
        free(change);
    }
    while (bucket->spare_count)
        free(bucket->spare_buffers[--bucket->spare_count]);
    hx_bucket_catalog_free(bucket->catalog);
    hx_s3_close(bucket->s3);
    free(bucket);
}

/* ---- What it holds */

bool hx_bucket_is_readable(const hx_bucket *bucket, bool is_named)
{
    return bucket->is_up && !bucket->overdue_changes && (is_named || hx_now_ns() >= bucket->slow_until_ns);
}

void hx_bucket_note_slowness(hx_bucket *bucket)
{
    bucket->slow_until_ns = hx_deadline_in_ms(SLOW_TIMEOUTS * bucket->timeout_ms);
    bucket->setup.counters->degraded = 1;
    bucket->setup.counters->errors++;
}

hx_status hx_bucket_fail_away(const hx_bucket *bucket)
{
    return HX_FAIL(HX_UNAVAILABLE, "the object tier is out of reach: %s",
                   bucket->failure.status != HX_OK ? bucket->failure.text
                                                   : "it did not answer within --object-timeout");
}

bool hx_bucket_is_up(hx_bucket *bucket)
{
    hx_lock_acquire(&bucket->lock);
    bool is_up = hx_bucket_is_readable(bucket, true);
    hx_lock_release(&bucket->lock);
    return is_up;
}

hx_status hx_bucket_refresh(hx_bucket *bucket)
{
    hx_lock_acquire(&bucket->lock);
    hx_status status = hx_bucket_is_readable(bucket, true) ? hx_log_await_round(bucket, hx_log_request_round(bucket),
                                                                                hx_deadline_in_ms(bucket->timeout_ms))
                                                           : hx_bucket_fail_away(bucket);
    hx_lock_release(&bucket->lock);
    return status;
}

static bool is_present(const hx_bucket_catalog *catalog, const hx_key *key, hx_presence presence)
{
    const hx_pack_slot *slot = hx_slot_find(catalog, key, HX_PACK_STORED);
    /* The fault may pass, and a named context has no other copy. */
    if (slot && (!slot->is_damaged || presence == HX_NAMED))
        return true;
    return presence == HX_ON_ITS_WAY && hx_slot_find(catalog, key, HX_PACK_RESERVED);
}

size_t hx_bucket_count(hx_bucket *bucket, const hx_key *keys, size_t count, hx_presence presence, bool has)
{
    size_t found = 0;
    hx_lock_acquire(&bucket->lock);
    if (presence <= HX_NAMED && !hx_bucket_is_readable(bucket, presence == HX_NAMED))
        found = has ? 0 : count;
    else
        for (; found < count && is_present(bucket->catalog, &keys[found], presence) == has; found++)
            hx_lock_yield(&bucket->lock);
    hx_lock_release(&bucket->lock);
    return found;
}

size_t hx_bucket_find_pinned(hx_bucket *bucket, const hx_key *keys, size_t count, uint32_t least_pins, bool inverts)
{
    size_t place = 0;
    hx_lock_acquire(&bucket->lock);
    for (; place < count; place++, hx_lock_yield(&bucket->lock)) {
        const hx_pack_slot *slot = hx_slot_find(bucket->catalog, &keys[place], HX_PACK_STORED);
        if ((slot && slot->pins >= least_pins) != inverts)
            break;
    }
    hx_lock_release(&bucket->lock);
    return place;
}

size_t hx_bucket_count_unpinned(hx_bucket *bucket, const hx_key *keys, size_t count)
{
    size_t found = 0;
    hx_lock_acquire(&bucket->lock);
    for (size_t i = 0; i < count; i++, hx_lock_yield(&bucket->lock)) {
        const hx_pack_slot *slot = hx_slot_find(bucket->catalog, &keys[i], HX_PACK_STORED);
        found += slot && !slot->pins;
    }
    hx_lock_release(&bucket->lock);
    return found;
}

int64_t hx_bucket_now_us(hx_bucket *bucket)
{
    int64_t now_us = hx_unix_ms() * 1000;
    hx_lock_acquire(&bucket->lock);
    bucket->last_use_us = now_us = HX_MAX(now_us, bucket->last_use_us + 1);
    hx_lock_release(&bucket->lock);
    return now_us;
}

void hx_bucket_touch(hx_bucket *bucket, const hx_key *key, int64_t unix_us)
{
    hx_lock_acquire(&bucket->lock);
    const hx_pack_slot *slot = hx_slot_next(bucket->catalog, key, NULL);
    hx_pack_touch(bucket->catalog, slot ? slot->pack : NULL, unix_us);
    hx_lock_release(&bucket->lock);
}

/* ---- Deletes */

void hx_bucket_begin_delete(hx_bucket *bucket)
{
    hx_lock_acquire(&bucket->lock);
    bucket->running_deletes++;
    while (bucket->running_copies) /* each has a deadline */
        hx_wait_queue_wait(&bucket->gate, &bucket->lock, INT64_MAX);
    hx_lock_release(&bucket->lock);
}

void hx_bucket_end_delete(hx_bucket *bucket)
{
    hx_lock_acquire(&bucket->lock);
    if (!--bucket->running_deletes)
        hx_wait_queue_wake_all(&bucket->gate);
    hx_lock_release(&bucket->lock);
}

hx_status hx_bucket_delete(hx_bucket *bucket, const hx_key *digest, const hx_key *keys, size_t count)
{
    hx_delete_record fixed = {.digest = *digest};
    hx_status outcome = HX_OK;
    do { /* from the end, so that what is left is a prefix */
        size_t taken = HX_MIN(count, bucket->limits.delete_bytes / 2 / sizeof *keys);
        count -= taken;
        hx_digest_field pieces[] = {{&fixed, sizeof fixed}, {taken ? keys + count : NULL, taken * sizeof *keys}};
        hx_buffer record = {0};
        hx_status status = hx_records_add(&record, HX_CHANGE_DELETE, pieces, HX_COUNT(pieces));
        if (status == HX_OK)
            status = hx_log_append_delete(bucket, record);
        else
            free(record.bytes);
        outcome = outcome == HX_OK || (outcome == HX_UNAVAILABLE && status != HX_OK) ? status : outcome;
    } while (count);
    return outcome;
}

static bool has_garbage(const hx_bucket_catalog *catalog, const hx_key *digest, uint64_t sequence)
{
    HX_LIST_EACH (link, &catalog->packs) {
        const hx_pack_record *record = &hx_pack_at(link)->record;
        if (record->garbage_sequence && record->garbage_sequence <= sequence &&
            (!digest || hx_key_equal(digest, &record->digest)))
            return true;
    }
    return false;
}

static hx_status await_purge(hx_bucket *bucket, const hx_key *digest, int64_t deadline_ns)
{
    uint64_t sequence = bucket->confirmed;
    if (!digest)
        bucket->wanted_checkpoint = sequence + 1;
    (void)hx_log_request_round(bucket);
    while (hx_bucket_is_readable(bucket, true)) {
        if (!has_garbage(bucket->catalog, digest, sequence) && (digest || bucket->trimmed > sequence))
            return HX_OK;
        if (!hx_wait_queue_wait(&bucket->progress, &bucket->lock, deadline_ns))
            return HX_FAIL(HX_TIMEOUT,
                           "the blocks are deleted, but the bucket still has their bytes; repeat the purge");
    }
    (void)hx_bucket_fail_away(bucket);
    return HX_FAIL(HX_IO, "the blocks are deleted, and will be erased from the bucket once it is back; %s",
                   hx_last_error());
}

hx_status hx_bucket_purge(hx_bucket *bucket, const hx_key *digest, int64_t deadline_ns)
{
    hx_lock_acquire(&bucket->lock);
    hx_status status = await_purge(bucket, digest, deadline_ns);
    hx_lock_release(&bucket->lock);
    return status;
}
