#include "kvstore/transfer/placement.h"

#include "kvstore/index/block.h"
#include "kvstore/index/victim_scan.h"
#include "kvstore/segment/disk.h"
#include "kvstore/segment/drive_health.h"
#include "kvstore/segment/metadata/format.h"
#include "kvstore/segment/space.h"
#include "kvstore/transfer/private.h"

/* With more than this share of the disk free beside what a segment needs, it is cut to fit the holes: evicting on until
 * neighbours happen to be free could empty most of the disk. */
enum { MAX_IDLE_SHARE = 32 };
/* With this share free and no hole for one block, what lies between the holes is moved. */
enum { MAX_FENCED_SHARE = 8 };
/* What is evicted ahead of need, on a disk where that is a few segments at least. */
enum { RESERVE_SHARE = 128, MIN_RESERVE_SEGMENTS = 4, MAX_RESERVE_SPREAD = 4 };

/* The size of a hole that had better be cleared than evict the victim, which may be NULL; or 0. */
static uint64_t hole_to_clear(const hx_transfers *transfers, const hx_namespace_spec *spec, uint32_t slots,
                              const hx_block *victim)
{
    const hx_disk_sizes *sizes = &transfers->sizes;
    uint64_t free_bytes = hx_disk_free_bytes(transfers->disk), least = hx_segment_layout_of(spec, 1).total_bytes;
    bool pays = !victim || hx_tenant_is_within_disk_reservation(hx_block_space(transfers->index, victim)->tenant) ||
                free_bytes > sizes->drive_count * sizes->drive_bytes / MAX_FENCED_SHARE;
    if (!pays || free_bytes < 2 * least || hx_disk_slots_that_fit(transfers->disk, HX_ALL_DRIVES, spec, 1))
        return 0;
    return HX_MIN(hx_segment_layout_of(spec, slots).total_bytes, hx_round_down(free_bytes / 2, HX_DISK_ALIGNMENT));
}

static hx_victim_scan start_scan(const hx_transfers *transfers, const hx_placing *placing)
{
    return hx_scan_start(transfers->index, placing->space->tenant, HX_DISK, placing->parent, false);
}

/* In the room that is free. HX_NO_SPACE if some must be made. */
static hx_status allocate(hx_transfers *transfers, const hx_placing *placing, uint32_t slots, hx_segment **segment_out)
{
    hx_disk *disk = transfers->disk;
    const hx_namespace_spec *spec = &placing->space->spec;
    for (;; hx_lock_yield(transfers->lock)) {
        hx_status status =
            hx_disk_allocate(disk, placing->drives, placing->queued_bytes, placing->space, slots, segment_out);
        if (status != HX_NO_SPACE)
            return status;
        if (!hx_disk_reclaim(disk))
            break;
    }
    /* Room on a busy drive is waited for, unless others stand idle meanwhile: then that drive is slow, and may come to
     * hold less than they do. */
    bool nearly_full = hx_disk_is_nearly_full(disk);
    uint32_t on_busy_drive = hx_disk_slots_that_fit(disk, ~placing->drives, spec, slots);
    if (on_busy_drive == slots && !(nearly_full && placing->has_idle_drive))
        return HX_BUSY;
    uint64_t idle_bytes = transfers->sizes.drive_count * transfers->sizes.drive_bytes / MAX_IDLE_SHARE;
    uint32_t fewer = hx_disk_free_bytes(disk) > hx_segment_layout_of(spec, slots).total_bytes + idle_bytes
                         ? hx_disk_slots_that_fit(disk, placing->drives, spec, slots - 1)
                         : 0;
    if (fewer)
        return hx_disk_allocate(disk, placing->drives, placing->queued_bytes, placing->space, fewer, segment_out);
    return on_busy_drive && !nearly_full ? HX_BUSY : HX_NO_SPACE;
}

/* Until a segment has gone, or the lock has been let go. */
static hx_status evict(hx_transfers *transfers, const hx_placing *placing, uint32_t slots, hx_shortage shortage)
{
    hx_victim_scan scan = start_scan(transfers, placing);
    scan.shortage = shortage;
    for (uint64_t used_bytes = transfers->disk_counters->used_bytes;
         used_bytes == transfers->disk_counters->used_bytes;) {
        hx_block *victim = hx_scan_next(&scan);
        if (placing->can_wait && scan.needed)
            return HX_BUSY;
        if (shortage == HX_LACKS_BYTES && placing->hole_bytes_out &&
            (*placing->hole_bytes_out = hole_to_clear(transfers, &placing->space->spec, slots, victim)))
            return HX_BUSY;
        if (!victim)
            return scan.pinned || transfers->disk_counters->unloaded_blocks ? HX_BUSY : HX_NO_SPACE;
        hx_victim_evict(transfers->index, victim, HX_DISK);
        transfers->has_filled_disk |= shortage == HX_LACKS_BYTES;
        if (hx_lock_yield(transfers->lock))
            break;
    }
    return HX_OK;
}

hx_status hx_place_segment(hx_transfers *transfers, const hx_placing *placing, hx_segment **segment_out)
{
    const hx_namespace_spec *spec = &placing->space->spec;
    uint32_t slots = placing->slots;
    while (slots > 1 && hx_segment_layout_of(spec, slots).total_bytes > transfers->sizes.drive_bytes / 2)
        slots /= 2; /* it comes from a larger disk */
    if (hx_segment_layout_of(spec, slots).total_bytes > transfers->sizes.drive_bytes)
        return HX_NO_SPACE;
    for (;;) {
        HX_TRY(hx_disk_check_writable(transfers->disk));
        if (!(placing->drives & hx_disk_healthy_drives(transfers->disk)))
            return HX_BUSY;
        bool listable = hx_segment_metadata_fits(transfers->disk, slots);
        hx_status status = listable ? allocate(transfers, placing, slots, segment_out) : HX_NO_SPACE;
        if (status != HX_NO_SPACE)
            return status;
        HX_TRY(evict(transfers, placing, slots, listable ? HX_LACKS_BYTES : HX_LACKS_METADATA));
    }
}

/* The reserve must be spread over several drives, or a slow one would collect it all and leave the others no room. */
static bool lacks_reserve(const hx_disk *disk, uint64_t reserve_bytes)
{
    uint32_t spread =
        HX_MIN((uint32_t)__builtin_popcount(hx_disk_healthy_drives(disk)) / 2, (uint32_t)MAX_RESERVE_SPREAD);
    return hx_disk_free_bytes_up_to(disk, hx_div_up(reserve_bytes, HX_MAX(spread, 1))) < reserve_bytes &&
           hx_disk_is_nearly_full(disk);
}

void hx_place_ahead(hx_transfers *transfers, const hx_placing *placing)
{
    const hx_disk_sizes *sizes = &transfers->sizes;
    uint64_t bytes = hx_segment_layout_of(&placing->space->spec, placing->slots).total_bytes;
    /* Small drives keep more, so that a segment has a choice of them. */
    uint64_t for_choice = (sizes->drive_count - 1) * HX_MIN(2 * bytes, sizes->drive_bytes / MAX_IDLE_SHARE);
    uint64_t reserve_bytes = HX_MAX(sizes->drive_count * sizes->drive_bytes / RESERVE_SHARE, for_choice);
    if (!transfers->has_filled_disk || reserve_bytes < MIN_RESERVE_SEGMENTS * bytes)
        return;
    hx_victim_scan scan = start_scan(transfers, placing);
    for (uint64_t evicted = 0; evicted < 2 * bytes && lacks_reserve(transfers->disk, reserve_bytes);) {
        hx_block *victim = hx_scan_next(&scan);
        const hx_namespace *space = victim ? hx_block_space(transfers->index, victim) : NULL;
        if (!victim || scan.needed || hx_tenant_is_within_disk_reservation(space->tenant))
            return;
        evicted += hx_spec_block_bytes(&space->spec);
        hx_victim_evict(transfers->index, victim, HX_DISK);
        if (hx_lock_yield(transfers->lock))
            scan = start_scan(transfers, placing);
    }
}

hx_status hx_place_within_quota(hx_transfers *transfers, hx_placing *placing)
{
    const hx_tenant_usage *own = &placing->space->tenant->in[HX_DISK];
    uint64_t block_bytes = hx_spec_block_bytes(&placing->space->spec);
    hx_victim_scan scan = start_scan(transfers, placing);
    while (own->used_bytes + placing->slots * block_bytes > own->quota_bytes) {
        hx_block *victim = hx_scan_next_own(&scan);
        if (placing->can_wait && (scan.needed || !victim))
            return HX_BUSY;
        if (!victim && transfers->disk_counters->unloaded_blocks) /* its blocks may be among those */
            return HX_BUSY;
        /* It does not wait for its readers, since all tenants' writes would wait with it. */
        if (victim)
            hx_victim_evict(transfers->index, victim, HX_DISK);
        else if (!--placing->slots)
            return HX_NO_SPACE;
        if (hx_lock_yield(transfers->lock))
            scan = start_scan(transfers, placing);
    }
    return HX_OK;
}
