/* Finds which members have which blocks of a chain. Every member that may have one of the shards gets the keys of
 * all its steps, and they are asked side by side. A member that fails to answer has nothing. Any thread may
 * search, and one at a time may use the result. Blocks are one layer group's, counted from the chain's first. */
#ifndef HX_CLUSTER_DATA_HOLDERS_H
#define HX_CLUSTER_DATA_HOLDERS_H

#include "cluster/data/member_read.h"
#include "kvstore/schema/step.h"

typedef struct hx_member_query hx_member_query;

/* A member that was asked about a shard. */
typedef struct hx_holding {
    uint32_t member;
    size_t first_step; /* the shard's place in that member's query */
} hx_holding;

typedef struct hx_holders {
    uint32_t users;
    hx_view *taken;
    const hx_view *view; /* that numbers the members */
    hx_step_layout layout;
    uint32_t shard_steps;
    hx_range shards, steps; /* the steps start where a shard does */

    /* Private */
    hx_key *keys;
    hx_holding *holdings;
    size_t *ends;             /* of each shard's holdings */
    hx_member_query *queries; /* by member */
} hx_holders;

typedef enum hx_search_scope {
    HX_SEARCH_TO_READ,   /* asks no other member if this one has all */
    HX_SEARCH_TO_LOCATE, /* asks them in any case, and a slow answer does not make one late for other readers */
    HX_SEARCH_TO_PUT,    /* and has them count each block's children */
    HX_SEARCH_EVERYWHERE
} hx_search_scope;

/* NULL if some member's release cannot answer, or memory has run out. */
hx_holders *hx_holders_find(const hx_fetch_source *source, const hx_chain *chain, hx_range steps,
                            hx_search_scope scope);
/* Takes NULL. */
void hx_holders_release(hx_holders *holders);
/* Sends a FindStepsResponse. */
hx_status hx_find_steps_serve(hx_store *store, hx_call *call, const Helixkv__Internal__FindStepsRequest *request);

/* The functions below may be asked only about blocks for which this holds. */
bool hx_holders_cover(const hx_holders *holders, uint32_t group, hx_range blocks);
/* How many leading blocks are on some member. */
uint32_t hx_holders_match(const hx_holders *holders, uint32_t group, hx_range blocks);
/* The fastest tier of each block. The caller frees it. NULL when out of memory. */
hx_step_tiers *hx_holders_merge(const hx_holders *holders, hx_range steps);

typedef struct hx_holdings {
    const hx_holding *first, *end;
} hx_holdings;

/* This node is the first, and the others follow in the order of hx_shard_candidates. */
hx_holdings hx_holders_of(const hx_holders *holders, uint32_t shard);
/* The stored keys of a shard's steps. */
const hx_key *hx_holders_keys(const hx_holders *holders, uint32_t shard);

/* The leading blocks of a range that one member has. */
typedef struct hx_held_run {
    uint32_t member;
    uint32_t blocks, on_disk;
    uint32_t children; /* of its last block */
} hx_held_run;

/* These three take a range within one shard. */
hx_held_run hx_holding_run(const hx_holders *holders, const hx_holding *holding, uint32_t group, hx_range blocks);
/* Of equally long ones, the first with the most in memory, and the most children that any of them has. */
hx_held_run hx_holders_longest(const hx_holders *holders, uint32_t group, hx_range blocks);
/* The length of one member's. The peer may be from any view. */
uint32_t hx_holders_count_on(const hx_holders *holders, const hx_peer *peer, uint32_t group, hx_range blocks);

/* These two take all of one shard's blocks in a full group. The sum of these members' runs: */
uint32_t hx_holders_count_among(const hx_holders *holders, hx_owners members, uint32_t group, hx_range blocks);
/* The first of its stored steps that, as its fork step, gives it the owners that have the most of it. */
uint32_t hx_holders_fork_step(const hx_holders *holders, uint32_t group, hx_range blocks);

#endif
