#include "kvstore/turn.h"

#include "kvstore/chain.h"
#include "kvstore/eviction.h"
#include "kvstore/feed_source.h"
#include "kvstore/prefix_index.h"
#include "kvstore/recorder.h"
#include "kvstore/tenant.h"

#include <stdlib.h>

/* How long a call may still be part of a turn: after the same read began, after the last write, after another part of
 * the context was asked for, and from a read to the put that follows it. */
enum { SAME_READ_MS = 100, NEXT_WRITE_MS = 1000, PARTS_MS = 60 * 1000, DECODE_MS = 600 * 1000 };

struct hx_turn {
    hx_visit visit;
    uint64_t line; /* the recorder's */
    int64_t began_ns;
    int64_t read_ns;    /* the first HX_ACCESS_READ, or 0 */
    int64_t written_ns; /* the latest write, or 0 */
    uint32_t chains;
    uint8_t exposed_levels; /* a bit for each */
    bool out_of_order;
};

static hx_turn **slot_of(hx_store *store, uint64_t tick)
{
    return &store->turns[tick % HX_COUNT(store->turns)];
}

static hx_turn *turn_at(const hx_store *store, uint64_t tick)
{
    hx_turn *turn = store->turns[tick % HX_COUNT(store->turns)];
    return turn && turn->visit.tick == tick ? turn : NULL;
}

/* A turn lives while it has a slot or a chain. */
static void set_visit(hx_store *store, hx_turn *turn, hx_visit visit)
{
    if (turn_at(store, turn->visit.tick) == turn)
        *slot_of(store, turn->visit.tick) = NULL;
    hx_turn **slot = slot_of(store, visit.tick);
    if (*slot && !(*slot)->chains)
        free(*slot);
    *slot = turn;
    turn->visit = visit;
}

static hx_path_keys keys_of(const hx_chain *chain)
{
    return (hx_path_keys){chain->keys + 1, sizeof(hx_key), (uint32_t)hx_chain_blocks(chain),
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

/* The turn that a call with a new chain is part of, or NULL. */
static hx_turn *find_turn(const hx_chain *chain, hx_access access, int64_t now_ns)
{
    hx_path_keys keys = keys_of(chain);
    uint64_t tick;
    uint32_t known = hx_history_match(chain->store->history, &keys, &tick);
    hx_turn *turn = turn_at(chain->store, tick);
    if (!turn)
        return NULL;
    bool covered = known == keys.blocks, continues = known == turn->visit.blocks, same = covered && continues;
    bool joins;
    if (turn->written_ns && access == HX_ACCESS_WRITE_PART) /* another slice, or the blocks decoded since */
        joins = continues && within(turn->written_ns, now_ns, same ? PARTS_MS : NEXT_WRITE_MS);
    else if (turn->written_ns) /* the first of parallel ranges, or a retry */
        joins = access == HX_ACCESS_WRITE && same && within(turn->written_ns, now_ns, NEXT_WRITE_MS);
    else if (is_write(access))
        joins = (covered || continues) && within(turn->began_ns, now_ns, DECODE_MS);
    else if (access == HX_ACCESS_READ && turn->read_ns) /* ranks that each need all of it */
        joins = same && turn->chains && within(turn->read_ns, now_ns, SAME_READ_MS);
    else
        joins = covered && within(turn->began_ns, now_ns, PARTS_MS);
    return joins ? turn : NULL;
}

hx_use hx_turn_use(const hx_chain *chain, size_t depth)
{
    return chain->turn ? hx_visit_use(&chain->turn->visit, depth) : (hx_use){0, HX_KIND_UNKNOWN};
}

/* `before` is the chain's previous block, which in an opaque namespace need not be the parent. */
static void touch(const hx_chain *chain, size_t depth, hx_block *block, hx_block *before)
{
    hx_block *parent = hx_spec_is_opaque(&chain->space->spec) ? hx_index_parent(chain->store, block) : before;
    hx_eviction_touch(chain->space, block, parent, hx_turn_use(chain, depth));
    hx_feeds_add_from(chain, depth, block); /* in case it is older than the feed */
}

/* Returns how much of the prefix each tier has. */
static hx_match touch_prefix(const hx_chain *chain)
{
    hx_match found = {0};
    size_t blocks = hx_chain_blocks(chain);
    for (hx_block *block, *parent = NULL; found.blocks < blocks && (block = hx_chain_block(chain, found.blocks));
         parent = block, found.blocks++) {
        touch(chain, found.blocks, block, parent);
        for (hx_level level = HX_DEVICE; level < HX_LEVELS; level++)
            found.blocks_at[level] += found.blocks_at[level] == found.blocks &&
                                      (level == HX_DISK ? block->run || block->dirty : block->in[level] != NULL);
    }
    return found;
}

void hx_turn_touch(const hx_chain *chain, size_t depth)
{
    hx_block *block = hx_chain_block(chain, depth);
    if (block)
        touch(chain, depth, block, depth ? hx_chain_block(chain, depth - 1) : NULL);
}

static void begin(hx_chain *chain, int64_t now_ns)
{
    hx_store *store = chain->store;
    hx_path_keys keys = keys_of(chain);
    chain->turn = malloc(sizeof *chain->turn);
    if (!chain->turn)
        return; /* its blocks count as old, and the request goes on */
    *chain->turn = (hx_turn){.began_ns = now_ns, .chains = 1};
    set_visit(store, chain->turn, hx_history_add(store->history, &keys));
    hx_match found = touch_prefix(chain);
    for (hx_level level = HX_DEVICE; level < HX_LEVELS; level++)
        hx_policy_judge(&chain->space->tenant->in[level].policy, &chain->turn->visit, found.blocks_at[level]);
}

/* False if there is no news: the context has not grown, and no other has been used since. */
static bool renew(const hx_chain *chain)
{
    hx_history *history = chain->store->history;
    hx_path_keys keys = keys_of(chain);
    const hx_visit *visit = &chain->turn->visit;
    if (keys.blocks < visit->blocks || (keys.blocks == visit->blocks && visit->tick == hx_history_now(history)))
        return false;
    set_visit(chain->store, chain->turn, hx_history_amend(history, visit->tick, &keys));
    return true;
}

static void record(const hx_chain *chain, bool last, uint64_t *line)
{
    hx_path_keys keys = keys_of(chain);
    if (chain->store->recorder)
        hx_recorder_note(chain->store->recorder, &keys, chain->token_count, last, line);
}

void hx_turn_join(const hx_chain *chain, hx_access access)
{
    if (chain->turn && !is_write(access))
        return;
    if (!hx_chain_blocks(chain)) {
        if (access == HX_ACCESS_READ)
            record(chain, true, &(uint64_t){0});
        return;
    }
    hx_chain *joining = (hx_chain *)chain; /* its turn is the store's, under the lock */
    int64_t now_ns = hx_now_ns();
    if (!chain->turn && (joining->turn = find_turn(chain, access, now_ns)))
        chain->turn->chains++;
    if (!chain->turn)
        begin(joining, now_ns);
    else if (is_write(access) && renew(chain))
        touch_prefix(chain);
    hx_turn *turn = chain->turn;
    if (!turn)
        return;
    if (access == HX_ACCESS_READ && !turn->read_ns)
        turn->read_ns = now_ns;
    if (is_write(access))
        turn->written_ns = now_ns;
    turn->out_of_order |= access == HX_ACCESS_WRITE_PART || (access == HX_ACCESS_READ_PART && chain->store->disk);
    record(chain, is_write(access), &turn->line);
}

void hx_turn_leave(hx_chain *chain)
{
    hx_turn *turn = chain->turn;
    if (!turn || --turn->chains > 0)
        return;
    /* Blocks that reached a tier before their parents are orphans there, until they are touched in order. */
    if (turn->out_of_order)
        touch_prefix(chain);
    if (turn_at(chain->store, turn->visit.tick) != turn)
        free(turn);
}

void hx_turns_destroy(hx_store *store)
{
    for (size_t i = 0; i < HX_COUNT(store->turns); i++)
        free(store->turns[i]);
}

bool hx_turn_shields(const hx_store *store, uint64_t tick, hx_level level)
{
    const hx_turn *turn = turn_at(store, tick);
    return turn && turn->chains && !(turn->exposed_levels >> level & 1);
}

void hx_turn_expose(hx_store *store, uint64_t tick, hx_level level)
{
    hx_turn *turn = turn_at(store, tick);
    if (turn)
        turn->exposed_levels |= 1 << level;
}
