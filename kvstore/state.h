/* The store's private state, shared by this folder's files. One mutex guards all of it. Functions here and in the
 * folder's other private headers need that lock held unless they say otherwise; bytes never move under it. */
#ifndef HX_KVSTORE_STATE_H
#define HX_KVSTORE_STATE_H

#include "base/clock.h"
#include "base/error.h"
#include "kvstore/index/slab.h"
#include "kvstore/policy/policy.h"
#include "kvstore/store.h"
#include "tiers/common/arena.h"

typedef struct hx_block hx_block;
typedef struct hx_load hx_load;
typedef struct hx_contexts hx_contexts;
typedef struct hx_disk hx_disk;
typedef struct hx_event_log hx_event_log;
typedef struct hx_tenant hx_tenant;
typedef struct hx_tracked_request hx_tracked_request;
typedef struct hx_recent_keys hx_recent_keys;
typedef struct hx_recorder hx_recorder;
typedef struct hx_remote_source hx_remote_source;

enum { TRACKED_REQUESTS = 8192, HX_REMOTE_WINDOWS = 4 };

/* One spec. It is listed while it has a name, and freed when its last holder lets go. */
typedef struct hx_namespace {
    hx_namespace_spec spec;
    hx_key digest;
    hx_tenant *tenant;
    hx_event_log *event_logs; /* a list; mostly empty */
    uint64_t blocks;
    uint64_t pinned_blocks; /* by named contexts, whether they have arrived or not */
    uint32_t names;
    size_t holders; /* names, chains, copies and segments */
} hx_namespace;

typedef struct hx_name {
    hx_link link;
    hx_namespace *space;
    char text[HX_MAX_NAME_BYTES + 1];
} hx_name;

/* One block's bytes in device memory or DRAM. Without a block it is private: a sequence's tail, a put in progress, or
 * what a reader still holds of a deleted block. Its memory is reused only once it has neither block nor pins. */
typedef struct hx_block_copy {
    hx_policy_node node;
    hx_block *block;
    hx_namespace *space;
    hx_load *load; /* while that is filling it */
    uint32_t pins;
    unsigned layers : 14; /* fewer than a block's only in a lease's private copy of some */
    hx_tier tier : 2;
    uint8_t first_memory; /* its parts lie in consecutive ones */
    bool failed : 1;      /* its load did */
    bool condemned : 1;   /* a device that was given up for hung may yet write here, so it is never reused */
    uint64_t parts[];     /* offsets: one in DRAM, and one for each TPA rank on devices */
} hx_block_copy;

/* Consecutive blocks of a context, stored together on disk. Its space is reused once it has neither blocks nor pins. */
typedef struct hx_segment {
    hx_link link;
    hx_namespace *space;
    uint64_t offset;
    uint64_t id;
    uint64_t header_checksum;
    uint64_t live;       /* a bit for each slot that has a block */
    uint64_t unverified; /* and for each that has not been read since a restart */
    uint64_t unreadable; /* and for each of those whose last read met an I/O error */
    uint32_t syncs;      /* the disk's count when it was written */
    uint32_t pins;
    uint32_t purge_pins; /* those of them that read nothing */
    uint32_t first_depth;
    uint16_t slots;
    uint8_t drive;
    bool completed; /* its write is over */
    bool unchecked; /* see kvstore/segment/scrub.h */
    hx_block *blocks[];
} hx_segment;

/* An entry of the index. It exists while some tier holds its bytes, so a pointer to one is good only until the next
 * eviction or unlock. */
struct hx_block {
    hx_key key;
    uint64_t parent; /* the prefix of its key */
    hx_block *next_in_bucket;
    hx_block_copy *in[HX_DISK];
    hx_segment *segment;
    hx_policy_node on_disk;
    uint32_t depth;
    uint8_t slot;
    uint8_t named; /* a bit for each tier in which a named context keeps it */
    bool dirty;    /* queued for the disk, or on its way there */
    bool awaited;  /* and a durable put has asked for that */
};

/* A hash table that grows a bucket at a time, so that it never pauses and has one bucket a block. */
typedef struct hx_index {
    hx_block **buckets; /* room for the most that there may be, backed as it is used */
    size_t bucket_count;
    uint64_t mask; /* the lowest that covers them */
    hx_slab blocks;
} hx_index;

typedef struct hx_tier_counters {
    hx_counter capacity_bytes, used_bytes, blocks, hit_blocks, hit_bytes, evicted_blocks, pinned_bytes, degraded;
    hx_histogram read_seconds;
} hx_tier_counters;

typedef struct hx_store_counters {
    hx_tier_counters tiers[HX_TIERS];
    hx_counter blocks, pinned_blocks, dirty_bytes, running_loads, contexts, damaged_contexts;
    hx_counter room_waits;
    hx_counter missed_blocks, written_blocks, dropped_writes, corrupt_blocks, unrecorded_requests;
    hx_counter disk_read_bytes, disk_written_bytes, disk_errors, quarantined_drives;
    hx_counter disk_admitted_bytes, disk_compacted_bytes, disk_live_bytes, disk_refused_blocks;
} hx_store_counters;

struct hx_store {
    pthread_mutex_t mutex;
    pthread_cond_t changed; /* room was made, or a load or a write got further */
    hx_store_options options;
    /* The devices' tiers, and then DRAM's: one for each NUMA node that is nearest to some KVP rank. With the DRAM tier
     * off there is one small buffer, which holds blocks only while they are pinned. */
    hx_arena *memories[2 * HX_MAX_DEVICES];
    uint64_t reserved_bytes[2 * HX_MAX_DEVICES]; /* of each, for tenants */
    uint32_t device_count, memory_count;
    uint32_t dram_of_kvp_rank[HX_MAX_DEVICES]; /* in `memories` */
    uint64_t dram_bytes, pinned_dram_bytes;    /* of the tier, or that buffer */
    _Atomic uint64_t last_mark;                /* see hx_arena_mark */
    hx_disk *disk;                             /* NULL when off */
    hx_index index;
    hx_tenant *tenants;
    uint32_t tenant_count;
    hx_history *history;
    hx_tracked_request *requests[TRACKED_REQUESTS]; /* the latest, by tick */
    hx_recent_keys *recent_keys;                    /* with a lock of its own; see kvstore/index/hit_rate.h */
    hx_recorder *recorder;                          /* NULL when off */
    hx_event_log *event_logs;                       /* the options' */
    hx_contexts *contexts;                          /* NULL without a disk tier */
    const hx_remote_source *remote;                 /* NULL outside a pool; read without the lock */
    void *pins;                                     /* a tsearch tree of hx_pin */
    size_t pin_count;
    hx_link names;
    size_t name_count;
    hx_link partials;      /* blocks that slices are still filling */
    void *partials_by_key; /* the same, in a tsearch tree */
    size_t partial_count;
    int64_t partials_due_ns; /* none expires before this */
    hx_slab copies[HX_DISK];
    hx_error device_fault; /* the latest */
    hx_store_counters counters;
    hx_metrics metrics;
    char description[512];
};

/* In an opaque namespace it has one token, 0, for each key, and its root is the caller's parent key if there is one. A
 * block there keeps the parent and depth that it was first stored with, which need not be those in a later chain. */
struct hx_chain {
    hx_store *store;
    hx_namespace *space;
    uint32_t *tokens; /* leftover ones too */
    size_t token_count;
    size_t token_capacity;
    hx_key *keys; /* the root, then each whole block's: block i has the parent keys[i] and the key keys[i + 1] */
    hx_tracked_request *request;    /* from its first read or write on */
    size_t plain_blocks;            /* the keys of blocks from this one on take more than tokens; SIZE_MAX if none do */
    const hx_remote_source *remote; /* NULL unless it uses the remote source */
    bool remote_only;               /* it passes over the store's own copies */
    bool named;
    bool is_shard;       /* of a pool, so not a request: the member that the client asked counts its misses */
    bool counts;         /* its leases are hits */
    bool follows_lookup; /* as a get */
    bool was_counted;    /* as a sequence */
    const struct hx_read_target *target; /* or NULL */
    char namespace_name[HX_MAX_NAME_BYTES + 1];
    size_t salt_bytes;
    char salt[];
};

static inline void hx_store_lock(hx_store *store)
{
    pthread_mutex_lock(&store->mutex);
}

static inline void hx_store_unlock(hx_store *store)
{
    pthread_mutex_unlock(&store->mutex);
}

/* Lets go of the lock until something changes. False once the deadline has passed. */
static inline bool hx_store_wait(hx_store *store, int64_t deadline_ns)
{
    return hx_wait_until(&store->changed, &store->mutex, deadline_ns);
}

static inline void hx_store_wake(hx_store *store)
{
    pthread_cond_broadcast(&store->changed);
}

#endif
