/* Rebuilds the names and segments in memory from a data directory. A clean start, a start after a crash and a rebuild
 * of a lost index are all this one path. With the store's lock, unless a function says otherwise. */
#ifndef HX_KVSTORE_SEGMENT_RECOVERY_H
#define HX_KVSTORE_SEGMENT_RECOVERY_H

#include "kvstore/segment/segment.h"

typedef struct hx_recovery hx_recovery;

/* Before any other thread uses the store, and before its drives are opened: reads the catalog. This and the next refuse
 * if going on could lose named contexts for the sake of a file that may come back. */
hx_status hx_recovery_read(hx_disk *disk, hx_recovery **recovery_out);
/* Once named contexts have pinned their blocks. */
hx_status hx_recovery_check_files(const hx_recovery *state);
/* The catalog's next record comes after this one. */
uint64_t hx_recovery_last_sequence(const hx_recovery *recovery);
/* Once the drives are open. Segments that reach past their drive's `intact_bytes` are dropped. It refuses a file
 * that is not the drive's. */
hx_status hx_recovery_restore(hx_recovery *recovery);
void hx_recovery_free(hx_recovery *recovery); /* takes NULL */
/* Refuses a start, with this thread's error as the cause. */
hx_status hx_refuse_loss(hx_status status);
/* Tells the store's inspector, or else the log. */
void hx_report_damage(const hx_store_options *options, const char *format, ...) __attribute__((format(printf, 2, 3)));

#endif
