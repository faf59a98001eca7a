/* What the pool keeps with a chain for as long as that lives, for all its layer groups. The chain's thread. */
#ifndef HX_CLUSTER_DATA_CHAIN_STATE_H
#define HX_CLUSTER_DATA_CHAIN_STATE_H

#include "kvstore/transfer/remote.h"

typedef struct hx_chain_state {
    hx_remote_state base;
    uint8_t *fork_steps; /* see hx_chain_fork_steps; NULL for none */
} hx_chain_state;

/* NULL if it has none. */
hx_chain_state *hx_chain_state_find(const hx_chain *chain);
/* Makes it if need be. */
hx_status hx_chain_state_get(const hx_chain *chain, hx_chain_state **state_out);

#endif
