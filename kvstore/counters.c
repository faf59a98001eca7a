#include "kvstore/counters.h"

#include "kvstore/schema/tenant.h"

#define ADD(field, type, help) hx_metrics_add(metrics, group, #field, type, &counters->field, help)

static void register_tier(hx_metrics *metrics, hx_tier tier, const hx_tier_counters *counters)
{
    hx_metric_group group = {hx_tier_name(tier), "tier"};
    ADD(capacity_bytes, HX_GAUGE, "The tier's budget.");
    ADD(used_bytes, HX_GAUGE, "Room that is taken.");
    ADD(blocks, HX_GAUGE, "Blocks that the tier holds.");
    ADD(hit_blocks, HX_COUNTER, "Blocks that requests read, by the fastest tier that had them.");
    ADD(hit_bytes, HX_COUNTER, "Bytes of the layers that were read, by the fastest tier that had them.");
    ADD(evicted_blocks, HX_COUNTER, "Blocks that were evicted.");
    ADD(pinned_bytes, HX_GAUGE, "Room that named contexts keep.");
    ADD(degraded, HX_GAUGE, "1 while some of the tier is set aside.");
    hx_metrics_add_histogram(metrics, group, "read_seconds", &counters->read_seconds,
                             "Time to make one window of cached blocks readable, by the tier that had them.");
}

static void register_disk(hx_metrics *metrics, const hx_store_counters *counters)
{
    hx_metric_group group = {0};
    ADD(disk_read_bytes, HX_COUNTER, "Bytes read from the drives.");
    ADD(disk_written_bytes, HX_COUNTER, "Bytes written, with headers, padding, the catalog and compaction.");
    ADD(disk_admitted_bytes, HX_COUNTER, "Bytes of blocks that reached the disk.");
    ADD(disk_compacted_bytes, HX_COUNTER, "Bytes that compaction wrote.");
    ADD(disk_live_bytes, HX_GAUGE, "Bytes of the blocks on disk.");
    ADD(disk_refused_blocks, HX_COUNTER, "Blocks that the write budget left off the disk.");
    ADD(disk_errors, HX_COUNTER, "Reads, writes and syncs that failed.");
    hx_metrics_add(metrics, group, "disk_drives_set_aside", HX_GAUGE, &counters->quarantined_drives,
                   "Drives that take no new blocks because they fail, stall or are full.");
}

void hx_counters_register(hx_store *store)
{
    const hx_store_counters *counters = &store->counters;
    hx_metrics *metrics = &store->metrics;
    hx_metric_group group = {0};
    for (hx_tier tier = HX_DEVICE; tier < HX_TIERS; tier++)
        register_tier(metrics, tier, &counters->tiers[tier]);
    register_disk(metrics, counters);
    ADD(blocks, HX_GAUGE, "Blocks in the index.");
    ADD(pinned_blocks, HX_GAUGE, "Blocks in memory that calls, loads or writes are using.");
    ADD(dirty_bytes, HX_GAUGE, "Bytes queued for the disk.");
    ADD(running_loads, HX_GAUGE, "Copies between tiers that are queued or under way.");
    ADD(contexts, HX_GAUGE, "Named contexts.");
    ADD(damaged_contexts, HX_GAUGE, "Named contexts whose files could not be read at the start.");
    ADD(missed_blocks, HX_COUNTER, "Blocks that requests looked up or asked for, and did not find.");
    ADD(written_blocks, HX_COUNTER, "New blocks.");
    ADD(dropped_writes, HX_COUNTER, "Blocks that were meant for the disk and did not reach it.");
    ADD(corrupt_blocks, HX_COUNTER, "Blocks that failed a checksum and became misses.");
    ADD(unrecorded_requests, HX_COUNTER, "Requests left out of the trace that is being recorded.");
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

void hx_counters_register_tenant(hx_tenant *tenant)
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
