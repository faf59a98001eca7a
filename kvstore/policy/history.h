/* Remembers recent requests, whether or not their blocks are still cached. From that it tells what kind of request a
 * new one is, and learns how each kind is reused. It sees only hashes of keys, and its memory is fixed.
 *
 * Its clock is the caller's: one tick for each request that it is told of. Not thread-safe. */
#ifndef HX_KVSTORE_POLICY_HISTORY_H
#define HX_KVSTORE_POLICY_HISTORY_H

#include "base/arith.h"
#include "kvstore/policy/odds.h"

#include <string.h>

typedef struct hx_history hx_history;

/* A context's blocks. Each key starts with 8 well-mixed bytes that stand for the whole prefix up to it. */
typedef struct hx_path_keys {
    const void *first;
    size_t stride_bytes;
    uint32_t blocks;
    uint32_t block_tokens;
    bool has_points; /* a request can resume only at points, as with window or state groups */
    /* If set, a long walk calls it now and then, and others may use the history meanwhile. */
    void (*pause)(void *context);
    void *context;
} hx_path_keys;

static inline uint64_t hx_path_hash(const hx_path_keys *keys, uint32_t depth)
{
    uint64_t hash;
    memcpy(&hash, (const char *)keys->first + depth * keys->stride_bytes, sizeof hash);
    return hash;
}

/* What the history made of one request. */
typedef struct hx_visit {
    uint64_t tick; /* from 1 */
    uint32_t blocks;
    uint32_t known; /* leading blocks that an earlier request had too */
    uint8_t known_kind, added_kind;
    uint32_t shared; /* leading blocks that are not its own conversation's alone */
    /* The deepest known blocks, which one earlier request was the last to use, and how many others were used since. */
    hx_range reused;
    uint32_t distance_blocks;
} hx_visit;

/* NULL if memory is short. Free it with free(). Unless it `learns`, its odds never change, which is all that
 * eviction by age needs. */
hx_history *hx_history_create(bool learns);
uint64_t hx_history_now(const hx_history *history);
/* Of blocks, or of resume points. A point is reused when it is the last one in a later request. */
const hx_odds *hx_history_odds(const hx_history *history, bool of_points);

/* How many leading blocks it recognises, and the tick of the request that last used them, or 0. It keeps only some
 * keys of a context, always the last, so it may recognise less of a fork than was shared. */
uint32_t hx_history_match(const hx_history *history, const hx_path_keys *keys, uint64_t *tick_out);
/* A new request, of at least one block. */
hx_visit hx_history_add(hx_history *history, const hx_path_keys *keys);
/* More of the request at `tick`, whose context may have grown. That is no reuse, but its blocks are young again. */
hx_visit hx_history_amend(hx_history *history, uint64_t tick, const hx_path_keys *keys);
/* Makes sure that a request's first `blocks` are recognised, if another call brings only those. */
void hx_history_mark(hx_history *history, const hx_path_keys *keys, uint32_t blocks, uint64_t tick);
/* The request has read or stored the resume point after `blocks`. */
void hx_history_watch_point(hx_history *history, const hx_path_keys *keys, uint32_t blocks, uint64_t tick,
                            uint8_t kind);

#endif
