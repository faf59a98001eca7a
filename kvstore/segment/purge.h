/* Erases every copy of deleted blocks from the data files. With the store's lock. */
#ifndef HX_KVSTORE_SEGMENT_PURGE_H
#define HX_KVSTORE_SEGMENT_PURGE_H

#include "kvstore/schema/deletion.h"
#include "kvstore/segment/segment.h"

/* Each is pinned. Zeroed is empty. */
typedef struct hx_segment_list {
    hx_segment **items;
    size_t count, capacity;
} hx_segment_list;

/* Set the first two fields, and zero the rest. It must not move. */
typedef struct hx_purge {
    const hx_delete_set *set;
    int64_t deadline_ns;
    hx_segment_list held; /* the blocks' segments, so that their room is not taken for free space */
    bool scrubbing, scrubbed;
    hx_segment_cursor scrub; /* while scrubbing */
    hx_key *sorted;          /* the deleted keys, if they may be at any depth */
} hx_purge;

/* Before a block is deleted from this segment. */
hx_status hx_purge_hold(hx_purge *job, hx_segment *segment);
/* Once the deletes are durable. Lets go of the lock meanwhile. */
hx_status hx_purge_prepare(hx_disk *disk, hx_purge *job);
/* One bounded round of the hx_purge that `argument` points to, on the writer's thread, letting go of the lock
 * meanwhile. Repeat it until `scrubbed` is set. HX_BUSY, without a message, if there is no room to move other blocks
 * to. */
hx_status hx_purge_round(hx_disk *disk, void *argument);
/* Well or not. Lets go of the lock meanwhile. */
void hx_purge_end(hx_disk *disk, hx_purge *job);

#endif
