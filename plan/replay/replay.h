/* Runs the store's eviction policy on a trace, as one tier and without bytes. Calls share nothing, so a sweep may run
 * on many threads. */
#ifndef HX_PLAN_REPLAY_REPLAY_H
#define HX_PLAN_REPLAY_REPLAY_H

#include "kvstore/policy/policy.h"
#include "kvstore/schema/group.h"
#include "plan/replay/trace.h"

typedef struct hx_replay_tier {
    hx_policy_rule rule;
    uint64_t capacity_blocks;
    bool takes_all; /* as every tier of a store with a disk does: the policy may not decline a context's end */
    /* A model's, or NULL. With them, `capacity_bytes` stands in for `capacity_blocks`. */
    const hx_group_list *groups;
    uint64_t capacity_bytes;
    bool every_block; /* the client stores every group at every block, and not only its resume points */
} hx_replay_tier;

/* What one request did. */
typedef struct hx_replay_step {
    uint32_t hit_blocks, written_blocks;
} hx_replay_step;

typedef struct hx_replay_totals {
    uint64_t hit_tokens;
    uint64_t evicted_blocks;
} hx_replay_totals;

/* Fails unless a trace's block is whole steps of the groups. */
hx_status hx_replay_check_groups(const hx_group_list *groups);
/* What one of those takes in the full groups, or in every group. A state counts once, since no request could resume
 * within the block. */
uint64_t hx_replay_block_bytes(const hx_group_list *groups, bool every_group);

/* Each request hits its leading cached blocks, and then caches the rest. As in the store, it makes room for them from
 * other contexts, and keeps only its start if it is larger than the cache or the policy declines the rest.
 *
 * With window or state groups, it hits only up to its last cached resume point. Of the positions that it then computes,
 * it stores a point where its cached blocks ended, and one at its own end. Windows that overlap are counted twice.
 *
 * `steps_out` is NULL, or has room for each request. */
hx_status hx_replay(const hx_trace *trace, hx_replay_tier tier, hx_replay_step *steps_out,
                    hx_replay_totals *result_out);

#endif
