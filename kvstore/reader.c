#include "kvstore/reader.h"

#include "base/log.h"
#include "gpu/pages.h"
#include "kvstore/disk.h"
#include "kvstore/format.h"
#include "kvstore/run.h"

#include <stdlib.h>

#define READ_BYTES HX_MIB         /* small layers are read together, up to this */
#define WINDOW_BYTES (8 * HX_MIB) /* in flight, unless one read is larger */
#define STAGING_BYTES (HX_MAX_BLOCK_BYTES + 2 * HX_MIB)

/* Moves from consecutive slots of one run. */
typedef struct stretch {
    const hx_move *moves;
    uint32_t count;
    uint32_t next_layer; /* to ask for */
    hx_run_layout layout;
    hx_run_header *header;
} stretch;

/* One load's reads: every header, and then layer after layer across its stretches. */
typedef struct job {
    hx_link link;
    hx_load *load; /* freed when its last part settles, so used only through reads that are still open */
    uint32_t layers;
    size_t layer_bytes;
    size_t count;
    size_t headers_asked, headers_read;
    uint32_t next_layer;
    size_t next_stretch;
    size_t open_reads;
    stretch stretches[];
} job;

typedef struct disk_read {
    hx_link link;
    hx_reader *reader;
    job *owner;
    stretch *part;
    hx_range layers; /* none for the header */
    hx_extent *buffer;
    size_t start;                           /* the buffer's offset in the run */
    bool copying;                           /* verified, and on its way out of the buffer */
    hx_resident *targets[HX_MAX_RUN_SLOTS]; /* pinned while copying; NULL for a cancelled move */
    hx_error result;
} disk_read;

struct hx_reader {
    hx_store *store;
    hx_tier *staging;
    pthread_t thread;
    hx_link jobs;          /* the thread's own */
    pthread_mutex_t mutex; /* guards the rest; taken after the store's */
    pthread_cond_t arrived;
    hx_link new_jobs, completions;
    bool stopping;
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
    added->layers = load->layers;
    added->layer_bytes = load->layer_bytes;
    for (const hx_move *move = load->moves; move < end; move++) {
        if (!continues(move, load->moves))
            added->stretches[added->count++] =
                (stretch){.moves = move, .layout = hx_run_layout_of(&move->run->space->spec, move->run->slots)};
        added->stretches[added->count - 1].count++;
    }
    hx_reader *reader = load->store->disk->reader;
    post(reader, &reader->new_jobs, &added->link);
    return HX_OK;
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

/* `targets` may be NULL. */
static void settle(hx_store *store, const job *owner, const stretch *part, hx_range layers, hx_resident *const *targets)
{
    hx_store_lock(store);
    for (uint32_t i = 0; targets && i < part->count; i++)
        if (targets[i])
            hx_resident_unpin(store, targets[i]);
    hx_load_settle(owner->load, layers, part->count);
    hx_store_unlock(store);
}

static void give_up(hx_store *store, const job *owner, stretch *part, hx_status cause)
{
    hx_range rest = {part->next_layer, owner->layers - part->next_layer};
    part->next_layer = owner->layers;
    fail_moves(store, owner, part->moves, part->count, cause);
    hx_load_queued(owner->load, rest, part->count);
    settle(store, owner, part, rest, NULL);
}

static size_t offset_in_run(const job *owner, const stretch *part, uint32_t layer, uint32_t move)
{
    return part->layout.data + layer * part->layout.stripe_bytes + (part->moves->slot + move) * owner->layer_bytes;
}

/* False if it must wait for the window. */
static bool ask(hx_reader *reader, job *owner, stretch *part, hx_range layers)
{
    size_t start = 0, end = part->layout.data;
    if (layers.count) {
        start = hx_round_down(offset_in_run(owner, part, layers.first, 0), HX_DISK_ALIGNMENT);
        end = hx_round_up(offset_in_run(owner, part, layers.first + layers.count - 1, part->count), HX_DISK_ALIGNMENT);
    }
    hx_extents *room = &reader->staging->extents;
    bool idle = room->used_bytes == 0;
    hx_extent *buffer =
        idle || room->used_bytes + end - start <= WINDOW_BYTES ? hx_extents_take(room, end - start) : NULL;
    if (!buffer && !idle)
        return false;
    disk_read *read = buffer ? malloc(sizeof *read) : NULL;
    if (!read) {
        if (buffer)
            hx_extents_give_back(room, buffer);
        owner->headers_read += !layers.count;
        give_up(reader->store, owner, part, HX_OUT_OF_MEMORY());
        return true;
    }
    *read =
        (disk_read){.reader = reader, .owner = owner, .part = part, .layers = layers, .buffer = buffer, .start = start};
    owner->open_reads++;
    part->next_layer += layers.count;
    reader->store->counters.disk_read_bytes += end - start;
    hx_piece piece = {reader->staging->memory + buffer->offset, part->moves->run->extent->offset + start, end - start};
    hx_tier *drive = reader->store->disk->tier;
    drive->submit(drive, HX_READ, &piece, 1, transfer_done, read);
    return true;
}

/* Reading across the slots that are not wanted pays only where they are few. */
static uint32_t layers_at_once(const job *owner, const stretch *part)
{
    bool dense = 4 * part->count >= 3 * part->moves->run->slots;
    size_t layers = dense ? HX_MAX(READ_BYTES / part->layout.stripe_bytes, 1) : 1;
    return (uint32_t)HX_MIN(layers, owner->layers - part->next_layer);
}

/* False if the window is full. */
static bool advance(hx_reader *reader, job *owner)
{
    for (; owner->headers_asked < owner->count; owner->headers_asked++)
        if (!ask(reader, owner, &owner->stretches[owner->headers_asked], (hx_range){0, 0}))
            return false;
    for (; owner->headers_read == owner->count && owner->next_layer < owner->layers; owner->next_layer++) {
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

static hx_status accept_header(const disk_read *read, const char *bytes)
{
    stretch *part = read->part;
    if (hx_checksum(bytes, part->layout.header_end) != part->moves->run->header_checksum)
        return HX_FAIL(HX_CORRUPT, "their header fails its checksum");
    part->header = malloc(part->layout.tokens);
    if (!part->header)
        return HX_OUT_OF_MEMORY();
    memcpy(part->header, bytes, part->layout.tokens);
    return HX_OK;
}

static hx_status verify_and_copy(disk_read *read, char *bytes)
{
    const job *owner = read->owner;
    const stretch *part = read->part;
    hx_store *store = read->reader->store;
    const uint64_t *checksums = (const uint64_t *)((const char *)part->header + part->layout.checksums);
    hx_layer_copy *copies = malloc(sizeof *copies * part->count * read->layers.count);
    if (!copies)
        return HX_OUT_OF_MEMORY();
    hx_store_lock(store);
    for (uint32_t i = 0; i < part->count; i++)
        if ((read->targets[i] = part->moves[i].to))
            hx_resident_pin(store, read->targets[i]);
    hx_store_unlock(store);
    size_t count = 0;
    for (uint32_t layer = read->layers.first; layer < read->layers.first + read->layers.count; layer++) {
        for (uint32_t i = 0; i < part->count; i++) {
            const hx_move *move = &part->moves[i];
            if (!read->targets[i])
                continue;
            char *host = bytes + (offset_in_run(owner, part, layer, i) - read->start);
            if (hx_layer_checksum(&part->header->keys[move->slot], layer, host, owner->layer_bytes) ==
                checksums[(size_t)move->slot * owner->layers + layer])
                copies[count++] = (hx_layer_copy){read->targets[i], layer, host};
            else
                fail_moves(store, owner, move, 1, HX_FAIL(HX_CORRUPT, "layer %u fails its checksum", layer));
        }
    }
    read->copying = true;
    hx_resident_transfer(store, HX_WRITE, copies, count, transfer_done, read);
    free(copies);
    return HX_OK;
}

static void complete(hx_reader *reader, disk_read *read)
{
    job *owner = read->owner;
    char *bytes = reader->staging->memory + read->buffer->offset;
    hx_status status = hx_error_restore(&read->result);
    if (!read->layers.count) {
        status = status == HX_OK ? accept_header(read, bytes) : status;
        owner->headers_read++;
        if (status != HX_OK)
            give_up(reader->store, owner, read->part, status);
    } else {
        bool copied = read->copying;
        if (status == HX_OK && !copied)
            status = verify_and_copy(read, bytes);
        /* A device that fails says nothing against the disk's copy. */
        if (status != HX_OK)
            fail_moves(reader->store, owner, read->part->moves, read->part->count, copied ? HX_NO_MEMORY : status);
        if (!copied)
            hx_load_queued(owner->load, read->layers, read->part->count);
        if (!copied && status == HX_OK)
            return; /* until the copy completes */
        settle(reader->store, owner, read->part, read->layers, read->targets);
    }
    hx_extents_give_back(&reader->staging->extents, read->buffer);
    owner->open_reads--;
    free(read);
}

static void advance_jobs(hx_reader *reader)
{
    bool has_room = true;
    HX_LIST_EACH (link, &reader->jobs) {
        job *owner = HX_CONTAINER(link, job, link);
        has_room = has_room && advance(reader, owner);
        if (owner->next_layer < owner->layers || owner->open_reads)
            continue;
        hx_list_remove(link);
        for (size_t i = 0; i < owner->count; i++)
            free(owner->stretches[i].header);
        free(owner);
    }
}

static void *serve(void *argument)
{
    hx_reader *reader = argument;
    pthread_mutex_lock(&reader->mutex);
    while (!reader->stopping || !hx_list_empty(&reader->jobs)) {
        if (hx_list_empty(&reader->new_jobs) && hx_list_empty(&reader->completions)) {
            pthread_cond_wait(&reader->arrived, &reader->mutex);
            continue;
        }
        HX_LIST_EACH (link, &reader->new_jobs) {
            hx_list_remove(link);
            hx_list_insert_before(&reader->jobs, link);
        }
        hx_link *first = hx_list_empty(&reader->completions) ? NULL : reader->completions.next;
        if (first)
            hx_list_remove(first);
        pthread_mutex_unlock(&reader->mutex);
        if (first)
            complete(reader, HX_CONTAINER(first, disk_read, link));
        advance_jobs(reader);
        pthread_mutex_lock(&reader->mutex);
    }
    pthread_mutex_unlock(&reader->mutex);
    return NULL;
}

hx_status hx_reader_start(hx_store *store)
{
    hx_reader *reader = malloc(sizeof *reader);
    if (!reader)
        return HX_OUT_OF_MEMORY();
    *reader = (hx_reader){.store = store, .mutex = PTHREAD_MUTEX_INITIALIZER, .arrived = PTHREAD_COND_INITIALIZER};
    hx_list_init(&reader->jobs);
    hx_list_init(&reader->new_jobs);
    hx_list_init(&reader->completions);
    uint64_t bytes = HX_MIN(STAGING_BYTES, store->disk->tier->extents.capacity_bytes);
    hx_status status = hx_tier_open_dram(store->options.gpu, HX_ANY_NODE, bytes, HX_DISK_ALIGNMENT, &reader->staging);
    if (status == HX_OK) {
        hx_pages_touch(reader->staging->memory, HX_MIN(bytes, WINDOW_BYTES));
        if (pthread_create(&reader->thread, NULL, serve, reader) != 0)
            status = HX_FAIL(HX_NO_MEMORY, "cannot start the disk's reading thread");
    }
    if (status != HX_OK) {
        hx_tier_close(reader->staging);
        free(reader);
        return status;
    }
    store->disk->reader = reader;
    return HX_OK;
}

void hx_reader_stop(hx_store *store)
{
    hx_reader *reader = store->disk->reader;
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
