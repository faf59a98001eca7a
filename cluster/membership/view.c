#include "cluster/membership/view.h"

/* How far past its owners a key is sought, which covers that many joins or suspects. */
enum { SPARE_CANDIDATES = 2 };

void hx_view_release(hx_view *view)
{
    if (!view || --view->users)
        return;
    for (uint32_t i = 0; i < view->count; i++)
        hx_peer_release(view->members[i].peer);
    free(view->for_groups);
    free(view);
}

hx_status hx_view_derive(hx_view *view)
{
    bool all_know = true;
    for (uint32_t i = 0; i < view->count; i++)
        all_know = all_know && view->members[i].knows_groups;
    if (all_know)
        return HX_OK;
    size_t bytes = sizeof *view + view->count * sizeof *view->members;
    hx_view *own = malloc(bytes + view->count * sizeof *view->targets);
    if (!own)
        return HX_OUT_OF_MEMORY();
    memcpy(own, view, bytes);
    own->targets = (hx_placement_target *)(own->members + own->count);
    own->taking = 0;
    for (uint32_t i = 0; i < own->count; i++) {
        own->targets[i] = view->targets[i];
        own->targets[i].weight *= own->members[i].knows_groups;
        own->taking += own->targets[i].weight && !own->members[i].draining;
    }
    view->for_groups = own;
    return HX_OK;
}

const hx_view *hx_view_for(const hx_view *view, bool has_groups)
{
    return has_groups && view->for_groups ? view->for_groups : view;
}

hx_owners hx_view_owners(const hx_view *view, const hx_key *key, bool skips_suspects)
{
    uint32_t ranked[HX_MAX_MEMBERS], passed = view->count - view->taking;
    for (uint32_t i = 0; skips_suspects && i < view->count; i++)
        passed += view->members[i].peer->suspect;
    size_t count = hx_placement_rank(view->targets, view->count, key, view->replicas + passed, ranked);
    hx_owners owners = {0};
    for (size_t i = 0; i < count && owners.count < view->replicas; i++)
        if (!view->members[ranked[i]].draining && !(skips_suspects && view->members[ranked[i]].peer->suspect))
            owners.members[owners.count++] = ranked[i];
    return owners;
}

bool hx_owners_include(const hx_owners *owners, uint32_t member)
{
    for (uint32_t i = 0; i < owners->count; i++)
        if (owners->members[i] == member)
            return true;
    return false;
}

size_t hx_view_candidates(const hx_view *view, const hx_key *key, bool everywhere, uint32_t *members_out)
{
    uint32_t ranked[HX_MAX_MEMBERS], wanted = everywhere ? view->count : view->replicas + SPARE_CANDIDATES;
    size_t most = HX_MIN(wanted + view->count - view->taking, view->count);
    size_t count = hx_placement_rank(view->targets, view->count, key, most, ranked), listed = 0, suspects = 0;
    for (size_t i = 0, passed = 0; i < count && passed < wanted; i++) {
        const hx_pool_member *member = &view->members[ranked[i]];
        if (!member->peer->suspect)
            members_out[listed++] = ranked[i];
        else if (passed < view->replicas + SPARE_CANDIDATES) /* each may cost a wait */
            ranked[suspects++] = ranked[i];
        passed += !member->draining;
    }
    for (size_t i = 0; everywhere && i < suspects; i++)
        members_out[listed++] = ranked[i];
    return listed;
}
