/* Oldest first is the key database's order, and the best guess left at the order of use. Eviction also needs parents
 * before their children, and compaction can make a parent the younger. Such children wait for a later pass. */
#include "kvstore/segment/loader.h"

#include "base/log.h"
#include "base/thread.h"
#include "base/time_slice.h"
#include "kvstore/segment/catalog.h"
#include "kvstore/segment/private.h"
#include "kvstore/segment/recovery.h"
#include "tiers/common/completion.h"

#include <inttypes.h>
#include <stdlib.h>

enum { BATCH_SEGMENTS = 64, HEADER_TRIES = 3, RETRY_MS = 5000 };
/* With more than this share of the segments left, reading all entries again beats looking each one up. */
enum { SECOND_WALK_SHARE = 16 };

typedef struct fetched_keys {
    _Alignas(hx_segment_header) char header[HX_MAX_KEYS_END];
    hx_status status;
} fetched_keys;

struct hx_disk_loader {
    hx_disk *disk;
    hx_segment **pending;
    size_t pending_count;
    uint64_t last_found_id; /* later segments were written since the start */
    bool key_db_replaced;
    hx_error obstacle; /* to a segment that must not be given up */
    pthread_t thread;
    bool has_thread;
    atomic_bool stopping;
    hx_wait_queue wake, loaded;
    fetched_keys batch[BATCH_SEGMENTS];
};

/* ---- Without the lock */

/* The caller frees the header. HX_CORRUPT if it cannot be trusted, and HX_IO if it cannot be read. */
static hx_status read_header(const hx_disk *disk, const hx_segment *segment, hx_segment_header **header_out)
{
    hx_segment_layout layout = hx_segment_layout_of(&segment->space->spec, segment->slots);
    hx_segment_header *header = aligned_alloc(HX_DISK_ALIGNMENT, layout.data);
    if (!header)
        return HX_OUT_OF_MEMORY();
    hx_piece piece = {header, segment->offset, layout.data};
    hx_status status = HX_IO;
    for (int tries = 0; tries < HEADER_TRIES && status == HX_IO; tries++)
        status = hx_arena_transfer(hx_segment_arena(disk, segment), HX_READ, &piece, 1);
    if (status == HX_OK && hx_checksum(header, layout.header_end) != segment->header_checksum)
        status = HX_FAIL(HX_CORRUPT, "its header fails its checksum");
    else if (status == HX_OK && (header->id != segment->id || header->slots != segment->slots ||
                                 header->first_depth != segment->first_depth))
        status = HX_FAIL(HX_CORRUPT, "its header is another run's");
    if (status == HX_OK)
        *header_out = header;
    else
        free(header);
    return status;
}

static hx_status fetch_keys(const hx_disk *disk, const hx_segment *segment, bool walking, hx_segment_header *keys_out)
{
    hx_segment_record record = hx_key_db_record(segment);
    if (walking ? hx_key_db_walk_to(disk->key_db, &record, keys_out) : hx_key_db_get(disk->key_db, &record, keys_out))
        return HX_OK;
    hx_segment_header *header;
    HX_TRY(read_header(disk, segment, &header));
    memcpy(keys_out, header, hx_segment_keys_end(segment->slots));
    hx_key_db_put_now(disk->key_db, header, segment->header_checksum);
    free(header);
    return HX_OK;
}

/* Ends after a failure, whose cause is then this thread's error. Returns how many it tried. */
static size_t fetch_batch(hx_disk_loader *own, size_t first, bool walking)
{
    size_t count = 0;
    for (hx_status status = HX_OK;
         status == HX_OK && count < BATCH_SEGMENTS && first + count < own->pending_count && !own->stopping; count++) {
        fetched_keys *keys = &own->batch[count];
        status = keys->status =
            fetch_keys(own->disk, own->pending[first + count], walking, (hx_segment_header *)keys->header);
    }
    return count;
}

/* ---- With the lock */

/* False if the segment must wait for a later pass. */
static bool take_keys(hx_disk_loader *own, hx_segment *segment, const fetched_keys *keys, bool may_wait_for_parent)
{
    hx_disk *disk = own->disk;
    const hx_segment_header *header = (const hx_segment_header *)keys->header;
    hx_status status = keys->status;
    if (!segment->space->names)
        return true;
    if (status == HX_OK && may_wait_for_parent && disk->owner.lacks_parent(disk->owner.context, segment, header))
        return false;
    if (status == HX_OK)
        status = disk->owner.restore(disk->owner.context, segment, header, own->last_found_id);
    /* A segment whose keys are unknown cannot just be left out, since a delete would miss it. */
    if (status == HX_CORRUPT || (status == HX_IO && !hx_has_named_blocks(disk, segment->space))) {
        hx_report_lost_segment(disk, segment->space, &disk->drives[segment->drive], segment->id, segment->offset,
                               segment->unloaded);
        return true;
    }
    if (status != HX_OK)
        hx_error_save(&own->obstacle, status);
    return status == HX_OK;
}

static bool load_segment(hx_disk_loader *own, hx_segment *segment, const fetched_keys *keys, bool may_wait_for_parent)
{
    hx_disk *disk = own->disk;
    uint64_t before = segment->unloaded, recorded = before | segment->live;
    bool done = take_keys(own, segment, keys, may_wait_for_parent);
    if (done)
        segment->unloaded = 0;
    if ((segment->unloaded | segment->live) != recorded)
        hx_catalog_segment(disk, segment);
    disk->counters->unloaded_blocks -= (uint64_t)__builtin_popcountll(before ^ segment->unloaded);
    if (done)
        hx_segment_unpin(disk, segment);
    return done;
}

/* Leaves those that must wait. A walk needs them in the order of their ids. */
static void run_pass(hx_disk_loader *own, bool walking)
{
    hx_lock *lock = own->disk->lock;
    size_t kept = 0;
    for (size_t next = 0; next < own->pending_count && !own->stopping;) {
        hx_error failure;
        own->disk->owner.prepare(own->disk->owner.context);
        hx_lock_release(lock);
        size_t count = fetch_batch(own, next, walking);
        hx_error_save(&failure, count ? own->batch[count - 1].status : HX_OK);
        hx_lock_acquire(lock);
        for (size_t i = 0; i < count; i++, next++) {
            if (own->batch[i].status != HX_OK)
                (void)hx_error_restore(&failure);
            if (!load_segment(own, own->pending[next], &own->batch[i], walking))
                own->pending[kept++] = own->pending[next];
            if (hx_lock_has_run_long(lock))
                hx_lock_pause(lock);
        }
    }
    own->pending_count = kept; /* wrong only at a stop */
}

static void walk(hx_disk_loader *own, bool prunes)
{
    hx_disk *disk = own->disk;
    hx_lock_release(disk->lock);
    hx_key_db_begin_walk(disk->key_db, prunes ? own->last_found_id : 0);
    hx_lock_acquire(disk->lock);
    run_pass(own, true);
    hx_lock_release(disk->lock);
    if (!hx_key_db_end_walk(disk->key_db, !own->stopping))
        own->key_db_replaced = true;
    hx_lock_acquire(disk->lock);
}

static int by_depth(const void *first, const void *second)
{
    const hx_segment *a = *(hx_segment *const *)first, *b = *(hx_segment *const *)second;
    return a->first_depth != b->first_depth ? HX_COMPARE(a->first_depth, b->first_depth) : HX_COMPARE(a->id, b->id);
}

/* Afterwards, only those with an obstacle are pending. */
static void load_segments(hx_disk_loader *own)
{
    size_t found = own->pending_count;
    walk(own, true);
    if (own->pending_count > found / SECOND_WALK_SHARE && !own->stopping)
        walk(own, false);
    hx_lock_release(own->disk->lock);
    qsort(own->pending, own->pending_count, sizeof *own->pending, by_depth);
    hx_lock_acquire(own->disk->lock);
    run_pass(own, false);
}

/* The key database has no tokens, which observers need; and one that was replaced lacks what it gave before. */
static void reread_header(hx_disk_loader *own, hx_segment *segment)
{
    hx_disk *disk = own->disk;
    hx_segment_record record = hx_key_db_record(segment);
    hx_segment_header *header = NULL;
    bool observed = !hx_list_empty(&segment->space->observers);
    segment->pins++;
    hx_lock_release(disk->lock);
    bool lacks_entry =
        own->key_db_replaced && !hx_key_db_get(disk->key_db, &record, (hx_segment_header *)own->batch->header);
    if ((observed || lacks_entry) && read_header(disk, segment, &header) == HX_OK && lacks_entry)
        hx_key_db_put_now(disk->key_db, header, segment->header_checksum);
    hx_lock_acquire(disk->lock);
    if (header && observed)
        disk->owner.offer_tokens(disk->owner.context, segment, header);
    free(header);
    hx_segment_unpin(disk, segment);
}

static bool has_observers(const hx_disk *disk)
{
    HX_LIST_EACH (link, &disk->names->list)
        if (!hx_list_empty(&HX_CONTAINER(link, hx_name, link)->space->observers))
            return true;
    return false;
}

static void reread_headers(hx_disk_loader *own)
{
    hx_disk *disk = own->disk;
    if (!own->key_db_replaced && !has_observers(disk))
        return;
    hx_segment_cursor cursor;
    hx_segment_cursor_start(disk, &cursor);
    for (hx_segment *segment; !own->stopping && (segment = hx_segment_cursor_next(disk, &cursor));) {
        /* Of the later ones, only compaction's copies have blocks that no put has shown to the observers. */
        if (segment->live && (segment->id <= own->last_found_id || segment->unverified) &&
            (own->key_db_replaced || !hx_list_empty(&segment->space->observers)))
            reread_header(own, segment);
        hx_lock_yield(disk->lock);
    }
    hx_segment_cursor_end(&cursor);
}

static void end_load(hx_disk_loader *own)
{
    hx_disk *disk = own->disk;
    uint64_t lost = disk->counters->lost_segments;
    hx_wait_queue_wake_all(&own->loaded);
    hx_lock_release(disk->lock);
    free(own->pending);
    own->pending = NULL;
    if (lost && !disk->options->inspector && !disk->options->drops_missing)
        hx_log(HX_LOG_WARNING, "dropped %" PRIu64 " runs of blocks that are damaged or missing", lost);
    hx_lock_acquire(disk->lock);
    reread_headers(own);
}

hx_status hx_loader_finish(hx_disk *disk)
{
    hx_disk_loader *own = disk->loader;
    load_segments(own);
    if (own->pending_count) {
        hx_status status = hx_error_restore(&own->obstacle);
        return status == HX_IO ? hx_refuse_loss(status) : status;
    }
    end_load(own);
    return HX_OK;
}

static void *load_meanwhile(void *argument)
{
    hx_disk_loader *own = argument;
    hx_lock *lock = own->disk->lock;
    int64_t start_ns = hx_now_ns();
    hx_time_slice_set(HX_SLICE_LONG_US);
    hx_log(HX_LOG_INFO, "loading the keys of %" PRIu64 " blocks on disk; until then some are misses, and deletes wait",
           (uint64_t)own->disk->counters->unloaded_blocks);
    hx_lock_acquire(lock);
    load_segments(own);
    if (own->pending_count && !own->stopping) {
        hx_lock_release(lock);
        hx_log(HX_LOG_WARNING,
               "%zu runs of blocks that named contexts may need cannot be loaded yet: %s; if they are lost for good, "
               "stop the server and run `helixkv drive drop`",
               own->pending_count, own->obstacle.text);
        hx_lock_acquire(lock);
    }
    while (own->pending_count && !own->stopping) {
        hx_wait_queue_wait(&own->wake, lock, hx_deadline_in_ms(RETRY_MS));
        run_pass(own, false);
    }
    if (!own->stopping) {
        hx_lock_release(lock);
        hx_log(HX_LOG_INFO, "loaded all keys in %.1f s", hx_ms_since(start_ns) / 1000);
        hx_lock_acquire(lock);
        end_load(own);
    }
    hx_lock_release(lock);
    return NULL;
}

hx_status hx_loader_open(hx_disk *disk)
{
    hx_disk_loader *own = disk->loader = calloc(1, sizeof *own);
    if (!own || !(own->pending = malloc((disk->segment_count + 1) * sizeof *own->pending)))
        return HX_OUT_OF_MEMORY();
    own->disk = disk;
    own->last_found_id = disk->last_segment_id;
    HX_LIST_EACH (link, &disk->segments) {
        own->pending[own->pending_count++] = HX_CONTAINER(link, hx_segment, link);
        hx_lock_yield(disk->lock); /* nobody else has segments to change yet */
    }
    disk->owner.expect(disk->owner.context, disk->counters->unloaded_blocks);
    return HX_OK;
}

hx_status hx_loader_start(hx_disk *disk)
{
    hx_disk_loader *own = disk ? disk->loader : NULL;
    if (!own || !own->pending)
        return HX_OK;
    HX_TRY(hx_thread_start("disk loader", load_meanwhile, own, &own->thread));
    own->has_thread = true;
    return HX_OK;
}

void hx_loader_stop(hx_disk *disk)
{
    hx_disk_loader *own = disk ? disk->loader : NULL;
    if (!own)
        return;
    hx_lock_acquire(disk->lock);
    own->stopping = true;
    hx_wait_queue_wake_one(&own->wake);
    hx_wait_queue_wake_all(&own->loaded);
    hx_lock_release(disk->lock);
    if (own->has_thread)
        pthread_join(own->thread, NULL);
    own->has_thread = false;
}

void hx_loader_close(hx_disk *disk)
{
    if (disk->loader)
        free(disk->loader->pending);
    free(disk->loader);
    disk->loader = NULL;
}

hx_status hx_loader_await(hx_disk *disk, int64_t deadline_ns)
{
    while (disk && disk->counters->unloaded_blocks)
        if (disk->loader->stopping || !hx_wait_queue_wait(&disk->loader->loaded, disk->lock, deadline_ns))
            return HX_FAIL(HX_TIMEOUT, "the server is still loading the keys of %" PRIu64 " blocks on disk; try again",
                           (uint64_t)disk->counters->unloaded_blocks);
    return HX_OK;
}
