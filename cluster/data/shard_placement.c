#include "cluster/data/shard_placement.h"

#include "cluster/data/chain_state.h"

/* A fork is still found after this many joins. */
enum { SPARE_FORK_MEMBERS = 2 };

/* The best for a key, down to the last of `wanted` that are not draining. */
static size_t rank_members(const hx_view *view, const hx_key *key, size_t wanted, uint32_t *ranked_out)
{
    size_t most = HX_MIN(wanted + view->count - view->taking, view->count), listed = 0;
    size_t count = hx_placement_rank(view->targets, view->count, key, most, ranked_out);
    for (; listed < count && wanted; listed++)
        wanted -= !view->members[ranked_out[listed]].draining;
    return listed;
}

hx_owners hx_path_owners(const hx_view *view, const hx_key *first, const hx_key *fork, bool skips_suspects)
{
    if (!fork)
        return hx_view_owners(view, first, skips_suspects);
    uint32_t ranked[HX_MAX_MEMBERS], members[HX_FORK_MEMBERS];
    hx_placement_target targets[HX_FORK_MEMBERS];
    size_t count = 0, ranked_count = rank_members(view, first, HX_FORK_MEMBERS, ranked);
    for (size_t i = 0; i < ranked_count; i++) {
        const hx_pool_member *member = &view->members[ranked[i]];
        if (member->draining || (skips_suspects && member->peer->suspect))
            continue;
        members[count] = ranked[i];
        targets[count++] = view->targets[ranked[i]];
    }
    hx_owners owners = {0};
    owners.count = (uint32_t)hx_placement_rank(targets, count, fork, view->replicas, owners.members);
    for (uint32_t i = 0; i < owners.count; i++)
        owners.members[i] = members[owners.members[i]];
    return owners;
}

hx_owners hx_shard_owners(const hx_view *view, const hx_chain *chain, uint32_t index, bool skips_suspects)
{
    hx_range steps = hx_shard_step_range(chain, index);
    if (!hx_shard_is_placed_by_stored_key(view))
        return hx_view_owners(view, &hx_chain_steps(chain)->keys[steps.first + 1], skips_suspects);
    hx_span forks = hx_chain_fork_steps(chain);
    uint32_t fork = forks.size && forks.bytes[index] < steps.count ? forks.bytes[index] : 0;
    hx_key keys[HX_SHARD_STEPS];
    hx_shard_derive_keys(chain, (hx_range){steps.first, fork + 1}, keys);
    return hx_path_owners(view, keys, fork ? &keys[fork] : NULL, skips_suspects);
}

hx_span hx_chain_fork_steps(const hx_chain *chain)
{
    const hx_chain_state *state = hx_chain_state_find(chain);
    return state && state->fork_steps ? (hx_span){state->fork_steps, hx_shard_count(chain)} : (hx_span){0};
}

hx_status hx_chain_set_fork_steps(const hx_chain *chain, hx_span steps)
{
    hx_chain_state *state;
    HX_TRY(hx_chain_state_get(chain, &state));
    free(state->fork_steps);
    state->fork_steps = NULL;
    size_t count = hx_shard_count(chain);
    for (size_t i = 0; i < HX_MIN(steps.size, count); i++) {
        if (!steps.bytes[i])
            continue;
        if (!state->fork_steps && !(state->fork_steps = calloc(count, 1)))
            return HX_OUT_OF_MEMORY();
        state->fork_steps[i] = steps.bytes[i];
    }
    return HX_OK;
}

hx_shard_place hx_shard_place_of(const hx_chain *chain, uint32_t index, const hx_key *stored)
{
    const hx_namespace_spec *spec = hx_chain_spec(chain);
    uint32_t length = hx_shard_steps(chain);
    hx_shard_place place = {*stored, hx_chain_steps(chain)->keys[(size_t)index * length + 1], length > 1, true};
    for (uint32_t group = 0; group < hx_spec_group_count(spec); group++)
        place.is_anywhere &= hx_spec_group(spec, group).kind != HX_GROUP_FULL;
    return place;
}

hx_owners hx_place_owners(const hx_view *view, const hx_shard_place *place, bool skips_suspects)
{
    return hx_view_owners(view, hx_shard_is_placed_by_stored_key(view) ? &place->stored : &place->in_context,
                          skips_suspects);
}

/* Returns the new count. */
static size_t add_candidates(const hx_view *view, const uint32_t *added, size_t added_count, uint32_t *members,
                             size_t count)
{
    for (size_t i = 0, before = count; i < added_count; i++) {
        bool wanted = !view->members[added[i]].peer->suspect;
        for (size_t listed = 0; wanted && listed < before; listed++)
            wanted = members[listed] != added[i];
        if (wanted)
            members[count++] = added[i];
    }
    return count;
}

static void choose_first(const hx_view *view, const hx_key *key, uint32_t *members, size_t owners)
{
    if (!owners || view->self == view->count)
        return;
    size_t chosen = hx_mix(hx_key_prefix(key) + view->targets[view->self].id) % owners;
    for (size_t i = 0; i < owners; i++)
        chosen = members[i] == view->self ? i : chosen;
    uint32_t first = members[chosen];
    memmove(members + 1, members, chosen * sizeof *members);
    *members = first;
}

/* How many of the leading candidates are among the key's owners. */
static size_t count_owners(const hx_view *view, const hx_key *key, const uint32_t *members, size_t count)
{
    hx_owners owners = hx_view_owners(view, key, false);
    size_t leading = 0;
    while (leading < count && hx_owners_include(&owners, members[leading]))
        leading++;
    return leading;
}

size_t hx_shard_candidates(const hx_view *view, const hx_shard_place *place, bool everywhere, uint32_t *members_out)
{
    bool by_stored = hx_shard_is_placed_by_stored_key(view);
    const hx_key *key = by_stored ? &place->stored : &place->in_context;
    size_t count = hx_view_candidates(view, key, everywhere, members_out);
    choose_first(view, key, members_out, count_owners(view, key, members_out, count));
    if (everywhere || count == view->count)
        return count;
    uint32_t others[HX_MAX_MEMBERS];
    size_t other_count =
        place->may_fork ? rank_members(view, &place->stored, HX_FORK_MEMBERS + SPARE_FORK_MEMBERS, others) : 0;
    count = add_candidates(view, others, other_count, members_out, count);
    other_count = hx_view_candidates(view, by_stored ? &place->in_context : &place->stored, place->is_anywhere, others);
    return add_candidates(view, others, other_count, members_out, count);
}
