/* Keeps the catalog, the log that says which names and runs exist. Changes queue in memory, in order, and the writer's
 * thread appends them. When the log has doubled, or an append has failed, it is rewritten from memory. */
#ifndef HX_KVSTORE_JOURNAL_H
#define HX_KVSTORE_JOURNAL_H

#include "kvstore/state.h"

/* Opening rewrites the catalog, which drops a torn end. Closing needs no lock. */
hx_status hx_journal_open(hx_store *store, const char *dir, uint64_t last_sequence);
void hx_journal_close(hx_store *store);
/* A sequence number that the catalog in `dir` is known to have reached durably, or 0. One that ends before it has been
 * cut short, and not by a crash. Needs no lock. */
uint64_t hx_journal_synced_sequence(const char *dir);

/* Queue a name's or a run's present state. They do nothing where there is no journal. */
void hx_journal_name(hx_store *store, const hx_name *name, bool exists);
void hx_journal_run(hx_store *store, const hx_run *run);

bool hx_journal_has_queued(const hx_store *store);

/* These let go of the lock meanwhile, and are for the writer's thread. */

/* Writes all that is queued, so that it survives the process, and with `durably` a power cut. */
hx_status hx_journal_flush(hx_store *store, bool durably);
/* Makes the runs that have been written durable: first their bytes, and then their records. */
hx_status hx_journal_sync_runs(hx_store *store);
/* Records that all has been synced, and that nothing more will be written. */
void hx_journal_mark_clean_stop(hx_store *store);

#endif
