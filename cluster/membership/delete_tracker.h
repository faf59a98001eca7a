/* How many of each tenant's deletes and purges this node knows of, and how many it has applied. The file pool/node
 * keeps the latter, with the node's id and its pool's. A node serves no blocks that a delete may have removed: not
 * while it knows of one that it has yet to apply, nor when it has heard from nobody who would tell it. Any thread. */
#ifndef HX_CLUSTER_MEMBERSHIP_DELETE_TRACKER_H
#define HX_CLUSTER_MEMBERSHIP_DELETE_TRACKER_H

#include "cluster/records/node.h"
#include "cluster/records/records.h"

typedef struct hx_delete_tracker hx_delete_tracker;
/* One tenant's deletes, or its purges. It lives as long as the tracker. */
typedef struct hx_delete_counter hx_delete_counter;

/* Borrows the node, and sets its ids from the file. */
hx_status hx_delete_tracker_open(hx_node *node, hx_delete_tracker **tracker_out);
/* Takes NULL. */
void hx_delete_tracker_close(hx_delete_tracker *tracker);
hx_status hx_delete_tracker_save(hx_delete_tracker *tracker);

/* A NodeRecord. The caller frees the bytes, which have room for a key after them. */
hx_status hx_delete_tracker_pack(hx_delete_tracker *tracker, hx_span *bytes_out);

enum { HX_MAX_TALLIES = 8 * HX_MAX_TENANTS };

/* The counters as the protos have them. It points into itself, and borrows the tracker's texts. */
typedef struct hx_tally_list {
    Helixkv__Internal__Tally tallies[HX_MAX_TALLIES], *pointers[HX_MAX_TALLIES];
    size_t count;
} hx_tally_list;

/* The numbers that it knows of, or else those that it has applied. */
void hx_delete_tracker_list(hx_delete_tracker *tracker, bool known, hx_tally_list *list_out);

/* Takes etcd's counts from the mirror. */
void hx_delete_tracker_refresh(hx_delete_tracker *tracker);
/* Takes those of another member, which was asked at that time. */
void hx_delete_tracker_learn(hx_delete_tracker *tracker, const Helixkv__Internal__DescribeResponse *response,
                             int64_t asked_ns);
/* Whether it has heard from neither etcd nor a member for a lease. */
bool hx_delete_tracker_is_isolated(hx_delete_tracker *tracker);
/* HX_UNAVAILABLE if the mirror may have names of this tenant's that have been deleted. */
hx_status hx_delete_tracker_check_mirror(hx_delete_tracker *tracker, const char *tenant);
/* Durably forgets the numbers beyond a limit for each count's key, as etcd now gives those to other deletes. */
hx_status hx_delete_tracker_rewind(hx_delete_tracker *tracker,
                                   uint64_t (*limit)(const void *context, const char *count_key), const void *context);
bool hx_delete_tracker_has_applied(hx_delete_tracker *tracker, const char *tenant, uint64_t deletion);
uint64_t hx_delete_tracker_known(hx_delete_tracker *tracker, const char *tenant);
/* As `await_deletes` of hx_remote_blocks. */
hx_status hx_delete_tracker_await(hx_delete_tracker *tracker, const char *tenant, uint64_t number, int64_t deadline_ns);

/* Around storing a copy of blocks, which were still cached after `deletions` of the tenant's deletes. HX_BUSY unless
 * this node has applied exactly those, and knows of no other. A later delete waits for the end, and so finds the copy.
 * Nothing in between may wait for another member. */
hx_status hx_delete_tracker_begin_copy(hx_delete_tracker *tracker, const char *tenant, uint64_t deletions,
                                       hx_delete_counter **counter_out);
void hx_delete_tracker_end_copy(hx_delete_tracker *tracker, hx_delete_counter *counter);
/* For a delete that is known, and is applied without the next two: waits for the copies in progress. */
void hx_delete_tracker_await_copies(hx_delete_tracker *tracker, const char *tenant);

/* Between these two, the number is not missing. It may be 0, for none. The second notes a success durably, and returns
 * any failure; it takes the NULL that the first gives when out of memory. */
hx_delete_counter *hx_delete_tracker_begin(hx_delete_tracker *tracker, const char *tenant, bool purges,
                                           uint64_t number);
hx_status hx_delete_tracker_end(hx_delete_tracker *tracker, hx_delete_counter *counter, uint64_t number,
                                hx_status result);

typedef struct hx_missed_delete {
    hx_delete_counter *counter;
    const char *tenant;
    bool purges;
    uint64_t next, counted; /* the first number that is missing, and the last that the mirror has */
    int64_t waiting_ns;     /* since then */
} hx_missed_delete;

/* The first counter from `*place` on that has a number missing; `*place` is then its own. */
bool hx_delete_tracker_find_missed(hx_delete_tracker *tracker, bool purges, size_t *place,
                                   hx_missed_delete *missed_out);
/* Durably notes all up to `counted` as applied. */
hx_status hx_delete_tracker_skip(hx_delete_tracker *tracker, const hx_missed_delete *missed);

#endif
