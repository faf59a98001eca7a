/* Write-behind: the queue of dirty blocks, and the thread that takes them to disk in batches. A batch goes in this
 * order: evictions are recorded and synced, the runs are written and synced, and then they are recorded and synced.
 * So a record never names bytes that a power cut could take, nor bytes that have been written over.
 *
 * With no disk tier, all of this does nothing and succeeds. */
#ifndef HX_KVSTORE_WRITER_H
#define HX_KVSTORE_WRITER_H

#include "kvstore/state.h"

/* These two are called without the lock. The stop writes all that is queued first. */
hx_status hx_writer_start(hx_store *store);
void hx_writer_stop(hx_store *store);

/* Queues a block of the chain, unless it is absent, on disk or queued. False if the disk is too far behind. */
bool hx_writer_add(const hx_chain *chain, size_t depth);
/* No more blocks will follow the chain's, so they need not wait for company. */
void hx_writer_end_chain(const hx_chain *chain);
/* Someone waits for the memory that dirty blocks hold. */
void hx_writer_hurry(hx_store *store);
/* The journal has news. */
void hx_writer_wake(hx_store *store);
/* The disk has stalled: drops the writes that wait for it, and takes no more until its batch ends. True if that let go
 * of any block. */
bool hx_writer_give_up(hx_store *store);

/* Waits until the records so far are durable, and with `blocks_too` until the blocks queued so far are durable or
 * dropped. */
hx_status hx_writer_sync(hx_store *store, bool blocks_too, int64_t deadline_ns);
/* Why the last failed batch failed. */
hx_status hx_writer_last_error(const hx_store *store);

#endif
