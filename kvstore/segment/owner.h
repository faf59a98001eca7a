/* What the disk needs of its owner, who knows which block each slot holds and which are worth keeping. Every call is
 * made with the store's lock held. */
#ifndef HX_KVSTORE_SEGMENT_OWNER_H
#define HX_KVSTORE_SEGMENT_OWNER_H

#include "kvstore/segment/format.h"
#include "kvstore/segment/segment.h"

typedef struct hx_disk_owner {
    void *context;

    /* At the start: takes the `live` slots of a segment that was found. The header has its keys, and perhaps its
     * tokens. */
    hx_status (*restore)(void *context, hx_segment *segment, uint64_t live, const hx_segment_header *header,
                         bool has_tokens);
    /* `block` is a slot's number. These change its slots with hx_segment_set_slot. */
    void (*move)(void *context, uint32_t block, hx_segment *to, uint32_t slot);
    void (*drop)(void *context, uint32_t block);
    void (*mark_unreadable)(void *context, uint32_t block);

    /* Makes an empty, pinned segment of at most this many slots, on this drive if it has room, and evicting as needed.
     * It may let go of the lock. */
    hx_status (*place)(void *context, hx_namespace *space, uint32_t slots, uint32_t drive, hx_segment **segment_out);
    /* False if no block can go. */
    bool (*evict_one)(void *context);

    /* A drive's state has changed, or a round of compaction or a probe has ended. */
    void (*wake_writer)(void *context);
    /* A stall holds up all writes; see hx_disk_check_unblocked. */
    void (*give_up_writes)(void *context);
    /* Whether it has reads or writes queued or under way. */
    bool (*is_busy)(void *context);
} hx_disk_owner;

#endif
