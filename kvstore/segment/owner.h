/* What the disk needs of its owner, who knows which block each slot holds and which are worth keeping. Every call is
 * made with the store's lock held. */
#ifndef HX_KVSTORE_SEGMENT_OWNER_H
#define HX_KVSTORE_SEGMENT_OWNER_H

#include "kvstore/segment/metadata/format.h"
#include "kvstore/segment/segment.h"

typedef struct hx_disk_owner {
    void *context;

    /* After a start, from kvstore/segment/loader.h. So many blocks are about to come; this lets go of the lock. */
    void (*expect)(void *context, uint64_t blocks);
    /* Before each batch of them, so that none has to wait for memory under the lock. This lets go of it too. */
    void (*prepare)(void *context);
    /* Whether a segment that was found had better wait for others. The header goes as far as its keys. */
    bool (*lacks_parent)(void *context, const hx_segment *segment, const hx_segment_header *header);
    /* Takes or drops each of its `unloaded` slots, and clears that bit. Segments beyond `last_found_id` are new. */
    hx_status (*restore)(void *context, hx_segment *segment, const hx_segment_header *header, uint64_t last_found_id);
    /* For the observers of its namespace, with the whole header. It may let go of the lock. */
    void (*offer_tokens)(void *context, const hx_segment *segment, const hx_segment_header *header);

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
