/* Finds room for the blocks that a reader wants, and sets their loads going. With the store's lock. */
#ifndef HX_KVSTORE_TRANSFER_LOAD_START_H
#define HX_KVSTORE_TRANSFER_LOAD_START_H

#include "kvstore/index/block.h"
#include "kvstore/index/chain.h"
#include "kvstore/transfer/chain.h"
#include "kvstore/transfer/load.h"

/* Sets it going, letting go of the lock meanwhile. It frees itself. NULL is ignored. */
void hx_load_start(hx_load *load);

typedef enum hx_purpose {
    HX_TO_READ,     /* a hit */
    HX_TO_PREFETCH, /* takes only room to spare, never waits for it, and reads behind the others */
    HX_TO_VERIFY
} hx_purpose;

typedef struct hx_load_request {
    const hx_chain *chain;
    hx_tier tier;
    hx_range blocks;
    hx_range layers; /* none for all. With only some, a block on disk gets a private copy of those. */
    int64_t deadline_ns;
    hx_purpose purpose;
    bool waits_for_leases; /* in DRAM: until the deadline, rather than briefly */
} hx_load_request;

/* Pins the leading cached blocks of a request in one memory tier, and starts the loads that this takes. It stops at a
 * miss or when room runs out, and fails only if not even one cached block could be had. `copies_out` gets
 * `match_out->blocks` entries. */
hx_status hx_load_prefix(const hx_load_request *request, hx_block_copy **copies_out, hx_match *match_out);
/* Brings the blocks into a memory tier, as far as it can, letting go of the lock meanwhile. It ends early once
 * `*stopping` is set, unless that is NULL. */
void hx_chain_warm(const hx_chain *chain, hx_tier tier, int64_t deadline_ns, const bool *stopping);

#endif
