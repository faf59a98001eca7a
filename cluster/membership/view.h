/* The pool's members at one time, and which of them own a key. A view never changes, and lives until its last user
 * releases it. Any thread. */
#ifndef HX_CLUSTER_MEMBERSHIP_VIEW_H
#define HX_CLUSTER_MEMBERSHIP_VIEW_H

#include "cluster/membership/peer.h"
#include "cluster/membership/placement.h"
#include "cluster/records/pool_record.h"

typedef struct hx_pool_member {
    hx_peer *peer;
    bool draining, knows_groups;
} hx_pool_member;

typedef struct hx_view {
    atomic_size_t users;
    uint64_t digest;     /* equal on nodes that see the same members, each since the same start */
    uint64_t generation; /* counts this node's views from 1 */
    int64_t made_ns;
    bool had_blocks; /* this node's store, at that time */
    uint32_t replicas;
    uint32_t count;
    uint32_t taking;            /* those that have a share and are not draining */
    uint32_t self;              /* `count` if this node is none of them */
    struct hx_view *for_groups; /* NULL if every member knows them */
    hx_placement_target *targets;
    hx_pool_member members[]; /* sorted by id, as are the targets */
} hx_view;

static inline bool hx_view_is_draining(const hx_view *view)
{
    return view->self < view->count && view->members[view->self].draining;
}

/* Takes NULL. */
void hx_view_release(hx_view *view);
/* For the maker of a view, once it is complete. */
hx_status hx_view_derive(hx_view *view);
/* The view that places a namespace's shards and manifests. With layer groups, members of a release that has none are in
 * it without a share. It lives as long as `view`. */
const hx_view *hx_view_for(const hx_view *view, bool has_groups);

typedef struct hx_owners {
    uint32_t count; /* fewer than the replicas where members are short */
    uint32_t members[HX_MAX_REPLICAS];
} hx_owners;

/* With `skips_suspects`, the next in rank stand in for suspects. */
hx_owners hx_view_owners(const hx_view *view, const hx_key *key, bool skips_suspects);
bool hx_owners_include(const hx_owners *owners, uint32_t member);
/* Where to look for a key, best first: its owners, and those that were or may stand in for them. With `everywhere`, all
 * others follow, and last the suspects among those first; without, suspects are left out. `members_out` has room for
 * HX_MAX_MEMBERS. */
size_t hx_view_candidates(const hx_view *view, const hx_key *key, bool everywhere, uint32_t *members_out);

#endif
