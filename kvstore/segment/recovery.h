/* Rebuilds the names, named contexts, segments and index in memory from a data directory. A clean start, a start after
 * a crash and a rebuild of a lost index are all this one path. */
#ifndef HX_KVSTORE_SEGMENT_RECOVERY_H
#define HX_KVSTORE_SEGMENT_RECOVERY_H

#include "kvstore/state.h"

typedef struct hx_recovery hx_recovery;

/* Before any other thread uses the store, and before its drives are opened: reads the catalog and the named contexts.
 * Refuses if going on could lose named contexts for the sake of a file that may come back. The catalog's next record
 * comes after `*last_sequence_out`. */
hx_status hx_recovery_read(hx_store *store, hx_recovery **recovery_out, uint64_t *last_sequence_out);
/* Once the drives are open. Segments that reach past their drive's `intact_bytes` are dropped. */
hx_status hx_recovery_restore(hx_recovery *recovery);
void hx_recovery_free(hx_recovery *recovery);
/* Refuses a start, with this thread's error as the cause. */
hx_status hx_refuse_loss(hx_status status);
/* Tells the store's inspector, or else the log. */
void hx_report_damage(const hx_store *store, const char *format, ...) __attribute__((format(printf, 2, 3)));

#endif
