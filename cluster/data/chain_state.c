#include "cluster/data/chain_state.h"

static void release(hx_remote_state *base)
{
    hx_chain_state *state = HX_CONTAINER(base, hx_chain_state, base);
    free(state->fork_steps);
    hx_holders_release(state->holders);
    hx_holders_release(state->plan);
    if (state->reader)
        hx_refcount_drop(state->reader);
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

const hx_holders *hx_chain_search(const hx_fetch_source *source, const hx_chain *chain, hx_range steps,
                                  hx_search_scope scope)
{
    hx_chain_state *state;
    if (hx_chain_state_get(chain, &state) != HX_OK)
        return NULL;
    hx_holders_release(state->holders);
    return state->holders = hx_holders_find(source, chain, steps, scope);
}
