/* Reads all that a disk holds, for kvstore/check.h. With the store's lock, in a store that has an inspector. */
#ifndef HX_KVSTORE_SEGMENT_VERIFY_H
#define HX_KVSTORE_SEGMENT_VERIFY_H

#include "kvstore/segment/segment.h"

typedef struct hx_check_totals {
    uint64_t namespaces, contexts, segments, blocks, bytes;
    uint64_t damaged_blocks;
    uint64_t unindexed_segments; /* no damage: a crash leaves some, and the next start adds them */
} hx_check_totals;

/* Reports damage to the inspector, and has the owner drop those blocks. Leaves `namespaces` and `contexts` at 0. */
hx_status hx_disk_verify(hx_disk *disk, bool rebuild_index, hx_check_totals *totals_out);

#endif
