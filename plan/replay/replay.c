#include "plan/replay/replay.h"

#include "base/arith.h"
#include "kvstore/events/trace_recorder.h"

#include <stdlib.h>

typedef struct cache {
    const hx_trace *trace;
    hx_history *history;
    hx_policy policy;
    hx_policy_node *nodes; /* one for each of the trace's blocks */
    bool *cached;
    uint64_t *hashes; /* of the current request's blocks */
    uint64_t free_blocks;
    bool takes_all;
    hx_replay_totals result;
} cache;

static hx_policy_parent parent_of(const cache *tier, size_t block)
{
    uint32_t parent = tier->trace->parents[block];
    return parent == HX_TRACE_NO_PARENT ? (hx_policy_parent){.first = true}
                                        : (hx_policy_parent){.parent = &tier->nodes[parent]};
}

static bool make_room(cache *tier, const hx_policy_node *parent, uint32_t depth, hx_use use)
{
    while (!tier->free_blocks) {
        hx_policy_node *victim = hx_policy_victim(&tier->policy);
        if (!victim)
            return false;
        if (victim == parent) {
            hx_policy_set_aside(&tier->policy, victim);
            continue;
        }
        if (!tier->takes_all &&
            hx_policy_may_decline(&tier->policy, (uint64_t)depth * HX_TRACE_BLOCK_TOKENS,
                                  tier->policy.blocks * HX_TRACE_BLOCK_TOKENS) &&
            hx_policy_prefers(&tier->policy, victim, use))
            return false;
        size_t block = (size_t)(victim - tier->nodes);
        hx_policy_remove(&tier->policy, victim, parent_of(tier, block).parent);
        tier->cached[block] = false;
        tier->free_blocks++;
        tier->result.evicted_blocks++;
    }
    return true;
}

static hx_replay_step serve(cache *tier, const uint32_t *path, uint32_t blocks)
{
    for (uint32_t depth = 0; depth < blocks; depth++)
        tier->hashes[depth] = hx_mix(path[depth] + 1);
    hx_path_keys keys = {tier->hashes, sizeof *tier->hashes, blocks, HX_TRACE_BLOCK_TOKENS};
    hx_visit visit = hx_history_add(tier->history, &keys);
    uint32_t depth = 0;
    for (; depth < blocks && tier->cached[path[depth]]; depth++)
        hx_policy_touch(&tier->policy, &tier->nodes[path[depth]], parent_of(tier, path[depth]),
                        hx_visit_use(&visit, depth));
    hx_policy_judge(&tier->policy, &visit, depth);
    uint32_t hit_blocks = depth;
    tier->result.hit_tokens += (uint64_t)depth * HX_TRACE_BLOCK_TOKENS;
    for (; depth < blocks && make_room(tier, parent_of(tier, path[depth]).parent, depth, hx_visit_use(&visit, depth));
         depth++) {
        hx_policy_admit(&tier->policy, &tier->nodes[path[depth]], parent_of(tier, path[depth]),
                        hx_visit_use(&visit, depth));
        tier->cached[path[depth]] = true;
        tier->free_blocks--;
    }
    for (hx_policy_node *own; (own = hx_policy_next_aside(&tier->policy, NULL));)
        hx_policy_bring_back(&tier->policy, own);
    return (hx_replay_step){hit_blocks, depth - hit_blocks};
}

hx_status hx_replay(const hx_trace *trace, hx_replay_tier tier, hx_replay_step *steps_out, hx_replay_totals *result_out)
{
    cache replayed = {.trace = trace,
                      .history = hx_history_create(),
                      .nodes = calloc(trace->block_count + 1, sizeof *replayed.nodes),
                      .cached = calloc(trace->block_count + 1, sizeof *replayed.cached),
                      .hashes = calloc(trace->longest_blocks + 1, sizeof *replayed.hashes),
                      .free_blocks = tier.capacity_blocks,
                      .takes_all = tier.takes_all};
    hx_status status =
        replayed.history && replayed.nodes && replayed.cached && replayed.hashes ? HX_OK : HX_OUT_OF_MEMORY();
    if (status == HX_OK) {
        hx_policy_init(&replayed.policy, tier.rule, replayed.history);
        for (size_t i = 0; i < trace->request_count; i++) {
            const hx_trace_request *next = &trace->requests[i];
            hx_replay_step step =
                next->blocks ? serve(&replayed, trace->path + next->first, next->blocks) : (hx_replay_step){0};
            if (steps_out)
                steps_out[i] = step;
        }
        *result_out = replayed.result;
    }
    free(replayed.history);
    free(replayed.nodes);
    free(replayed.cached);
    free(replayed.hashes);
    return status;
}
