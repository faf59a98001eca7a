/* Counts hit and missed blocks as clients see them. A block is a hit when it is read, and a miss when a lookup or a get
 * first finds it absent. One request reaches the store as many calls, which no id joins: lookups that are repeated,
 * gets by several ranks, and a lookup before each put. So recent calls leave notes by key, and those tell which is
 * which. docs/guides/operations.md gives the rules. Any thread, without the store's lock unless a function says
 * otherwise. */
#ifndef HX_KVSTORE_INDEX_HIT_RATE_H
#define HX_KVSTORE_INDEX_HIT_RATE_H

#include "kvstore/index/chain.h"

/* For a client's lookup that matched this many blocks: counts the rest as missed, once for each request. */
void hx_chain_count_lookup(const hx_chain *chain, size_t matched_blocks);
/* Around the leases of a client's get; no others count as hits or misses. One that leaves out the first block, layer or
 * head is to eviction part of the request that has those, and of slices only the first counts. A get that fails has no
 * end. */
void hx_chain_begin_get(const hx_chain *chain, hx_range blocks, const hx_slice *slice);
void hx_chain_end_get(const hx_chain *chain, hx_range blocks, size_t found_blocks);
/* With layer groups, between those two on the first group's chain: its match counts as hits, in place of its leases. */
void hx_chain_count_resume(const hx_chain *chain, const hx_match *match);

/* ---- Within the store */

typedef struct hx_recent_keys hx_recent_keys;

/* NULL when out of memory. The caller frees it. */
hx_recent_keys *hx_recent_keys_create(void);

/* With the store's lock, which it may let go of: counts the chain as an engine's request, unless it has been. */
void hx_count_sequence(const hx_chain *chain);
/* With the store's lock or without. No `layers` is all. */
void hx_count_read(const hx_chain *chain, hx_range layers, const hx_match *match);
/* A put has had these blocks, so the next request that lacks them is a new one. */
void hx_note_put(const hx_chain *chain, size_t first_block, size_t end_block);
/* These come from a pool for the engine, and their owners count them. */
void hx_note_pulled(const hx_chain *chain, hx_range blocks);

#endif
