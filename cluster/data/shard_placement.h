/* Which members own a shard, and which may have it; docs/reference/formats.md gives the rules. A shard is placed by the
 * key that a share stores its first step under, so that it stays with its owners as it grows, and an owner can tell
 * where it belongs. Contexts that part within a shard would all land there, so a *fork* is placed by a later step too.
 * The views are those of hx_view_for. Any thread. */
#ifndef HX_CLUSTER_DATA_SHARD_PLACEMENT_H
#define HX_CLUSTER_DATA_SHARD_PLACEMENT_H

#include "cluster/data/shards.h"
#include "cluster/membership/view.h"

/* A shard's forks go to this many of its best members, all of which a reader asks. */
enum { HX_FORK_MEMBERS = 16 };

/* NULL for this node, which is `self` even if it is not in the view. */
static inline hx_peer *hx_view_other(const hx_view *view, uint32_t member)
{
    return member == view->self ? NULL : view->members[member].peer;
}

/* Or else some member runs the first release, which places a shard by its first step's key in the context. */
static inline bool hx_shard_is_placed_by_stored_key(const hx_view *view)
{
    return !view->for_groups;
}

/* Of a path from a shard's first step on, by stored keys. `fork` is NULL unless it is placed as one. */
hx_owners hx_path_owners(const hx_view *view, const hx_key *first, const hx_key *fork, bool skips_suspects);
/* With the chain's fork steps. */
hx_owners hx_shard_owners(const hx_view *view, const hx_chain *chain, uint32_t index, bool skips_suspects);

/* For each shard, the step within it that places it as a fork, or 0. It is empty if there is no fork, and lives until
 * they are set again. These two are for the chain's thread. */
hx_span hx_chain_fork_steps(const hx_chain *chain);
/* Copies them. Missing ones are 0. */
hx_status hx_chain_set_fork_steps(const hx_chain *chain, hx_span steps);

/* All that it takes to look for a shard. */
typedef struct hx_shard_place {
    hx_key stored, in_context; /* of its first step */
    bool may_fork;
    bool is_anywhere; /* without a full group its first step may not be stored, so it cannot be moved by that */
} hx_shard_place;

/* `stored` is the first key that hx_shard_derive_keys gives it, which costs far less for many shards at once. */
hx_shard_place hx_shard_place_of(const hx_chain *chain, uint32_t index, const hx_key *stored);
/* Unless it is a fork. */
hx_owners hx_place_owners(const hx_view *view, const hx_shard_place *place, bool skips_suspects);
/* As hx_view_candidates, and then the members of its forks and of the other placement. Of the owners, this node comes
 * first, or else one that differs from node to node, which spreads the reads. */
size_t hx_shard_candidates(const hx_view *view, const hx_shard_place *place, bool everywhere, uint32_t *members_out);

#endif
