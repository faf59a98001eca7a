/* One read from disk: where its bytes land, their verification, and what becomes of blocks that fail it. */
#include "kvstore/transfer/disk_read.h"

#include "base/log.h"
#include "kvstore/segment/drive_health.h"
#include "kvstore/transfer/disk_blocks.h"
#include "kvstore/transfer/private.h"

#include <stdlib.h>
#include <string.h>

/* Fails moves of a range. Damaged blocks leave the disk. Those that met an I/O error stay, as that may pass. */
static void fail_moves(hx_transfers *transfers, const read_job *owner, const hx_move *moves, size_t count,
                       hx_status cause)
{
    hx_lock_acquire(transfers->lock);
    bool is_news = false, was_readable = false;
    for (const hx_move *move = moves; move < moves + count; move++) {
        is_news = is_news || (move->to && !move->to->failed);
        hx_load_fail(owner->load, move);
        hx_block *block = cause == HX_NO_MEMORY ? NULL : hx_block_in_slot(transfers, move->segment, move->slot);
        was_readable = was_readable || !(move->segment->unreadable >> move->slot & 1);
        if (block && cause == HX_CORRUPT) {
            transfers->disk_counters->corrupt_blocks++;
            hx_block_detach_slot(transfers, block);
        } else if (block) {
            hx_block_mark_unreadable(block);
        }
    }
    transfers->disk_counters->errors += cause == HX_IO;
    is_news = is_news && was_readable; /* one bad sector is no reason to quarantine a drive */
    if (is_news)
        hx_drive_note_failure(transfers->disk, moves->segment->drive, cause);
    hx_lock_release(transfers->lock);
    if (is_news)
        hx_log(HX_LOG_WARNING, "%zu block%s on disk became a miss: %s", count, count == 1 ? "" : "s", hx_last_error());
}

/* With the lock. The last lets go of the load, here and not on the owner, as a get may be waiting for that. */
static void count_finished(read_job *owner, size_t count)
{
    if ((owner->unfinished -= count) == 0)
        hx_load_release(owner->load);
}

void hx_slot_range_give_up(read_job *owner, slot_range *part, bool with_header, hx_status cause)
{
    hx_transfers *transfers = owner->reader->transfers;
    hx_range rest = {part->next_layer, owner->end_layer - part->next_layer};
    part->next_layer = owner->end_layer;
    if (cause != HX_OK)
        fail_moves(transfers, owner, part->moves, part->count, cause);
    hx_load_layers_ready(owner->load, rest, part->count);
    hx_lock_acquire(transfers->lock);
    count_finished(owner, rest.count + with_header);
    hx_lock_release(transfers->lock);
}

static void pin_targets(disk_read *read)
{
    hx_transfers *transfers = read->reader->transfers;
    hx_lock_acquire(transfers->lock);
    for (uint32_t i = 0; i < read->part->count; i++)
        if ((read->targets[i] = read->part->moves[i].to))
            hx_block_copy_pin(transfers->index, read->targets[i]);
    hx_lock_release(transfers->lock);
}

static void finish(disk_read *read)
{
    hx_transfers *transfers = read->reader->transfers;
    hx_lock_acquire(transfers->lock);
    for (uint32_t i = 0; i < read->part->count; i++)
        if (read->targets[i])
            hx_block_copy_unpin(transfers->index, read->targets[i]);
    count_finished(read->owner, HX_MAX(read->layers.count, 1));
    hx_lock_release(transfers->lock);
    read->job.run = hx_read_end;
    hx_worker_post(read->reader->owner, &read->job);
}

static void check(hx_job *job);

static void transfer_done(void *context, hx_status status)
{
    disk_read *read = context;
    hx_error_save(&read->result, status);
    read->job.run = check;
    hx_worker_post(read->reader->transfers->verifiers, &read->job);
}

/* Where the drive puts one layer of one move. */
static hx_scatter destination_of(const disk_read *read, uint32_t layer, uint32_t move)
{
    if (read->staged)
        return hx_scatter_of(read->reader->staging->memory + read->buffer +
                                 (offset_in_segment(read->owner, read->part, layer, move) - read->start),
                             read->owner->layer_bytes);
    return hx_block_copy_layers(read->targets[move], (hx_range){layer - read->owner->load->layers.first, 1});
}

void hx_read_submit(disk_read *read)
{
    const slot_range *part = read->part;
    const hx_segment *segment = part->moves->segment;
    hx_arena *drive = hx_segment_arena(read->reader->transfers->disk, segment);
    if (read->staged) {
        hx_piece piece = {read->reader->staging->memory + read->buffer, segment->offset + read->start, read->bytes};
        drive->submit(drive, HX_READ, &piece, 1, transfer_done, read);
        return;
    }
    pin_targets(read);
    size_t most = (size_t)part->count * read->layers.count;
    for (uint32_t i = 0; i < part->count; i++)
        most += read->targets[i] ? hx_block_copy_bytes(read->targets[i]).later_count : 0;
    hx_piece *pieces = malloc(most * sizeof *pieces + 1), *end = pieces;
    if (!pieces) {
        transfer_done(read, HX_OUT_OF_MEMORY());
        return;
    }
    for (uint32_t layer = read->layers.first; layer < read->layers.first + read->layers.count; layer++)
        for (uint32_t i = 0; i < part->count; i++)
            if (read->targets[i])
                end = hx_pieces_add(end, destination_of(read, layer, i),
                                    segment->offset + offset_in_segment(read->owner, part, layer, i));
    drive->submit(drive, HX_READ, pieces, (size_t)(end - pieces), transfer_done, read);
    free(pieces);
}

static hx_status accept_header(const disk_read *read)
{
    slot_range *part = read->part;
    const char *bytes = read->reader->staging->memory + read->buffer;
    if (hx_checksum(bytes, part->layout.header_end) != part->moves->segment->header_checksum)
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
    const hx_segment_header *header = read->part->header;
    const uint64_t *checksums = (const uint64_t *)((const char *)header + read->part->layout.checksums);
    if (hx_layer_checksum(&header->keys[move->slot], layer, destination_of(read, layer, index)) ==
        checksums[(size_t)move->slot * move->segment->space->spec.layers + layer])
        return true;
    fail_moves(read->reader->transfers, read->owner, move, 1,
               HX_FAIL(HX_CORRUPT, "layer %u fails its checksum", layer));
    return false;
}

/* A device that fails says nothing against the disk's copy. */
static void finish_copies(hx_job *job)
{
    disk_read *read = HX_CONTAINER(job, disk_read, job);
    if (hx_error_restore(&read->result) != HX_OK)
        fail_moves(read->reader->transfers, read->owner, read->part->moves, read->part->count, HX_NO_MEMORY);
    finish(read);
}

static void copies_done(void *context, hx_status status)
{
    disk_read *read = context;
    hx_error_save(&read->result, status);
    if (--read->open_steps > 0)
        return;
    read->job.run = finish_copies;
    hx_worker_post(read->reader->transfers->verifiers, &read->job);
}

/* Starts the copies of a staged read. */
static hx_status verify_and_copy(disk_read *read)
{
    const slot_range *part = read->part;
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
                                                  destination_of(read, layer, i)};
    if (read->staged) {
        read->open_steps++;
        hx_copy_layers(read->reader->transfers, HX_WRITE, copies, count, copies_done, read);
    }
    free(copies);
    return HX_OK;
}

static void check_layers(disk_read *read)
{
    const slot_range *part = read->part;
    hx_status status = hx_error_restore(&read->result);
    read->result.status = HX_OK;
    read->open_steps = 1;
    if (status == HX_OK && part->header) /* without one, its moves have failed */
        status = verify_and_copy(read);
    if (status != HX_OK)
        fail_moves(read->reader->transfers, read->owner, part->moves, part->count, status);
    hx_load_layers_ready(read->owner->load, read->layers, part->count);
    if (--read->open_steps == 0)
        finish_copies(&read->job);
}

static void check_header(disk_read *read)
{
    hx_reader *reader = read->reader;
    slot_range *part = read->part;
    hx_status status = hx_error_restore(&read->result);
    status = status == HX_OK ? accept_header(read) : status;
    if (status != HX_OK) {
        fail_moves(reader->transfers, read->owner, part->moves, part->count, status);
        part->failed = true;
    }
    pthread_mutex_lock(&reader->mutex);
    part->header_known = true;
    pthread_mutex_unlock(&reader->mutex);
    HX_LIST_EACH (link, &part->early) {
        hx_list_remove(link);
        hx_worker_post(reader->transfers->verifiers, HX_CONTAINER(link, hx_job, link));
    }
    finish(read);
}

/* On a worker. */
static void check(hx_job *job)
{
    disk_read *read = HX_CONTAINER(job, disk_read, job);
    hx_reader *reader = read->reader;
    if (!read->layers.count) {
        check_header(read);
        return;
    }
    pthread_mutex_lock(&reader->mutex);
    bool is_early = !read->part->header_known;
    if (is_early)
        hx_list_insert_before(&read->part->early, &job->link);
    pthread_mutex_unlock(&reader->mutex);
    if (!is_early)
        check_layers(read);
}
