#include "cluster/data/chain_state.h"

#include "base/error.h"

#include <stdlib.h>

static void release(hx_remote_state *base)
{
    hx_chain_state *state = HX_CONTAINER(base, hx_chain_state, base);
    free(state->fork_steps);
    free(state);
}

hx_chain_state *hx_chain_state_find(const hx_chain *chain)
{
    hx_remote_state *base = *hx_chain_remote_state(chain);
    return base ? HX_CONTAINER(base, hx_chain_state, base) : NULL;
}

hx_status hx_chain_state_get(const hx_chain *chain, hx_chain_state **state_out)
{
    hx_chain_state *state = hx_chain_state_find(chain);
    if (!state && !(state = calloc(1, sizeof *state)))
        return HX_OUT_OF_MEMORY();
    state->base.release = release;
    *hx_chain_remote_state(chain) = &state->base;
    *state_out = state;
    return HX_OK;
}
