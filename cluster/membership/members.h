/* Who is in the pool: this node's own record in etcd, the present view, and the probes of other members. Any thread. */
#ifndef HX_CLUSTER_MEMBERSHIP_MEMBERS_H
#define HX_CLUSTER_MEMBERSHIP_MEMBERS_H

#include "cluster/membership/view.h"

typedef struct hx_members hx_members;

/* Copies the settings, and borrows what they point to. `address` is the one that it will join with, if that has a port
 * yet. There is no view before the first refresh. */
hx_status hx_members_open(const hx_peer_settings *peers, const hx_address *address, hx_members **members_out);
/* Takes NULL. */
void hx_members_close(hx_members *members);
void hx_members_add_metrics(const hx_members *members, hx_metrics *metrics);

/* The caller releases it. */
hx_view *hx_view_take(hx_members *members);
/* For background work among the members of a view: HX_BUSY once they have changed, or the server is stopping. */
hx_status hx_view_check_current(hx_members *members, const hx_view *view);
/* Empty until this node has announced itself. */
hx_address_text hx_members_own_address(hx_members *members);
bool hx_members_is_draining(const hx_members *members);

/* Replaces the view if etcd's members differ. */
hx_status hx_members_refresh(hx_members *members, hx_freshness freshness);
/* At the start: fails if a server that runs has this node's id. */
hx_status hx_members_claim_id(hx_members *members);
/* Writes this node's record. A NULL address leaves that as it is. */
hx_status hx_members_announce(hx_members *members, const hx_address *address, bool draining);
/* Refused unless enough members would be left. */
hx_status hx_members_drain(hx_members *members);
/* Fails if some member's release has no layer groups. */
hx_status hx_members_check_groups(hx_members *members);
/* Asks each suspect whether it is back. */
void hx_members_probe(hx_members *members);
/* While etcd is silent, asks a few members which deletes they know of. */
void hx_members_poll_deletes(hx_members *members);
/* The wall clock by this node and by another member, whichever is earlier. 0 if there are others and none answers. */
int64_t hx_members_agreed_unix_ms(hx_members *members);

#endif
