#include "kvstore/index/eviction.h"

#include "kvstore/index/block_table.h"
#include "kvstore/index/lookup.h"
#include "kvstore/index/private.h"

/* ---- The blocks of other groups in the same step, which are found by their keys */

typedef struct chain_step {
    const hx_group_list *groups;
    uint32_t tokens;
    size_t end_tokens;
    hx_key key;
} chain_step;

/* False unless the block is its group's last in a step, and there are other groups. */
static bool find_step_ended_by(const hx_namespace *space, const hx_block *block, chain_step *step_out)
{
    const hx_namespace_spec *spec = &space->spec;
    /* The keys of a deleted namespace may be those of a new one. */
    if (!hx_eviction_joins_groups(space) || spec->groups.count == 1 || !space->names)
        return false;
    hx_key key = hx_block_key(block);
    *step_out = (chain_step){&spec->groups, hx_spec_step_tokens(spec), ((size_t)block->depth + 1) * spec->block_tokens,
                             hx_key_in_group(&key, spec->group, 0)};
    return step_out->end_tokens % step_out->tokens == 0;
}

/* NULL unless the tier has it. */
static hx_block *block_of_step(const hx_index *index, const chain_step *at, uint32_t group, uint32_t later,
                               hx_tier tier)
{
    hx_key key = hx_key_in_group(&at->key, group, later);
    hx_block *block = hx_index_find(index, &key);
    return node_of(block, tier) ? block : NULL;
}

bool hx_eviction_ends_at_point(const hx_index *index, const hx_block *block, hx_tier tier, size_t *steps)
{
    chain_step at;
    if (!find_step_ended_by(hx_block_space(index, block), block, &at))
        return false;
    for (uint32_t group = 0; group < at.groups->count; group++) {
        const hx_group *shape = &at.groups->items[group];
        size_t needed = shape->kind == HX_GROUP_FULL ? 1 : hx_group_needs(shape, at.end_tokens).count;
        for (const hx_block *next = NULL; needed > 0; needed--, ++*steps)
            if (!node_of(next = next ? hx_index_parent(index, next) : block_of_step(index, &at, group, 0, tier), tier))
                return false;
    }
    return true;
}

hx_block *hx_eviction_dependent(const hx_index *index, const hx_block *block, hx_tier tier)
{
    const hx_namespace *space = hx_block_space(index, block);
    hx_block *found = NULL;
    chain_step at;
    if (hx_spec_is_sparse(&space->spec) || !find_step_ended_by(space, block, &at))
        return NULL;
    for (uint32_t group = 0; !found && group < at.groups->count; group++) {
        const hx_group *shape = &at.groups->items[group];
        for (uint32_t later = 0; !found && shape->kind != HX_GROUP_FULL && later < at.tokens / shape->block_tokens;
             later++)
            found = block_of_step(index, &at, group, later, tier);
    }
    return found;
}

static void end_resume_point(hx_index *index, const hx_namespace *space, const hx_block *lost, hx_tier tier)
{
    chain_step at;
    if (!find_step_ended_by(space, lost, &at))
        return;
    for (uint32_t group = 0; group < at.groups->count; group++) {
        bool is_other_full = group != space->spec.group && at.groups->items[group].kind == HX_GROUP_FULL;
        const hx_block *block = is_other_full ? block_of_step(index, &at, group, 0, tier) : NULL;
        if (block)
            hx_policy_set_bare(policy_of(index, space->tenant, tier), node_of(block, tier), true);
    }
}

const hx_chain *hx_chain_first_full(const hx_chain *chain)
{
    for (chain = chain->first_group; chain && hx_spec_is_sparse(&chain->space->spec);)
        chain = chain->next_group;
    return chain;
}

const hx_key *hx_eviction_parent_key(const hx_chain *chain, size_t depth)
{
    const hx_chain *full = hx_eviction_has_points(chain->space) ? hx_chain_first_full(chain) : NULL;
    return full ? &full->prefix.keys[hx_chain_blocks(full)] : &chain->prefix.keys[depth];
}

/* ---- A block's nodes */

/* A block that is of use without its parent is never an orphan. */
static hx_policy_parent parent_of(const hx_namespace *space, const hx_block *block, const hx_block *parent,
                                  hx_tier tier)
{
    hx_policy_node *node = node_of(parent, tier);
    return (hx_policy_parent){.parent = node,
                              .first = block->depth == 0 || (!node && !hx_spec_needs_parent(&space->spec)),
                              .bare = hx_eviction_joins_groups(space) && space->spec.groups.count > 1};
}

/* A point in memory is of use while its full blocks are on disk. */
static hx_policy_parent support_of(const hx_namespace *space, const hx_block *full, hx_tier tier)
{
    bool supported = node_of(full, tier) || node_of(full, HX_DISK) || !hx_groups_token_bytes(&space->spec.groups);
    return (hx_policy_parent){.first = supported, .point = true};
}

/* No scan then has to pass over it, however many there are. */
static void park_if_named(hx_policy *policy, const hx_block *block, hx_tier tier)
{
    if (block->named >> tier & 1)
        hx_policy_park(policy, node_of(block, tier));
}

void hx_eviction_admit(hx_index *index, const hx_namespace *space, hx_block *block, hx_tier tier)
{
    hx_policy *policy = policy_of(index, space->tenant, tier);
    /* A point's full blocks may come after it, as they do in a restart. */
    hx_policy_parent above = hx_eviction_has_points(space)
                                 ? (hx_policy_parent){.first = true, .point = true}
                                 : parent_of(space, block, hx_index_parent_in(index, space, block), tier);
    hx_policy_admit(policy, node_of(block, tier), above, last_use(block, tier));
    park_if_named(policy, block, tier);
}

void hx_eviction_remove(hx_index *index, const hx_namespace *space, hx_block *block, hx_tier tier)
{
    const hx_block *parent = hx_eviction_has_points(space) ? NULL : hx_index_parent_in(index, space, block);
    hx_policy_remove(policy_of(index, space->tenant, tier), node_of(block, tier), node_of(parent, tier));
    end_resume_point(index, space, block, tier);
}

void hx_eviction_touch(hx_index *index, const hx_namespace *space, hx_block *block, hx_block *parent, hx_use use)
{
    for (hx_tier tier = HX_DEVICE; tier < HX_TIERS; tier++) {
        hx_policy *policy = policy_of(index, space->tenant, tier);
        hx_policy_node *node = node_of(block, tier);
        if (!node)
            continue;
        hx_policy_touch(policy, node,
                        node->point ? support_of(space, parent, tier) : parent_of(space, block, parent, tier), use);
        park_if_named(policy, block, tier);
    }
}

void hx_eviction_note_named(hx_index *index, const hx_namespace *space, hx_block *block)
{
    for (hx_tier tier = HX_DEVICE; tier < HX_TIERS; tier++) {
        hx_policy *policy = policy_of(index, space->tenant, tier);
        hx_policy_node *node = node_of(block, tier);
        if (node && node->aside)
            hx_policy_bring_back(policy, node);
        if (node)
            park_if_named(policy, block, tier);
    }
}

float hx_eviction_reuse_chance(hx_index *index, const hx_block *block)
{
    /* Of blocks that are alike, a context's earlier ones come first, since the later are of no use without them. */
    float earliness = 1 - 0.01F * (float)block->depth / (float)(block->depth + 1024);
    const hx_odds *odds = hx_history_odds(index->history, hx_eviction_has_points(hx_block_space(index, block)));
    return odds->chance[last_use(block, HX_TIERS).kind] * earliness;
}
