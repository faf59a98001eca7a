#include "kvstore/segment/compaction.h"

#include "kvstore/segment/catalog.h"
#include "kvstore/segment/drive_health.h"
#include "kvstore/segment/metadata/format.h"
#include "kvstore/segment/metadata/key_db.h"
#include "kvstore/segment/private.h"
#include "kvstore/segment/space.h"
#include "kvstore/segment/sync.h"
#include "kvstore/segment/watchdog.h"
#include "tiers/common/completion.h"

#include <stdlib.h>
#include <string.h>

#define ROUND_BYTES (128 * HX_MIB)
/* A round's blocks move in one hold of the lock. */
enum { ROUND_COPIES = 320, ROUND_BLOCKS = 2048, MAX_PASSED_OVER = 1024, MAX_DEAD_SHARE = 16, PAUSE_MS = 100 };

/* Consecutive live slots of a segment, from `first` on, and the segment that they go to. Both segments are pinned. */
typedef struct relocation {
    hx_segment *from, *to;
    uint32_t first;
    hx_status status;
    bool was_read;
    uint32_t failed_syncs; /* of the new segment's drive, before the write */
} relocation;

typedef struct move_round {
    hx_disk *disk;
    size_t count;
    relocation copies[ROUND_COPIES];
} move_round;

/* Reads the header and the moving slots to where they would be if the whole segment were read. */
static hx_status read_slots(hx_disk *disk, const relocation *item, const hx_segment_layout *layout, char *bytes)
{
    const hx_namespace_spec *spec = &item->from->space->spec;
    hx_piece *pieces = malloc((spec->layers + 1) * sizeof *pieces);
    if (!pieces)
        return HX_OUT_OF_MEMORY();
    size_t count = 0, done = layout->data, layer_bytes = hx_spec_layer_bytes(spec);
    pieces[count++] = (hx_piece){bytes, item->from->offset, done};
    for (uint32_t layer = 0; layer < spec->layers; layer++) {
        size_t at = layout->data + layer * layout->stripe_bytes + item->first * layer_bytes;
        size_t start = HX_MAX(hx_round_down(at, HX_DISK_ALIGNMENT), done);
        done = hx_round_up(at + item->to->slots * layer_bytes, HX_DISK_ALIGNMENT);
        if (done > start)
            pieces[count++] = (hx_piece){bytes + start, item->from->offset + start, done - start};
    }
    for (size_t i = 0; i < count; i++)
        disk->counters->read_bytes += pieces[i].bytes;
    hx_status status = hx_arena_transfer(hx_segment_arena(disk, item->from), HX_READ_FOR_WRITE, pieces, count);
    free(pieces);
    if (status == HX_OK && hx_checksum(bytes, layout->header_end) != item->from->header_checksum)
        return HX_FAIL(HX_CORRUPT, "a run's header fails its checksum");
    return status;
}

/* Every part moves towards the start, in order. The checksums move as they are, so damage stays visible. */
static void shrink(const relocation *item, const hx_segment_layout *from, const hx_segment_layout *to, char *bytes)
{
    const hx_namespace_spec *spec = &item->from->space->spec;
    size_t first = item->first, slots = item->to->slots;
    hx_segment_header *header = (hx_segment_header *)bytes;
    header->id = item->to->id;
    header->parent = first ? header->keys[first - 1] : header->parent;
    header->first_depth += item->first;
    header->slots = item->to->slots;
    memmove(header->keys, header->keys + first, slots * sizeof(hx_key));
    memmove(bytes + to->checksums, bytes + from->checksums + first * spec->layers * sizeof(uint64_t),
            to->tokens - to->checksums);
    memmove(bytes + to->tokens, bytes + from->tokens + first * spec->block_tokens * sizeof(uint32_t),
            to->header_end - to->tokens);
    for (uint32_t layer = 0; layer < spec->layers; layer++)
        memmove(bytes + to->data + layer * to->stripe_bytes,
                bytes + from->data + layer * from->stripe_bytes + first * hx_spec_layer_bytes(spec), to->stripe_bytes);
    memset(bytes + to->header_end, 0, to->data - to->header_end);
    memset(bytes + to->data_end, 0, to->total_bytes - to->data_end);
}

/* Without the lock. HX_CORRUPT if the old segment's header is damaged. */
static hx_status write_copy(hx_disk *disk, relocation *item)
{
    const hx_namespace_spec *spec = &item->from->space->spec;
    hx_segment_layout from = hx_segment_layout_of(spec, item->from->slots),
                      to = hx_segment_layout_of(spec, item->to->slots);
    char *bytes = aligned_alloc(HX_DISK_ALIGNMENT, from.total_bytes);
    if (!bytes)
        return HX_OUT_OF_MEMORY();
    hx_status status = read_slots(disk, item, &from, bytes);
    item->was_read = status == HX_OK;
    if (status == HX_OK) {
        shrink(item, &from, &to, bytes);
        item->to->header_checksum = hx_checksum(bytes, to.header_end);
        hx_key_db_put(disk->key_db, (const hx_segment_header *)bytes, item->to->header_checksum);
        disk->counters->written_bytes += to.total_bytes;
        disk->counters->compacted_bytes += to.total_bytes;
        status = hx_arena_transfer(hx_segment_arena(disk, item->to), HX_WRITE,
                                   &(hx_piece){bytes, item->to->offset, to.total_bytes}, 1);
    }
    free(bytes);
    return status;
}

/* A segment that cannot be read stays as it is, and is not chosen again. */
static void note_failure(hx_disk *disk, const relocation *item)
{
    hx_drive_note_failure(disk, (item->was_read ? item->to : item->from)->drive, item->status);
    for (uint32_t slot = item->first; !item->was_read && slot < item->first + item->to->slots; slot++)
        if (item->status == HX_IO && item->from->blocks[slot])
            disk->owner.mark_unreadable(disk->owner.context, item->from->blocks[slot]);
}

static hx_status write_copies(move_round *round)
{
    hx_disk *disk = round->disk;
    relocation *end = round->copies + round->count;
    HX_TRY(hx_disk_commit(disk, false)); /* the evictions that made room */
    uint32_t drives = 0;
    for (relocation *item = round->copies; item < end; item++) {
        item->failed_syncs = hx_drive_failed_syncs(disk, item->to->drive);
        hx_lock_release(disk->lock);
        item->status = write_copy(disk, item);
        hx_lock_acquire(disk->lock);
        note_failure(disk, item);
        hx_segment_complete(disk, item->to);
        HX_TRY(item->status == HX_CORRUPT ? HX_OK : item->status);
        /* The old drive too: a copy of a write that was lost must not pass for durable. */
        drives |= 1U << item->to->drive | 1U << item->from->drive;
    }
    HX_TRY(hx_drives_flush(disk, drives, INT64_MAX));
    for (const relocation *item = round->copies; item < end; item++)
        HX_TRY(hx_drive_check_kept(disk, item->to->drive, item->failed_syncs));
    return HX_OK;
}

static void move_blocks(hx_disk *disk, const relocation *item)
{
    item->to->unverified = item->from->unverified >> item->first;
    item->to->first_depth = item->from->first_depth + item->first;
    item->to->unchecked = item->from->unchecked;
    if (hx_segment_is_synced(disk, item->from))
        item->to->syncs = HX_KNOWN_DURABLE;
    for (uint32_t slot = 0; slot < item->to->slots; slot++) {
        uint32_t block = item->from->blocks[item->first + slot]; /* 0 if it has gone meanwhile */
        if (block && item->status == HX_OK) {
            disk->owner.move(disk->owner.context, block, item->to, slot);
        } else if (block) {
            disk->counters->corrupt_blocks++;
            disk->owner.drop(disk->owner.context, block);
        }
    }
}

static void record_copies(void *context)
{
    const move_round *round = context;
    for (const relocation *item = round->copies; item < round->copies + round->count; item++) {
        move_blocks(round->disk, item);
        hx_catalog_segment(round->disk, item->to);
    }
}

/* After a failure too, as the next flush is then one atomic rewrite. */
static void record_originals(void *context, hx_status status)
{
    (void)status;
    const move_round *round = context;
    for (const relocation *item = round->copies; item < round->copies + round->count; item++)
        hx_catalog_segment(round->disk, item->from);
}

/* The blocks may be durable, so a power cut must find one of their copies at every step: the new bytes are synced, then
 * the new records, and only then are the old segments given up. */
static hx_status carry_out(move_round *round)
{
    hx_status status = write_copies(round);
    if (status == HX_OK)
        return hx_disk_commit_between(round->disk, record_copies, record_originals, round);
    for (size_t i = 0; i < round->count; i++)
        hx_catalog_segment(round->disk, round->copies[i].to);
    return status;
}

/* One copy for each range of live slots, as far as there is room. */
static void plan(move_round *round, hx_segment *const *segments, size_t segment_count)
{
    hx_disk *disk = round->disk;
    size_t blocks = 0;
    for (hx_segment *const *segment = segments; segment < segments + segment_count; segment++) {
        for (uint32_t first = 0, slots; first < (*segment)->slots; first += HX_MAX(slots, 1)) {
            for (slots = 0; first + slots < (*segment)->slots && (*segment)->blocks[first + slots];)
                slots++;
            if (!slots)
                continue;
            hx_segment *to;
            if (round->count == ROUND_COPIES || blocks >= ROUND_BLOCKS ||
                disk->owner.place(disk->owner.context, (*segment)->space, slots, (*segment)->drive, &to) != HX_OK)
                return;
            round->copies[round->count++] = (relocation){.from = *segment, .to = to, .first = first};
            blocks += slots = to->slots;
            hx_lock_yield(disk->lock);
        }
    }
}

hx_status hx_move_segments(hx_disk *disk, hx_segment *const *segments, size_t segment_count)
{
    move_round round = {.disk = disk};
    plan(&round, segments, segment_count);
    hx_status status = round.count ? carry_out(&round) : HX_BUSY;
    for (size_t i = 0; i < round.count; i++)
        hx_segment_unpin(disk, round.copies[i].to);
    return status;
}

hx_status hx_empty_segment(hx_disk *disk, hx_segment *segment)
{
    while (segment->live)
        HX_TRY(hx_move_segments(disk, &segment, 1));
    return HX_OK;
}

typedef struct choice {
    hx_segment *segments[ROUND_COPIES];
    size_t count, passed_over;
    uint64_t live_bytes, dead_bytes, wanted_bytes;
} choice;

/* Those that it passes over go to the end of their list, so that the next round starts with others. */
static void choose_from(hx_link *list, choice *chosen)
{
    const hx_link *last = list->prev;
    for (hx_link *link = NULL; link != last && !hx_list_empty(list);) {
        if (chosen->count == ROUND_COPIES || chosen->passed_over == MAX_PASSED_OVER ||
            chosen->live_bytes >= ROUND_BYTES || chosen->dead_bytes >= chosen->wanted_bytes)
            return;
        hx_list_remove(link = list->next);
        hx_list_insert_before(list, link);
        hx_segment *segment = HX_CONTAINER(link, hx_segment, by_share);
        if (segment->pins || segment->unreadable & segment->live) {
            chosen->passed_over++;
            continue;
        }
        uint32_t live = (uint32_t)__builtin_popcountll(segment->live);
        chosen->live_bytes += live * hx_spec_block_bytes(&segment->space->spec);
        chosen->dead_bytes += (segment->slots - live) * hx_spec_block_bytes(&segment->space->spec);
        segment->pins++;
        chosen->segments[chosen->count++] = segment;
    }
}

/* Takes sparse segments that hold half of the dead space that is allowed, so that one sync pays for many. */
static hx_status compact(hx_drive *drives, uint32_t count)
{
    hx_disk *disk = drives->disk;
    choice chosen = {.wanted_bytes = count * disk->drive_bytes / MAX_DEAD_SHARE / 2};
    for (size_t i = 0; i < HX_SPARSE_LISTS; i++)
        for (hx_drive *drive = drives; drive < drives + count; drive++)
            if (!hx_is_quarantined(&drive->fault))
                choose_from(&drive->sparse[i], &chosen);
    hx_status status = hx_move_segments(disk, chosen.segments, chosen.count);
    while (chosen.count)
        hx_segment_unpin(disk, chosen.segments[--chosen.count]);
    return status;
}

hx_status hx_compact(hx_disk *disk)
{
    return compact(disk->drives, disk->drive_count);
}

/* On the drive's maintenance thread. */
static void run_round(hx_job *job)
{
    hx_drive *drive = HX_CONTAINER(job, hx_drive, compaction);
    hx_disk *disk = drive->disk;
    hx_lock_acquire(disk->lock);
    hx_status status = compact(drive, 1);
    hx_disk_note_write_error(disk, status == HX_BUSY ? HX_OK : status);
    drive->compact_from_ns = status == HX_OK ? 0 : hx_deadline_in_ms(PAUSE_MS);
    drive->compacting = false;
    disk->owner.wake_writer(disk->owner.context);
    hx_lock_release(disk->lock);
}

static bool is_due(const hx_drive *drive)
{
    bool has_sparse = false;
    for (size_t i = 0; i < HX_SPARSE_LISTS; i++)
        has_sparse = has_sparse || !hx_list_empty(&drive->sparse[i]);
    return has_sparse && drive->dead_bytes > drive->disk->drive_bytes / MAX_DEAD_SHARE && !drive->compacting &&
           !hx_is_quarantined(&drive->fault) && hx_now_ns() >= drive->compact_from_ns;
}

bool hx_compaction_start(hx_disk *disk)
{
    bool started = false;
    for (hx_drive *drive = disk->drives; drive < disk->drives + disk->drive_count; drive++) {
        if (is_due(drive) && hx_disk_is_nearly_full(disk)) {
            started = drive->compacting = true;
            drive->compaction.run = run_round;
            hx_worker_post(drive->maintenance, &drive->compaction);
            hx_watchdog_wake(disk);
        }
    }
    return started;
}

uint32_t hx_compacting_drives(const hx_disk *disk)
{
    uint32_t drives = 0;
    for (uint32_t i = 0; i < disk->drive_count; i++)
        drives |= (uint32_t)disk->drives[i].compacting << i;
    return drives;
}
