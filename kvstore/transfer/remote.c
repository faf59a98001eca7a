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
        group->uses_bucket = transfers->object != NULL;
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
    rest = (hx_range){blocks.first + (uint32_t)match->blocks, blocks.count - (uint32_t)match->blocks};
    match->object_blocks = hx_chain_count_in_bucket(chain, rest);
    match->blocks += match->object_blocks;
    if (prefetch && match->object_blocks)
        transfers->object->promote(transfers->object->tier, chain, blocks.first + match->blocks);
}

/* NULL is none. */
static hx_step_tiers *find_steps_in_bucket(const hx_chain *chain, hx_range steps)
{
    hx_step_layout layout = hx_step_layout_of(&chain->space->spec);
    hx_step_tiers *found = chain->uses_bucket ? calloc(1, sizeof *found + (size_t)steps.count * layout.blocks) : NULL;
    if (!found)
        return NULL;
    *found = (hx_step_tiers){layout, steps};
    for (const hx_chain *group = chain; group; group = group->next_group) {
        hx_range own = layout.groups[group->space->spec.group], rest = hx_scaled(steps, own.count);
        for (uint32_t first = rest.first, end = first + rest.count, depth = first; depth < end;) {
            for (size_t count = hx_chain_count_in_bucket(group, (hx_range){depth, end - depth}); count--; depth++)
                found->tiers[(size_t)(depth - first) / own.count * layout.blocks + own.first + depth % own.count] =
                    HX_DISK + 1;
            size_t absent = hx_bucket_count(transfers_of(chain)->object->bucket, group->prefix.keys + 1 + depth,
                                            end - depth, HX_NAMED, false);
            depth += (uint32_t)HX_MAX(absent, 1);
        }
    }
    return found;
}

static hx_match match_steps(const hx_chain *chain, const hx_selection *selection, hx_range steps, bool everywhere)
{
    const hx_transfers *transfers = transfers_of(chain);
    size_t limit_tokens = (size_t)(steps.first + steps.count) * chain->steps->block_tokens;
    hx_step_tiers *found =
        chain->uses_remote ? transfers->remote->find_steps(transfers->cluster, chain, steps, everywhere) : NULL;
    hx_step_tiers *in_bucket = find_steps_in_bucket(chain, steps);
    hx_lock_acquire(transfers->lock);
    hx_match match = hx_chain_match_groups(chain, selection, limit_tokens, found, in_bucket);
    hx_lock_release(transfers->lock);
    free(in_bucket);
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
    return is_short && chain->uses_remote && hx_chain_is_named(chain) ? match_steps(chain, selection, steps, true)
                                                                      : match;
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

/* ---- The bucket */

void hx_transfers_set_object_hooks(hx_transfers *transfers, const hx_object_hooks *hooks)
{
    transfers->object = hooks;
}

size_t hx_chain_count_in_bucket(const hx_chain *chain, hx_range blocks)
{
    if (!chain->uses_bucket)
        return 0;
    return hx_bucket_count(transfers_of(chain)->object->bucket, chain->prefix.keys + 1 + blocks.first, blocks.count,
                           hx_chain_is_named(chain) ? HX_NAMED : HX_READABLE, true);
}

static size_t count_in_pool(const hx_chain *chain, hx_range blocks)
{
    const hx_transfers *transfers = transfers_of(chain);
    if (!hx_spec_has_groups(&chain->space->spec))
        return transfers->remote->match(transfers->cluster, chain, blocks, false);
    uint32_t step_blocks = (uint32_t)hx_chain_step_blocks(chain), first = blocks.first / step_blocks, count = 0;
    hx_range steps = {first, (uint32_t)hx_div_up(blocks.first + blocks.count, step_blocks) - first};
    hx_step_tiers *found = transfers->remote->find_steps(transfers->cluster, chain->first_group, steps, false);
    while (found && count < blocks.count &&
           hx_step_tiers_find(found, chain->space->spec.group, blocks.first + count) != HX_TIERS)
        count++;
    free(found);
    return count;
}

size_t hx_chain_count_above_bucket(const hx_chain *chain, hx_range blocks)
{
    uint32_t own = 0;
    hx_lock_acquire(hx_chain_lock(chain));
    for (; own < blocks.count && hx_chain_block_tier(chain, blocks.first + own) != HX_TIERS; own++)
        hx_lock_yield(hx_chain_lock(chain));
    hx_lock_release(hx_chain_lock(chain));
    hx_range rest = {blocks.first + own, blocks.count - own};
    return own + (chain->uses_remote && rest.count ? count_in_pool(chain, rest) : 0);
}

/* A fetch from the pool that comes short ends the get, so the pool is asked first, once for each call. */
static bool is_in_pool(const hx_chain *chain, hx_range *blocks)
{
    hx_routed_chain *route = route_of(chain);
    if (!route->knows_above || blocks->first < route->above_bucket.first) {
        route->above_bucket = (hx_range){blocks->first, (uint32_t)hx_chain_count_above_bucket(chain, *blocks)};
        route->knows_above = true;
    }
    uint32_t end = route->above_bucket.first + route->above_bucket.count;
    if (blocks->first < end)
        blocks->count = HX_MIN(blocks->count, end - blocks->first);
    return blocks->first < end;
}

hx_status hx_chain_read_bucket(const hx_chain *chain, hx_range *blocks, hx_range layers, hx_bucket_read **read_out)
{
    const hx_object_hooks *object = transfers_of(chain)->object;
    const hx_key *keys = chain->prefix.keys + 1 + blocks->first;
    bool is_named = hx_chain_is_named(chain);
    if (chain->uses_remote && (hx_bucket_count(object->bucket, keys, blocks->count, is_named ? HX_NAMED : HX_READABLE,
                                               false) == blocks->count ||
                               is_in_pool(chain, blocks)))
        return HX_NOT_FOUND;
    hx_routed_chain *route = route_of(chain);
    hx_read_target target = hx_chain_target(chain);
    hx_read_request request = {keys,
                               blocks->count,
                               layers,
                               (uint32_t)chain->space->layer_bytes,
                               &route_of(chain->first_group)->bucket_reads,
                               chain->space->tenant->number,
                               is_named,
                               .is_hit = !layers.first && !target.heads.first};
    if (target.bytes) {
        request.target = target.bytes + (blocks->first - target.first_block) * target.block_stride +
                         (layers.first - target.first_layer) * target.layer_stride;
        request.row_part = hx_scaled(target.heads, (uint32_t)hx_spec_head_bytes(&chain->space->spec));
        request.block_stride = target.block_stride;
        request.layer_stride = target.layer_stride;
    }
    size_t taken;
    bool was_read;
    HX_TRY(hx_bucket_read_start(object->bucket, &request, read_out, &taken, &was_read));
    /* Most of what is read from the bucket is read once, and would only push other blocks out. */
    if (was_read && request.is_hit && !route->was_promoted && !chain->remote_only) {
        route->was_promoted = true;
        object->promote(object->tier, chain, blocks->first + hx_chain_count_in_bucket(chain, *blocks));
    }
    blocks->count = (uint32_t)taken;
    return HX_OK;
}
