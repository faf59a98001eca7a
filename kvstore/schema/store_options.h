/* A store's settings. The store completes them when it opens, and its parts then borrow them and only read them, on any
 * thread. */
#ifndef HX_KVSTORE_SCHEMA_STORE_OPTIONS_H
#define HX_KVSTORE_SCHEMA_STORE_OPTIONS_H

#include "base/error.h"
#include "kvstore/schema/spec.h"
#include "tiers/common/tier.h"

typedef struct hx_gpu hx_gpu;
typedef struct hx_delete_listener hx_delete_listener;
typedef struct hx_drive_backend hx_drive_backend;

/* Is told of each piece of damage, in one line, on the caller's thread. */
typedef struct hx_inspector {
    void (*report)(void *context, const char *damage);
    void *context;
} hx_inspector;

/* How devices share a context: block i lives on KVP rank i % kvp, whose tpa devices split its KV heads. Device numbers
 * run `kvp_rank * tpa + tpa_rank`. */
typedef struct hx_layout {
    uint32_t kvp;
    uint32_t tpa;
} hx_layout;

enum { HX_MAX_DRIVES = 32 };

enum { HX_MAX_TENANTS = 128 };

/* What one tenant may use. Zero is no limit of its own. */
typedef struct hx_quota {
    char tenant[HX_MAX_TENANT_BYTES + 1];
    uint64_t bytes[HX_TIERS];
    uint64_t pinned_bytes;
} hx_quota;

/* A namespace whose changes can be followed; see kvstore/events/event_log.h. */
typedef struct hx_event_log_name {
    char tenant[HX_MAX_TENANT_BYTES + 1];
    char name[HX_MAX_NAME_BYTES + 1];
} hx_event_log_name;

/* The bucket below disk and pool; see kvstore/object_tier.h. */
typedef struct hx_object_options {
    const char *url; /* NULL is off */
    uint64_t bytes;
    int64_t timeout_ms;
    bool compresses;
    bool is_in_pool; /* every member then passes each delete on to the bucket */
} hx_object_options;

/* Zero is off for a budget, and the default for all else. */
typedef struct hx_store_options {
    hx_gpu *gpu; /* borrowed; needed for a device tier, with kvp * tpa devices */
    hx_layout layout;
    uint64_t device_bytes; /* for each device */
    uint64_t dram_bytes;
    uint64_t disk_bytes;                  /* all the data directories, which share it equally */
    const char *data_dirs[HX_MAX_DRIVES]; /* one a drive, up to the first NULL; created if missing */
    hx_drive_backend *const *drives;      /* borrowed; one for each data directory, in place of its blocks.dat */
    uint64_t daily_write_bytes;           /* to the disk: no limit */
    bool attend_in_dram;                  /* sequences read blocks that are not on a device from DRAM, in place */
    bool no_io_uring;                     /* use the thread pool even where io_uring works */
    bool lru;                             /* evict by age alone, rather than by what is learned of reuse */
    uint64_t max_blocks;                  /* in the index: see kvstore/schema/index_size.h */
    uint64_t most_blocks_before_serving;  /* a disk with more is loaded while it serves: 4 Mi */
    uint64_t dirty_bytes;                 /* waiting for the disk: by the memory and the drives */
    int64_t stall_ms;                     /* a drive that is silent for this long is quarantined: 10 s */
    const char *trace_path;               /* where to record requests */
    const hx_inspector *inspector;        /* only for kvstore/check.h: the directories are not changed, nor served */
    bool drops_missing;                   /* only for kvstore/drive_drop.h: what is missing is given up */
    bool has_pool_contexts;               /* it holds parts of a pool's named contexts, which are pinned only later */
    hx_delete_listener *delete_listener;  /* borrowed; see kvstore/delete_listener.h */
    const hx_quota *quotas;               /* one for each tenant that shares the store */
    uint32_t quota_count;
    uint32_t event_log_count;
    const hx_event_log_name *event_logs;
    hx_object_options object;
} hx_store_options;

static inline uint32_t hx_device_count(const hx_store_options *options)
{
    return options->device_bytes ? options->layout.kvp * options->layout.tpa : 0;
}

static inline uint64_t hx_tier_capacity(const hx_store_options *options, hx_tier tier)
{
    if (tier == HX_DEVICE)
        return options->device_bytes * hx_device_count(options);
    return tier == HX_DRAM ? options->dram_bytes : options->disk_bytes;
}

/* Of the DRAM tier. With that off, of a bounce buffer that holds blocks only while they are pinned. */
static inline uint64_t hx_dram_or_buffer_bytes(const hx_store_options *options)
{
    return options->dram_bytes ? options->dram_bytes : 2 * HX_MAX_BLOCK_BYTES;
}

#endif
