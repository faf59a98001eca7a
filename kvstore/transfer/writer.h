/* Write-behind: the queue of dirty blocks, and the threads that keep several segments of them on their way to each
 * drive. Evictions are recorded before their room is written over, and a segment after its bytes are written, so the
 * catalog is true whenever the process dies. A sync stalls a drive, so they are synced only on request and now and
 * then.
 *
 * With no disk tier, all of this does nothing and succeeds. With the store's lock, unless a function says otherwise. */
#ifndef HX_KVSTORE_TRANSFER_WRITER_H
#define HX_KVSTORE_TRANSFER_WRITER_H

#include "kvstore/index/chain.h"
#include "kvstore/segment/segment.h"
#include "kvstore/transfer/chain.h"

/* These two are called without the lock. The stop writes all that is queued first. */
hx_status hx_writer_start(hx_transfers *transfers);
void hx_writer_stop(hx_transfers *transfers);

/* Queues a block of the chain, unless it is absent, on disk or queued, or the write budget refuses one that need not be
 * `durable`. False if the disk is too far behind. */
bool hx_writer_add(const hx_chain *chain, size_t depth, bool durable);
/* The same, but it waits for the disk, in order of arrival. */
hx_status hx_writer_add_waiting(const hx_chain *chain, size_t depth, bool durable, int64_t deadline_ns);
/* While a durable put is open, the writes that it awaits are dropped only if they cannot succeed. */
void hx_writer_count_durable_put(hx_transfers *transfers, int change);
void hx_writer_await(const hx_chain *chain, size_t depth);
/* No more blocks will follow the chain's, so they need not wait for company. */
void hx_writer_end_chain(const hx_chain *chain);
/* Someone waits for the memory that dirty blocks hold. */
void hx_writer_hurry(hx_transfers *transfers);
/* Something has changed that the placement thread may be waiting for. */
void hx_writer_wake(hx_transfers *transfers);
/* The disk is too slow: drops the writes that wait for it, and takes no more until those on their way end. Those that
 * are awaited stay, unless a stall holds up all writes. It keeps the lock, so it leaves most of a long queue to the
 * placement thread. True if it let go of any block. */
bool hx_writer_give_up(hx_transfers *transfers);

/* Waits until the blocks queued so far are on disk or dropped. */
hx_status hx_writer_drain(hx_transfers *transfers, int64_t deadline_ns);
/* Waits until the records so far are durable, and with `blocks_too` until the blocks queued so far are durable or
 * dropped. */
hx_status hx_writer_sync(hx_transfers *transfers, bool blocks_too, int64_t deadline_ns);
/* Calls `run` on the placement thread, with the lock held, the disk exclusive and no write in flight, and returns its
 * result. The deadline is only for its start. */
typedef hx_status hx_task_function(hx_disk *disk, void *argument);
hx_status hx_writer_call(hx_transfers *transfers, hx_task_function *run, void *argument, int64_t deadline_ns);

#endif
