/* Rebuilds the names and segments in memory from a data directory; kvstore/segment/loader.h then adds their keys. A
 * clean start, a start after a crash and a rebuild of a lost index are all this one path. Before any other thread uses
 * the store. */
#ifndef HX_KVSTORE_SEGMENT_RECOVERY_H
#define HX_KVSTORE_SEGMENT_RECOVERY_H

#include "kvstore/segment/catalog.h"

typedef struct hx_recovery hx_recovery;
struct hx_drive;

/* Before the drives are opened: reads the catalog. This and the next refuse if going on could lose named contexts for
 * the sake of a file that may come back. */
hx_status hx_recovery_read(hx_disk *disk, hx_recovery **recovery_out);
/* Once named contexts have pinned their blocks. */
hx_status hx_recovery_check_files(const hx_recovery *state);
hx_catalog_end hx_recovery_catalog_end(const hx_recovery *recovery);
/* With the store's lock, which it lets go of meanwhile, once the drives are open: makes the segments, with no keys yet.
 * Those that reach past their drive's `intact_bytes` are dropped. It refuses a file that is not the drive's. */
hx_status hx_recovery_place(hx_recovery *recovery);
void hx_recovery_free(hx_recovery *recovery); /* takes NULL */

/* ---- Also for the loader */

/* Whether a segment of this namespace, which may be NULL, must not be given up for a fault that may pass. */
bool hx_has_named_blocks(const hx_disk *disk, const hx_namespace *space);
/* Refuses a start, with this thread's error as the cause. */
hx_status hx_refuse_loss(hx_status status);
/* Counts a segment with these `live` slots as lost, with this thread's error as the cause. Takes NULL for the namespace
 * and the drive. */
void hx_report_lost_segment(hx_disk *disk, const hx_namespace *space, const struct hx_drive *drive, uint64_t id,
                            uint64_t offset, uint64_t live);
/* Tells the store's inspector, or else the log. */
void hx_report_damage(const hx_store_options *options, const char *format, ...) __attribute__((format(printf, 2, 3)));

#endif
