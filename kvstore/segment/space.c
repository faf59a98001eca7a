#include "kvstore/segment/space.h"

#include "kvstore/segment/drive_health.h"
#include "kvstore/segment/metadata/format.h"
#include "kvstore/segment/private.h"

#include <stdlib.h>

enum { NEARLY_FULL_SHARE = 8 };
/* Free space counts in steps, so that drives that are about as full take strict turns, which is best for reads. */
enum { FREE_STEPS = 8, LONGEST_TURN = 2520 };

typedef struct freed_room {
    hx_link link;
    hx_hole hole;
    uint64_t round; /* of the catalog's thread, that records it */
} freed_room;

static uint64_t free_bytes(const hx_drive *drive)
{
    uint64_t used_bytes = drive->arena->extents.used_bytes - drive->freed_bytes;
    return drive->disk->drive_bytes - HX_MIN(used_bytes, drive->disk->drive_bytes);
}

uint64_t hx_disk_free_bytes_up_to(const hx_disk *disk, uint64_t drive_bytes)
{
    uint64_t bytes = 0;
    for (const hx_drive *drive = disk->drives; drive < disk->drives + disk->drive_count; drive++)
        bytes += hx_is_quarantined(&drive->fault) ? 0 : HX_MIN(free_bytes(drive), drive_bytes);
    return bytes;
}

uint64_t hx_disk_free_bytes(const hx_disk *disk)
{
    return hx_disk_free_bytes_up_to(disk, UINT64_MAX);
}

bool hx_disk_is_nearly_full(const hx_disk *disk)
{
    return hx_disk_free_bytes(disk) < disk->drive_count * disk->drive_bytes / NEARLY_FULL_SHARE;
}

uint32_t hx_disk_slots_that_fit(const hx_disk *disk, uint32_t drives, const hx_namespace_spec *spec, uint32_t most)
{
    uint64_t largest = 0;
    for (drives &= hx_disk_healthy_drives(disk); drives; drives &= drives - 1) {
        uint64_t bytes = hx_extents_largest(&disk->drives[__builtin_ctz(drives)].arena->extents);
        largest = HX_MAX(largest, bytes);
    }
    uint32_t slots = (uint32_t)HX_MIN(most, largest / hx_spec_block_bytes(spec));
    while (slots && hx_segment_layout_of(spec, slots).total_bytes > largest)
        slots--;
    return slots;
}

/* ---- The choice of a drive */

/* In segments of this size. A compaction counts as one. */
static uint32_t least_loaded(const hx_disk *disk, uint32_t drives, const uint64_t *queued_bytes, uint64_t bytes)
{
    uint32_t best = 0;
    for (uint64_t least = UINT64_MAX; drives; drives &= drives - 1) {
        uint32_t i = (uint32_t)__builtin_ctz(drives);
        uint64_t load = queued_bytes[i] / bytes + disk->drives[i].compacting;
        if (load < least || (load == least && disk->drives[i].turn < disk->drives[best].turn)) {
            least = load;
            best = i;
        }
    }
    return best;
}

/* A drive that has been passed over does not make up for all the turns that it missed. */
static void take_turn(hx_drive *drive)
{
    hx_disk *disk = drive->disk;
    disk->turn = HX_MAX(disk->turn, drive->turn);
    drive->turn = disk->turn + LONGEST_TURN / (1 + hx_div_up(FREE_STEPS * free_bytes(drive), disk->drive_bytes));
}

hx_status hx_disk_allocate(hx_disk *disk, uint32_t drives, const uint64_t *queued_bytes, hx_namespace *space,
                           uint32_t slots, hx_segment **segment_out)
{
    uint64_t bytes = hx_segment_layout_of(&space->spec, slots).total_bytes, offset;
    for (drives &= hx_disk_healthy_drives(disk); drives;) {
        uint32_t drive = least_loaded(disk, drives, queued_bytes, bytes);
        drives &= ~(1U << drive);
        if (!hx_extents_take(&disk->drives[drive].arena->extents, bytes, &offset))
            continue;
        take_turn(&disk->drives[drive]);
        HX_TRY(hx_segment_create(disk, space, slots, drive, offset, segment_out));
        (*segment_out)->id = ++disk->last_segment_id;
        return HX_OK;
    }
    return HX_NO_SPACE;
}

/* ---- Room that waits for the catalog */

static void give_back(hx_drive *drive, hx_hole hole, uint64_t round)
{
    hx_extents_give_back(&drive->arena->extents, hole.offset, hole.bytes);
    drive->unrecorded_round = HX_MAX(drive->unrecorded_round, round);
}

void hx_drive_free_room(hx_drive *drive, uint64_t offset, uint64_t bytes)
{
    hx_disk *disk = drive->disk;
    freed_room *room = disk->exclusive ? NULL : malloc(sizeof *room);
    hx_commit_soon(disk, false);
    if (!room) {
        give_back(drive, (hx_hole){offset, bytes}, disk->rounds_begun + 1);
        return;
    }
    *room = (freed_room){.hole = {offset, bytes}, .round = disk->rounds_begun + 1};
    hx_list_insert_before(&drive->freed, &room->link);
    drive->freed_bytes += bytes;
}

/* The oldest, unless it is of a later round. */
static bool release_one(hx_drive *drive, uint64_t last_round)
{
    freed_room *room = hx_list_empty(&drive->freed) ? NULL : HX_CONTAINER(drive->freed.next, freed_room, link);
    /* NOLINTNEXTLINE(clang-analyzer-unix.Malloc): it does not see that the last one has left the list */
    if (!room || room->round > last_round)
        return false;
    hx_list_remove(&room->link);
    drive->freed_bytes -= room->hole.bytes;
    give_back(drive, room->hole, room->round);
    free(room);
    return true;
}

void hx_disk_note_recorded(hx_disk *disk, uint64_t round)
{
    disk->recorded_round = round;
    for (hx_drive *drive = disk->drives; drive < disk->drives + disk->drive_count; drive++)
        while (release_one(drive, round))
            hx_lock_yield(disk->lock);
}

bool hx_disk_reclaim(hx_disk *disk)
{
    for (hx_drive *drive = disk->drives; drive < disk->drives + disk->drive_count; drive++)
        if (release_one(drive, UINT64_MAX))
            return true;
    return false;
}

void hx_disk_reclaim_all(hx_disk *disk)
{
    while (hx_disk_reclaim(disk))
        hx_lock_yield(disk->lock);
}

bool hx_drive_needs_commit(const hx_disk *disk, uint32_t drive)
{
    return disk->drives[drive].unrecorded_round > disk->recorded_round;
}
