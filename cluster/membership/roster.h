/* The members that have a data directory, whether they run or not. The pool keeps deletes for them, and shows those
 * that have gone, until they are drained or retired. Any thread. */
#ifndef HX_CLUSTER_MEMBERSHIP_ROSTER_H
#define HX_CLUSTER_MEMBERSHIP_ROSTER_H

#include "cluster/membership/view.h"

enum { HX_ROSTER_WRITES = 64 };

typedef struct hx_roster_entry {
    uint64_t id, weight, generation, epoch;
    hx_address_text address;
    bool is_retired;
    int64_t revisions[HX_ROSTER_WRITES]; /* of its last writes, the latest first */
    size_t revision_count;
} hx_roster_entry;

/* Takes NULL, which like a value that is no record reads as retired. */
hx_roster_entry hx_roster_read(const hx_etcd_entry *entry);
/* Those that are not retired, by the mirror, less the members of a view if one is given. The caller frees them. */
hx_status hx_roster_list(const hx_node *node, const hx_view *except, hx_roster_entry **entries_out, size_t *count_out);
/* Whether one of them has yet to see the present epoch. */
bool hx_roster_awaits_member(const hx_node *node);

/* Writes this node's entry: at its start, or else only if that is out of date. */
hx_status hx_roster_enter(const hx_node *node, hx_address_text address, bool is_starting);
/* Retires this node, which has been drained, if etcd answers. */
void hx_roster_leave(const hx_node *node);
/* Refused for a member that runs. */
hx_status hx_roster_retire(const hx_node *node, const char *id);

#endif
