#include "kvstore/transfer/remote.h"

#include "kvstore/index/lookup.h"
#include "kvstore/index/resume_point.h"
#include "kvstore/transfer/private.h"

#include <stdlib.h>

/* A delete is on its way to every member for about this long at most. */
enum { DELETES_PATIENCE_MS = 1000 };

void hx_transfers_set_remote(hx_transfers *transfers, const hx_remote_blocks *remote, hx_cluster *cluster)
{
    transfers->remote = remote;
    transfers->cluster = cluster;
}

hx_status hx_transfers_await_deletes(hx_transfers *transfers, const char *tenant, uint64_t number)
{
    if (!transfers->remote)
        return HX_FAIL(HX_UNSUPPORTED, "this server is in no pool, so it has no runs");
    return transfers->remote->await_deletes(transfers->cluster, tenant, number, hx_deadline_in_ms(DELETES_PATIENCE_MS));
}

bool hx_chain_may_be_deleted(const hx_chain *chain)
{
    const hx_transfers *transfers = transfers_of(chain);
    return transfers->remote &&
           transfers->remote->await_deletes(transfers->cluster, chain->space->spec.tenant, 0, 0) != HX_OK;
}

void hx_chain_use_remote(hx_chain *chain, bool named)
{
    hx_transfers *transfers = transfers_of(chain);
    /* A copy here that turned out damaged would cut a named context short, while its owners have it. */
    bool remote_only =
        transfers->remote && (named || hx_transfers_await_deletes(transfers, chain->space->spec.tenant, 0) != HX_OK);
    for (hx_chain *group = chain; group; group = group->next_group) {
        group->uses_remote = transfers->remote != NULL;
        group->remote_only = remote_only;
        route_of(group)->named = named;
    }
}

void hx_chain_set_deadline(hx_chain *chain, int64_t deadline_ns)
{
    int64_t timeout_ms = (deadline_ns - hx_now_ns()) / 1000000;
    for (hx_chain *group = chain; group; group = group->next_group)
        route_of(group)->timeout_ms = HX_MAX(timeout_ms, 1);
}

int64_t hx_chain_timeout_ms(const hx_chain *chain)
{
    return route_of(chain)->timeout_ms;
}

void hx_chain_match_remote(const hx_chain *chain, hx_range blocks, bool prefetch, hx_match *match)
{
    const hx_transfers *transfers = transfers_of(chain);
    hx_range rest = {blocks.first + (uint32_t)match->blocks, blocks.count - (uint32_t)match->blocks};
    match->remote_blocks = chain->uses_remote ? transfers->remote->match(transfers->cluster, chain, rest, prefetch) : 0;
    match->blocks += match->remote_blocks;
}

static hx_match match_steps(const hx_chain *chain, const hx_selection *selection, hx_range steps, bool everywhere)
{
    const hx_transfers *transfers = transfers_of(chain);
    size_t limit_tokens = (size_t)(steps.first + steps.count) * chain->steps->block_tokens;
    hx_step_tiers *found = transfers->remote->find_steps(transfers->cluster, chain, steps, everywhere);
    hx_lock_acquire(transfers->lock);
    hx_match match = hx_chain_match_groups(chain, selection, limit_tokens, found);
    hx_lock_release(transfers->lock);
    free(found);
    return match;
}

hx_match hx_chain_resume_remote(const hx_chain *chain, const hx_selection *selection, size_t limit_tokens)
{
    uint32_t first = selection->first_token / chain->steps->block_tokens;
    uint32_t end = (uint32_t)HX_MIN(limit_tokens / chain->steps->block_tokens, hx_prefix_blocks(chain->steps));
    if (end <= first)
        return (hx_match){0};
    hx_range steps = {first, end - first};
    hx_match match = match_steps(chain, selection, steps, false);
    bool is_short = match.blocks < steps.count * hx_chain_step_blocks(chain);
    return is_short && hx_chain_is_named(chain) ? match_steps(chain, selection, steps, true) : match;
}

bool hx_chain_uses_remote(const hx_chain *chain)
{
    return chain->uses_remote;
}

bool hx_chain_is_named(const hx_chain *chain)
{
    return route_of(chain)->named;
}

hx_remote_state **hx_chain_remote_state(const hx_chain *chain)
{
    return &route_of(chain->first_group)->remote_state;
}

void hx_chain_set_target(const hx_chain *chain, const hx_read_target *target)
{
    route_of(chain)->target = target;
}

hx_read_target hx_chain_target(const hx_chain *chain)
{
    return route_of(chain)->target ? *route_of(chain)->target
                                   : (hx_read_target){.heads = {0, chain->space->spec.kv_heads}};
}
