#include "kvstore/reader.h"

#include "base/log.h"
#include "base/time_slice.h"
#include "gpu/pages.h"
#include "kvstore/format.h"
#include "kvstore/run.h"

#include <stdlib.h>

/* In flight, unless one read is larger. Staged reads are kept smaller, so that their buffer stays in the CPU's cache.
 */
#define WINDOW_BYTES (32 * HX_MIB)
#define STAGED_WINDOW_BYTES (8 * HX_MIB)
#define PREFETCH_WINDOW_BYTES (8 * HX_MIB) /* what a read that somebody waits for may find ahead of it */
#define TURN_BYTES (64 * HX_MIB)           /* after these, a long load lets the others go first */
#define STAGING_BYTES (HX_MAX_BLOCK_BYTES + 2 * HX_MIB)
enum { READS_A_WINDOW = 8 }; /* small layers are read together */

/* Moves from consecutive slots of one run. */
typedef struct stretch {
    const hx_move *moves;
    uint32_t count;
    uint32_t next_layer; /* to ask for */
    bool in_place;
    bool header_known; /* its read has ended; `header` is NULL if that failed */
    hx_run_layout layout;
    hx_run_header *header;
    hx_link early; /* reads that ended before the header's */
} stretch;

/* One load's reads: every header, and then layer after layer across its stretches. */
typedef struct job {
    hx_link link;
    hx_load *load;
    uint32_t next_layer, end_layer;
    size_t layer_bytes;
    size_t count;
    size_t headers_asked;
    size_t next_stretch;
    size_t open_reads;
    uint64_t turn_bytes;
    stretch stretches[];
} job;

typedef struct disk_read {
    hx_link link;
    hx_reader *reader;
    job *owner;
    stretch *part;
    hx_range layers; /* none for the header */
    bool staged;
    uint64_t buffer; /* in the staging tier */
    size_t start;    /* the buffer's offset in the run */
    size_t bytes;
    bool copying; /* verified, and on its way out of the buffer */
    /* Pinned while bytes move to them; NULL for a cancelled move. */
    hx_resident *targets[HX_MAX_RUN_SLOTS];
    hx_error result;
} disk_read;

struct hx_reader {
    hx_store *store;
    hx_tier *staging;
    pthread_t thread;
    hx_link jobs; /* the thread's own, as is the next */
    uint64_t flying_bytes;
    pthread_mutex_t mutex; /* guards the rest; taken after the store's */
    pthread_cond_t arrived;
    hx_link new_jobs, completions;
    bool hurried, stopping;
};

static void post(hx_reader *reader, hx_link *list, hx_link *link)
{
    pthread_mutex_lock(&reader->mutex);
    hx_list_insert_before(list, link);
    pthread_cond_signal(&reader->arrived);
    pthread_mutex_unlock(&reader->mutex);
}

static void transfer_done(void *context, hx_status status)
{
    disk_read *read = context;
    hx_error_save(&read->result, status);
    post(read->reader, &read->reader->completions, &read->link);
}

static bool continues(const hx_move *move, const hx_move *first)
{
    return move > first && move[-1].run == move->run && move[-1].slot + 1 == move->slot;
}

static hx_reader *reader_of(const hx_load *load)
{
    return load->store->disk->drives[load->moves->run->drive].reader;
}

hx_status hx_reader_add(hx_load *load)
{
    const hx_move *end = load->moves + load->count;
    size_t stretches = 0;
    for (const hx_move *move = load->moves; move < end; move++)
        stretches += !continues(move, load->moves);
    job *added = calloc(1, sizeof *added + stretches * sizeof(stretch));
    if (!added)
        return HX_OUT_OF_MEMORY();
    added->load = load;
    added->next_layer = load->layers.first;
    added->end_layer = load->layers.first + load->layers.count;
    added->layer_bytes = load->layer_bytes;
    stretch *part = added->stretches;
    for (const hx_move *move = load->moves; move < end; move++) {
        if (!continues(move, load->moves)) {
            part = &added->stretches[added->count++];
            *part = (stretch){.moves = move,
                              .next_layer = added->next_layer,
                              .in_place = true,
                              .layout = hx_run_layout_of(&move->run->space->spec, move->run->slots)};
            hx_list_init(&part->early);
        }
        part->count++;
        part->in_place = part->in_place && move->to && hx_resident_suits_disk(load->store, move->to);
    }
    load->holders++;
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

/* Fails moves of a stretch. Where the disk is at fault, their blocks leave it, so that a put can replace them. */
static void fail_moves(hx_store *store, const job *owner, const hx_move *moves, size_t count, hx_status cause)
{
    hx_store_lock(store);
    bool is_news = false;
    for (const hx_move *move = moves; move < moves + count; move++) {
        is_news = is_news || (move->to && !move->to->failed);
        hx_load_fail(owner->load, move);
        if (cause != HX_NO_MEMORY && move->run->blocks[move->slot]) {
            store->counters.corrupt_blocks += cause == HX_CORRUPT;
            hx_run_detach(store, move->run->blocks[move->slot]);
        }
    }
    store->counters.disk_errors += cause == HX_IO;
    hx_store_unlock(store);
    if (is_news)
        hx_log(HX_LOG_WARNING, "%zu block%s on disk became a miss: %s", count, count == 1 ? "" : "s", hx_last_error());
}

static void give_up(hx_store *store, const job *owner, stretch *part, hx_status cause)
{
    hx_range rest = {part->next_layer, owner->end_layer - part->next_layer};
    part->next_layer = owner->end_layer;
    fail_moves(store, owner, part->moves, part->count, cause);
    hx_load_queued(owner->load, rest, part->count);
}

static size_t offset_in_run(const job *owner, const stretch *part, uint32_t layer, uint32_t move)
{
    return part->layout.data + layer * part->layout.stripe_bytes + (part->moves->slot + move) * owner->layer_bytes;
}

static void pin_targets(disk_read *read)
{
    hx_store *store = read->reader->store;
    hx_store_lock(store);
    for (uint32_t i = 0; i < read->part->count; i++)
        if ((read->targets[i] = read->part->moves[i].to))
            hx_resident_pin(store, read->targets[i]);
    hx_store_unlock(store);
}

static void unpin_targets(const disk_read *read)
{
    hx_store *store = read->reader->store;
    hx_store_lock(store);
    for (uint32_t i = 0; i < read->part->count; i++)
        if (read->targets[i])
            hx_resident_unpin(store, read->targets[i]);
    hx_store_unlock(store);
}

/* Where the drive puts one layer of one move. */
static char *landing_of(const disk_read *read, uint32_t layer, uint32_t move)
{
    if (read->staged)
        return read->reader->staging->memory + read->buffer +
               (offset_in_run(read->owner, read->part, layer, move) - read->start);
    return hx_resident_address(read->reader->store, read->targets[move], 0) +
           (layer - read->owner->load->layers.first) * read->owner->layer_bytes;
}

static void submit(disk_read *read)
{
    const stretch *part = read->part;
    const hx_run *run = part->moves->run;
    hx_tier *drive = hx_run_tier(read->reader->store, run);
    if (read->staged) {
        hx_piece piece = {read->reader->staging->memory + read->buffer, run->offset + read->start, read->bytes};
        drive->submit(drive, HX_READ, &piece, 1, transfer_done, read);
        return;
    }
    hx_piece *pieces = malloc(sizeof *pieces * part->count * read->layers.count);
    if (!pieces) {
        transfer_done(read, HX_OUT_OF_MEMORY());
        return;
    }
    pin_targets(read);
    size_t count = 0;
    for (uint32_t layer = read->layers.first; layer < read->layers.first + read->layers.count; layer++)
        for (uint32_t i = 0; i < part->count; i++)
            if (read->targets[i])
                pieces[count++] =
                    (hx_piece){landing_of(read, layer, i), run->offset + offset_in_run(read->owner, part, layer, i),
                               read->owner->layer_bytes};
    drive->submit(drive, HX_READ, pieces, count, transfer_done, read);
    free(pieces);
}

static uint64_t window_of(const stretch *part)
{
    return part->in_place ? WINDOW_BYTES : STAGED_WINDOW_BYTES;
}

/* False if it must wait for the window. */
static bool ask(hx_reader *reader, job *owner, stretch *part, hx_range layers)
{
    disk_read wanted = {.reader = reader, .owner = owner, .part = part, .layers = layers};
    wanted.staged = !layers.count || !part->in_place;
    wanted.bytes = layers.count ? (size_t)layers.count * part->count * owner->layer_bytes : part->layout.data;
    if (layers.count && wanted.staged) {
        size_t end = offset_in_run(owner, part, layers.first + layers.count - 1, part->count);
        wanted.start = hx_round_down(offset_in_run(owner, part, layers.first, 0), HX_DISK_ALIGNMENT);
        wanted.bytes = hx_round_up(end, HX_DISK_ALIGNMENT) - wanted.start;
    }
    /* A load from several runs has them on several drives. */
    uint64_t window = window_of(part) * HX_MIN(owner->count, reader->store->disk->drive_count);
    if (reader->flying_bytes &&
        reader->flying_bytes + wanted.bytes > (owner->load->prefetch ? PREFETCH_WINDOW_BYTES : window))
        return false;
    bool has_buffer = wanted.staged && hx_extents_take(&reader->staging->extents, wanted.bytes, &wanted.buffer);
    if (wanted.staged && !has_buffer && reader->flying_bytes)
        return false;
    disk_read *read = has_buffer == wanted.staged ? malloc(sizeof *read) : NULL;
    if (!read) {
        if (has_buffer)
            hx_extents_give_back(&reader->staging->extents, wanted.buffer, wanted.bytes);
        give_up(reader->store, owner, part, HX_OUT_OF_MEMORY());
        return true;
    }
    *read = wanted;
    owner->open_reads++;
    owner->turn_bytes += read->bytes;
    part->next_layer += layers.count;
    reader->flying_bytes += read->bytes;
    reader->store->counters.disk_read_bytes += read->bytes;
    submit(read);
    return true;
}

/* A staged read takes in the slots that are not wanted, which pays only where they are few. */
static uint32_t layers_at_once(const job *owner, const stretch *part)
{
    bool dense = 4 * part->count >= 3 * part->moves->run->slots;
    size_t bytes = part->in_place ? part->count * owner->layer_bytes : part->layout.stripe_bytes;
    size_t layers = dense || part->in_place ? HX_MAX(window_of(part) / READS_A_WINDOW / bytes, 1) : 1;
    return (uint32_t)HX_MIN(layers, owner->end_layer - part->next_layer);
}

/* False if the window is full. */
static bool advance(hx_reader *reader, job *owner)
{
    for (; owner->headers_asked < owner->count; owner->headers_asked++)
        if (!ask(reader, owner, &owner->stretches[owner->headers_asked], (hx_range){0, 0}))
            return false;
    for (; owner->next_layer < owner->end_layer; owner->next_layer++) {
        for (; owner->next_stretch < owner->count; owner->next_stretch++) {
            stretch *part = &owner->stretches[owner->next_stretch];
            if (part->next_layer == owner->next_layer &&
                !ask(reader, owner, part, (hx_range){part->next_layer, layers_at_once(owner, part)}))
                return false;
        }
        owner->next_stretch = 0;
    }
    return true;
}

static void end_read(hx_reader *reader, disk_read *read)
{
    if (read->staged)
        hx_extents_give_back(&reader->staging->extents, read->buffer, read->bytes);
    reader->flying_bytes -= read->bytes;
    read->owner->open_reads--;
    free(read);
}

static hx_status accept_header(const disk_read *read)
{
    stretch *part = read->part;
    const char *bytes = read->reader->staging->memory + read->buffer;
    if (hx_checksum(bytes, part->layout.header_end) != part->moves->run->header_checksum)
        return HX_FAIL(HX_CORRUPT, "their header fails its checksum");
    part->header = malloc(part->layout.tokens);
    if (!part->header)
        return HX_OUT_OF_MEMORY();
    memcpy(part->header, bytes, part->layout.tokens);
    return HX_OK;
}

static bool verify(const disk_read *read, uint32_t layer, uint32_t index)
{
    const hx_move *move = &read->part->moves[index];
    const hx_run_header *header = read->part->header;
    const uint64_t *checksums = (const uint64_t *)((const char *)header + read->part->layout.checksums);
    if (hx_layer_checksum(&header->keys[move->slot], layer, landing_of(read, layer, index), read->owner->layer_bytes) ==
        checksums[(size_t)move->slot * move->run->space->spec.layers + layer])
        return true;
    fail_moves(read->reader->store, read->owner, move, 1, HX_FAIL(HX_CORRUPT, "layer %u fails its checksum", layer));
    return false;
}

/* Starts the copies of a staged read. */
static hx_status verify_and_copy(disk_read *read)
{
    const stretch *part = read->part;
    hx_layer_copy *copies = NULL;
    if (read->staged) {
        copies = malloc(sizeof *copies * part->count * read->layers.count);
        if (!copies)
            return HX_OUT_OF_MEMORY();
        pin_targets(read);
    }
    size_t count = 0;
    for (uint32_t layer = read->layers.first; layer < read->layers.first + read->layers.count; layer++)
        for (uint32_t i = 0; i < part->count; i++)
            if (read->targets[i] && verify(read, layer, i) && copies)
                copies[count++] = (hx_layer_copy){read->targets[i], layer - read->owner->load->layers.first,
                                                  landing_of(read, layer, i)};
    read->copying = read->staged;
    if (read->staged)
        hx_resident_transfer(read->reader->store, HX_WRITE, copies, count, transfer_done, read);
    free(copies);
    return HX_OK;
}

static void complete_layers(hx_reader *reader, disk_read *read)
{
    const job *owner = read->owner;
    const stretch *part = read->part;
    hx_status status = hx_error_restore(&read->result);
    bool copied = read->copying;
    if (status == HX_OK && !copied && part->header) /* without one, its moves have failed */
        status = verify_and_copy(read);
    /* A device that fails says nothing against the disk's copy. */
    if (status != HX_OK)
        fail_moves(reader->store, owner, part->moves, part->count, copied ? HX_NO_MEMORY : status);
    if (!copied)
        hx_load_queued(owner->load, read->layers, part->count);
    if (!copied && read->copying)
        return; /* until the copy completes */
    unpin_targets(read);
    end_read(reader, read);
}

static void complete(hx_reader *reader, disk_read *read)
{
    stretch *part = read->part;
    if (read->layers.count) {
        if (part->header_known)
            complete_layers(reader, read);
        else
            hx_list_insert_before(&part->early, &read->link);
        return;
    }
    hx_status status = hx_error_restore(&read->result);
    status = status == HX_OK ? accept_header(read) : status;
    part->header_known = true;
    if (status != HX_OK)
        give_up(reader->store, read->owner, part, status);
    HX_LIST_EACH (link, &part->early) {
        hx_list_remove(link);
        complete_layers(reader, HX_CONTAINER(link, disk_read, link));
    }
    end_read(reader, read);
}

static void free_job(job *owner)
{
    hx_store *store = owner->load->store;
    hx_store_lock(store);
    hx_load_release(owner->load);
    hx_store_unlock(store);
    hx_list_remove(&owner->link);
    for (size_t i = 0; i < owner->count; i++)
        free(owner->stretches[i].header);
    free(owner);
}

/* Loads go in order of arrival, prefetches last. False if the window is full. */
static bool advance_jobs(hx_reader *reader, bool prefetches)
{
    HX_LIST_EACH (link, &reader->jobs) {
        job *owner = HX_CONTAINER(link, job, link);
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
        complete(reader, completed);
    if (advance_jobs(reader, false))
        advance_jobs(reader, true);
    HX_LIST_EACH (link, &reader->jobs) {
        job *owner = HX_CONTAINER(link, job, link);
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

hx_status hx_reader_start(hx_store *store, hx_reader **reader_out)
{
    hx_reader *reader = malloc(sizeof *reader);
    if (!reader)
        return HX_OUT_OF_MEMORY();
    *reader = (hx_reader){.store = store, .mutex = PTHREAD_MUTEX_INITIALIZER, .arrived = PTHREAD_COND_INITIALIZER};
    hx_list_init(&reader->jobs);
    hx_list_init(&reader->new_jobs);
    hx_list_init(&reader->completions);
    uint64_t bytes = HX_MIN(STAGING_BYTES, store->disk->drive_bytes);
    hx_status status = hx_tier_open_dram(store->options.gpu, HX_ANY_NODE, bytes, HX_DISK_ALIGNMENT, &reader->staging);
    if (status == HX_OK) {
        hx_pages_touch(reader->staging->memory, HX_MIN(bytes, STAGED_WINDOW_BYTES));
        if (pthread_create(&reader->thread, NULL, serve, reader) != 0)
            status = HX_FAIL(HX_NO_MEMORY, "cannot start the disk's reading thread");
    }
    if (status != HX_OK) {
        hx_tier_close(reader->staging);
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
    hx_tier_close(reader->staging);
    free(reader);
}
