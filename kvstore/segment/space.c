#include "kvstore/segment/space.h"

#include "kvstore/segment/format.h"
#include "kvstore/segment/private.h"

uint64_t hx_disk_free_bytes(const hx_disk *disk)
{
    uint64_t bytes = 0;
    for (uint32_t drive = 0; drive < disk->drive_count; drive++)
        if (!hx_is_quarantined(&disk->drives[drive].fault))
            bytes += disk->drive_bytes - disk->drives[drive].arena->extents.used_bytes;
    return bytes;
}

static bool take_room(hx_disk *disk, uint64_t bytes, uint32_t *drive_out, uint64_t *offset_out)
{
    for (uint32_t tried = 0; tried < disk->drive_count; tried++) {
        *drive_out = disk->next_drive;
        disk->next_drive = (disk->next_drive + 1) % disk->drive_count;
        if (!hx_is_quarantined(&disk->drives[*drive_out].fault) &&
            hx_extents_take(&disk->drives[*drive_out].arena->extents, bytes, offset_out))
            return true;
    }
    return false;
}

uint32_t hx_disk_slots_that_fit(const hx_disk *disk, const hx_namespace_spec *spec, uint32_t most)
{
    uint64_t largest = 0;
    for (uint32_t drive = 0; drive < disk->drive_count; drive++) {
        uint64_t bytes = hx_extents_largest(&disk->drives[drive].arena->extents);
        largest = hx_is_quarantined(&disk->drives[drive].fault) ? largest : HX_MAX(largest, bytes);
    }
    uint32_t slots = (uint32_t)HX_MIN(most, largest / hx_spec_block_bytes(spec));
    while (slots && hx_segment_layout_of(spec, slots).total_bytes > largest)
        slots--;
    return slots;
}

hx_status hx_disk_allocate(hx_disk *disk, hx_namespace *space, uint32_t slots, hx_segment **segment_out)
{
    uint32_t drive;
    uint64_t offset;
    if (!take_room(disk, hx_segment_layout_of(&space->spec, slots).total_bytes, &drive, &offset))
        return HX_NO_SPACE;
    HX_TRY(hx_segment_create(disk, space, slots, drive, offset, segment_out));
    (*segment_out)->id = ++disk->last_segment_id;
    return HX_OK;
}
