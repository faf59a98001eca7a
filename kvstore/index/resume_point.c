#include "kvstore/index/resume_point.h"

#include "kvstore/index/lookup.h"
#include "kvstore/index/private.h"

static bool has_block(void *context, uint32_t group, size_t depth)
{
    const hx_chain *chain = context;
    hx_lock_yield(chain->index->lock);
    return hx_chain_block_tier(hx_chain_group(chain, group), depth) != HX_TIERS;
}

/* The slowest that has one of the step's selected blocks, or `otherwise` if the step has none. */
static hx_tier tier_of_step(const hx_chain *chain, const hx_range *selected, size_t step, hx_tier otherwise)
{
    int slowest = -1;
    for (const hx_chain *group = chain; group; group = group->next_group, selected++) {
        size_t step_blocks = hx_chain_step_blocks(group);
        for (size_t depth = HX_MAX(step * step_blocks, selected->first); depth < (step + 1) * step_blocks; depth++) {
            hx_lock_yield(chain->index->lock);
            int tier = (int)hx_chain_block_tier(group, depth);
            slowest = HX_MAX(slowest, HX_MIN(tier, HX_DISK));
        }
    }
    return slowest < 0 ? otherwise : (hx_tier)slowest;
}

hx_match hx_chain_match_groups(const hx_chain *chain, const hx_selection *selection, size_t limit_tokens)
{
    const hx_namespace_spec *spec = &chain->space->spec;
    size_t step_tokens = hx_spec_step_tokens(spec), first_token = selection->first_token;
    limit_tokens = HX_MIN(limit_tokens, chain->prefix.token_count);
    if (limit_tokens <= first_token)
        return (hx_match){0};
    hx_resume_point point = hx_find_resume_point(spec, selection, limit_tokens, has_block, (void *)chain);
    hx_match match = {.blocks = (point.tokens - first_token) / spec->block_tokens,
                      .full_blocks = (point.full_tokens - first_token) / spec->block_tokens};
    hx_range selected[HX_MAX_GROUPS] = {{0}};
    for (uint32_t group = 0; group < hx_spec_group_count(spec); group++)
        selected[group] = hx_selected_blocks(spec, selection, group, point.tokens);
    hx_tier tier = HX_DRAM;
    for (size_t step = point.tokens / step_tokens; step-- > first_token / step_tokens;) {
        tier = tier_of_step(chain, selected, step, tier);
        match.blocks_at[tier] += hx_chain_step_blocks(chain);
    }
    return match;
}
