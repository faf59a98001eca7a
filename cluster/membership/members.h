/* Who is in the pool, and which of them own a key. Any thread. */
#ifndef HX_CLUSTER_MEMBERSHIP_MEMBERS_H
#define HX_CLUSTER_MEMBERSHIP_MEMBERS_H

#include "cluster/membership/peer.h"
#include "cluster/membership/placement.h"

typedef struct hx_member {
    hx_peer *peer;
    bool draining;
} hx_member;

/* The members at one time, sorted by id. It never changes. */
struct hx_view {
    atomic_size_t users;
    uint64_t digest;     /* equal on nodes that see the same members, each since the same start */
    uint64_t generation; /* counts this node's views from 1 */
    int64_t made_ns;
    uint32_t replicas;
    uint32_t count;
    uint32_t taking; /* those that have a share and are not draining */
    uint32_t self;   /* `count` if this node is none of them */
    hx_placement_target *targets;
    hx_member members[];
};

hx_view *hx_view_take(hx_cluster *cluster);
/* Takes NULL. */
void hx_view_release(hx_view *view);
/* Replaces the view if etcd's members differ. */
hx_status hx_members_refresh(hx_cluster *cluster, hx_freshness freshness);
/* At the start: fails if a server that runs has this node's id. */
hx_status hx_members_claim_id(hx_cluster *cluster);
/* Writes this node's record. A NULL address leaves that as it is. */
hx_status hx_members_announce(hx_cluster *cluster, const hx_address *address, bool draining);
/* Refused unless enough members would be left. */
hx_status hx_members_drain(hx_cluster *cluster);
/* Asks each suspect whether it is back. */
void hx_members_probe(hx_cluster *cluster);
/* While etcd is silent, asks a few members which deletes they know of. */
void hx_members_keep_in_touch(hx_cluster *cluster);
/* The wall clock by this node and by another member, whichever is earlier. 0 if there are others and none answers. */
int64_t hx_members_agreed_unix_ms(hx_cluster *cluster);

typedef struct hx_owners {
    uint32_t count; /* fewer than the replicas where members are short */
    uint32_t members[HX_MAX_REPLICAS];
} hx_owners;

/* With `sound`, the next in rank stand in for suspects. */
hx_owners hx_view_owners(const hx_view *view, const hx_key *key, bool sound);
bool hx_owners_include(const hx_owners *owners, uint32_t member);
/* Where to look for a key, best first: its owners, and those that were or may stand in for them. With `everywhere`, all
 * others follow, and last the suspects among those first; without, suspects are left out. `members_out` has room for
 * HX_MAX_MEMBERS. */
size_t hx_view_candidates(const hx_view *view, const hx_key *key, bool everywhere, uint32_t *members_out);

#endif
