#include "kvstore/transfer/transfers.h"

#include "base/size.h"
#include "kvstore/index/partial.h"
#include "kvstore/index/victim_scan.h"
#include "kvstore/segment/disk.h"
#include "kvstore/segment/drive_health.h"
#include "kvstore/segment/owner.h"
#include "kvstore/segment/write_budget.h"
#include "kvstore/transfer/disk_blocks.h"
#include "kvstore/transfer/placement.h"
#include "kvstore/transfer/private.h"
#include "kvstore/transfer/reader.h"
#include "kvstore/transfer/room.h"
#include "kvstore/transfer/writer.h"

#include <stdio.h>
#include <stdlib.h>

/* ---- Limits */

/* Four cores checksum and copy more than the fastest drive moves. */
enum { MAX_WORKERS_A_DRIVE = 4, DIRTY_SHARE = 16 };
#define MIN_DIRTY_BYTES_A_DRIVE HX_GIB
#define MAX_DIRTY_BYTES_A_DRIVE (8 * HX_GIB) /* a durable put waits for all that is ahead of it */
#define READ_BYTES_A_STAGE (16 * HX_MIB)
#define STAGED_BYTES_A_WORKER (8 * HX_MIB) /* so that the buffer stays in the CPU's cache */
#define MIN_INFLIGHT_BYTES (8 * HX_MIB)
#define HEADER_BYTES (2 * HX_MIB)

static uint64_t memory_bytes(const hx_store_options *options)
{
    return hx_dram_or_buffer_bytes(options) + hx_tier_capacity(options, HX_DEVICE);
}

uint64_t hx_transfers_default_dirty_bytes(const hx_store_options *options)
{
    uint64_t drives = hx_disk_drive_count(options->data_dirs), memory = memory_bytes(options);
    uint64_t bytes = HX_MAX(memory / DIRTY_SHARE, drives * MIN_DIRTY_BYTES_A_DRIVE);
    return HX_MIN(HX_MIN(bytes, drives * MAX_DIRTY_BYTES_A_DRIVE), memory);
}

/* A drive has one portion under way, and each of its workers another. */
static hx_io_limits limits_of(const hx_store_options *options, const hx_disk_sizes *sizes)
{
    uint32_t cores = hx_host_cores();
    hx_io_limits limits = {.workers = HX_MIN(cores, MAX_WORKERS_A_DRIVE * sizes->drive_count)};
    uint64_t workers = hx_div_up(limits.workers, sizes->drive_count), memory = memory_bytes(options);
    uint64_t most = HX_MAX(memory / 2 / sizes->drive_count, MIN_INFLIGHT_BYTES);
    limits.write_bytes = HX_MIN((1 + workers) * HX_SEGMENT_BYTES, most);
    limits.read_bytes = HX_MIN((1 + workers) * READ_BYTES_A_STAGE, most);
    limits.staged_read_bytes = HX_MIN(workers * STAGED_BYTES_A_WORKER, most);
    uint64_t one_block = HX_MIN(memory, HX_MAX_BLOCK_BYTES);
    limits.write_staging_bytes = HX_MIN(HX_MAX(one_block, limits.write_bytes) + HEADER_BYTES, sizes->drive_bytes);
    /* A read takes in a whole layer of a segment that a larger store may have written. */
    limits.read_staging_bytes = HX_MIN(HX_MAX_BLOCK_BYTES + HEADER_BYTES, sizes->drive_bytes);
    return limits;
}

/* ---- The disk's calls to its owner */

static hx_status place(void *transfers, hx_namespace *space, uint32_t slots, uint32_t drive, hx_segment **segment_out)
{
    uint64_t queued_bytes[HX_MAX_DRIVES];
    for (uint32_t i = 0; i < HX_MAX_DRIVES; i++)
        queued_bytes[i] = i == drive ? 0 : UINT64_MAX;
    hx_placing placing = {.space = space, .slots = slots, .drives = HX_ALL_DRIVES, .queued_bytes = queued_bytes};
    return hx_place_segment(transfers, &placing, segment_out);
}

static bool evict_one(void *context)
{
    hx_transfers *transfers = context;
    hx_victim_scan scan = hx_scan_start(transfers->index, NULL, HX_DISK, NULL, false);
    hx_block *victim = hx_scan_next(&scan);
    if (victim)
        hx_victim_evict(transfers->index, victim, HX_DISK);
    return victim;
}

static void wake_writer(void *transfers)
{
    hx_writer_wake(transfers);
}

static void give_up_writes(void *context)
{
    hx_transfers *transfers = context;
    while (hx_disk_check_unblocked(transfers->disk) != HX_OK && hx_writer_give_up(transfers))
        hx_lock_pause(transfers->lock);
}

static bool is_busy(void *context)
{
    const hx_transfers *transfers = context;
    return transfers->counters->running_loads || transfers->counters->dirty_bytes;
}

/* ---- Start and stop */

static void attach_disk(hx_transfers *transfers)
{
    hx_disk_owner owner = {.context = transfers,
                           .place = place,
                           .evict_one = evict_one,
                           .wake_writer = wake_writer,
                           .give_up_writes = give_up_writes,
                           .is_busy = is_busy};
    transfers->sizes = hx_disk_sizes_of(transfers->disk);
    transfers->limits = limits_of(transfers->options, &transfers->sizes);
    hx_disk_blocks_connect(transfers, &owner);
}

hx_status hx_transfers_open(const hx_transfer_setup *setup, hx_transfers **transfers_out)
{
    hx_transfers *transfers = malloc(sizeof *transfers);
    if (!transfers)
        return HX_OUT_OF_MEMORY();
    *transfers = (hx_transfers){.options = setup->options,
                                .lock = setup->lock,
                                .counters = setup->counters,
                                .disk_counters = setup->disk_counters,
                                .index = setup->index,
                                .disk = setup->disk,
                                .on_delete = setup->on_delete,
                                .delete_context = setup->context};
    if (hx_room_queues_open(transfers) != HX_OK) {
        free(transfers);
        return HX_NO_MEMORY;
    }
    if (transfers->disk)
        attach_disk(transfers);
    *transfers_out = transfers;
    return HX_OK;
}

void hx_transfers_set_naming(hx_transfers *transfers, hx_naming_hooks hooks)
{
    transfers->naming = hooks;
}

hx_status hx_transfers_start(hx_transfers *transfers)
{
    HX_TRY(hx_write_budget_open(&transfers->write_budget, transfers->options->daily_write_bytes,
                                hx_disk_first_dir(transfers->disk)));
    HX_TRY(hx_readers_start(transfers));
    return hx_writer_start(transfers);
}

static bool await_loads(hx_transfers *transfers, int64_t deadline_ns)
{
    while (transfers->counters->running_loads &&
           hx_wait_queue_wait(&transfers->loads_ended, transfers->lock, deadline_ns))
        continue;
    return !transfers->counters->running_loads;
}

bool hx_transfers_stop(hx_transfers *transfers)
{
    if (!transfers)
        return false;
    hx_lock_acquire(transfers->lock);
    await_loads(transfers, INT64_MAX); /* their memory cannot be freed any sooner */
    hx_partials_expire(transfers->index, INT64_MAX);
    hx_lock_release(transfers->lock);
    bool started = transfers->writer != NULL;
    hx_writer_stop(transfers);
    hx_readers_stop(transfers);
    return started;
}

void hx_transfers_close(hx_transfers *transfers)
{
    if (transfers)
        hx_room_queues_close(transfers);
    free(transfers);
}

hx_status hx_transfers_flush(hx_transfers *transfers, int64_t deadline_ns)
{
    hx_lock_acquire(transfers->lock);
    hx_status status = hx_writer_sync(transfers, true, deadline_ns);
    if (status == HX_OK && !await_loads(transfers, deadline_ns))
        status = HX_FAIL(HX_TIMEOUT, "copies between tiers did not finish before the deadline");
    hx_lock_release(transfers->lock);
    return status;
}

hx_health hx_transfers_health(hx_transfers *transfers, hx_tier tier)
{
    bool on = hx_tier_capacity(transfers->options, tier) > 0;
    hx_health health = {.on = on, .writable = on};
    if (!(tier == HX_DISK ? transfers->disk_counters->degraded
                          : tier == HX_DEVICE && transfers->counters->devices_degraded))
        return health;
    hx_lock_acquire(transfers->lock);
    health.degraded =
        (tier == HX_DISK ? hx_disk_check_all(transfers->disk) : hx_error_restore(&transfers->device_fault)) != HX_OK;
    snprintf(health.cause, sizeof health.cause, "%s", health.degraded ? hx_last_error() : "");
    health.writable = tier != HX_DISK || hx_disk_check_writable(transfers->disk) == HX_OK;
    hx_lock_release(transfers->lock);
    return health;
}
