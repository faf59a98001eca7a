/* Frees room in a bucket. It evicts packs, rewrites those that have deleted blocks, deletes the objects of empty ones,
 * and clears up after writers that died. Every server does so, and the log settles what they do at once. */
#include "base/log.h"
#include "kvstore/bucket/private.h"

#include <stdlib.h>

enum { MAX_IDS = 1024, MAX_PASSES = 64, LOOK_MS = 5000, RETRY_MS = 60000 };
/* After a reservation has been given up its object may still arrive, so sweeps come soon, and then ever more rarely. */
enum { FIRST_SWEEP_MS = 2000, SWEEP_GROWTH = 4, SWEEP_MS = 3600 * 1000 };
/* Another server's reservation is given up after this long. */
enum { RESERVATION_MS = 5 * 60 * 1000 };
/* Eviction frees this share more than it must, so that most writes need none. */
enum { SPARE_SHARE = 32 };

typedef struct id_list {
    uint64_t ids[MAX_IDS];
    size_t count;
} id_list;

typedef struct garbage_list {
    id_list abandoned, empty;
    uint64_t mixed; /* a pack that has both deleted and live blocks, or 0 */
} garbage_list;

static void add_id(id_list *list, uint64_t id)
{
    if (list->count < MAX_IDS)
        list->ids[list->count++] = id;
}

static hx_status append_ids(hx_bucket *bucket, hx_bucket_record_type type, const uint64_t *ids, size_t count)
{
    return count ? hx_log_append_pieces(bucket, type, &(hx_digest_field){ids, count * sizeof *ids}, 1) : HX_OK;
}

static bool is_abandoned(const hx_bucket *bucket, const hx_pack *pack)
{
    HX_LIST_EACH (link, &bucket->uploads)
        if (HX_CONTAINER(link, hx_upload, link)->record.id == pack->record.id)
            return false;
    return pack->record.writer == bucket->state.writer || hx_ms_since(pack->seen_ns) > RESERVATION_MS;
}

static bool wants_rewrite(const hx_bucket *bucket, const hx_pack *pack)
{
    if (!pack->live_slots || !pack->record.garbage_sequence || hx_now_ns() < pack->retry_ns)
        return false;
    const hx_pack *rival = hx_pack_find(bucket->catalog, pack->rewrite);
    return !rival || rival->record.state != HX_PACK_RESERVED;
}

/* An object goes only once the entry that emptied its pack is known to count. */
static void find_garbage(hx_bucket *bucket, garbage_list *found)
{
    found->abandoned.count = found->empty.count = found->mixed = 0;
    hx_lock_acquire(&bucket->lock);
    HX_LIST_EACH (link, &bucket->catalog->packs) {
        const hx_pack *pack = hx_pack_at(link);
        if (pack->record.state == HX_PACK_RESERVED) {
            if (is_abandoned(bucket, pack))
                add_id(&found->abandoned, pack->record.id);
        } else if (pack->emptied_sequence && pack->emptied_sequence <= bucket->confirmed) {
            add_id(&found->empty, pack->record.id);
        } else if (!found->mixed && wants_rewrite(bucket, pack)) {
            found->mixed = pack->record.id;
        }
    }
    hx_lock_release(&bucket->lock);
}

/* Of a damaged pack, only what named contexts have is worth keeping. */
static hx_status rewrite_or_evict(hx_bucket *bucket, uint64_t id)
{
    hx_status status = hx_pack_rewrite(bucket, id);
    if (status != HX_CORRUPT && status != HX_NOT_FOUND)
        return status == HX_BUSY ? HX_OK : status;
    hx_log(HX_LOG_WARNING, "cannot erase deleted blocks from the bucket: %s", hx_last_error());
    hx_lock_acquire(&bucket->lock);
    hx_pack *pack = hx_pack_find(bucket->catalog, id);
    if (pack)
        pack->retry_ns = hx_deadline_in_ms(RETRY_MS);
    hx_lock_release(&bucket->lock);
    return append_ids(bucket, HX_CHANGE_EVICT, &id, 1);
}

/* With `collecting`. `*is_done_out` says that it found nothing. */
static hx_status collect_once(hx_bucket *bucket, bool *is_done_out)
{
    garbage_list found;
    find_garbage(bucket, &found);
    *is_done_out = !found.abandoned.count && !found.empty.count && !found.mixed;
    if (found.abandoned.count)
        bucket->sweep_pause_ms = FIRST_SWEEP_MS;
    HX_TRY(append_ids(bucket, HX_CHANGE_EVICT, found.abandoned.ids, found.abandoned.count));
    for (size_t i = 0; i < found.empty.count; i++)
        HX_TRY(hx_s3_delete(bucket->s3, hx_pack_name_of(found.empty.ids[i]).text));
    HX_TRY(append_ids(bucket, HX_CHANGE_FREE, found.empty.ids, found.empty.count));
    return found.mixed ? rewrite_or_evict(bucket, found.mixed) : HX_OK;
}

/* ---- Eviction */

typedef struct room_need {
    uint64_t bytes, record_bytes;
    int64_t spared_us;
} room_need;

typedef struct pack_victim {
    int64_t used_unix_us;
    size_t order;
    uint64_t id, bytes, record_bytes, blocks;
} pack_victim;

/* A context's packs have one time, and it goes from its end. */
static int compare_victims(const void *first, const void *second)
{
    const pack_victim *a = first, *b = second;
    return a->used_unix_us != b->used_unix_us ? HX_COMPARE(a->used_unix_us, b->used_unix_us)
                                              : HX_COMPARE(b->order, a->order);
}

static bool fits(const hx_bucket *bucket, uint64_t bytes, uint64_t record_bytes, bool with_spare)
{
    uint64_t most = bucket->limits.all_packs_bytes - bucket->limits.pack_bytes;
    uint64_t most_records = bucket->limits.pack_record_bytes;
    return bytes <= most - (with_spare ? most / SPARE_SHARE : 0) &&
           record_bytes <= most_records - (with_spare ? most_records / SPARE_SHARE : 0);
}

static bool has_room(hx_bucket *bucket, const room_need *need)
{
    hx_lock_acquire(&bucket->lock);
    bool has = fits(bucket, bucket->catalog->pack_bytes + need->bytes,
                    bucket->catalog->pack_record_bytes + need->record_bytes, false);
    hx_lock_release(&bucket->lock);
    return has;
}

static hx_status list_victims(const hx_bucket_catalog *catalog, int64_t spared_us, hx_buffer *victims)
{
    HX_LIST_EACH (link, &catalog->packs) {
        const hx_pack *pack = hx_pack_at(link);
        uint64_t blocks = pack->live_slots - pack->pinned_slots;
        if (pack->record.state != HX_PACK_STORED || !blocks || pack->used_unix_us == spared_us)
            continue;
        pack_victim victim = {pack->used_unix_us,      victims->size,
                              pack->record.id,         pack->record.bytes * blocks / pack->live_slots,
                              blocks * sizeof(hx_key), blocks};
        HX_TRY(hx_buffer_append(victims, &victim, sizeof victim));
    }
    return HX_OK;
}

static hx_status evict(hx_bucket *bucket, const room_need *need)
{
    hx_buffer list = {0};
    hx_lock_acquire(&bucket->lock);
    uint64_t bytes = bucket->catalog->pack_bytes + need->bytes;
    uint64_t record_bytes = bucket->catalog->pack_record_bytes + need->record_bytes, blocks = 0;
    hx_status status = list_victims(bucket->catalog, need->spared_us, &list);
    hx_lock_release(&bucket->lock);
    const pack_victim *victims = list.bytes;
    size_t count = list.size / sizeof *victims;
    id_list chosen = {.count = 0};
    if (count)
        qsort(list.bytes, count, sizeof *victims, compare_victims);
    for (size_t i = 0; i < HX_MIN(count, MAX_IDS) && !fits(bucket, bytes, record_bytes, true); i++) {
        add_id(&chosen, victims[i].id);
        bytes -= victims[i].bytes;
        record_bytes -= victims[i].record_bytes;
        blocks += victims[i].blocks;
    }
    free(list.bytes);
    HX_TRY(status);
    if (!count)
        return HX_FAIL(HX_NO_SPACE, "the bucket is full of named contexts and writes in progress; raise "
                                    "--object-budget, or try again");
    HX_TRY(append_ids(bucket, HX_CHANGE_EVICT, chosen.ids, chosen.count));
    bucket->setup.counters->evicted_blocks += blocks;
    return HX_OK;
}

static hx_status make_room(hx_bucket *bucket, const room_need *need)
{
    for (int pass = 0; pass < MAX_PASSES && !has_room(bucket, need); pass++) {
        bool is_done;
        HX_TRY(collect_once(bucket, &is_done));
        if (is_done)
            HX_TRY(evict(bucket, need));
    }
    return HX_OK;
}

hx_status hx_bucket_make_room(hx_bucket *bucket, uint64_t bytes, uint64_t record_bytes, int64_t spared_us)
{
    room_need need = {bytes, record_bytes, spared_us};
    if (has_room(bucket, &need))
        return HX_OK;
    pthread_mutex_lock(&bucket->collecting);
    hx_status status = make_room(bucket, &need);
    pthread_mutex_unlock(&bucket->collecting);
    return status;
}

/* ---- The thread */

/* A write that was given up may still arrive. Each object that is listed was reserved before the refresh. */
static hx_status sweep(hx_bucket *bucket)
{
    hx_buffer list = {0};
    hx_status status = hx_s3_list(bucket->s3, HX_PACK_FOLDER, "", SIZE_MAX, &list);
    if (status == HX_OK && list.size)
        status = hx_bucket_refresh(bucket);
    for (size_t i = 0; status == HX_OK && i < list.size / sizeof(hx_s3_object); i++) {
        const char *name = ((const hx_s3_object *)list.bytes)[i].name;
        uint64_t id = strtoull(name + strlen(HX_PACK_FOLDER), NULL, 16);
        hx_lock_acquire(&bucket->lock);
        bool is_stray = !strcmp(name, hx_pack_name_of(id).text) && !hx_pack_find(bucket->catalog, id);
        hx_lock_release(&bucket->lock);
        status = is_stray ? hx_s3_delete(bucket->s3, name) : HX_OK;
    }
    free(list.bytes);
    return status;
}

/* What it changes in the log wakes it again. */
static hx_status tidy(hx_bucket *bucket, bool trims, int64_t *swept_ns)
{
    if (trims)
        HX_TRY(hx_log_trim(bucket));
    int64_t pause_ms = bucket->sweep_pause_ms;
    if (hx_ms_since(*swept_ns) >= (double)pause_ms) {
        HX_TRY(sweep(bucket));
        *swept_ns = hx_now_ns();
        atomic_compare_exchange_strong(&bucket->sweep_pause_ms, &pause_ms,
                                       pause_ms ? HX_MIN(pause_ms * SWEEP_GROWTH, SWEEP_MS) : SWEEP_MS);
    }
    pthread_mutex_lock(&bucket->collecting);
    hx_status status = collect_once(bucket, &(bool){false});
    pthread_mutex_unlock(&bucket->collecting);
    HX_TRY(status);
    /* Only a budget that has been lowered is exceeded. */
    hx_lock_acquire(&bucket->lock);
    bool is_over = bucket->catalog->pack_bytes > bucket->limits.all_packs_bytes;
    hx_lock_release(&bucket->lock);
    return is_over ? hx_bucket_make_room(bucket, 0, 0, -1) : HX_OK;
}

void *hx_collector_serve(void *argument)
{
    hx_bucket *bucket = argument;
    int64_t swept_ns = 0;
    hx_lock_acquire(&bucket->lock);
    while (!bucket->stopping) {
        bool trims = hx_now_ns() >= bucket->trim_due_ns || bucket->trimmed < bucket->wanted_checkpoint;
        bool works = hx_bucket_is_readable(bucket, true);
        bucket->has_garbage = bucket->has_garbage && !works;
        hx_lock_release(&bucket->lock);
        hx_status status = works ? tidy(bucket, trims, &swept_ns) : HX_OK;
        if (status != HX_OK)
            hx_log(HX_LOG_DEBUG, "the bucket is not tidied yet: %s", hx_last_error());
        hx_lock_acquire(&bucket->lock);
        int64_t due_ns = hx_deadline_in_ms(works && status == HX_OK ? LOOK_MS : LOOK_MS / 10);
        while (!bucket->stopping && (!bucket->has_garbage || !works || status != HX_OK) &&
               hx_wait_queue_wait(&bucket->collector_wake, &bucket->lock, due_ns))
            continue;
    }
    hx_lock_release(&bucket->lock);
    return NULL;
}
