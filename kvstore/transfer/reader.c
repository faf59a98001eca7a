#include "kvstore/transfer/reader.h"

#include "gpu/device/pages.h"
#include "kvstore/segment/metadata/format.h"
#include "kvstore/segment/watchdog.h"
#include "kvstore/transfer/disk_read.h"
#include "kvstore/transfer/private.h"
#include "tiers/memory/memory_arena.h"

#include <stdlib.h>

#define PREFETCH_INFLIGHT_BYTES (8 * HX_MIB) /* what a read that somebody waits for may find ahead of it */
#define TURN_BYTES (64 * HX_MIB)             /* after these, a long load lets the others go first */
#define READ_BYTES (4 * HX_MIB)              /* small layers are read together */
#define LAST_READ_BYTES HX_MIB
enum { MIN_INFLIGHT_READS = 8 };

static uint64_t inflight_limit(const hx_reader *reader, const slot_range *part)
{
    return part->in_place ? reader->transfers->limits.read_bytes : reader->transfers->limits.staged_read_bytes;
}

/* False if it must wait for reads in flight. */
static bool ask(hx_reader *reader, read_job *owner, slot_range *part, hx_range layers)
{
    if (part->failed) {
        hx_slot_range_give_up(owner, part, false, HX_OK);
        return true;
    }
    disk_read wanted = {.reader = reader, .owner = owner, .part = part, .layers = layers};
    wanted.staged = !layers.count || !part->in_place;
    wanted.bytes = layers.count ? (size_t)layers.count * part->count * owner->layer_bytes : part->layout.data;
    if (layers.count && wanted.staged) {
        size_t end = offset_in_segment(owner, part, layers.first + layers.count - 1, part->count);
        wanted.start = hx_round_down(offset_in_segment(owner, part, layers.first, 0), HX_DISK_ALIGNMENT);
        wanted.bytes = hx_round_up(end, HX_DISK_ALIGNMENT) - wanted.start;
    }
    /* Two of any size, so that the drive reads one while the other is verified. */
    uint64_t limit = HX_MAX(inflight_limit(reader, part), 2 * (wanted.bytes + part->layout.data));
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
        hx_slot_range_give_up(owner, part, !layers.count, HX_OUT_OF_MEMORY());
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
    size_t most = HX_MIN(inflight_limit(owner->reader, part) / MIN_INFLIGHT_READS, READ_BYTES);
    size_t layers = dense || part->in_place ? HX_MAX(most / bytes, 1) : 1;
    /* The last reads get shorter, as the drive may be idle while they are verified and copied. */
    size_t left = owner->end_layer - part->next_layer;
    return (uint32_t)HX_MIN(layers, left * bytes > LAST_READ_BYTES ? hx_div_up(left, 2) : left);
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

static void free_if_done(read_job *owner)
{
    if (!owner->all_asked || owner->open_reads)
        return;
    for (size_t i = 0; i < owner->count; i++)
        free(owner->ranges[i].header);
    free(owner);
}

/* False if enough is in flight. */
static bool advance_jobs(hx_reader *reader, hx_link *jobs)
{
    HX_LIST_EACH (link, jobs) {
        read_job *owner = HX_CONTAINER(link, read_job, job.link);
        owner->all_asked = advance(reader, owner);
        if (!owner->all_asked && owner->turn_bytes < TURN_BYTES)
            return false;
        hx_list_remove(link);
        if (!owner->all_asked) {
            owner->turn_bytes = 0;
            hx_list_insert_before(jobs, link);
            return false;
        }
        free_if_done(owner);
    }
    return true;
}

/* Loads go in order of arrival, prefetches last. */
static void work(hx_reader *reader)
{
    if (advance_jobs(reader, &reader->jobs))
        advance_jobs(reader, &reader->prefetches);
}

/* ---- The owner's jobs */

void hx_read_end(hx_job *job)
{
    disk_read *read = HX_CONTAINER(job, disk_read, job);
    hx_reader *reader = read->reader;
    if (read->staged)
        hx_extents_give_back(&reader->staging->extents, read->buffer, read->bytes);
    reader->inflight_bytes -= read->bytes;
    read->owner->open_reads--;
    free_if_done(read->owner);
    free(read);
    work(reader);
}

static void arrive(hx_job *job)
{
    read_job *owner = HX_CONTAINER(job, read_job, job);
    hx_reader *reader = owner->reader;
    hx_list_insert_before(owner->load->prefetch ? &reader->prefetches : &reader->jobs, &job->link);
    work(reader);
}

static void promote_prefetches(hx_job *job)
{
    hx_reader *reader = HX_CONTAINER(job, hx_reader, hurry);
    reader->hurried = false;
    HX_LIST_EACH (link, &reader->prefetches) {
        if (!HX_CONTAINER(link, read_job, job.link)->load->prefetch) {
            hx_list_remove(link);
            hx_list_insert_before(&reader->jobs, link);
        }
    }
    work(reader);
}

/* ---- With the store's lock */

static bool continues(const hx_move *move, const hx_move *first)
{
    return move > first && move[-1].segment == move->segment && move[-1].slot + 1 == move->slot;
}

/* One for each drive that has some of the load, and NULL for the others. */
static hx_status create_jobs(hx_load *load, read_job **jobs_out)
{
    hx_transfers *transfers = load->transfers;
    size_t ranges[HX_MAX_DRIVES] = {0};
    for (const hx_move *move = load->moves; move < load->moves + load->count; move++, hx_lock_yield(transfers->lock))
        ranges[move->segment->drive] += !continues(move, load->moves);
    for (uint32_t i = 0; i < transfers->sizes.drive_count; i++) {
        if (!ranges[i])
            continue;
        if (!(jobs_out[i] = malloc(sizeof(read_job) + ranges[i] * sizeof(slot_range)))) {
            while (i)
                free(jobs_out[--i]);
            return HX_OUT_OF_MEMORY();
        }
        *jobs_out[i] = (read_job){.job.run = arrive,
                                  .reader = transfers->readers[i],
                                  .load = load,
                                  .unfinished = ranges[i] * (1 + load->layers.count),
                                  .next_layer = load->layers.first,
                                  .end_layer = load->layers.first + load->layers.count,
                                  .layer_bytes = load->layer_bytes};
    }
    return HX_OK;
}

hx_status hx_reader_add(hx_load *load)
{
    hx_transfers *transfers = load->transfers;
    read_job *jobs[HX_MAX_DRIVES] = {NULL};
    HX_TRY(create_jobs(load, jobs));
    for (const hx_move *move = load->moves; move < load->moves + load->count; move++, hx_lock_yield(transfers->lock)) {
        read_job *owner = jobs[move->segment->drive];
        bool is_first = !continues(move, load->moves);
        slot_range *part = &owner->ranges[(owner->count += is_first) - 1];
        if (is_first) {
            *part = (slot_range){.moves = move,
                                 .next_layer = owner->next_layer,
                                 .in_place = true,
                                 .layout = hx_segment_layout_of(&move->segment->space->spec, move->segment->slots)};
            hx_list_init(&part->early);
        }
        part->count++;
        part->in_place = part->in_place && move->to && hx_block_copy_suits_disk(move->to);
    }
    hx_watchdog_wake(transfers->disk);
    for (uint32_t i = 0; i < transfers->sizes.drive_count; i++) {
        load->holders += jobs[i] != NULL;
        if (jobs[i])
            hx_worker_post(transfers->readers[i]->owner, &jobs[i]->job);
    }
    return HX_OK;
}

void hx_reader_hurry(hx_load *load)
{
    uint32_t drives = 0;
    for (const hx_move *move = load->moves; move < load->moves + load->count; move++)
        drives |= 1U << move->segment->drive;
    load->prefetch = false;
    for (; drives; drives &= drives - 1) {
        hx_reader *reader = load->transfers->readers[__builtin_ctz(drives)];
        if (!atomic_exchange(&reader->hurried, true))
            hx_worker_post(reader->owner, &reader->hurry);
    }
}

/* ---- Start and stop */

hx_status hx_readers_start(hx_transfers *transfers)
{
    const hx_io_limits *limits = &transfers->limits;
    for (uint32_t i = 0; i < transfers->sizes.drive_count; i++) {
        hx_reader *reader = transfers->readers[i] = malloc(sizeof *reader);
        if (!reader)
            return HX_OUT_OF_MEMORY();
        *reader = (hx_reader){.transfers = transfers,
                              .owner = hx_drive_owner(transfers->disk, i),
                              .hurry.run = promote_prefetches,
                              .mutex = PTHREAD_MUTEX_INITIALIZER};
        hx_list_init(&reader->jobs);
        hx_list_init(&reader->prefetches);
        HX_TRY(hx_arena_open_dram(transfers->options->gpu, HX_ANY_NODE, limits->read_staging_bytes, HX_DISK_ALIGNMENT,
                                  &reader->staging));
        hx_pages_touch(reader->staging->memory, HX_MIN(limits->read_staging_bytes, limits->staged_read_bytes));
    }
    return hx_worker_open_pool("read checksum", limits->workers, HX_SLICE_SHORT_US, &transfers->verifiers);
}

/* Every read has finished, so the workers have only to hand them back to the owners. */
void hx_readers_stop(hx_transfers *transfers)
{
    hx_worker_close(transfers->verifiers, INT64_MAX);
    for (uint32_t i = 0; i < transfers->sizes.drive_count && transfers->readers[i]; i++) {
        hx_worker_finish(transfers->readers[i]->owner, INT64_MAX);
        hx_arena_close(transfers->readers[i]->staging);
        free(transfers->readers[i]);
    }
}
