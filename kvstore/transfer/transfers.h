/* All movement of blocks between tiers, and between the store and its callers. This is the only part that knows both
 * the index and the disk. This header starts and stops it; the others in the folder say which of their functions need
 * the store's lock. */
#ifndef HX_KVSTORE_TRANSFER_TRANSFERS_H
#define HX_KVSTORE_TRANSFER_TRANSFERS_H

#include "kvstore/index/block.h"
#include "kvstore/index/chain.h"
#include "kvstore/index/context_pins.h"
#include "kvstore/schema/deletion.h"
#include "kvstore/segment/counters.h"
#include "kvstore/segment/segment.h"
#include "kvstore/transfer/chain.h"
#include "kvstore/transfer/put.h"

typedef struct hx_transfer_counters {
    hx_counter dirty_bytes, running_loads, room_waits, room_waiters;
    hx_counter dropped_writes, admitted_bytes, refused_blocks;
    hx_counter devices_degraded;
    hx_histogram read_seconds[HX_TIERS];
} hx_transfer_counters;

/* How a put makes a named context. */
typedef struct hx_naming_hooks {
    void *context;
    /* Refuses bad options, and a chain that cannot be named. Without the lock. */
    hx_status (*check)(const hx_chain *chain, const hx_context_options *options);
    /* The same, and pins the blocks if they and the name have room. */
    hx_status (*reserve)(void *context, const hx_chain *chain, const hx_context_options *options, hx_pins *pins_out);
    /* Once the blocks are durable: names them, and takes the pins over. Lets go of the lock meanwhile. */
    hx_status (*commit)(void *context, const hx_chain *chain, const hx_context_options *options, hx_pins *pins,
                        int64_t deadline_ns);
} hx_naming_hooks;

/* All is borrowed until the close. */
typedef struct hx_transfer_setup {
    const hx_store_options *options;
    hx_lock *lock;
    hx_transfer_counters *counters;
    hx_disk_counters *disk_counters;
    hx_index *index;
    hx_disk *disk; /* opened and not yet recovered, or NULL */
    /* Is told of each delete, without the lock; may be NULL. */
    hx_status (*on_delete)(void *context, const hx_deletion *deletion, int64_t deadline_ns);
    void *context;
} hx_transfer_setup;

/* The default for the option. Needs no lock. */
uint64_t hx_transfers_default_dirty_bytes(const hx_store_options *options);

/* ---- The start and the stop, in this order. Without the lock, when no other thread uses the store. */

/* Becomes the disk's owner, and the index's view of it. */
hx_status hx_transfers_open(const hx_transfer_setup *setup, hx_transfers **transfers_out);
void hx_transfers_set_naming(hx_transfers *transfers, hx_naming_hooks hooks);
/* Once the disk has recovered: starts its readers and its writer. */
hx_status hx_transfers_start(hx_transfers *transfers);
/* Finishes all loads and writes. True if it had started. Takes NULL. */
bool hx_transfers_stop(hx_transfers *transfers);
/* After the disk has closed. */
void hx_transfers_close(hx_transfers *transfers);

/* ---- As the store's functions of like names. Without the lock. */

hx_status hx_transfers_flush(hx_transfers *transfers, int64_t deadline_ns);
hx_health hx_transfers_health(hx_transfers *transfers, hx_tier tier);

#endif
