/* The names, types and meanings of the store's figures. Its parts keep the values. */
#include "kvstore/index/index.h"
#include "kvstore/private.h"
#include "kvstore/segment/counters.h"
#include "kvstore/store.h"

#define ADD_AS(name, type, counter, help) hx_metrics_add(metrics, group, #name, type, counter, help)
#define ADD(field, type, help) ADD_AS(field, type, &counters->field, help)

static void register_tier(hx_store *store, hx_tier tier)
{
    hx_metrics *metrics = &store->metrics;
    const hx_tier_counters *counters = &store->counters.index.tiers[tier];
    const hx_disk_counters *disk = &store->counters.disk;
    const hx_counter *degraded[] = {&store->counters.transfers.devices_degraded, &store->counters.zero,
                                    &disk->degraded};
    store->counters.capacity_bytes[tier] = hx_tier_capacity(&store->options, tier);
    hx_metric_group group = {hx_tier_name(tier), "tier"};
    ADD_AS(capacity_bytes, HX_GAUGE, &store->counters.capacity_bytes[tier], "The tier's budget.");
    ADD_AS(used_bytes, HX_GAUGE, tier == HX_DISK ? &disk->used_bytes : &counters->used_bytes, "Room that is taken.");
    ADD_AS(blocks, HX_GAUGE, tier == HX_DISK ? &disk->blocks : &counters->blocks, "Blocks that the tier holds.");
    ADD(hit_blocks, HX_COUNTER, "Blocks that requests read, by the fastest tier that had them.");
    ADD(hit_bytes, HX_COUNTER, "Bytes of the layers that were read, by the fastest tier that had them.");
    ADD(evicted_blocks, HX_COUNTER, "Blocks that were evicted.");
    ADD(pinned_bytes, HX_GAUGE, "Room that named contexts keep.");
    ADD_AS(degraded, HX_GAUGE, degraded[tier], "1 while some of the tier is set aside.");
    hx_metrics_add_histogram(metrics, group, "read_seconds", &store->counters.transfers.read_seconds[tier],
                             "Time to make one window of cached blocks readable, by the tier that had them.");
}

static void register_disk(hx_metrics *metrics, const hx_store *store)
{
    hx_metric_group group = {0};
    ADD_AS(disk_read_bytes, HX_COUNTER, &store->counters.disk.read_bytes, "Bytes read from the drives.");
    ADD_AS(disk_written_bytes, HX_COUNTER, &store->counters.disk.written_bytes,
           "Bytes written, with headers, padding, the catalog and compaction.");
    ADD_AS(disk_admitted_bytes, HX_COUNTER, &store->counters.transfers.admitted_bytes,
           "Bytes of blocks that reached the disk.");
    ADD_AS(disk_compacted_bytes, HX_COUNTER, &store->counters.disk.compacted_bytes, "Bytes that compaction wrote.");
    ADD_AS(disk_live_bytes, HX_GAUGE, &store->counters.disk.live_bytes, "Bytes of the blocks on disk.");
    ADD_AS(disk_refused_blocks, HX_COUNTER, &store->counters.transfers.refused_blocks,
           "Blocks that the write budget left off the disk.");
    ADD_AS(disk_unloaded_blocks, HX_GAUGE, &store->counters.disk.unloaded_blocks,
           "Blocks on disk whose keys have yet to be loaded after a restart.");
    ADD_AS(disk_errors, HX_COUNTER, &store->counters.disk.errors, "Reads, writes and syncs that failed.");
    ADD_AS(disk_drives_set_aside, HX_GAUGE, &store->counters.disk.quarantined_drives,
           "Drives that take no new blocks because they fail, stall or are full.");
}

static void register_object(hx_metrics *metrics, const hx_bucket_counters *counters)
{
    hx_metric_group group = {.name = "object"};
    ADD(capacity_bytes, HX_GAUGE, "The bucket's budget.");
    ADD(used_bytes, HX_GAUGE, "Room in the bucket that all its servers have taken.");
    ADD(pinned_bytes, HX_GAUGE, "Bytes of the blocks that its named contexts keep, before compression.");
    ADD(blocks, HX_GAUGE, "Blocks in the bucket.");
    ADD(contexts, HX_GAUGE, "Named contexts in the bucket.");
    ADD(hit_blocks, HX_COUNTER, "Blocks that requests read from the bucket.");
    ADD(hit_bytes, HX_COUNTER, "Bytes of the layers that came from the bucket, after decompression.");
    ADD(read_bytes, HX_COUNTER, "The same as they were stored.");
    ADD(admitted_bytes, HX_COUNTER, "Bytes of blocks that reached the bucket, before compression.");
    ADD(written_bytes, HX_COUNTER, "Bytes of the packs that were written, with rewrites.");
    ADD(evicted_blocks, HX_COUNTER, "Blocks that this server evicted from the bucket.");
    ADD(queued_blocks, HX_GAUGE, "About how many blocks wait to be written; 0 once all are.");
    ADD(dropped_blocks, HX_COUNTER, "Blocks that were meant for the bucket and did not reach it.");
    ADD(corrupt_blocks, HX_COUNTER, "Blocks in the bucket that were damaged or missing, and became misses.");
    ADD(pending_deletes, HX_GAUGE, "Deletes that wait for the bucket.");
    ADD(errors, HX_COUNTER, "Reads and writes of the bucket that failed or were too slow.");
    ADD(degraded, HX_GAUGE, "1 while the bucket is passed over.");
}

static void register_store(hx_store *store)
{
    hx_metrics *metrics = &store->metrics;
    hx_metric_group group = {0};
    for (hx_tier tier = HX_DEVICE; tier < HX_TIERS; tier++)
        register_tier(store, tier);
    register_disk(metrics, store);
    if (store->options.object.url)
        register_object(metrics, &store->counters.object);
    store->counters.max_blocks = store->options.max_blocks;
    ADD_AS(blocks, HX_GAUGE, &store->counters.index.blocks, "Blocks in the index.");
    ADD_AS(max_blocks, HX_GAUGE, &store->counters.max_blocks, "The most blocks that the index holds.");
    ADD_AS(deleted_blocks, HX_GAUGE, &store->counters.index.deleted_blocks,
           "Blocks of deleted namespaces that have yet to be removed.");
    ADD_AS(pinned_blocks, HX_GAUGE, &store->counters.index.pinned_blocks,
           "Blocks in memory that calls, loads or writes are using.");
    ADD_AS(dirty_bytes, HX_GAUGE, &store->counters.transfers.dirty_bytes, "Bytes queued for the disk.");
    ADD_AS(running_loads, HX_GAUGE, &store->counters.transfers.running_loads,
           "Copies between tiers that are queued or under way.");
    ADD_AS(contexts, HX_GAUGE, &store->counters.contexts.contexts, "Named contexts.");
    ADD_AS(damaged_contexts, HX_GAUGE, &store->counters.contexts.damaged_contexts,
           "Named contexts whose files could not be read at the start.");
    ADD_AS(missed_blocks, HX_COUNTER, &store->counters.index.missed_blocks,
           "Blocks that requests looked up or asked for, and did not find.");
    ADD_AS(written_blocks, HX_COUNTER, &store->counters.index.written_blocks, "New blocks.");
    ADD_AS(dropped_writes, HX_COUNTER, &store->counters.transfers.dropped_writes,
           "Blocks that were meant for the disk and did not reach it.");
    ADD_AS(corrupt_blocks, HX_COUNTER, &store->counters.disk.corrupt_blocks,
           "Blocks that failed a checksum and became misses.");
    ADD_AS(unrecorded_requests, HX_COUNTER, &store->counters.unrecorded_requests,
           "Requests left out of the trace that is being recorded.");
    ADD_AS(lock_holds, HX_COUNTER, &store->lock.counters.holds, "Times that the index's lock was taken.");
    ADD_AS(lock_held_ns, HX_COUNTER, &store->lock.counters.held_ns, "Time for which the index's lock was held.");
    ADD_AS(lock_longest_hold_ns, HX_GAUGE, &store->lock.counters.longest_hold_ns,
           "The longest hold of the index's lock, with any time that its thread was descheduled.");
}

static void register_usage(hx_metrics *metrics, hx_tier tier, const hx_tenant_usage *counters)
{
    hx_metric_group group = {hx_tier_name(tier), "tier"};
    ADD(capacity_bytes, HX_GAUGE, "The tenant's quota, or the tier's budget.");
    ADD(used_bytes, HX_GAUGE, "Room that counts against it.");
    ADD(hit_blocks, HX_COUNTER, "Blocks that the tenant read from the tier.");
    ADD(hit_bytes, HX_COUNTER, "Bytes that the tenant read from the tier.");
    ADD(evicted_blocks, HX_COUNTER, "The tenant's blocks that were evicted.");
    ADD(pinned_bytes, HX_GAUGE, "Room that the tenant's named contexts keep.");
}

static void register_tenant(hx_tenant *tenant)
{
    const hx_tenant *counters = tenant;
    hx_metrics *metrics = &tenant->metrics;
    hx_metric_group group = {0};
    for (hx_tier tier = HX_DEVICE; tier < HX_TIERS; tier++)
        register_usage(metrics, tier, &tenant->in[tier]);
    ADD(blocks, HX_GAUGE, "The tenant's blocks in the index.");
    ADD(contexts, HX_GAUGE, "The tenant's named contexts.");
    ADD(missed_blocks, HX_COUNTER, "Blocks that the tenant asked for and did not have.");
    ADD(written_blocks, HX_COUNTER, "The tenant's new blocks.");
}

void hx_store_register_metrics(hx_store *store)
{
    register_store(store);
    for (uint32_t i = 0; i < store->options.quota_count; i++)
        register_tenant(&store->tenants.items[i]);
}

const hx_metrics *hx_store_metrics(const hx_store *store)
{
    return &store->metrics;
}

const hx_metrics *hx_store_tenant_metrics(const hx_store *store, const char *tenant)
{
    return &hx_tenant_find(&store->tenants, tenant)->metrics;
}

hx_dram_demand hx_store_dram_demand(const hx_store *store, const char *tenant)
{
    const hx_tenant_usage *own = &hx_tenant_find(&store->tenants, tenant)->in[HX_DRAM];
    uint64_t bytes = own->holdable_bytes, pinned_bytes = own->pinned_bytes;
    const hx_transfer_counters *transfers = &store->counters.transfers;
    return (hx_dram_demand){bytes - HX_MIN(pinned_bytes, bytes), transfers->room_waits,
                            transfers->room_waiters && !transfers->running_loads && !transfers->dirty_bytes};
}
