#include "kvstore/index/resume_point.h"

#include "kvstore/index/lookup.h"
#include "kvstore/index/private.h"

typedef struct block_sources {
    const hx_chain *chain;
    const hx_step_tiers *remote, *bucket; /* or NULL */
} block_sources;

typedef struct block_place {
    hx_tier tier; /* HX_TIERS for none */
    bool is_remote, is_in_bucket;
} block_place;

static block_place find_block(const block_sources *sources, const hx_chain *group, size_t depth)
{
    hx_lock_yield(group->index->lock);
    hx_tier tier = hx_chain_block_tier(group, depth);
    if (tier != HX_TIERS)
        return (block_place){.tier = tier};
    tier = sources->remote ? hx_step_tiers_find(sources->remote, group->space->spec.group, depth) : HX_TIERS;
    if (tier != HX_TIERS || !sources->bucket)
        return (block_place){tier, .is_remote = sources->remote != NULL};
    return (block_place){hx_step_tiers_find(sources->bucket, group->space->spec.group, depth), .is_in_bucket = true};
}

static bool has_block(void *context, uint32_t group, size_t depth)
{
    const block_sources *sources = context;
    return find_block(sources, hx_chain_group(sources->chain, group), depth).tier != HX_TIERS;
}

/* The slowest that has one of the step's selected blocks, or `otherwise` if the step has none. */
static block_place place_of_step(const block_sources *sources, const hx_range *selected, size_t step,
                                 block_place otherwise)
{
    int slowest = -1;
    bool is_remote = false, is_in_bucket = false;
    for (const hx_chain *group = sources->chain; group; group = group->next_group, selected++) {
        size_t step_blocks = hx_chain_step_blocks(group);
        for (size_t depth = HX_MAX(step * step_blocks, selected->first); depth < (step + 1) * step_blocks; depth++) {
            block_place place = find_block(sources, group, depth);
            slowest = HX_MAX(slowest, HX_MIN((int)place.tier, HX_DISK));
            is_remote = is_remote || place.is_remote;
            is_in_bucket = is_in_bucket || place.is_in_bucket;
        }
    }
    return slowest < 0 ? otherwise : (block_place){(hx_tier)slowest, is_remote, is_in_bucket};
}

hx_match hx_chain_match_groups(const hx_chain *chain, const hx_selection *selection, size_t limit_tokens,
                               const hx_step_tiers *remote, const hx_step_tiers *bucket)
{
    const hx_namespace_spec *spec = &chain->space->spec;
    size_t step_tokens = hx_spec_step_tokens(spec), first_token = selection->first_token;
    limit_tokens = HX_MIN(limit_tokens, chain->prefix.token_count);
    if (limit_tokens <= first_token)
        return (hx_match){0};
    block_sources sources = {chain, remote, bucket};
    hx_resume_point point = hx_find_resume_point(spec, selection, limit_tokens, has_block, &sources);
    hx_match match = {.blocks = (point.tokens - first_token) / spec->block_tokens,
                      .full_blocks = (point.full_tokens - first_token) / spec->block_tokens};
    hx_range selected[HX_MAX_GROUPS] = {{0}};
    for (uint32_t group = 0; group < hx_spec_group_count(spec); group++)
        selected[group] = hx_selected_blocks(spec, selection, group, point.tokens);
    block_place place = {.tier = HX_DRAM};
    for (size_t step = point.tokens / step_tokens; step-- > first_token / step_tokens;) {
        place = place_of_step(&sources, selected, step, place);
        if (place.is_in_bucket) {
            match.object_blocks += hx_chain_step_blocks(chain);
            continue;
        }
        (place.is_remote ? match.remote_blocks_at : match.blocks_at)[place.tier] += hx_chain_step_blocks(chain);
        match.remote_blocks += place.is_remote ? hx_chain_step_blocks(chain) : 0;
    }
    return match;
}
