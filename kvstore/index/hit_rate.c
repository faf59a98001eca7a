#include "kvstore/index/hit_rate.h"

#include "kvstore/index/block.h"
#include "kvstore/index/lookup.h"
#include "kvstore/index/private.h"
#include "kvstore/index/request_tracker.h"

#include <pthread.h>
#include <stdlib.h>

enum { NOTES = 1 << 18 };
/* How long a request may take from its lookup to its put, and how far apart its ranks' gets may start. */
enum { REQUEST_MS = 5 * 60 * 1000, RANKS_MS = 1000 };

/* What recent calls did with one key. */
typedef struct note {
    uint32_t tag, made_ms;
    /* Where the key is the last that was matched: misses that count if a get follows, and lookups that counted theirs
     * at once. */
    uint32_t deferred_blocks;
    uint8_t counted_lookups;
    uint8_t lookups;    /* that matched it and counted misses, and that no get has followed */
    bool looked_up : 1; /* by any, since the last get */
    bool owed : 1;      /* the deferred misses are not those of a lookup that has been counted */
    bool missed : 1;    /* a request lacked it, and it has not been put since */
    bool last : 1;      /* a request's chain ended here, */
    bool counted : 1;   /* and a lookup has counted its misses */
    bool read : 1;      /* by the get that followed a lookup, at `made_ms` */
    bool pulled : 1;
} note;

/* A key has one place, and takes it from any other: a lost note costs only a miscount. */
struct hx_recent_keys {
    pthread_mutex_t mutex; /* not the store's, so that long chains hold up no other work */
    uint32_t now_ms;       /* as of the locking */
    atomic_bool has_pulled;
    note notes[NOTES];
};

hx_recent_keys *hx_recent_keys_create(void)
{
    hx_recent_keys *recent = calloc(1, sizeof *recent);
    if (recent)
        pthread_mutex_init(&recent->mutex, NULL);
    return recent;
}

static hx_recent_keys *lock_notes(const hx_chain *chain)
{
    hx_recent_keys *recent = chain->index->recent_keys;
    pthread_mutex_lock(&recent->mutex);
    recent->now_ms = (uint32_t)(hx_now_ns() / 1000000);
    return recent;
}

/* Of the key that ends the chain's first `blocks`. NULL if it has none, unless `create`. */
static note *find_note(const hx_chain *chain, size_t blocks, bool create)
{
    hx_recent_keys *recent = chain->index->recent_keys;
    uint64_t prefix = hx_key_prefix(&chain->prefix.keys[blocks]);
    note *found = &recent->notes[prefix % NOTES];
    uint32_t tag = (uint32_t)(prefix >> 32);
    if (found->tag == tag && recent->now_ms - found->made_ms < REQUEST_MS)
        return found;
    if (!create)
        return NULL;
    *found = (note){.tag = tag, .made_ms = recent->now_ms};
    return found;
}

static note *note_of(const hx_chain *chain, size_t blocks)
{
    return find_note(chain, blocks, true);
}

static void add_misses(const hx_chain *chain, uint64_t blocks)
{
    chain->index->counters->missed_blocks += blocks;
    chain->space->tenant->missed_blocks += blocks;
}

static void note_misses(const hx_chain *chain, size_t matched)
{
    for (size_t end = matched + 1; end <= hx_chain_blocks(chain); end++) {
        note *absent = note_of(chain, end);
        absent->missed = true;
        absent->made_ms = chain->index->recent_keys->now_ms;
    }
}

/* The last two may as well be new requests, which only a get of their match would show. */
typedef enum lookup_kind {
    NEW_REQUEST,
    REPEAT,   /* of a recent request, or of its start */
    EXTENSION /* the first of a recent request, as by its reply before that is put */
} lookup_kind;

static lookup_kind classify(const hx_chain *chain, size_t matched)
{
    size_t blocks = hx_chain_blocks(chain);
    if (matched == blocks)
        return NEW_REQUEST;
    note *found = find_note(chain, blocks, false);
    if (found && found->missed)
        return REPEAT;
    for (size_t end = blocks - 1; end >= HX_MAX(matched, 1); end--) {
        found = find_note(chain, end, false);
        if (found && found->last && (found->missed || end == matched)) {
            found->last = false;
            return EXTENSION;
        }
    }
    return NEW_REQUEST;
}

static void note_match(const hx_chain *chain, size_t matched, lookup_kind kind)
{
    size_t misses = hx_chain_blocks(chain) - matched;
    bool counted = kind == NEW_REQUEST && misses;
    for (size_t end = 1; end <= matched; end++) {
        note *found = note_of(chain, end);
        found->lookups += counted && found->lookups < UINT8_MAX;
        found->looked_up = true;
    }
    note *boundary = note_of(chain, matched);
    if (!boundary->owed)
        boundary->deferred_blocks = kind == NEW_REQUEST ? 0 : (uint32_t)misses;
    boundary->owed = boundary->owed || kind == EXTENSION;
    boundary->counted_lookups += counted && boundary->counted_lookups < UINT8_MAX;
}

void hx_chain_count_lookup(const hx_chain *chain, size_t matched_blocks)
{
    size_t blocks = hx_chain_blocks(chain);
    if (chain->is_shard || !blocks)
        return;
    hx_recent_keys *recent = lock_notes(chain);
    lookup_kind kind = classify(chain, matched_blocks);
    if (matched_blocks)
        note_match(chain, matched_blocks, kind);
    if (kind != REPEAT)
        note_misses(chain, matched_blocks);
    if (kind == NEW_REQUEST) {
        add_misses(chain, blocks - matched_blocks);
        note *end = note_of(chain, blocks);
        end->last = true;
        end->counted = matched_blocks < blocks;
    }
    pthread_mutex_unlock(&recent->mutex);
}

/* Joins a get to a lookup that matched its last block. False if it only repeats the get of another rank: where there
 * are more ranks than KV heads, several read the same head. */
static bool join_lookup(hx_chain *chain, hx_range blocks, const hx_slice *slice)
{
    hx_recent_keys *recent = lock_notes(chain);
    note *found = find_note(chain, blocks.first + blocks.count, false);
    bool is_first = found && (found->lookups || found->looked_up);
    bool repeats = !is_first && found && found->read && recent->now_ms - found->made_ms < RANKS_MS;
    chain->follows_lookup = is_first || repeats;
    for (size_t end = blocks.first + 1; is_first && end <= blocks.first + blocks.count; end++) {
        found = note_of(chain, end);
        found->lookups -= found->lookups > 0;
        found->looked_up = false;
        found->read = true;
        found->made_ms = recent->now_ms;
    }
    pthread_mutex_unlock(&recent->mutex);
    return !repeats || slice->heads.count > 1 || !hx_spec_has_heads(&chain->space->spec);
}

void hx_chain_begin_get(const hx_chain *chain, hx_range blocks, const hx_slice *slice)
{
    hx_chain *own = (hx_chain *)chain; /* it has one reader */
    bool leads = !slice->layers.first && !slice->heads.first;
    own->counts = leads && blocks.count && (chain->is_shard || join_lookup(own, blocks, slice));
    if (chain->remote_only)
        return;
    hx_lock_acquire(chain->index->lock);
    hx_tracker_join(chain, leads && !blocks.first ? HX_ACCESS_READ : HX_ACCESS_READ_PART);
    hx_lock_release(chain->index->lock);
}

/* Of ranges that are read in parallel, only the one in which the match ends counts the rest of the chain. */
static bool lies_past_match(const hx_chain *chain, size_t first_block)
{
    if (!first_block || chain->uses_remote) /* in a pool, clients ask about no later range */
        return false;
    hx_lock_acquire(chain->index->lock);
    bool past = !hx_chain_block(chain, first_block - 1);
    hx_lock_release(chain->index->lock);
    return past;
}

/* The misses that a get of a whole match confirms. */
static uint32_t take_deferred(const hx_chain *chain, note *boundary)
{
    uint32_t blocks = boundary->deferred_blocks;
    if (boundary->owed) {
        boundary->owed = false;
        boundary->deferred_blocks = 0;
    } else if (boundary->counted_lookups) {
        boundary->counted_lookups--;
        return 0;
    }
    return chain->follows_lookup ? blocks : 0;
}

void hx_chain_end_get(const hx_chain *chain, hx_range blocks, size_t found_blocks)
{
    if (!chain->counts || chain->is_shard || (!found_blocks && lies_past_match(chain, blocks.first)))
        return;
    size_t matched = blocks.first + found_blocks;
    hx_recent_keys *recent = lock_notes(chain);
    note *boundary = matched ? find_note(chain, matched, false) : NULL;
    uint32_t deferred = boundary ? take_deferred(chain, boundary) : 0;
    note *end = note_of(chain, hx_chain_blocks(chain));
    end->last = end->last || !chain->follows_lookup;
    if (found_blocks == blocks.count) {
        add_misses(chain, deferred);
    } else if (end->counted) {
        end->counted = false;
    } else {
        add_misses(chain, hx_chain_blocks(chain) - matched);
        note_misses(chain, matched);
    }
    pthread_mutex_unlock(&recent->mutex);
}

static void count_blocks(const hx_chain *chain, const hx_match *match)
{
    for (size_t tier = 0; tier < HX_TIERS; tier++) {
        size_t blocks = match->blocks_at[tier] + match->remote_blocks_at[tier];
        chain->index->counters->tiers[tier].hit_blocks += blocks;
        chain->space->tenant->in[tier].hit_blocks += blocks;
    }
}

void hx_chain_count_resume(const hx_chain *chain, const hx_match *match)
{
    if (chain->counts)
        count_blocks(chain, match);
}

/* Blocks that were pulled from a pool for this request are no hits here. The notes' mutex may be held for a whole
 * chain, so it is not waited for under the store's lock. */
static void discount_pulled(const hx_chain *chain, hx_match *match)
{
    enum { WINDOW = 1024 };
    hx_lock *lock = chain->index->lock;
    for (size_t first = 0; first < match->blocks; first += WINDOW) {
        bool pulled[WINDOW];
        size_t count = HX_MIN(match->blocks - first, WINDOW);
        hx_lock_release(lock);
        hx_recent_keys *recent = lock_notes(chain);
        for (size_t i = 0; i < count; i++) {
            note *found = find_note(chain, first + i + 1, false);
            pulled[i] = found && found->pulled;
            if (pulled[i])
                found->pulled = false;
        }
        pthread_mutex_unlock(&recent->mutex);
        hx_lock_acquire(lock);
        for (size_t i = 0; i < count; i++) {
            hx_tier tier = pulled[i] ? hx_chain_block_tier(chain, first + i) : HX_TIERS;
            if (tier < HX_TIERS && match->blocks_at[tier])
                match->blocks_at[tier]--;
            hx_lock_yield(lock);
        }
    }
}

void hx_count_sequence(const hx_chain *chain)
{
    if (chain->was_counted)
        return;
    ((hx_chain *)chain)->was_counted = true;
    hx_match match = hx_chain_match(chain);
    add_misses(chain, hx_chain_blocks(chain) - HX_MAX(match.blocks, chain->remote_blocks));
    if (chain->index->recent_keys->has_pulled)
        discount_pulled(chain, &match);
    count_blocks(chain, &match);
}

void hx_note_put(const hx_chain *chain, size_t first_block, size_t end_block)
{
    if (chain->is_shard || chain != chain->first_group)
        return;
    hx_recent_keys *recent = lock_notes(chain);
    for (size_t end = first_block; end <= HX_MAX(first_block, end_block); end++) {
        note *found = find_note(chain, end, false);
        if (found) {
            found->missed = found->counted = found->owed = false;
            found->deferred_blocks = 0;
        }
    }
    pthread_mutex_unlock(&recent->mutex);
}

void hx_note_pulled(const hx_chain *chain, hx_range blocks)
{
    hx_recent_keys *recent = lock_notes(chain);
    recent->has_pulled = true;
    for (size_t end = blocks.first + 1; end <= blocks.first + blocks.count; end++)
        note_of(chain, end)->pulled = true;
    pthread_mutex_unlock(&recent->mutex);
}

/* Bytes count whoever reads them, and a get that goes layer by layer counts its blocks once. */
void hx_count_read(const hx_chain *chain, hx_range layers, const hx_match *match)
{
    const hx_namespace_spec *spec = &chain->space->spec;
    uint64_t bytes = hx_spec_layer_bytes(spec) * (layers.count ? layers.count : spec->layers);
    for (size_t tier = 0; tier < HX_TIERS; tier++) {
        chain->index->counters->tiers[tier].hit_bytes += match->blocks_at[tier] * bytes;
        chain->space->tenant->in[tier].hit_bytes += match->blocks_at[tier] * bytes;
    }
    if (chain->counts && !layers.first && !hx_spec_has_groups(spec))
        count_blocks(chain, match);
}
