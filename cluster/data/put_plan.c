#include "cluster/data/put_plan.h"

#include "cluster/data/chain_state.h"
#include "cluster/data/shard_placement.h"

/* A fork takes a copy of its shard's start along, which is not worth it for a step's first children. */
enum { CHILDREN_KEPT_TOGETHER = 2 };

static uint32_t choose_fork_step(const hx_holders *plan, const hx_chain *full, uint32_t shard)
{
    uint32_t group = hx_chain_spec(full)->group;
    hx_range blocks = hx_shard_blocks(full, shard);
    hx_held_run longest = hx_holders_longest(plan, group, blocks);
    if (longest.blocks < blocks.count && longest.children >= CHILDREN_KEPT_TOGETHER)
        return longest.blocks / plan->layout.groups[group].count;
    return hx_holders_fork_step(plan, group, blocks);
}

static hx_status choose_fork_steps(const hx_holders *plan, const hx_chain *chain)
{
    const hx_namespace_spec *spec = hx_chain_spec(chain);
    uint32_t group = 0;
    while (group < hx_spec_group_count(spec) && hx_spec_group(spec, group).kind != HX_GROUP_FULL)
        group++;
    if (group == hx_spec_group_count(spec) || plan->shard_steps == 1)
        return HX_OK;
    uint8_t *steps = malloc(plan->shards.count + 1);
    if (!steps)
        return HX_OUT_OF_MEMORY();
    for (uint32_t shard = 0; shard < plan->shards.count; shard++)
        steps[shard] = (uint8_t)choose_fork_step(plan, hx_chain_group(chain, group), shard);
    hx_status status = hx_chain_set_fork_steps(chain, (hx_span){steps, plan->shards.count});
    free(steps);
    return status;
}

hx_status hx_put_plan_make(const hx_fetch_source *source, const hx_chain *chain, bool durable)
{
    hx_chain_state *state;
    HX_TRY(hx_chain_state_get(chain, &state));
    if (state->plan || (!durable && hx_shard_steps(chain) == 1))
        return HX_OK;
    hx_put_plan_drop(chain);
    hx_range steps = {0, (uint32_t)hx_prefix_blocks(hx_chain_steps(chain))};
    state->plan = hx_holders_find(source, chain, steps, HX_SEARCH_TO_PUT);
    return state->plan ? choose_fork_steps(state->plan, chain) : HX_OK;
}

hx_holders *hx_put_plan_take(const hx_chain *chain)
{
    const hx_chain_state *state = hx_chain_state_find(chain);
    if (!state || !state->plan)
        return NULL;
    state->plan->users++;
    return state->plan;
}

void hx_put_plan_drop(const hx_chain *chain)
{
    hx_chain_state *state = hx_chain_state_find(chain);
    if (!state)
        return;
    hx_holders_release(state->plan);
    hx_holders_release(state->holders);
    state->plan = state->holders = NULL;
}

uint32_t hx_put_plan_count_owned(const hx_holders *plan, const hx_view *view, const hx_chain *chain, hx_range blocks)
{
    uint32_t length = hx_shard_length(chain), group = hx_chain_spec(chain)->group, owned = 0;
    while (owned < blocks.count) {
        uint32_t first = blocks.first + owned, asked = HX_MIN(blocks.count - owned, length - first % length);
        hx_owners owners = hx_shard_owners(view, chain, first / length, true);
        uint32_t held = owners.count ? asked : 0;
        for (uint32_t i = 0; i < owners.count; i++)
            held = hx_holders_count_on(plan, view->members[owners.members[i]].peer, group, (hx_range){first, held});
        owned += held;
        if (held < asked)
            break;
    }
    return owned;
}

typedef struct start_copies {
    hx_shard_copier *copier;
    hx_shard_copy copies[HX_MAX_REPLICAS];
} start_copies;

static void run_copy(void *context, size_t index)
{
    start_copies *all = context;
    (void)hx_shard_copy_run(all->copier, &all->copies[index]);
}

void hx_put_plan_copy_start(hx_shard_copier *copier, const hx_holders *plan, const hx_chain *chain,
                            uint32_t first_block, hx_shard_copy copy, hx_peer *const *owners, size_t owner_count)
{
    uint32_t group = hx_chain_spec(chain)->group, start = first_block - first_block % hx_shard_length(chain);
    uint32_t first = (uint32_t)HX_MAX(start, hx_chain_first_needed(chain));
    if (first >= first_block)
        return;
    hx_range wanted = {first, first_block - first};
    hx_held_run source = hx_holders_longest(plan, group, wanted);
    if (source.blocks < wanted.count || source.member == plan->view->count)
        return;
    start_copies all = {.copier = copier};
    size_t count = 0;
    for (size_t i = 0; i < owner_count; i++) {
        uint32_t had = hx_holders_count_on(plan, owners[i], group, wanted);
        copy.blocks = (hx_range){first + had - start, wanted.count - had};
        copy.from = plan->view->members[source.member].peer;
        copy.to = owners[i];
        if (copy.blocks.count)
            all.copies[count++] = copy;
    }
    hx_for_each_peer(count, run_copy, &all);
}
