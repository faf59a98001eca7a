/* Finds blocks to evict: follows each tier's policy, shares the loss among tenants, and passes over what is in use.
 * With the store's lock, unless a function says otherwise. */
#ifndef HX_KVSTORE_INDEX_VICTIM_SCAN_H
#define HX_KVSTORE_INDEX_VICTIM_SCAN_H

#include "kvstore/index/block.h"
#include "kvstore/index/chain.h"
#include "kvstore/policy/policy.h"

typedef enum hx_shortage { HX_LACKS_BYTES, HX_LACKS_ENTRIES, HX_LACKS_METADATA } hx_shortage;

/* A search of one tier for room for a child of some block. It lasts while the lock is held, and until the next. */
typedef struct hx_victim_scan {
    hx_index *index;
    hx_tenant *asker; /* or NULL */
    hx_tier tier;
    const hx_key *parent;
    bool may_evict_ancestors; /* ancestors that another tier holds may go */
    bool reclaims;    /* only from tenants that have borrowed the asker's DRAM, but any ancestor of theirs may go */
    bool is_optional; /* only what the policy would choose first, and nothing that a reservation covers */
    bool is_last_try; /* its caller has waited for pins in vain, so other contexts may lose the blocks before theirs */
    hx_shortage shortage;                    /* what tenants' shares are counted in */
    hx_policy *policy;                       /* the tenant's that is being searched */
    uint64_t spent[HX_MAX_TENANTS / 64 + 1]; /* a bit for each tenant that had nothing to give */
    bool lent;                               /* one of those has memory that is pinned but has no block */
    /* If set, a long search lets go of the lock now and then. If not, it gives up as though leaves were pinned. */
    bool may_pause;
    bool is_stale; /* a pin ended during a pause, and its caller would not be woken for that */
    size_t steps;
    uint64_t parent_tick, parent_end_tokens;
    uint64_t oldest_needed_tick;
    /* Contexts that it has passed over: those that are pinned, and those that are older than the latest victim but
     * unwritten or being extended. */
    size_t pinned, needed;
} hx_victim_scan;

/* `parent` is borrowed. It and `asker` may be NULL. */
hx_victim_scan hx_scan_start(hx_index *index, hx_tenant *asker, hx_tier tier, const hx_key *parent,
                             bool may_evict_ancestors);
/* The next block to evict, or NULL. It is not pinned in that tier, nor an ancestor of the child or of a block that is.
 * It comes from the tenant that is furthest over its share, of those whose room the asker may have. A tenant's victims
 * come one context's tail at a time, and those of requests in progress last. With layer groups, a resume point comes
 * before the full blocks under it. */
hx_block *hx_scan_next(hx_victim_scan *scan);
/* The same, among the asker's blocks. */
hx_block *hx_scan_next_own(hx_victim_scan *scan);
/* Takes the block's copy out of one tier. */
void hx_victim_evict(hx_index *index, hx_block *block, hx_tier tier);
/* For a victim that is removed in another way. */
void hx_victim_count(hx_index *index, const hx_block *block, hx_tier tier);

/* It pauses. */
void hx_victims_evict_all(hx_index *index, hx_tier tier);

/* Whether a put had better end before this block than evict for it. That happens only in a store without a disk. */
bool hx_victim_is_worth_more(const hx_chain *chain, size_t depth, hx_use use);

#endif
