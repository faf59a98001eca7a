#include "plan/replay/replay.h"

#include "base/arith.h"
#include "base/list.h"
#include "kvstore/events/trace_recorder.h"

#include <stdlib.h>

/* One of the trace's blocks: its full groups together, and the resume point at its end. */
typedef struct block {
    hx_policy_node full, point;
    uint32_t blocks; /* up to its end */
    bool cached, has_point;
} block;

typedef struct cache {
    const hx_trace *trace;
    hx_replay_tier tier;
    hx_history *history;
    hx_policy policy;
    block *blocks;
    uint64_t *hashes; /* of the current request's blocks */
    /* Without groups, a block is one byte. */
    uint64_t block_bytes, free_bytes;
    uint64_t capacity_tokens;
    bool has_points;
    hx_replay_totals result;
} cache;

hx_status hx_replay_check_groups(const hx_group_list *groups)
{
    if (HX_TRACE_BLOCK_TOKENS % hx_groups_step_tokens(groups))
        return HX_FAIL(HX_INVALID, "the model resumes every %u tokens, which must divide a trace's block of %d",
                       hx_groups_step_tokens(groups), HX_TRACE_BLOCK_TOKENS);
    return HX_OK;
}

uint64_t hx_replay_block_bytes(const hx_group_list *groups, bool every_group)
{
    uint64_t bytes = 0;
    for (const hx_group *group = groups->items; group < groups->items + groups->count; group++)
        if (group->kind == HX_GROUP_FULL || every_group)
            bytes += hx_group_block_bytes(group) *
                     (group->kind == HX_GROUP_STATE ? 1 : HX_TRACE_BLOCK_TOKENS / group->block_tokens);
    return bytes;
}

static uint64_t bytes_of_point(const cache *tier, uint32_t blocks)
{
    const hx_group_list *groups = tier->tier.groups;
    uint64_t bytes = 0;
    for (uint32_t i = 0; tier->has_points && i < groups->count; i++)
        if (groups->items[i].kind != HX_GROUP_FULL)
            bytes += hx_group_needs(&groups->items[i], (size_t)blocks * HX_TRACE_BLOCK_TOKENS).count *
                     hx_group_block_bytes(&groups->items[i]);
    return bytes;
}

static bool can_resume(const cache *tier, const block *at)
{
    return at->has_point || !bytes_of_point(tier, at->blocks);
}

static hx_policy_parent parent_of(const cache *tier, const block *child)
{
    uint32_t parent = tier->trace->parents[child - tier->blocks];
    return (hx_policy_parent){.parent = parent == HX_TRACE_NO_PARENT ? NULL : &tier->blocks[parent].full,
                              .first = parent == HX_TRACE_NO_PARENT,
                              .bare = tier->has_points};
}

static void evict(cache *tier, block *victim)
{
    if (victim->has_point) {
        hx_policy_remove(&tier->policy, &victim->point, NULL);
        victim->has_point = false;
        tier->free_bytes += bytes_of_point(tier, victim->blocks);
        if (victim->cached)
            hx_policy_set_bare(&tier->policy, &victim->full, true);
        return;
    }
    hx_policy_remove(&tier->policy, &victim->full, parent_of(tier, victim).parent);
    victim->cached = false;
    tier->free_bytes += tier->block_bytes;
    tier->result.evicted_blocks++;
}

/* For a new block after `depth` others, or for a point if that is 0. `parent` is the request's last cached block. */
static bool take_room(cache *tier, uint64_t bytes, const hx_policy_node *parent, uint32_t depth, hx_use use)
{
    hx_policy *policy = &tier->policy;
    while (tier->free_bytes < bytes) {
        hx_policy_node *node = hx_policy_victim(policy);
        if (!node)
            return false;
        block *victim = node->point ? HX_CONTAINER(node, block, point) : HX_CONTAINER(node, block, full);
        if (node == parent || (node->point && node->tick == use.tick)) {
            hx_policy_set_aside(policy, node);
        } else if (node->bare && can_resume(tier, victim)) {
            hx_policy_set_bare(policy, node, false);
        } else if (!tier->tier.takes_all &&
                   hx_policy_may_decline(policy, (uint64_t)depth * HX_TRACE_BLOCK_TOKENS, tier->capacity_tokens) &&
                   hx_policy_prefers(policy, node, use)) {
            return false;
        } else {
            evict(tier, victim);
        }
    }
    tier->free_bytes -= bytes;
    return true;
}

typedef struct played_request {
    const uint32_t *path;
    hx_path_keys keys;
    hx_visit visit;
} played_request;

/* Reads or stores the point after `blocks`. `last` is the last of the request's blocks that is cached. */
static void use_point(cache *tier, const played_request *now, uint32_t blocks, const block *last)
{
    uint64_t bytes = blocks ? bytes_of_point(tier, blocks) : 0;
    if (!bytes)
        return;
    block *at = &tier->blocks[now->path[blocks - 1]];
    hx_use use = hx_visit_point_use(&now->visit, blocks,
                                    hx_point_blocks((double)hx_groups_resume_bytes(tier->tier.groups),
                                                    hx_groups_token_bytes(tier->tier.groups), HX_TRACE_BLOCK_TOKENS));
    const hx_policy_parent alone = {.first = true, .point = true};
    if (at->has_point)
        hx_policy_touch(&tier->policy, &at->point, alone, use);
    else if ((at->has_point = take_room(tier, bytes, last ? &last->full : NULL, 0, use)))
        hx_policy_admit(&tier->policy, &at->point, alone, use);
    hx_history_watch_point(tier->history, &now->keys, blocks, use.tick, use.kind);
}

static hx_replay_step serve(cache *tier, const uint32_t *path, uint32_t blocks)
{
    for (uint32_t depth = 0; depth < blocks; depth++) {
        tier->hashes[depth] = hx_mix(path[depth] + 1);
        tier->blocks[path[depth]].blocks = depth + 1;
    }
    played_request now = {
        .path = path,
        .keys = {tier->hashes, sizeof *tier->hashes, blocks, HX_TRACE_BLOCK_TOKENS, .has_points = tier->has_points}};
    now.visit = hx_history_add(tier->history, &now.keys);
    uint32_t depth = 0;
    block *last = NULL;
    for (; depth < blocks && tier->blocks[path[depth]].cached; depth++) {
        last = &tier->blocks[path[depth]];
        hx_policy_touch(&tier->policy, &last->full, parent_of(tier, last), hx_visit_use(&now.visit, depth));
    }
    uint32_t cached = depth, hit = tier->block_bytes ? cached : blocks;
    while (hit && !can_resume(tier, &tier->blocks[path[hit - 1]]))
        hit--;
    if (tier->block_bytes)
        hx_policy_judge(&tier->policy, &now.visit, cached, 1);
    tier->result.hit_tokens += (uint64_t)hit * HX_TRACE_BLOCK_TOKENS;
    use_point(tier, &now, hit, last);
    if (tier->has_points && cached > hit) {
        hx_history_mark(tier->history, &now.keys, cached, now.visit.tick);
        use_point(tier, &now, cached, last);
    }
    for (; tier->block_bytes && depth < blocks; depth++) {
        hx_use use = hx_visit_use(&now.visit, depth);
        if (!take_room(tier, tier->block_bytes, last ? &last->full : NULL, depth, use))
            break;
        last = &tier->blocks[path[depth]];
        hx_policy_admit(&tier->policy, &last->full, parent_of(tier, last), use);
        last->cached = true;
    }
    if (blocks > HX_MAX(hit, cached) && (depth == blocks || !tier->block_bytes))
        use_point(tier, &now, blocks, last);
    for (hx_policy_node *own; (own = hx_policy_next_aside(&tier->policy, NULL));)
        hx_policy_bring_back(&tier->policy, own);
    return (hx_replay_step){hit, depth - cached};
}

hx_status hx_replay(const hx_trace *trace, hx_replay_tier tier, hx_replay_step *steps_out, hx_replay_totals *result_out)
{
    if (tier.groups)
        HX_TRY(hx_replay_check_groups(tier.groups));
    cache replayed = {.trace = trace,
                      .tier = tier,
                      .history = hx_history_create(tier.rule != HX_POLICY_LRU),
                      .blocks = calloc(trace->block_count + 1, sizeof *replayed.blocks),
                      .hashes = calloc(trace->longest_blocks + 1, sizeof *replayed.hashes),
                      .block_bytes = tier.groups ? hx_replay_block_bytes(tier.groups, tier.every_block) : 1,
                      .free_bytes = tier.groups ? tier.capacity_bytes : tier.capacity_blocks,
                      .has_points = tier.groups && !tier.every_block && hx_groups_resume_bytes(tier.groups)};
    replayed.capacity_tokens =
        HX_MIN(replayed.free_bytes / HX_MAX(replayed.block_bytes, 1), UINT32_MAX) * HX_TRACE_BLOCK_TOKENS;
    hx_status status = replayed.history && replayed.blocks && replayed.hashes ? HX_OK : HX_OUT_OF_MEMORY();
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
    free(replayed.blocks);
    free(replayed.hashes);
    return status;
}
