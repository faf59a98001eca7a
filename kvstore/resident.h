/* Blocks in memory: their room, their pins, and how their heads map to devices. */
#ifndef HX_KVSTORE_RESIDENT_H
#define HX_KVSTORE_RESIDENT_H

#include "kvstore/state.h"

/* What room is wanted for: block `depth` of a chain, which need not have a key yet. */
typedef struct hx_room {
    const hx_chain *chain;
    size_t depth;
    hx_level level;
    bool passing_through; /* see hx_scan */
    /* The caller pins its own copy of every ancestor, so the index's copies, which may be others, need no sparing. */
    bool holds_ancestors;
    hx_range layers; /* none for a whole block */
} hx_room;

/* When the store opens. */
void hx_residents_init(hx_store *store);

/* A private resident with one pin, evicting as needed. It never waits: HX_BUSY if pins are in the way, HX_NO_SPACE if
 * the block or its context is larger than the tier. */
hx_status hx_resident_create(const hx_room *room, hx_resident **resident_out);

/* A caller waits for loads and disk writes until its deadline, but for others' leases at most briefly, since their
 * holders may be waiting too. */
typedef struct hx_patience {
    int64_t deadline_ns;
    bool for_leases;
    int64_t leases_until_ns; /* starts at 0 */
} hx_patience;

/* After HX_BUSY: lets go of the lock until there may be room. False when it gives up. */
bool hx_resident_await_room(hx_store *store, hx_patience *patience);

/* Writes and prefetches leave a share of DRAM to the reads that somebody is waiting for. */
bool hx_background_may_pin(const hx_store *store, uint64_t held_bytes, uint64_t bytes);
void hx_resident_pin(hx_store *store, hx_resident *resident);
void hx_resident_unpin(hx_store *store, hx_resident *resident);
/* Makes a pinned, private resident the block's copy in its tier. */
void hx_resident_attach(hx_store *store, hx_resident *resident, hx_block *block);
void hx_resident_detach(hx_store *store, hx_resident *resident);
/* Keys a full private resident as block `depth` of the chain. HX_EXISTS if another write came first. */
hx_status hx_resident_publish(hx_resident *resident, const hx_chain *chain, size_t depth);

/* The rest needs no lock, only a pin. */

/* One shard's [layer][its kv heads][plane][token][dim], on the host or a device. */
char *hx_resident_address(const hx_store *store, const hx_resident *resident, uint32_t shard);

/* Whether a drive can read and write its layers where they are. */
bool hx_resident_suits_disk(const hx_store *store, const hx_resident *resident);

/* One layer of a resident, and that layer in interchange order in a DRAM tier. */
typedef struct hx_layer_copy {
    const hx_resident *resident;
    uint32_t layer;
    char *host;
} hx_layer_copy;

/* Reads or writes the residents' layers, with one batch for each device. Completes as hx_tier's submit does, so the
 * lock must not be held. */
void hx_resident_transfer(hx_store *store, hx_operation operation, const hx_layer_copy *copies, size_t count,
                          hx_done *done, void *context);

#endif
