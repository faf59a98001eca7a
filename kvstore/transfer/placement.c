#include "kvstore/transfer/placement.h"

#include "kvstore/index/block.h"
#include "kvstore/index/victim_scan.h"
#include "kvstore/segment/disk.h"
#include "kvstore/segment/drive_health.h"
#include "kvstore/segment/format.h"
#include "kvstore/segment/space.h"
#include "kvstore/transfer/private.h"

/* With more than this share of the disk free beside what a segment needs, it is cut to fit the holes: evicting on until
 * neighbours happen to be free could empty most of the disk. */
enum { MAX_IDLE_SHARE = 32 };
/* With this share free and no hole for one block, what lies between the holes is moved. */
enum { MAX_FENCED_SHARE = 8 };

/* The size of a hole that had better be cleared than evict the victim, which may be NULL; or 0. */
static uint64_t hole_to_clear(const hx_transfers *transfers, const hx_namespace_spec *spec, uint32_t slots,
                              const hx_block *victim)
{
    const hx_disk_sizes *sizes = &transfers->sizes;
    uint64_t free_bytes = hx_disk_free_bytes(transfers->disk), least = hx_segment_layout_of(spec, 1).total_bytes;
    bool pays = !victim || hx_tenant_is_within_disk_reservation(hx_block_space(transfers->index, victim)->tenant) ||
                free_bytes > sizes->drive_count * sizes->drive_bytes / MAX_FENCED_SHARE;
    if (!pays || free_bytes < 2 * least || hx_disk_slots_that_fit(transfers->disk, spec, 1))
        return 0;
    return HX_MIN(hx_segment_layout_of(spec, slots).total_bytes, hx_round_down(free_bytes / 2, HX_DISK_ALIGNMENT));
}

hx_status hx_place_segment(hx_transfers *transfers, const hx_placing *placing, hx_segment **segment_out)
{
    const hx_disk_sizes *sizes = &transfers->sizes;
    hx_namespace *space = placing->space;
    uint32_t slots = placing->slots;
    uint64_t idle_bytes = sizes->drive_count * sizes->drive_bytes / MAX_IDLE_SHARE;
    HX_TRY(hx_disk_check_writable(transfers->disk));
    hx_victim_scan scan = hx_scan_start(transfers->index, space->tenant, HX_DISK, placing->parent, false);
    for (;;) {
        size_t bytes = hx_segment_layout_of(&space->spec, slots).total_bytes;
        if (bytes > sizes->drive_bytes / 2 && slots > 1) { /* it comes from a larger disk */
            slots /= 2;
            continue;
        }
        if (bytes > sizes->drive_bytes)
            return HX_NO_SPACE;
        bool listable = hx_segment_metadata_fits(transfers->disk, slots);
        hx_status status = listable ? hx_disk_allocate(transfers->disk, space, slots, segment_out) : HX_NO_SPACE;
        if (status != HX_NO_SPACE)
            return status;
        uint32_t fewer = listable && hx_disk_free_bytes(transfers->disk) > bytes + idle_bytes
                             ? hx_disk_slots_that_fit(transfers->disk, &space->spec, slots - 1)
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
            (*placing->hole_bytes_out = hole_to_clear(transfers, &space->spec, slots, victim)))
            return HX_BUSY;
        if (!victim)
            return scan.pinned ? HX_BUSY : HX_NO_SPACE;
        hx_victim_evict(transfers->index, victim, HX_DISK);
    }
}

hx_status hx_place_within_quota(hx_transfers *transfers, const hx_namespace *space, const hx_key *parent,
                                uint32_t slots, bool can_wait, uint32_t *slots_out)
{
    const hx_tenant_usage *own = &space->tenant->in[HX_DISK];
    uint64_t block_bytes = hx_spec_block_bytes(&space->spec);
    hx_victim_scan scan = hx_scan_start(transfers->index, space->tenant, HX_DISK, parent, false);
    while (own->used_bytes + slots * block_bytes > own->quota_bytes) {
        hx_block *victim = hx_scan_next_own(&scan);
        if (can_wait && (scan.needed || !victim))
            return HX_BUSY;
        /* It does not wait for its readers, since all tenants' writes would wait with it. */
        if (victim)
            hx_victim_evict(transfers->index, victim, HX_DISK);
        else if (!--slots)
            return HX_NO_SPACE;
    }
    *slots_out = slots;
    return HX_OK;
}
