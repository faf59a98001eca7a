/* Which nodes keep what: weighted rendezvous hashing. Every node must reach the same answer, on any processor and in
 * every release; docs/reference/formats.md gives the arithmetic. Pure functions; any thread. */
#ifndef HX_CLUSTER_MEMBERSHIP_PLACEMENT_H
#define HX_CLUSTER_MEMBERSHIP_PLACEMENT_H

#include "kvstore/schema/spec.h"

enum { HX_MAX_MEMBERS = 4096 };

typedef struct hx_placement_target {
    uint64_t id;
    uint64_t weight; /* in bytes; a node with none is never chosen */
} hx_placement_target;

/* Writes the indexes of up to `most` targets, the first choice for `key` first, and returns how many. Their order does
 * not depend on that of `targets`, nor on which other targets there are. */
size_t hx_placement_rank(const hx_placement_target *targets, size_t target_count, const hx_key *key, size_t most,
                         uint32_t *ranked_out);

#endif
