#include "kvstore/index/request_tracker.h"

#include "kvstore/index/block_table.h"
#include "kvstore/index/eviction.h"
#include "kvstore/index/index.h"
#include "kvstore/index/lookup.h"
#include "kvstore/index/observer.h"
#include "kvstore/index/private.h"

#include <stdlib.h>

/* How long a call may still be part of a request: after the same read began, after the last write, after another part
 * of the context was asked for, and from a read to the put that follows it. */
enum { SAME_READ_MS = 100, NEXT_WRITE_MS = 1000, PARTS_MS = 60 * 1000, DECODE_MS = 600 * 1000 };

typedef struct hx_tracked_request {
    hx_visit visit;
    uint64_t line; /* the listener's */
    int64_t began_ns;
    int64_t read_ns;      /* the first HX_ACCESS_READ, or 0 */
    int64_t written_ns;   /* the latest write, or 0 */
    int64_t point_due_ns; /* 0 unless it has blocks that still lack a resume point */
    uint32_t chains;
    uint32_t durable_puts;
    uint32_t cut_steps;        /* where the policy ended its put, or 0 */
    uint8_t unprotected_tiers; /* a bit for each */
    bool out_of_order, has_written;
} hx_tracked_request;

static hx_tracked_request **slot_of(hx_index *index, uint64_t tick)
{
    return &index->requests[tick % HX_COUNT(index->requests)];
}

static hx_tracked_request *request_at(const hx_index *index, uint64_t tick)
{
    hx_tracked_request *request = index->requests[tick % HX_COUNT(index->requests)];
    return request && request->visit.tick == tick ? request : NULL;
}

/* A request lives while it has a slot or a chain. */
static void set_visit(hx_index *index, hx_tracked_request *request, hx_visit visit)
{
    if (request_at(index, request->visit.tick) == request)
        *slot_of(index, request->visit.tick) = NULL;
    hx_tracked_request **slot = slot_of(index, visit.tick);
    if (*slot && !(*slot)->chains)
        free(*slot);
    *slot = request;
    request->visit = visit;
}

static void pause_walk(void *lock)
{
    hx_lock_yield(lock);
}

/* What the history calls blocks are the steps of groups that are evicted together. */
static const hx_prefix *path_of(const hx_chain *chain)
{
    return hx_eviction_joins_groups(chain->space) ? chain->steps : &chain->prefix;
}

static size_t blocks_per_step(const hx_chain *chain)
{
    return path_of(chain)->block_tokens / chain->prefix.block_tokens;
}

static hx_path_keys keys_of(const hx_chain *chain)
{
    const hx_prefix *path = path_of(chain);
    bool has_points = hx_eviction_joins_groups(chain->space) && hx_groups_resume_bytes(&chain->space->spec.groups);
    return (hx_path_keys){path->keys + 1, sizeof(hx_key), (uint32_t)path->blocks, path->block_tokens,
                          has_points,     pause_walk,     chain->index->lock};
}

/* These two walk over the chains that are one request with this one, itself included. */
static const hx_chain *first_sibling(const hx_chain *chain)
{
    return hx_eviction_joins_groups(chain->space) ? chain->first_group : chain;
}

static const hx_chain *next_sibling(const hx_chain *chain)
{
    return hx_eviction_joins_groups(chain->space) ? chain->next_group : NULL;
}

/* The first of those that is in a request, and so speaks for all; or NULL. */
static const hx_chain *leader_of(const hx_chain *chain)
{
    for (chain = first_sibling(chain); chain && !chain->request;)
        chain = next_sibling(chain);
    return chain;
}

static bool is_write(hx_access access)
{
    return access == HX_ACCESS_WRITE || access == HX_ACCESS_WRITE_PART;
}

static bool within(int64_t since_ns, int64_t now_ns, int64_t ms)
{
    return now_ns - since_ns < ms * 1000000;
}

/* The request that a call with a new chain is part of, or NULL. */
static hx_tracked_request *find_request(const hx_chain *chain, hx_access access, int64_t now_ns)
{
    hx_path_keys keys = keys_of(chain);
    uint64_t tick;
    uint32_t known = hx_history_match(chain->index->history, &keys, &tick);
    hx_tracked_request *request = request_at(chain->index, tick);
    if (!request)
        return NULL;
    bool covered = known == keys.blocks, continues = known == request->visit.blocks, same = covered && continues;
    bool joins;
    if (keys.has_points && is_write(access) && covered && keys.blocks < request->visit.blocks) /* an earlier point */
        joins = within(request->began_ns, now_ns, DECODE_MS);
    else if (request->written_ns && access == HX_ACCESS_WRITE_PART) /* another slice, or the blocks decoded since */
        joins = continues && within(request->written_ns, now_ns, same ? PARTS_MS : NEXT_WRITE_MS);
    else if (request->written_ns) /* the first of parallel ranges, or a retry */
        joins = access == HX_ACCESS_WRITE && same && within(request->written_ns, now_ns, NEXT_WRITE_MS);
    else if (is_write(access))
        joins = (covered || continues) && within(request->began_ns, now_ns, DECODE_MS);
    else if (access == HX_ACCESS_READ && request->read_ns) /* ranks that each need all of it */
        joins = same && request->chains && within(request->read_ns, now_ns, SAME_READ_MS);
    else
        joins = covered && within(request->began_ns, now_ns, PARTS_MS);
    return joins ? request : NULL;
}

static hx_use point_use(const hx_chain *chain, const hx_visit *visit, size_t steps)
{
    const hx_group_list *groups = &chain->space->spec.groups;
    return hx_visit_point_use(visit, steps,
                              hx_point_blocks((double)hx_groups_resume_bytes(groups), hx_groups_token_bytes(groups),
                                              chain->steps->block_tokens));
}

static hx_use use_of(const hx_chain *chain, const hx_tracked_request *request, size_t depth)
{
    if (!request)
        return (hx_use){.kind = HX_KIND_UNKNOWN};
    return hx_eviction_has_points(chain->space) ? point_use(chain, &request->visit, chain->steps->blocks)
                                                : hx_visit_use(&request->visit, depth / blocks_per_step(chain));
}

hx_use hx_tracker_use(const hx_chain *chain, size_t depth)
{
    return use_of(chain, chain->request, depth);
}

/* `before` is the chain's previous block, which without fixed depths need not be the parent. */
static void touch(const hx_chain *chain, size_t depth, hx_block *block, hx_block *before, hx_use use)
{
    hx_block *parent = !hx_spec_has_fixed_depths(&chain->space->spec) ? hx_index_parent(chain->index, block) : before;
    hx_eviction_touch(chain->index, chain->space, block, parent, use);
    hx_observers_add_from(chain, depth, block); /* in case it is older than the event log */
}

static hx_block *block_before(const hx_chain *chain, size_t depth)
{
    return depth ? hx_chain_block(chain, depth - 1) : NULL;
}

/* Returns how far each tier's blocks reach. */
static hx_match touch_group(const hx_chain *chain, const hx_tracked_request *request)
{
    size_t depth = hx_chain_first_needed(chain), blocks = hx_chain_blocks(chain);
    hx_match found = {.blocks_at = {depth, depth, depth}};
    for (hx_block *block, *parent = block_before(chain, depth);
         depth < blocks && (block = hx_chain_block(chain, depth));) {
        touch(chain, depth, block, parent, use_of(chain, request, depth));
        for (hx_tier tier = HX_DEVICE; tier < HX_TIERS; tier++)
            found.blocks_at[tier] += found.blocks_at[tier] == depth && node_of(block, tier);
        depth++;
        parent = hx_lock_yield(chain->index->lock) ? block_before(chain, depth) : block;
    }
    return found;
}

typedef struct cached_prefix {
    size_t steps_at[HX_TIERS];
    size_t nodes_per_step;
} cached_prefix;

/* All but resume points. */
static cached_prefix touch_prefix(const hx_chain *chain, const hx_tracked_request *request)
{
    size_t steps = path_of(chain)->blocks;
    cached_prefix all = {.steps_at = {steps, steps, steps}};
    for (const hx_chain *group = first_sibling(chain); group; group = next_sibling(group)) {
        if (hx_eviction_has_points(group->space))
            continue;
        hx_match found = touch_group(group, request);
        all.nodes_per_step += blocks_per_step(group);
        for (hx_tier tier = HX_DEVICE; tier < HX_TIERS; tier++)
            all.steps_at[tier] = HX_MIN(all.steps_at[tier], found.blocks_at[tier] / blocks_per_step(group));
    }
    return all;
}

/* The last block of the first full group, within `steps`. */
static hx_block *support_at(const hx_chain *chain, size_t steps)
{
    const hx_chain *full = hx_chain_first_full(chain);
    return full ? block_before(full, steps * blocks_per_step(full)) : NULL;
}

/* One window's or state's part of the point after `steps`. False if none of it is cached. */
static bool touch_point(const hx_chain *group, size_t steps, hx_use use)
{
    hx_group shape = hx_spec_group(&group->space->spec, group->space->spec.group);
    hx_range needed = hx_group_needs(&shape, steps * group->steps->block_tokens);
    bool cached = false;
    for (size_t depth = needed.first; depth < needed.first + needed.count; depth++) {
        hx_lock_yield(group->index->lock);
        hx_block *block = hx_chain_block(group, depth);
        if (block)
            touch(group, depth, block, support_at(group, steps), use);
        cached = cached || block;
    }
    return cached;
}

void hx_tracker_touch(const hx_chain *chain, size_t depth)
{
    hx_block *block = hx_chain_block(chain, depth);
    if (block)
        touch(chain, depth, block,
              hx_eviction_has_points(chain->space) ? support_at(chain, chain->steps->blocks)
                                                   : block_before(chain, depth),
              hx_tracker_use(chain, depth));
}

void hx_tracker_resume(const hx_chain *chain, size_t first_token, const hx_match *match)
{
    const hx_chain *leader = leader_of(chain);
    if (!leader || !hx_eviction_joins_groups(chain->space))
        return;
    hx_tracked_request *request = leader->request;
    hx_path_keys keys = keys_of(chain);
    size_t first = first_token / keys.block_tokens, steps = first + match->blocks / blocks_per_step(chain);
    size_t full_steps = first + match->full_blocks / blocks_per_step(chain);
    if (steps > keys.blocks)
        return;
    if (request->cut_steps || steps == (request->has_written ? keys.blocks : full_steps))
        request->point_due_ns = 0;
    if (keys.has_points && full_steps > steps) /* the client may put the point there */
        hx_history_mark(chain->index->history, &keys, (uint32_t)full_steps, request->visit.tick);
    if (!keys.has_points || !steps)
        return;
    hx_use use = point_use(chain, &request->visit, steps);
    bool cached = false;
    for (const hx_chain *group = chain->first_group; group; group = group->next_group)
        cached |= hx_eviction_has_points(group->space) && touch_point(group, steps, use);
    if (cached)
        hx_history_watch_point(chain->index->history, &keys, (uint32_t)steps, use.tick, use.kind);
}

static void begin(hx_chain *chain, int64_t now_ns)
{
    hx_index *index = chain->index;
    hx_path_keys keys = keys_of(chain);
    chain->request = malloc(sizeof *chain->request);
    if (!chain->request)
        return; /* its blocks count as old, and the request goes on */
    *chain->request = (hx_tracked_request){.began_ns = now_ns, .chains = 1};
    set_visit(index, chain->request, hx_history_add(index->history, &keys));
    cached_prefix found = touch_prefix(chain, chain->request);
    if (hx_eviction_joins_groups(chain->space))
        chain->request->point_due_ns = now_ns + (int64_t)PARTS_MS * 1000000;
    for (hx_tier tier = HX_DEVICE; found.nodes_per_step && tier < HX_TIERS; tier++)
        hx_policy_judge(policy_of(index, chain->space->tenant, tier), &chain->request->visit, found.steps_at[tier],
                        found.nodes_per_step);
}

/* False if there is no news: the context has not grown, and no other has been used since. */
static bool renew(const hx_chain *chain)
{
    hx_history *history = chain->index->history;
    hx_path_keys keys = keys_of(chain);
    const hx_visit *visit = &chain->request->visit;
    if (keys.blocks < visit->blocks || (keys.blocks == visit->blocks && visit->tick == hx_history_now(history)))
        return false;
    hx_visit renewed = hx_history_amend(history, visit->tick, &keys);
    if (renewed.tick >= visit->tick) /* or another of its calls did the same during a pause */
        set_visit(chain->index, chain->request, renewed);
    return true;
}

static void record(const hx_chain *chain, bool last, uint64_t *line)
{
    hx_path_keys keys = keys_of(chain);
    const hx_request_listener *listener = &chain->index->listener;
    if (listener->note)
        listener->note(listener->context, &keys, chain->prefix.token_count, last, line);
}

static void note_access(const hx_chain *chain, hx_access access, int64_t now_ns)
{
    hx_tracked_request *request = chain->request;
    hx_path_keys keys = keys_of(chain);
    if (access == HX_ACCESS_READ && !request->read_ns)
        request->read_ns = now_ns;
    /* After the point where it parts from another, its own end is still to come. */
    if (is_write(access) && !(keys.has_points && keys.blocks < request->visit.blocks))
        request->written_ns = now_ns;
    if (is_write(access) && hx_eviction_joins_groups(chain->space)) {
        request->has_written = true;
        request->point_due_ns = now_ns + (int64_t)NEXT_WRITE_MS * 1000000;
    }
    if (!hx_eviction_has_points(chain->space))
        request->out_of_order |=
            access == HX_ACCESS_WRITE_PART || (access == HX_ACCESS_READ_PART && chain->index->options->disk_bytes);
}

void hx_tracker_join(const hx_chain *chain, hx_access access)
{
    if (chain->prefix.is_copy || (chain->request && !is_write(access)))
        return;
    if (!hx_chain_blocks(chain)) {
        if (access == HX_ACCESS_READ && chain == first_sibling(chain))
            record(chain, true, &(uint64_t){0});
        return;
    }
    hx_chain *joining = (hx_chain *)chain; /* its request is the store's, under the lock */
    int64_t now_ns = hx_now_ns();
    const hx_chain *leader = leader_of(chain);
    if (!chain->request && (joining->request = leader ? leader->request : find_request(chain, access, now_ns)))
        chain->request->chains++;
    bool leads = !leader || leader == chain;
    if (!chain->request)
        begin(joining, now_ns);
    else if (leads && is_write(access) && renew(chain))
        touch_prefix(chain, chain->request);
    if (!chain->request)
        return;
    if (is_write(access) && hx_eviction_has_points(chain->space))
        touch_point(chain, chain->steps->blocks, hx_tracker_use(chain, 0));
    note_access(chain, access, now_ns);
    if (leads)
        record(chain, is_write(access), &chain->request->line);
}

void hx_tracker_leave(hx_chain *chain)
{
    hx_tracked_request *request = chain->request;
    if (!request)
        return;
    /* Blocks that reached a tier before their parents are orphans there, until they are touched in order. */
    if (request->chains == 1 && request->out_of_order)
        touch_prefix(chain, request);
    chain->request = NULL;
    if (--request->chains == 0 && request_at(chain->index, request->visit.tick) != request)
        free(request);
}

void hx_tracker_note_cut(const hx_chain *chain, size_t depth)
{
    if (chain->request)
        chain->request->cut_steps = (uint32_t)(depth / blocks_per_step(chain));
}

bool hx_tracker_is_cut(const hx_chain *chain, size_t depth)
{
    size_t step = hx_eviction_has_points(chain->space) ? chain->steps->blocks - 1 : depth / blocks_per_step(chain);
    return chain->request && chain->request->cut_steps && step >= chain->request->cut_steps;
}

void hx_tracker_destroy(hx_index *index)
{
    for (size_t i = 0; i < HX_COUNT(index->requests); i++)
        free(index->requests[i]);
}

bool hx_tracker_protects(const hx_index *index, uint64_t tick, hx_tier tier)
{
    const hx_tracked_request *request = request_at(index, tick);
    return request && request->chains && !(request->unprotected_tiers >> tier & 1);
}

bool hx_tracker_begin_durable_put(const hx_chain *chain)
{
    return chain->request && ++chain->request->durable_puts;
}

void hx_tracker_end_durable_put(const hx_chain *chain)
{
    chain->request->durable_puts--;
}

bool hx_tracker_has_durable_put(const hx_index *index, uint64_t tick)
{
    const hx_tracked_request *request = request_at(index, tick);
    return request && request->durable_puts;
}

bool hx_tracker_expects_point(const hx_index *index, uint64_t tick, hx_tier tier)
{
    const hx_tracked_request *request = request_at(index, tick);
    return request && request->point_due_ns && !(request->unprotected_tiers >> tier & 1) &&
           hx_now_ns() < request->point_due_ns;
}

void hx_tracker_unprotect(hx_index *index, uint64_t tick, hx_tier tier)
{
    hx_tracked_request *request = request_at(index, tick);
    if (request)
        request->unprotected_tiers |= 1 << tier;
}
