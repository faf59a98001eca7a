/* The disk's figures. The store owns them, so they exist without a disk too. Any thread. */
#ifndef HX_KVSTORE_SEGMENT_COUNTERS_H
#define HX_KVSTORE_SEGMENT_COUNTERS_H

#include "base/metrics.h"

typedef struct hx_disk_counters {
    hx_counter used_bytes, blocks, live_bytes;
    hx_counter read_bytes, written_bytes, compacted_bytes;
    hx_counter errors, corrupt_blocks, quarantined_drives, degraded;
    hx_counter unloaded_blocks;                        /* see kvstore/segment/loader.h */
    hx_counter lost_segments, lost_blocks, lost_bytes; /* that the catalog listed, and the start did not find */
} hx_disk_counters;

#endif
