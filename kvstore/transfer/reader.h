/* Loads from disk. Each drive's owner thread takes its own part of a load, and keeps large reads in flight, first
 * layers first. Workers verify every (block, layer) before anybody can use it. Reads land in their place in DRAM where
 * the drive can do that, and otherwise in a staging buffer. With the store's lock, unless a function says otherwise. */
#ifndef HX_KVSTORE_TRANSFER_READER_H
#define HX_KVSTORE_TRANSFER_READER_H

#include "kvstore/transfer/chain.h"
#include "kvstore/transfer/load.h"

typedef struct hx_reader hx_reader;

/* These two are called without the lock; the stop, once no load is running, and after a failed start too. */
hx_status hx_readers_start(hx_transfers *transfers);
void hx_readers_stop(hx_transfers *transfers);

/* Takes on a load from disk, and holds it until every move has arrived or failed. Lets go of the lock meanwhile. */
hx_status hx_reader_add(hx_load *load);
/* Somebody has come to wait for a load that was a prefetch. */
void hx_reader_hurry(hx_load *load);

#endif
