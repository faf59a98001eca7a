#include "kvstore/transfer/reader.h"

#include "base/thread.h"
#include "base/time_slice.h"
#include "gpu/device/pages.h"
#include "kvstore/segment/format.h"
#include "kvstore/segment/watchdog.h"
#include "kvstore/transfer/disk_read.h"
#include "kvstore/transfer/private.h"
#include "tiers/memory/memory_arena.h"

#include <stdlib.h>

/* In flight, unless one read is larger. Staged reads are kept smaller, so that their buffer stays in the CPU's
 * cache. */
#define INFLIGHT_BYTES (32 * HX_MIB)
#define STAGED_INFLIGHT_BYTES (8 * HX_MIB)
#define PREFETCH_INFLIGHT_BYTES (8 * HX_MIB) /* what a read that somebody waits for may find ahead of it */
#define TURN_BYTES (64 * HX_MIB)             /* after these, a long load lets the others go first */
#define STAGING_BYTES (HX_MAX_BLOCK_BYTES + 2 * HX_MIB)
enum { INFLIGHT_READS = 8 }; /* small layers are read together */

static bool continues(const hx_move *move, const hx_move *first)
{
    return move > first && move[-1].segment == move->segment && move[-1].slot + 1 == move->slot;
}

static hx_reader *reader_of(const hx_load *load)
{
    return load->transfers->readers[load->moves->segment->drive];
}

hx_status hx_reader_add(hx_load *load)
{
    const hx_move *end = load->moves + load->count;
    size_t ranges = 0;
    for (const hx_move *move = load->moves; move < end; move++)
        ranges += !continues(move, load->moves);
    read_job *added = calloc(1, sizeof *added + ranges * sizeof(slot_range));
    if (!added)
        return HX_OUT_OF_MEMORY();
    added->load = load;
    added->next_layer = load->layers.first;
    added->end_layer = load->layers.first + load->layers.count;
    added->layer_bytes = load->layer_bytes;
    slot_range *part = added->ranges;
    for (const hx_move *move = load->moves; move < end; move++) {
        if (!continues(move, load->moves)) {
            part = &added->ranges[added->count++];
            *part = (slot_range){.moves = move,
                                 .next_layer = added->next_layer,
                                 .in_place = true,
                                 .layout = hx_segment_layout_of(&move->segment->space->spec, move->segment->slots)};
            hx_list_init(&part->early);
        }
        part->count++;
        part->in_place = part->in_place && move->to && hx_block_copy_suits_disk(move->to);
    }
    load->holders++;
    hx_watchdog_wake(load->transfers->disk);
    post(reader_of(load), &reader_of(load)->new_jobs, &added->link);
    return HX_OK;
}

void hx_reader_hurry(hx_load *load)
{
    hx_reader *reader = reader_of(load);
    load->prefetch = false;
    pthread_mutex_lock(&reader->mutex);
    reader->hurried = true;
    pthread_cond_signal(&reader->arrived);
    pthread_mutex_unlock(&reader->mutex);
}

static uint64_t inflight_limit(const slot_range *part)
{
    return part->in_place ? INFLIGHT_BYTES : STAGED_INFLIGHT_BYTES;
}

/* False if it must wait for reads in flight. */
static bool ask(hx_reader *reader, read_job *owner, slot_range *part, hx_range layers)
{
    disk_read wanted = {.reader = reader, .owner = owner, .part = part, .layers = layers};
    wanted.staged = !layers.count || !part->in_place;
    wanted.bytes = layers.count ? (size_t)layers.count * part->count * owner->layer_bytes : part->layout.data;
    if (layers.count && wanted.staged) {
        size_t end = offset_in_segment(owner, part, layers.first + layers.count - 1, part->count);
        wanted.start = hx_round_down(offset_in_segment(owner, part, layers.first, 0), HX_DISK_ALIGNMENT);
        wanted.bytes = hx_round_up(end, HX_DISK_ALIGNMENT) - wanted.start;
    }
    /* A load from several segments has them on several drives. */
    uint64_t limit = inflight_limit(part) * HX_MIN(owner->count, reader->transfers->sizes.drive_count);
    if (reader->inflight_bytes &&
        reader->inflight_bytes + wanted.bytes > (owner->load->prefetch ? PREFETCH_INFLIGHT_BYTES : limit))
        return false;
    bool has_buffer = wanted.staged && hx_extents_take(&reader->staging->extents, wanted.bytes, &wanted.buffer);
    if (wanted.staged && !has_buffer && reader->inflight_bytes)
        return false;
    disk_read *read = has_buffer == wanted.staged ? malloc(sizeof *read) : NULL;
    if (!read) {
        if (has_buffer)
            hx_extents_give_back(&reader->staging->extents, wanted.buffer, wanted.bytes);
        hx_slot_range_give_up(reader->transfers, owner, part, HX_OUT_OF_MEMORY());
        return true;
    }
    *read = wanted;
    owner->open_reads++;
    owner->turn_bytes += read->bytes;
    part->next_layer += layers.count;
    reader->inflight_bytes += read->bytes;
    reader->transfers->disk_counters->read_bytes += read->bytes;
    hx_read_submit(read);
    return true;
}

/* A staged read takes in the slots that are not wanted, which pays only where they are few. */
static uint32_t layers_at_once(const read_job *owner, const slot_range *part)
{
    bool dense = 4 * part->count >= 3 * part->moves->segment->slots;
    size_t bytes = part->in_place ? part->count * owner->layer_bytes : part->layout.stripe_bytes;
    size_t layers = dense || part->in_place ? HX_MAX(inflight_limit(part) / INFLIGHT_READS / bytes, 1) : 1;
    return (uint32_t)HX_MIN(layers, owner->end_layer - part->next_layer);
}

/* False if enough is in flight. */
static bool advance(hx_reader *reader, read_job *owner)
{
    for (; owner->headers_asked < owner->count; owner->headers_asked++)
        if (!ask(reader, owner, &owner->ranges[owner->headers_asked], (hx_range){0, 0}))
            return false;
    for (; owner->next_layer < owner->end_layer; owner->next_layer++) {
        for (; owner->next_range < owner->count; owner->next_range++) {
            slot_range *part = &owner->ranges[owner->next_range];
            if (part->next_layer == owner->next_layer &&
                !ask(reader, owner, part, (hx_range){part->next_layer, layers_at_once(owner, part)}))
                return false;
        }
        owner->next_range = 0;
    }
    return true;
}

static void free_job(read_job *owner)
{
    hx_transfers *transfers = owner->load->transfers;
    hx_lock_acquire(transfers->lock);
    hx_load_release(owner->load);
    hx_lock_release(transfers->lock);
    hx_list_remove(&owner->link);
    for (size_t i = 0; i < owner->count; i++)
        free(owner->ranges[i].header);
    free(owner);
}

/* Loads go in order of arrival, prefetches last. False if enough is in flight. */
static bool advance_jobs(hx_reader *reader, bool prefetches)
{
    HX_LIST_EACH (link, &reader->jobs) {
        read_job *owner = HX_CONTAINER(link, read_job, link);
        if (owner->load->prefetch == prefetches && !advance(reader, owner)) {
            if (owner->turn_bytes >= TURN_BYTES) {
                owner->turn_bytes = 0;
                hx_list_remove(link);
                hx_list_insert_before(&reader->jobs, link);
            }
            return false;
        }
    }
    return true;
}

static void work(hx_reader *reader, disk_read *completed)
{
    if (completed)
        hx_read_complete(reader, completed);
    if (advance_jobs(reader, false))
        advance_jobs(reader, true);
    HX_LIST_EACH (link, &reader->jobs) {
        read_job *owner = HX_CONTAINER(link, read_job, link);
        if (owner->next_layer == owner->end_layer && !owner->open_reads)
            free_job(owner);
    }
}

static void *serve(void *argument)
{
    hx_reader *reader = argument;
    hx_time_slice_set(HX_SLICE_SHORT_US);
    pthread_mutex_lock(&reader->mutex);
    while (!reader->stopping || !hx_list_empty(&reader->jobs)) {
        if (hx_list_empty(&reader->new_jobs) && hx_list_empty(&reader->completions) && !reader->hurried) {
            pthread_cond_wait(&reader->arrived, &reader->mutex);
            continue;
        }
        reader->hurried = false;
        HX_LIST_EACH (link, &reader->new_jobs) {
            hx_list_remove(link);
            hx_list_insert_before(&reader->jobs, link);
        }
        hx_link *first = hx_list_empty(&reader->completions) ? NULL : reader->completions.next;
        if (first)
            hx_list_remove(first);
        pthread_mutex_unlock(&reader->mutex);
        work(reader, first ? HX_CONTAINER(first, disk_read, link) : NULL);
        pthread_mutex_lock(&reader->mutex);
    }
    pthread_mutex_unlock(&reader->mutex);
    return NULL;
}

hx_status hx_reader_start(hx_transfers *transfers, hx_reader **reader_out)
{
    hx_reader *reader = malloc(sizeof *reader);
    if (!reader)
        return HX_OUT_OF_MEMORY();
    *reader =
        (hx_reader){.transfers = transfers, .mutex = PTHREAD_MUTEX_INITIALIZER, .arrived = PTHREAD_COND_INITIALIZER};
    hx_list_init(&reader->jobs);
    hx_list_init(&reader->new_jobs);
    hx_list_init(&reader->completions);
    uint64_t bytes = HX_MIN(STAGING_BYTES, transfers->sizes.drive_bytes);
    hx_status status =
        hx_arena_open_dram(transfers->options->gpu, HX_ANY_NODE, bytes, HX_DISK_ALIGNMENT, &reader->staging);
    if (status == HX_OK) {
        hx_pages_touch(reader->staging->memory, HX_MIN(bytes, STAGED_INFLIGHT_BYTES));
        status = hx_thread_start("disk reader", serve, reader, &reader->thread);
    }
    if (status != HX_OK) {
        hx_arena_close(reader->staging);
        free(reader);
        return status;
    }
    *reader_out = reader;
    return HX_OK;
}

void hx_reader_stop(hx_reader *reader)
{
    if (!reader)
        return;
    pthread_mutex_lock(&reader->mutex);
    reader->stopping = true;
    pthread_cond_signal(&reader->arrived);
    pthread_mutex_unlock(&reader->mutex);
    pthread_join(reader->thread, NULL);
    hx_arena_close(reader->staging);
    free(reader);
}
