/* Write-behind to the bucket. A put queues only its chain. Writers then gather the blocks that the bucket lacks from
 * several puts into one pack, and read their bytes back from the tiers above. */
#include "base/log.h"
#include "kvstore/bucket/upload.h"
#include "kvstore/index/lookup.h"
#include "kvstore/object_state.h"
#include "kvstore/object_tier.h"
#include "kvstore/private.h"
#include "kvstore/read_cursor.h"

#include <stdlib.h>

enum { MAX_WRITES = 16384, MAX_WRITE_KEYS = 1 << 21, MAX_PIECES = 1024 };
/* A small put waits this long for others to share its pack. */
enum { LINGER_MS = 1000, RETRY_MS = 500, READ_MS = 30000 };
#define ENOUGH_BYTES (16 * HX_MIB)
enum { DRAM_SHARE = 8 };

typedef struct queued_write {
    hx_link link;
    hx_chain *chain; /* of one group */
    hx_range rest;   /* that has yet to be gathered; only a writer that is gathering changes it */
    int64_t unix_us, due_ns;
    atomic_size_t holders;
} queued_write;

typedef struct pack_piece {
    queued_write *write;
    hx_range blocks;
    uint32_t slot;
} pack_piece;

typedef struct gathered_pack {
    hx_upload *upload;
    pack_piece pieces[MAX_PIECES];
    size_t count;
} gathered_pack;

hx_status hx_chain_clone_above_bucket(const hx_chain *chain, size_t steps, hx_chain **clone_out)
{
    hx_chain *clone;
    HX_TRY(hx_chain_clone(chain, steps, &clone));
    for (hx_chain *group = clone; group; group = group->next_group)
        group->uses_remote = chain->uses_remote;
    *clone_out = (hx_chain *)hx_chain_group(clone, hx_chain_spec(chain)->group);
    return HX_OK;
}

static queued_write *write_at(const hx_link *link)
{
    return HX_CONTAINER(link, queued_write, link);
}

static void release(queued_write *write)
{
    if (--write->holders)
        return;
    hx_chain_free(write->chain);
    free(write);
}

static const hx_key *keys_from(const hx_chain *chain, size_t block)
{
    return hx_chain_keys(chain) + 1 + block;
}

/* ---- The queue */

static bool enqueue(hx_object_tier *tier, queued_write *write)
{
    hx_lock_acquire(&tier->lock);
    bool fits = tier->is_running && tier->write_count < MAX_WRITES && tier->write_key_count < MAX_WRITE_KEYS;
    if (fits) {
        hx_list_insert_before(&tier->writes, &write->link);
        tier->write_count++;
        tier->write_key_count += hx_chain_blocks(write->chain);
        tier->write_bytes += write->rest.count * write->chain->space->block_bytes;
        tier->counters->queued_blocks += write->rest.count;
        hx_wait_queue_wake_one(&tier->writer_wake);
    }
    hx_lock_release(&tier->lock);
    return fits;
}

void hx_object_write_behind(hx_object_tier *tier, const hx_chain *chain, size_t end_block)
{
    size_t first = hx_chain_first_needed(chain);
    if (first >= end_block)
        return;
    int64_t unix_us = hx_bucket_now_us(tier->bucket);
    /* What the bucket seems to have while it is away may be deleted by the time that it is back. */
    size_t had = hx_bucket_count(tier->bucket, keys_from(chain, first), end_block - first, HX_READABLE, true);
    if (had)
        hx_bucket_touch(tier->bucket, keys_from(chain, first + had - 1), unix_us);
    hx_range rest = {(uint32_t)(first + had), (uint32_t)(end_block - first - had)};
    queued_write *write = rest.count ? malloc(sizeof *write) : NULL;
    if (write) {
        *write = (queued_write){.rest = rest, .unix_us = unix_us, .due_ns = hx_deadline_in_ms(LINGER_MS), .holders = 1};
        if (hx_chain_clone_above_bucket(chain, SIZE_MAX, &write->chain) == HX_OK && enqueue(tier, write))
            return;
        hx_chain_free(write->chain);
        free(write);
    }
    tier->counters->dropped_blocks += rest.count;
}

void hx_store_push_objects(hx_store *store, const char *tenant, const char *namespace_name,
                           const hx_chain_source *tokens)
{
    hx_chain *chain;
    if (!store->object || hx_chain_create_from(store, tenant, namespace_name, tokens, &chain) != HX_OK)
        return;
    hx_object_write_behind(store->object, chain, hx_chain_lookup(chain).blocks);
    hx_chain_free(chain);
}

/* While gathering: takes the blocks before `end` off the queue, and the write too once it has none. */
static void advance(hx_object_tier *tier, queued_write *write, uint32_t end)
{
    uint32_t count = end - write->rest.first;
    hx_lock_acquire(&tier->lock);
    write->rest = (hx_range){end, write->rest.count - count};
    tier->write_bytes -= count * write->chain->space->block_bytes;
    tier->counters->queued_blocks -= count;
    bool is_over = !write->rest.count;
    if (is_over) {
        hx_list_remove(&write->link);
        tier->write_count--;
        tier->write_key_count -= hx_chain_blocks(write->chain);
        hx_wait_queue_wake_all(&tier->put_progress);
    }
    hx_lock_release(&tier->lock);
    if (is_over)
        release(write);
}

static uint32_t end_of(hx_range blocks)
{
    return blocks.first + blocks.count;
}

static void drop_write(hx_object_tier *tier, queued_write *write)
{
    tier->counters->dropped_blocks += write->rest.count;
    advance(tier, write, end_of(write->rest));
}

/* After `write`, or with NULL the first. NULL at the end. */
static queued_write *next_write(hx_object_tier *tier, const queued_write *write)
{
    hx_lock_acquire(&tier->lock);
    const hx_link *next = write ? write->link.next : tier->writes.next;
    hx_lock_release(&tier->lock);
    return next == &tier->writes ? NULL : write_at(next);
}

/* While gathering. NULL once the tier has stopped and the queue is empty. */
static queued_write *await_write(hx_object_tier *tier, int64_t earliest_ns)
{
    const hx_store_options *options = &tier->store->options;
    uint64_t enough_bytes = options->disk_bytes ? ENOUGH_BYTES : HX_MIN(ENOUGH_BYTES, options->dram_bytes / DRAM_SHARE);
    hx_lock_acquire(&tier->lock);
    queued_write *first;
    for (;;) {
        first = hx_list_empty(&tier->writes) ? NULL : write_at(tier->writes.next);
        int64_t due_ns =
            !first ? INT64_MAX : HX_MAX(tier->write_bytes >= enough_bytes ? 0 : first->due_ns, earliest_ns);
        if (tier->stop_ns || !hx_wait_queue_wait(&tier->writer_wake, &tier->lock, due_ns))
            break;
    }
    hx_lock_release(&tier->lock);
    return first;
}

/* ---- One pack */

/* Returns the block that it got to. */
static uint32_t gather_write(hx_object_tier *tier, gathered_pack *pack, queued_write *write)
{
    uint32_t next = write->rest.first, end = end_of(write->rest);
    while (next < end && !hx_upload_is_full(pack->upload)) {
        next += (uint32_t)hx_bucket_count(tier->bucket, keys_from(write->chain, next), end - next, HX_ON_ITS_WAY, true);
        if (next == end)
            break;
        const hx_key *key = keys_from(write->chain, next++);
        if (hx_upload_has(pack->upload, key))
            continue;
        pack_piece *last = pack->count ? &pack->pieces[pack->count - 1] : NULL;
        if (!last || last->write != write || end_of(last->blocks) != next - 1) {
            write->holders++;
            *(last = &pack->pieces[pack->count++]) =
                (pack_piece){write, {next - 1, 0}, (uint32_t)hx_upload_blocks(pack->upload)};
        }
        last->blocks.count++;
        hx_upload_add(pack->upload, key);
    }
    return next;
}

/* After a failure its blocks are still queued. */
static hx_status gather_and_reserve(hx_object_tier *tier, queued_write *first, gathered_pack *pack)
{
    HX_TRY(hx_upload_create(tier->bucket, hx_chain_spec(first->chain), MAX_PIECES, &pack->upload));
    const hx_namespace *space = first->chain->space;
    queued_write *last = first;
    uint32_t reached = 0;
    for (queued_write *write = first; write && !hx_upload_is_full(pack->upload); write = next_write(tier, write)) {
        if (write->chain->space == space)
            reached = gather_write(tier, pack, last = write);
    }
    const pack_piece *start = pack->pieces;
    hx_status status = pack->count
                           ? hx_upload_reserve(pack->upload, &hx_chain_keys(start->write->chain)[start->blocks.first],
                                               start->write->unix_us)
                           : HX_OK;
    if (status != HX_OK && status != HX_NO_SPACE)
        return status;
    /* A write that has nothing else left to evict keeps its start. */
    for (queued_write *write = first, *next; write; write = next) {
        next = write == last ? NULL : next_write(tier, write);
        if (write->chain->space == space && status == HX_NO_SPACE)
            drop_write(tier, write);
        else if (write->chain->space == space)
            advance(tier, write, next ? end_of(write->rest) : reached);
    }
    return status;
}

static hx_status take_bytes(void *context, const void *bytes, size_t size)
{
    char **place = context;
    *place = (char *)memcpy(*place, bytes, size) + size;
    return HX_OK;
}

/* Blocks that have been evicted or deleted meanwhile are left out. */
static void fill_and_commit(hx_object_tier *tier, gathered_pack *pack)
{
    size_t filled = 0;
    for (const pack_piece *piece = pack->pieces; piece < pack->pieces + pack->count; piece++) {
        const hx_chain *chain = piece->write->chain;
        char *place = hx_upload_place(pack->upload, piece->slot);
        size_t copied = 0;
        /* A member's own copies may be ones that the pool has deleted. */
        if (!hx_store_has_source(tier->store) ||
            hx_store_await_deletes(tier->store, chain->space->spec.tenant, 0) == HX_OK)
            (void)hx_chain_copy(chain, piece->blocks, (hx_block_sink){take_bytes, &place}, hx_deadline_in_ms(READ_MS),
                                &copied);
        hx_upload_mark_filled(pack->upload, (hx_range){piece->slot, (uint32_t)copied});
        filled += copied;
    }
    if (hx_upload_commit(pack->upload) != HX_OK) {
        hx_log(HX_LOG_DEBUG, "blocks did not reach the bucket: %s", hx_last_error());
        filled = 0;
    }
    tier->counters->dropped_blocks += hx_upload_blocks(pack->upload) - filled;
}

static void count_in_flight(hx_object_tier *tier, int64_t change)
{
    hx_lock_acquire(&tier->lock);
    tier->counters->queued_blocks += (uint64_t)change;
    hx_wait_queue_wake_all(&tier->put_progress);
    hx_lock_release(&tier->lock);
}

void *hx_object_writer_serve(void *argument)
{
    hx_object_tier *tier = argument;
    gathered_pack pack;
    for (int64_t earliest_ns = 0;;) {
        pthread_mutex_lock(&tier->gathering);
        queued_write *first = await_write(tier, earliest_ns);
        if (!first) {
            pthread_mutex_unlock(&tier->gathering);
            return NULL;
        }
        pack.upload = NULL;
        pack.count = 0;
        count_in_flight(tier, 1); /* so that the gauge is 0 only when all is written */
        hx_status status = hx_bucket_is_up(tier->bucket) ? gather_and_reserve(tier, first, &pack) : HX_UNAVAILABLE;
        bool has_failed = status != HX_OK && status != HX_NO_SPACE;
        hx_lock_acquire(&tier->lock);
        bool gives_up = has_failed && tier->stop_ns;
        hx_lock_release(&tier->lock);
        if (gives_up)
            drop_write(tier, first);
        pthread_mutex_unlock(&tier->gathering);
        earliest_ns = has_failed ? hx_deadline_in_ms(RETRY_MS) : 0;
        if (status == HX_OK)
            fill_and_commit(tier, &pack);
        while (pack.count)
            release(pack.pieces[--pack.count].write);
        hx_upload_free(pack.upload);
        count_in_flight(tier, -1);
    }
}
