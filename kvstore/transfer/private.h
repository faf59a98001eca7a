/* The state of transfers, for this folder's files alone. The store's lock guards it. */
#ifndef HX_KVSTORE_TRANSFER_PRIVATE_H
#define HX_KVSTORE_TRANSFER_PRIVATE_H

#include "kvstore/index/block.h"
#include "kvstore/index/chain.h"
#include "kvstore/index/lookup.h"
#include "kvstore/segment/counters.h"
#include "kvstore/segment/disk.h"
#include "kvstore/segment/segment.h"
#include "kvstore/segment/write_budget.h"
#include "kvstore/transfer/chain.h"
#include "kvstore/transfer/object_hooks.h"
#include "kvstore/transfer/remote.h"
#include "kvstore/transfer/transfers.h"

#define HX_SEGMENT_BYTES (32 * HX_MIB) /* at most, unless one block is larger */

/* They follow from the budgets, the drives and the CPUs. The bytes are for each drive. */
typedef struct hx_io_limits {
    uint32_t workers; /* that verify reads, and as many that checksum writes */
    /* In flight, counting what waits for a worker. One request may be larger. */
    uint64_t write_bytes, read_bytes, staged_read_bytes;
    uint64_t write_staging_bytes, read_staging_bytes;
} hx_io_limits;

struct hx_transfers {
    const hx_store_options *options;
    hx_lock *lock;
    hx_transfer_counters *counters;
    hx_disk_counters *disk_counters;
    hx_index *index;
    hx_naming_hooks naming;
    hx_status (*on_delete)(void *context, const hx_deletion *deletion, int64_t deadline_ns);
    void *delete_context;

    struct hx_room_queues *room;
    hx_wait_queue loads_ended; /* all of them */
    hx_wait_queue fetch_room;  /* in the pool's buffers */
    atomic_size_t fetch_waiters;

    _Atomic uint64_t last_mark; /* see hx_arena_mark */
    hx_error device_fault;      /* the latest */

    hx_disk *disk; /* NULL when off */
    hx_disk_sizes sizes;
    hx_io_limits limits;
    bool has_filled_disk; /* since the start */
    struct hx_reader *readers[HX_MAX_DRIVES];
    hx_worker *verifiers;
    struct hx_writer *writer; /* NULL unless its thread runs */
    hx_write_budget write_budget;

    const hx_remote_blocks *remote; /* NULL outside a pool; read without the lock */
    hx_cluster *cluster;
    const hx_object_hooks *object; /* NULL without a bucket; read likewise */
};

/* Every chain is one of these. */
typedef struct hx_routed_chain {
    hx_chain chain;
    hx_transfers *transfers;
    hx_prefix steps; /* in the first of several groups */
    bool named;
    int64_t timeout_ms;            /* see hx_chain_set_deadline */
    const hx_read_target *target;  /* or NULL */
    hx_remote_state *remote_state; /* likewise, in the first group */
    hx_read_session bucket_reads;  /* in the first group */
    hx_range above_bucket;         /* the blocks that the pool was last found to have; it lacks the next */
    bool knows_above, was_promoted;
} hx_routed_chain;

static inline hx_routed_chain *route_of(const hx_chain *chain)
{
    return HX_CONTAINER(chain, hx_routed_chain, chain);
}

static inline hx_transfers *transfers_of(const hx_chain *chain)
{
    return route_of(chain)->transfers;
}

#endif
