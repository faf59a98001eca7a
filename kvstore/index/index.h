/* The index: which blocks exist, where their copies are, who may have memory, and what to evict. It does no I/O. This
 * header opens it and says what it needs of its owner. Functions in this folder need the store's lock unless they say
 * otherwise. */
#ifndef HX_KVSTORE_INDEX_INDEX_H
#define HX_KVSTORE_INDEX_INDEX_H

#include "base/wait_queue.h"
#include "kvstore/index/block.h"
#include "kvstore/policy/history.h"
#include "tiers/common/arena.h"

typedef struct hx_tier_counters {
    hx_counter used_bytes, blocks; /* of memory; the disk counts its own */
    hx_counter hit_blocks, hit_bytes, evicted_blocks, pinned_bytes;
} hx_tier_counters;

typedef struct hx_index_counters {
    hx_tier_counters tiers[HX_TIERS];
    hx_counter blocks, pinned_blocks, missed_blocks, written_blocks;
    hx_counter deleted_blocks; /* of `blocks`: those whose namespace is gone */
} hx_index_counters;

/* All that the index knows of the disk. The calls are for blocks that have a segment. */
typedef struct hx_disk_view {
    uint64_t room_bytes, metadata_bytes;
    uint64_t max_pinned_blocks; /* whose metadata fits */
    void *context;
    const hx_namespace *(*space_of)(const hx_block *block);
    bool (*is_pinned)(const hx_block *block);
    bool (*is_unreadable)(void *context, const hx_block *block);
    bool (*is_offline)(void *context, const hx_block *block); /* unreadable, and on a drive that is quarantined */
    void (*mark_unreadable)(hx_block *block);
    void (*drop)(void *context, hx_block *block); /* from the disk */
    bool (*is_behind)(void *context);             /* with the records of its drops */
    uint64_t (*epoch)(void *context);             /* see hx_index_offline_epoch */
} hx_disk_view;

/* Is told of each request, and again as it grows. `*number` starts at 0 and is the listener's to keep between calls. */
typedef struct hx_request_listener {
    void (*note)(void *context, const hx_path_keys *keys, size_t token_count, bool last, uint64_t *number);
    void *context;
} hx_request_listener;

/* Is told, with the lock, when a memory tier may have room that it lacked. */
typedef struct hx_room_listener {
    void (*note)(void *context, hx_tier tier);
    void *context;
} hx_room_listener;

/* ---- Without the lock, when no other thread uses the store. It borrows its arguments until the close. */

hx_status hx_index_open(const hx_store_options *options, hx_lock *lock, const hx_tenant_table *tenants,
                        hx_index_counters *counters, hx_index **index_out);
void hx_index_set_disk(hx_index *index, const hx_disk_view *disk);
void hx_index_set_request_listener(hx_index *index, hx_request_listener listener);
/* Zeroed is none. */
void hx_index_set_room_listener(hx_index *index, hx_room_listener listener);
/* Allocates the memory tiers. Until then it can hold only blocks that are on disk. */
hx_status hx_index_open_memory(hx_index *index);
/* After that, on any thread: the pages and the NUMA nodes that DRAM got. */
void hx_index_describe_dram(const hx_index *index, char *text_out, size_t size);
/* As hx_dram_arenas. */
size_t hx_index_dram_ranges(const hx_index *index, struct iovec *ranges_out);
/* After hx_upkeep_drop_copies. It does not look at the disk's blocks. Takes NULL. */
void hx_index_close(hx_index *index);

/* Needs no lock. */
hx_arena *hx_index_device(const hx_index *index, uint32_t device);
uint64_t hx_index_pinned_dram_bytes(const hx_index *index);
/* A figure that needs no lock: what named contexts keep of a tier. */
uint64_t hx_index_named_bytes(const hx_index *index, hx_tier tier);
/* Changes when a drive's blocks go offline or come back, which happens without any call for each. */
uint64_t hx_index_offline_epoch(const hx_index *index);
/* How many requests it has seen. */
uint64_t hx_index_ticks(const hx_index *index);

#endif
