/* Paths of one namespace that a member offers to another, as both of them read an AdoptRequest. *Marks* are a byte for
 * each block of the paths' steps, in the order of hx_step_tiers. Any thread. */
#ifndef HX_CLUSTER_MOVES_OFFER_H
#define HX_CLUSTER_MOVES_OFFER_H

#include "cluster/records/records.h"
#include "kvstore/local_shard.h"

/* The most that one call moves, unless that is a single block. */
#define HX_ADOPT_BYTES (16 * HX_MIB)
/* Under a limit on bandwidth, a call moves what flows in this time. */
enum { HX_ADOPT_MS = 250 };

/* Borrows all. */
typedef struct hx_offer {
    hx_store *store;
    const Helixkv__Internal__AdoptRequest *request;
    hx_key fingerprint; /* of the hidden namespace */
    hx_step_layout layout;
    size_t block_bytes[HX_MAX_GROUPS];
    bool has_fixed_depths;
} hx_offer;

/* The request may still lack its paths. */
hx_offer hx_offer_of(hx_store *store, const hx_namespace_info *space, const Helixkv__Internal__AdoptRequest *request);
hx_key_list hx_offer_keys(const hx_offer *offer, const hx_key *keys, size_t steps);
uint64_t hx_offer_bytes(const hx_offer *offer, const uint8_t *marks, size_t steps);

/* For consecutive blocks of one group of a path. `steps` numbers the chain's steps among the offer's. If it does fewer
 * than all, the next is taken to be missing. */
typedef hx_status hx_offer_visitor(void *context, const hx_chain *group, hx_range blocks, const uint32_t *steps,
                                   size_t *done_out);
/* Visits the marked blocks in the order in which their bytes travel, and unmarks those that are missing. */
hx_status hx_offer_walk(const hx_offer *offer, uint8_t *marks, hx_offer_visitor *visit, void *context);

#endif
