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
    int64_t read_ns;    /* the first HX_ACCESS_READ, or 0 */
    int64_t written_ns; /* the latest write, or 0 */
    uint32_t chains;
    uint8_t unprotected_tiers; /* a bit for each */
    bool out_of_order;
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

static hx_path_keys keys_of(const hx_chain *chain)
{
    return (hx_path_keys){chain->prefix.keys + 1, sizeof(hx_key), (uint32_t)hx_chain_blocks(chain),
                          chain->space->spec.block_tokens};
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
    if (request->written_ns && access == HX_ACCESS_WRITE_PART) /* another slice, or the blocks decoded since */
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

hx_use hx_tracker_use(const hx_chain *chain, size_t depth)
{
    return chain->request ? hx_visit_use(&chain->request->visit, depth) : (hx_use){0, HX_KIND_UNKNOWN};
}

/* `before` is the chain's previous block, which without fixed depths need not be the parent. */
static void touch(const hx_chain *chain, size_t depth, hx_block *block, hx_block *before)
{
    hx_block *parent = !hx_spec_has_fixed_depths(&chain->space->spec) ? hx_index_parent(chain->index, block) : before;
    hx_eviction_touch(chain->index, chain->space, block, parent, hx_tracker_use(chain, depth));
    hx_observers_add_from(chain, depth, block); /* in case it is older than the event log */
}

/* Returns how much of the prefix each tier has. */
static hx_match touch_prefix(const hx_chain *chain)
{
    hx_match found = {0};
    size_t blocks = hx_chain_blocks(chain);
    for (hx_block *block, *parent = NULL; found.blocks < blocks && (block = hx_chain_block(chain, found.blocks));
         parent = block, found.blocks++) {
        touch(chain, found.blocks, block, parent);
        for (hx_tier tier = HX_DEVICE; tier < HX_TIERS; tier++)
            found.blocks_at[tier] +=
                found.blocks_at[tier] == found.blocks &&
                (tier == HX_DISK ? hx_block_segment(block) || block->dirty : hx_block_in(block, tier) != NULL);
    }
    return found;
}

void hx_tracker_touch(const hx_chain *chain, size_t depth)
{
    hx_block *block = hx_chain_block(chain, depth);
    if (block)
        touch(chain, depth, block, depth ? hx_chain_block(chain, depth - 1) : NULL);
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
    hx_match found = touch_prefix(chain);
    for (hx_tier tier = HX_DEVICE; tier < HX_TIERS; tier++)
        hx_policy_judge(policy_of(chain->index, chain->space->tenant, tier), &chain->request->visit,
                        found.blocks_at[tier]);
}

/* False if there is no news: the context has not grown, and no other has been used since. */
static bool renew(const hx_chain *chain)
{
    hx_history *history = chain->index->history;
    hx_path_keys keys = keys_of(chain);
    const hx_visit *visit = &chain->request->visit;
    if (keys.blocks < visit->blocks || (keys.blocks == visit->blocks && visit->tick == hx_history_now(history)))
        return false;
    set_visit(chain->index, chain->request, hx_history_amend(history, visit->tick, &keys));
    return true;
}

static void record(const hx_chain *chain, bool last, uint64_t *line)
{
    hx_path_keys keys = keys_of(chain);
    const hx_request_listener *listener = &chain->index->listener;
    if (listener->note)
        listener->note(listener->context, &keys, chain->prefix.token_count, last, line);
}

void hx_tracker_join(const hx_chain *chain, hx_access access)
{
    if (chain->request && !is_write(access))
        return;
    if (!hx_chain_blocks(chain)) {
        if (access == HX_ACCESS_READ)
            record(chain, true, &(uint64_t){0});
        return;
    }
    hx_chain *joining = (hx_chain *)chain; /* its request is the store's, under the lock */
    int64_t now_ns = hx_now_ns();
    if (!chain->request && (joining->request = find_request(chain, access, now_ns)))
        chain->request->chains++;
    if (!chain->request)
        begin(joining, now_ns);
    else if (is_write(access) && renew(chain))
        touch_prefix(chain);
    hx_tracked_request *request = chain->request;
    if (!request)
        return;
    if (access == HX_ACCESS_READ && !request->read_ns)
        request->read_ns = now_ns;
    if (is_write(access))
        request->written_ns = now_ns;
    request->out_of_order |=
        access == HX_ACCESS_WRITE_PART || (access == HX_ACCESS_READ_PART && chain->index->options->disk_bytes);
    record(chain, is_write(access), &request->line);
}

void hx_tracker_leave(hx_chain *chain)
{
    hx_tracked_request *request = chain->request;
    if (!request || --request->chains > 0)
        return;
    /* Blocks that reached a tier before their parents are orphans there, until they are touched in order. */
    if (request->out_of_order)
        touch_prefix(chain);
    if (request_at(chain->index, request->visit.tick) != request)
        free(request);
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

void hx_tracker_unprotect(hx_index *index, uint64_t tick, hx_tier tier)
{
    hx_tracked_request *request = request_at(index, tick);
    if (request)
        request->unprotected_tiers |= 1 << tier;
}
