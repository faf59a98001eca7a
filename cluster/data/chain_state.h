/* What the pool keeps with a chain for as long as that lives, for all its layer groups. The chain's thread. */
#ifndef HX_CLUSTER_DATA_CHAIN_STATE_H
#define HX_CLUSTER_DATA_CHAIN_STATE_H

#include "cluster/data/holders.h"
#include "kvstore/transfer/remote.h"

/* Each may be NULL. */
typedef struct hx_chain_state {
    hx_remote_state base;
    uint8_t *fork_steps; /* see hx_chain_fork_steps */
    hx_holders *holders; /* as last found for reading, unless a put has begun since */
    hx_holders *plan;    /* as found for the puts that are open */
    hx_refcount *reader; /* the fetcher's */
} hx_chain_state;

/* NULL if it has none. */
hx_chain_state *hx_chain_state_find(const hx_chain *chain);
/* Makes it if need be. */
hx_status hx_chain_state_get(const hx_chain *chain, hx_chain_state **state_out);
/* As hx_holders_find, and the chain keeps the result for its reads, until the next search. */
const hx_holders *hx_chain_search(const hx_fetch_source *source, const hx_chain *chain, hx_range steps,
                                  hx_search_scope scope);

#endif
