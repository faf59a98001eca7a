/* Blocks in memory: their room, their pins, and how their heads map to devices. */
#ifndef HX_KVSTORE_INDEX_BLOCK_COPY_H
#define HX_KVSTORE_INDEX_BLOCK_COPY_H

#include "kvstore/state.h"

/* What room is wanted for: block `depth` of a chain, which need not have a key yet. */
typedef struct hx_alloc_request {
    const hx_chain *chain;
    size_t depth;
    hx_tier tier;
    bool passing_through; /* see hx_victim_scan */
    /* The caller pins its own copy of every ancestor, so the index's copies, which may be others, need no sparing. */
    bool holds_ancestors;
    hx_range layers; /* none for a whole block */
} hx_alloc_request;

/* When the store opens. */
void hx_block_copies_init(hx_store *store);

/* A private copy with one pin, evicting as needed. It never waits: HX_BUSY if pins are in the way, HX_NO_SPACE if
 * the block or its context is larger than the tier. */
hx_status hx_block_copy_alloc(const hx_alloc_request *alloc, hx_block_copy **copy_out);

/* A caller waits for loads and disk writes until its deadline, but for others' leases at most briefly, since their
 * holders may be waiting too. */
typedef struct hx_wait_budget {
    int64_t deadline_ns;
    bool for_leases;
    int64_t leases_until_ns; /* starts at 0 */
} hx_wait_budget;

/* After HX_BUSY: lets go of the lock until there may be room. False when it gives up. */
bool hx_await_room(hx_store *store, hx_wait_budget *wait);

/* Writes and prefetches leave a share of DRAM to the reads that somebody is waiting for. */
bool hx_background_may_pin(const hx_store *store, uint64_t held_bytes, uint64_t bytes);
void hx_block_copy_pin(hx_store *store, hx_block_copy *copy);
void hx_block_copy_unpin(hx_store *store, hx_block_copy *copy);
/* Makes a pinned, private copy the block's copy in its tier. */
void hx_block_copy_attach(hx_store *store, hx_block_copy *copy, hx_block *block);
void hx_block_copy_detach(hx_store *store, hx_block_copy *copy);
/* Keys a full private copy as block `depth` of the chain. HX_EXISTS if another write came first. */
hx_status hx_block_copy_publish(hx_block_copy *copy, const hx_chain *chain, size_t depth);

/* The rest needs no lock, only a pin. */

/* One part's [layer][its kv heads][plane][token][dim], on the host or a device. */
char *hx_block_copy_address(const hx_store *store, const hx_block_copy *copy, uint32_t part);

/* Whether a drive can read and write its layers where they are. */
bool hx_block_copy_suits_disk(const hx_store *store, const hx_block_copy *copy);

/* One layer of a copy, and that layer in interchange order in a DRAM tier. */
typedef struct hx_layer_copy {
    const hx_block_copy *copy;
    uint32_t layer;
    char *host;
} hx_layer_copy;

/* Reads or writes the copies' layers, with one batch for each device. Completes as hx_arena's submit does, so the
 * lock must not be held. */
void hx_copy_layers(hx_store *store, hx_operation operation, const hx_layer_copy *items, size_t count, hx_done *done,
                    void *context);

#endif
