#include "kvstore/transfer/placement.h"

#include "kvstore/index/block_table.h"
#include "kvstore/index/eviction.h"
#include "kvstore/schema/tenant.h"
#include "kvstore/segment/disk.h"
#include "kvstore/segment/drive_health.h"
#include "kvstore/segment/format.h"
#include "kvstore/segment/segment.h"

/* With more than this share of the disk free beside what a segment needs, it is cut to fit the holes: evicting on until
 * neighbours happen to be free could empty most of the disk. */
enum { MAX_IDLE_SHARE = 32 };
/* With this share free and no hole for one block, what lies between the holes is moved. */
enum { MAX_FENCED_SHARE = 8 };

uint64_t hx_disk_free_bytes(const hx_store *store)
{
    uint64_t bytes = 0;
    for (uint32_t drive = 0; drive < store->disk->drive_count; drive++)
        if (!hx_is_quarantined(&store->disk->drives[drive].fault))
            bytes += store->disk->drive_bytes - store->disk->drives[drive].arena->extents.used_bytes;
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

static uint32_t slots_in_largest_hole(const hx_disk *disk, const hx_namespace_spec *spec, uint32_t most)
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

/* The size of a hole that had better be cleared than evict the victim, which may be NULL; or 0. */
static uint64_t hole_to_clear(const hx_store *store, const hx_namespace_spec *spec, uint32_t slots,
                              const hx_block *victim)
{
    const hx_disk *disk = store->disk;
    uint64_t free_bytes = hx_disk_free_bytes(store), least = hx_segment_layout_of(spec, 1).total_bytes;
    bool pays = !victim || hx_tenant_is_within_disk_reservation(hx_block_space(victim)->tenant) ||
                free_bytes > disk->drive_count * disk->drive_bytes / MAX_FENCED_SHARE;
    if (!pays || free_bytes < 2 * least || slots_in_largest_hole(disk, spec, 1))
        return 0;
    return HX_MIN(hx_segment_layout_of(spec, slots).total_bytes, hx_round_down(free_bytes / 2, HX_DISK_ALIGNMENT));
}

hx_status hx_place_segment(hx_store *store, const hx_placing *placing, hx_segment **segment_out)
{
    hx_disk *disk = store->disk;
    hx_namespace *space = placing->space;
    uint32_t slots = placing->slots;
    uint64_t idle_bytes = disk->drive_count * disk->drive_bytes / MAX_IDLE_SHARE, offset;
    uint32_t drive;
    HX_TRY(hx_disk_check_writable(disk));
    hx_victim_scan scan = hx_scan_start(store, space->tenant, HX_DISK, placing->parent, false);
    for (;;) {
        size_t bytes = hx_segment_layout_of(&space->spec, slots).total_bytes;
        if (bytes > disk->drive_bytes / 2 && slots > 1) { /* it comes from a larger disk */
            slots /= 2;
            continue;
        }
        if (bytes > disk->drive_bytes)
            return HX_NO_SPACE;
        bool listable = hx_segment_metadata_fits(store, slots);
        if (listable && take_room(disk, bytes, &drive, &offset))
            break;
        uint32_t fewer = listable && hx_disk_free_bytes(store) > bytes + idle_bytes
                             ? slots_in_largest_hole(disk, &space->spec, slots - 1)
                             : 0;
        if (fewer) {
            slots = fewer;
            continue;
        }
        scan.shortage = listable ? HX_LACKS_BYTES : HX_LACKS_METADATA;
        hx_block *victim = hx_scan_next(&scan);
        if (placing->can_wait && scan.needed)
            return HX_BUSY;
        if (listable && placing->hole_bytes_out &&
            (*placing->hole_bytes_out = hole_to_clear(store, &space->spec, slots, victim)))
            return HX_BUSY;
        if (!victim)
            return scan.pinned ? HX_BUSY : HX_NO_SPACE;
        hx_eviction_evict(store, victim, HX_DISK);
    }
    HX_TRY(hx_segment_create(store, space, slots, drive, offset, segment_out));
    (*segment_out)->id = ++disk->last_segment_id;
    return HX_OK;
}

hx_status hx_place_within_quota(hx_store *store, const hx_namespace *space, const hx_key *parent, uint32_t slots,
                                bool can_wait, uint32_t *slots_out)
{
    const hx_tenant_usage *own = &space->tenant->in[HX_DISK];
    uint64_t block_bytes = hx_spec_block_bytes(&space->spec);
    hx_victim_scan scan = hx_scan_start(store, space->tenant, HX_DISK, parent, false);
    while (own->used_bytes + slots * block_bytes > own->quota_bytes) {
        hx_block *victim = hx_scan_next_own(&scan);
        if (can_wait && (scan.needed || !victim))
            return HX_BUSY;
        /* It does not wait for its readers, since all tenants' writes would wait with it. */
        if (victim)
            hx_eviction_evict(store, victim, HX_DISK);
        else if (!--slots)
            return HX_NO_SPACE;
    }
    *slots_out = slots;
    return HX_OK;
}
