#include "kvstore/transfer/chain.h"

#include "kvstore/index/block.h"
#include "kvstore/index/context_pins.h"
#include "kvstore/index/lookup.h"
#include "kvstore/index/request_tracker.h"
#include "kvstore/index/resume_point.h"
#include "kvstore/transfer/deletion.h"
#include "kvstore/transfer/disk_blocks.h"
#include "kvstore/transfer/lease.h"
#include "kvstore/transfer/private.h"
#include "kvstore/transfer/remote.h"

#include <stdio.h>
#include <stdlib.h>

/* What a chain's steps are made from: a source, or else some of another chain's. */
typedef struct chain_origin {
    const hx_chain_source *source;
    const hx_prefix *other;
    size_t steps;
} chain_origin;

static hx_status make_keys(hx_chain *chain, chain_origin origin)
{
    hx_prefix *steps = (hx_prefix *)chain->steps;
    HX_TRY(origin.source ? hx_prefix_init(steps, chain->space, chain->namespace_name, origin.source)
                         : hx_prefix_init_copy(steps, origin.other, origin.steps));
    for (hx_chain *group = chain; group && hx_spec_has_groups(&chain->space->spec); group = group->next_group)
        HX_TRY(hx_prefix_init_group(&group->prefix, group->space, chain->steps));
    return HX_OK;
}

static hx_status open_from(hx_transfers *transfers, hx_namespace *space, const char *namespace_name,
                           chain_origin origin, hx_chain **chain_out)
{
    uint32_t count = hx_spec_group_count(&space->spec);
    hx_routed_chain *routed = malloc(count * sizeof *routed);
    if (!routed) {
        hx_lock_acquire(transfers->lock);
        hx_namespace_release(space);
        hx_lock_release(transfers->lock);
        return HX_OUT_OF_MEMORY();
    }
    hx_chain *chain = &routed->chain;
    for (uint32_t i = 0; i < count; i++) {
        routed[i] = (hx_routed_chain){{.index = transfers->index,
                                       .space = hx_namespace_group(space, i),
                                       .steps = hx_spec_has_groups(&space->spec) ? &routed->steps : &chain->prefix,
                                       .first_group = chain,
                                       .next_group = i + 1 < count ? &routed[i + 1].chain : NULL,
                                       .is_shard = origin.source && origin.source->shard_parent},
                                      .transfers = transfers};
        snprintf(routed[i].chain.namespace_name, sizeof chain->namespace_name, "%s", namespace_name);
    }
    hx_status status = make_keys(chain, origin);
    if (status == HX_OK)
        *chain_out = chain;
    else
        hx_chain_free(chain);
    return status;
}

hx_status hx_chain_open(hx_transfers *transfers, hx_namespace *space, const char *namespace_name,
                        const hx_chain_source *source, hx_chain **chain_out)
{
    return open_from(transfers, space, namespace_name, (chain_origin){.source = source}, chain_out);
}

hx_status hx_chain_clone(const hx_chain *chain, size_t steps, hx_chain **clone_out)
{
    hx_lock_acquire(hx_chain_lock(chain));
    hx_namespace *space = hx_namespace_hold(chain->first_group->space);
    hx_lock_release(hx_chain_lock(chain));
    return open_from(transfers_of(chain), space, chain->namespace_name, (chain_origin){NULL, chain->steps, steps},
                     clone_out);
}

void hx_chain_free(hx_chain *chain)
{
    if (!chain)
        return;
    chain = chain->first_group;
    hx_transfers *transfers = transfers_of(chain);
    if (route_of(chain)->remote_state)
        route_of(chain)->remote_state->release(route_of(chain)->remote_state);
    hx_lock_acquire(transfers->lock);
    for (hx_chain *group = chain; group; group = group->next_group)
        hx_tracker_leave(group);
    hx_namespace_release(chain->space);
    hx_lock_release(transfers->lock);
    for (hx_chain *group = chain; group; group = group->next_group)
        hx_prefix_destroy(&group->prefix);
    hx_prefix_destroy(&route_of(chain)->steps);
    free(route_of(chain));
}

hx_match hx_chain_resume(const hx_chain *chain, const hx_selection *selection, size_t limit_tokens)
{
    bool looks_below = chain->uses_remote || chain->uses_bucket;
    hx_match match = looks_below ? hx_chain_resume_remote(chain, selection, limit_tokens) : (hx_match){0};
    hx_lock_acquire(hx_chain_lock(chain));
    if (!looks_below)
        match = hx_chain_match_groups(chain, selection, limit_tokens, NULL, NULL);
    hx_tracker_resume(chain, selection->first_token, &match);
    hx_lock_release(hx_chain_lock(chain));
    return match;
}

hx_status hx_chain_prefetch_groups(const hx_chain *chain, const hx_selection *selection, size_t limit_tokens,
                                   hx_match *match_out)
{
    *match_out = hx_chain_resume(chain, selection, limit_tokens);
    size_t tokens = selection->first_token + match_out->blocks * chain->space->spec.block_tokens;
    for (const hx_chain *group = chain; group; group = group->next_group) {
        const hx_namespace_spec *spec = &group->space->spec;
        HX_TRY(hx_chain_prefetch(group, hx_selected_blocks(spec, selection, spec->group, tokens), &(hx_match){0}));
    }
    hx_lock_acquire(hx_chain_lock(chain));
    hx_tracker_resume(chain, selection->first_token, match_out);
    hx_lock_release(hx_chain_lock(chain));
    return HX_OK;
}

hx_match hx_chain_lookup(const hx_chain *chain)
{
    if (hx_chain_spans_groups(chain)) {
        hx_selection all = hx_select_all(&chain->space->spec, 0);
        return hx_chain_resume(chain, &all, SIZE_MAX);
    }
    hx_transfers *transfers = transfers_of(chain);
    hx_lock_acquire(transfers->lock);
    hx_match match = hx_chain_match(chain);
    hx_lock_release(transfers->lock);
    hx_chain_match_remote(chain, (hx_range){0, (uint32_t)hx_chain_blocks(chain)}, false, &match);
    return match;
}

bool hx_chain_is_durable(const hx_chain *chain, bool trusted)
{
    hx_transfers *transfers = transfers_of(chain);
    bool durable = true;
    hx_lock_acquire(transfers->lock);
    for (const hx_chain *group = chain; group; group = group->next_group) {
        for (size_t depth = hx_chain_first_needed(group); durable && depth < hx_chain_blocks(group); depth++) {
            hx_lock_yield(transfers->lock);
            const hx_block *block = hx_chain_block(group, depth);
            durable = block && hx_block_segment(block) && !hx_block_is_offline(transfers->index, block) &&
                      (hx_block_is_durable(transfers, block) || (trusted && hx_block_is_unverified(block)));
        }
    }
    hx_lock_release(transfers->lock);
    return durable;
}

hx_lock *hx_chain_lock(const hx_chain *chain)
{
    return transfers_of(chain)->lock;
}

static hx_range blocks_from(const hx_chain *chain, size_t first_step)
{
    size_t blocks = chain->space->names ? hx_chain_blocks(chain) : 0;
    size_t first = HX_MIN(HX_MIN(first_step, blocks) * hx_chain_step_blocks(chain), blocks);
    return (hx_range){(uint32_t)first, (uint32_t)(blocks - first)};
}

static hx_status fail_pinned(const hx_chain *chain, size_t depth)
{
    return HX_FAIL(HX_INVALID, "block %zu belongs to a named context; delete that, or start at a later block",
                   depth / hx_chain_step_blocks(chain));
}

static hx_status check_unpinned(const hx_chain *chain, size_t first_step)
{
    hx_range blocks = blocks_from(chain, first_step);
    size_t count = hx_spec_is_sparse(&chain->space->spec) ? blocks.count : HX_MIN(blocks.count, 1); /* or a prefix is */
    for (size_t depth = blocks.first; depth < blocks.first + count; depth++)
        if (hx_pinned_tiers(chain->index, &chain->prefix.keys[depth + 1]))
            return fail_pinned(chain, depth);
    return HX_OK;
}

/* A bucket that is away is taken as it last was. Its own copies of pinned blocks stay in any case. */
static hx_status check_unpinned_in_bucket(const hx_chain *chain, size_t first_step)
{
    hx_bucket *bucket = transfers_of(chain)->object->bucket;
    (void)hx_bucket_refresh(bucket);
    for (const hx_chain *group = chain; group; group = group->next_group) {
        size_t blocks = hx_chain_blocks(group),
               first = HX_MIN(HX_MIN(first_step, blocks) * hx_chain_step_blocks(group), blocks);
        size_t depth = first + hx_bucket_find_pinned(bucket, group->prefix.keys + first + 1, blocks - first, 1, false);
        if (depth < blocks)
            return fail_pinned(group, depth);
    }
    return HX_OK;
}

static hx_status delete_from(const hx_chain *chain, size_t first, bool purge, int64_t deadline_ns, size_t *deleted_out)
{
    size_t total = 0;
    for (const hx_chain *group = chain->next_group; group; group = group->next_group)
        HX_TRY(check_unpinned(group, first));
    for (const hx_chain *group = chain; group; group = group->next_group) {
        HX_TRY(check_unpinned(group, first)); /* the group before let go of the lock */
        hx_range depths = blocks_from(group, first);
        hx_delete_set set = {group->space, group->prefix.keys + depths.first + 1, .depths = depths};
        size_t deleted;
        HX_TRY(hx_delete_blocks(transfers_of(chain), &set, purge, deadline_ns, &deleted));
        total += deleted;
    }
    *deleted_out = total;
    return HX_OK;
}

hx_status hx_chain_delete(const hx_chain *chain, size_t first_block, bool purge, int64_t deadline_ns,
                          size_t *deleted_blocks_out)
{
    hx_transfers *transfers = transfers_of(chain);
    if (chain->uses_bucket)
        HX_TRY(check_unpinned_in_bucket(chain, first_block));
    if (chain->uses_remote)
        return transfers->remote->remove(transfers->cluster, chain, first_block, purge, deadline_ns,
                                         deleted_blocks_out);
    hx_lock_acquire(transfers->lock);
    hx_status status = delete_from(chain, first_block, purge, deadline_ns, deleted_blocks_out);
    hx_lock_release(transfers->lock);
    return status;
}
