/* The index's state, for this folder's files alone. The store's lock guards it. */
#ifndef HX_KVSTORE_INDEX_PRIVATE_H
#define HX_KVSTORE_INDEX_PRIVATE_H

#include "kvstore/index/block.h"
#include "kvstore/index/index.h"
#include "kvstore/index/key_table.h"
#include "kvstore/index/slab.h"
#include "kvstore/policy/history.h"
#include "kvstore/policy/policy.h"

enum { TRACKED_REQUESTS = 8192 };

/* A hash table that grows a bucket at a time, so that it never pauses and has one bucket a block. */
typedef struct hx_block_table {
    /* Both have room for the most that there may be, and are backed as they are used. */
    hx_block *blocks; /* by number, from 1 */
    uint32_t *buckets;
    hx_buckets shape;
    uint32_t last_used;  /* of the numbers */
    uint32_t first_free; /* of those up to that; they are linked as a bucket's are */
    /* How much of each has been given huge pages, and for how many blocks a start has asked. */
    size_t backed_block_bytes, backed_bucket_bytes, expected_blocks;
} hx_block_table;

/* See kvstore/index/upkeep.h. */
typedef struct hx_upkeep {
    pthread_t thread;
    bool has_thread, stopping;
    uint32_t cursor;
    hx_wait_queue wake, swept;
} hx_upkeep;

struct hx_index {
    hx_lock *lock;
    const hx_store_options *options;
    const hx_tenant_table *tenants;
    hx_index_counters *counters;
    hx_disk_view disk; /* zeroed without one */
    hx_request_listener listener;

    hx_block_table table;
    hx_upkeep upkeep;
    hx_slab copies[HX_DISK];

    hx_arena *devices[HX_MAX_DEVICES];
    uint32_t device_count;
    struct hx_reservation *reservations;     /* by tenant, and then by device */
    uint64_t reserved_bytes[HX_MAX_DEVICES]; /* of each device, for tenants */

    hx_dram *dram;
    int node_of_kvp_rank[HX_MAX_DEVICES];
    uint64_t pinned_dram_bytes;
    uint64_t reserved_dram_bytes;
    uint64_t promised_dram_bytes; /* free, but kept for allocations that have let go of the lock for a moment */
    hx_room_listener room_listener;

    hx_history *history;
    hx_policy (*policies)[HX_TIERS]; /* by tenant: its blocks' parents are all its own, so it has its own order */
    struct hx_tracked_request *requests[TRACKED_REQUESTS]; /* the latest, by tick */
    struct hx_recent_keys *recent_keys;                    /* with a lock of its own */

    hx_key_table pins; /* of hx_pin */
    bool reserving;    /* pins, which one caller does at a time, so that together they keep the limits */
    hx_wait_queue next_reservers;

    void *partials_by_key, *partials_by_deadline; /* tsearch trees of the blocks that slices are still filling */
    int64_t partials_due_ns;                      /* the first deadline, or INT64_MAX */
};

static inline hx_policy *policy_of(const hx_index *index, const hx_tenant *tenant, hx_tier tier)
{
    return &index->policies[tenant->number][tier];
}

static inline hx_tenant_usage *usage_of(const hx_block_copy *copy)
{
    return &copy->space->tenant->in[copy->tier];
}

static inline uint32_t part_count(const hx_index *index, hx_tier tier)
{
    return tier == HX_DEVICE ? index->options->layout.tpa : 0;
}

static inline void note_room(const hx_index *index, hx_tier tier)
{
    if (index->room_listener.note)
        index->room_listener.note(index->room_listener.context, tier);
}

/* NULL unless the tier holds the block. */
static inline hx_policy_node *node_of(const hx_block *block, hx_tier tier)
{
    if (!block)
        return NULL;
    if (tier == HX_DISK)
        return hx_block_segment(block) || block->dirty ? (hx_policy_node *)&block->on_disk : NULL;
    return hx_block_in(block, tier) ? &hx_block_in(block, tier)->node : NULL;
}

/* As the tiers know it, leaving one out unless that is HX_TIERS. */
static inline hx_use last_use(const hx_block *block, hx_tier except)
{
    for (hx_tier tier = HX_DEVICE; tier < HX_TIERS; tier++)
        if (tier != except && node_of(block, tier))
            return hx_policy_last_use(node_of(block, tier));
    return (hx_use){.kind = HX_KIND_UNKNOWN};
}

/* ---- In block_copy.c, for the allocator */

size_t hx_block_copy_dram_bytes(const hx_block_copy *copy);
size_t hx_block_copy_part_bytes(const hx_index *index, const hx_block_copy *copy, uint32_t part);
/* `bytes` may be negated. */
void hx_block_copy_count_use(hx_index *index, const hx_block_copy *copy, uint64_t bytes);
/* On devices, it has room for its first `parts`. */
void hx_block_copy_destroy(hx_index *index, hx_block_copy *copy, uint32_t parts);

#endif
