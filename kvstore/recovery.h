/* Rebuilds the names, named contexts, runs and index in memory from a data directory. A clean start, a start after a
 * crash and a rebuild of a lost index are all this one path. */
#ifndef HX_KVSTORE_RECOVERY_H
#define HX_KVSTORE_RECOVERY_H

#include "kvstore/state.h"

/* Before any other thread uses the store. Runs that reach past their drive's `intact_bytes` are dropped. */
hx_status hx_recover(hx_store *store, const char *data_dir, const char *catalog_path, uint64_t *last_sequence_out);

/* Tells the store's inspector, or else the log. */
void hx_report_damage(const hx_store *store, const char *format, ...) __attribute__((format(printf, 2, 3)));

#endif
