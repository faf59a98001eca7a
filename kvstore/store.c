/* Opening and closing the store. */
#include "base/size.h"
#include "kvstore/context/context_thread.h"
#include "kvstore/counters.h"
#include "kvstore/events/block_tree.h"
#include "kvstore/events/trace_recorder.h"
#include "kvstore/index/block_copy.h"
#include "kvstore/index/block_table.h"
#include "kvstore/index/hit_rate.h"
#include "kvstore/index/partial.h"
#include "kvstore/index/request_tracker.h"
#include "kvstore/index/reservation.h"
#include "kvstore/namespaces.h"
#include "kvstore/schema/tenant.h"
#include "kvstore/segment/disk.h"
#include "kvstore/transfer/writer.h"

#include <stdio.h>
#include <stdlib.h>

#define DEFAULT_DIRTY_BYTES HX_GIB
#define BOUNCE_BUFFER_BYTES (2 * HX_MAX_BLOCK_BYTES) /* stands in for a DRAM tier that is off */
enum { DRAM_ALIGNMENT = 64, DEFAULT_STALL_MS = 10000 };

const char *hx_tier_name(hx_tier tier)
{
    static const char *const names[] = {"device", "dram", "disk"};
    return names[tier];
}

const char *hx_tier_flag(hx_tier tier)
{
    static const char *const flags[] = {"--device-mem", "--dram", "--disk"};
    return flags[tier];
}

static uint32_t device_count(const hx_store_options *options)
{
    return options->device_bytes ? options->layout.kvp * options->layout.tpa : 0;
}

static hx_status check_budgets(const hx_store_options *options)
{
    if (!options->device_bytes && !options->dram_bytes && !options->disk_bytes)
        return HX_FAIL(HX_INVALID, "every tier is off; give --device-mem, --dram or --disk a size");
    if (options->device_bytes && (!options->gpu || device_count(options) != hx_gpu_devices(options->gpu)))
        return HX_FAIL(HX_INVALID, "a device tier needs one device for each of the layout's ranks");
    if (options->attend_in_dram && options->device_bytes && !hx_gpu_is_coherent(options->gpu))
        return HX_FAIL(HX_UNSUPPORTED, "--attend-in-dram needs a coherent link to the host, as on Grace; leave it out");
    if (options->attend_in_dram && (!options->dram_bytes || options->layout.tpa > 1))
        return HX_FAIL(HX_INVALID, "--attend-in-dram needs --dram, and --tpa 1 since DRAM holds whole blocks");
    uint64_t host = hx_host_memory_bytes();
    if (options->dram_bytes > host)
        return HX_FAIL(HX_INVALID, "--dram %s is more than this host's %s; lower it or add --disk",
                       hx_size_format(options->dram_bytes).text, hx_size_format(host).text);
    if (options->device_bytes && hx_gpu_uses_host_memory(options->gpu) &&
        options->device_bytes > (host - options->dram_bytes) / device_count(options))
        return HX_FAIL(HX_INVALID,
                       "--device-mem %s on %u CPU rank%s and --dram %s are more than this host's %s; "
                       "lower them",
                       hx_size_format(options->device_bytes).text, device_count(options),
                       device_count(options) == 1 ? "" : "s", hx_size_format(options->dram_bytes).text,
                       hx_size_format(host).text);
    return HX_OK;
}

static void register_metrics(hx_store *store)
{
    hx_store_counters *counters = &store->counters;
    hx_counters_register(store);
    counters->tiers[HX_DEVICE].capacity_bytes = store->options.device_bytes * device_count(&store->options);
    counters->tiers[HX_DRAM].capacity_bytes = store->options.dram_bytes;
    counters->tiers[HX_DISK].capacity_bytes = store->options.disk_bytes;
}

static hx_size_text budget_text(uint64_t bytes)
{
    return bytes ? hx_size_format(bytes) : (hx_size_text){"off"};
}

static void describe(hx_store *store)
{
    const hx_store_options *options = &store->options;
    char ranks[16] = "";
    if (device_count(options) > 1)
        snprintf(ranks, sizeof ranks, " x %u", device_count(options));
    int length = snprintf(store->description, sizeof store->description, "device %s%s, dram %s, disk %s",
                          budget_text(options->device_bytes).text, ranks, budget_text(options->dram_bytes).text,
                          budget_text(options->disk_bytes).text);
    char others[32] = "";
    if (store->disk && store->disk->drive_count > 1)
        snprintf(others, sizeof others, " and %u more", store->disk->drive_count - 1);
    if (store->disk)
        snprintf(store->description + length, sizeof store->description - (size_t)length, " in %.300s%s (%s)",
                 options->data_dirs[0], others, store->disk->drives[0].arena->method);
}

static int node_of_kvp_rank(const hx_store_options *options, uint32_t kvp_rank)
{
    bool matters = options->device_bytes && options->dram_bytes;
    return matters ? hx_gpu_numa_node(options->gpu, kvp_rank * options->layout.tpa) : HX_ANY_NODE;
}

/* A block's DRAM is on the node nearest to the devices that will read it. Nodes share the budget as they do ranks. */
static hx_status open_dram(hx_store *store)
{
    const hx_store_options *options = &store->options;
    uint64_t bytes = store->dram_bytes;
    uint32_t kvp = options->layout.kvp;
    bool served[HX_MAX_DEVICES] = {false};
    for (uint32_t rank = 0; rank < kvp; rank++) {
        int node = node_of_kvp_rank(options, rank);
        uint32_t ranks = 0;
        for (uint32_t other = rank; other < kvp; other++) {
            if (!served[other] && node_of_kvp_rank(options, other) == node) {
                served[other] = true;
                store->dram_of_kvp_rank[other] = store->memory_count;
                ranks++;
            }
        }
        if (ranks)
            HX_TRY(hx_arena_open_dram(options->gpu, node, HX_MAX(bytes * ranks / kvp, 1), DRAM_ALIGNMENT,
                                      &store->memories[store->memory_count++]));
    }
    return HX_OK;
}

static hx_status open_tiers(hx_store *store)
{
    const hx_store_options *options = &store->options;
    HX_TRY(hx_index_init(store));
    hx_block_copies_init(store);
    /* The disk comes first, as a locked directory is the likeliest failure and device memory the slowest to get. */
    if (options->disk_bytes)
        HX_TRY(hx_disk_open(store));
    store->device_count = store->memory_count = device_count(options);
    for (uint32_t device = 0; device < store->device_count; device++)
        HX_TRY(hx_arena_open_device(options->gpu, device, options->device_bytes, &store->memories[device]));
    HX_TRY(open_dram(store));
    HX_TRY(hx_reservations_open(store));
    return hx_context_thread_start(store);
}

static hx_status start_eviction(hx_store *store)
{
    const hx_store_options *options = &store->options;
    store->history = hx_history_create();
    store->recent_keys = hx_recent_keys_create();
    if (!store->history || !store->recent_keys)
        return HX_OUT_OF_MEMORY();
    HX_TRY(hx_tenants_open(store));
    return options->trace_path
               ? hx_recorder_open(options->trace_path, &store->counters.unrecorded_requests, &store->recorder)
               : HX_OK;
}

hx_status hx_store_open(const hx_store_options *options, hx_store **store_out)
{
    hx_store_options full = *options;
    if (!options->device_bytes || !options->layout.kvp)
        full.layout = (hx_layout){1, 1};
    full.max_blocks = options->max_blocks ? options->max_blocks : HX_DEFAULT_MAX_BLOCKS;
    full.dirty_bytes = options->dirty_bytes ? options->dirty_bytes : DEFAULT_DIRTY_BYTES;
    full.stall_ms = options->stall_ms ? options->stall_ms : DEFAULT_STALL_MS;
    HX_TRY(check_budgets(&full));
    hx_store *store = malloc(sizeof *store);
    if (!store)
        return HX_OUT_OF_MEMORY();
    *store = (hx_store){.mutex = PTHREAD_MUTEX_INITIALIZER, .changed = PTHREAD_COND_INITIALIZER, .options = full};
    store->dram_bytes = full.dram_bytes ? full.dram_bytes : BOUNCE_BUFFER_BYTES;
    hx_list_init(&store->names);
    hx_list_init(&store->partials);
    register_metrics(store);
    hx_status status = start_eviction(store);
    if (status == HX_OK)
        status = hx_event_logs_open(store);
    if (status == HX_OK)
        status = open_tiers(store);
    if (status != HX_OK) {
        hx_store_close(store);
        return status;
    }
    describe(store);
    memset(store->options.data_dirs, 0, sizeof store->options.data_dirs); /* the caller's */
    *store_out = store;
    return HX_OK;
}

static bool await_loads(hx_store *store, int64_t deadline_ns)
{
    while (store->counters.running_loads && hx_store_wait(store, deadline_ns))
        continue;
    return !store->counters.running_loads;
}

hx_status hx_store_flush(hx_store *store, int64_t deadline_ns)
{
    hx_store_lock(store);
    hx_status status = hx_writer_sync(store, true, deadline_ns);
    if (status == HX_OK && !await_loads(store, deadline_ns))
        status = HX_FAIL(HX_TIMEOUT, "copies between tiers did not finish before the deadline");
    hx_store_unlock(store);
    return status;
}

void hx_store_close(hx_store *store)
{
    if (!store)
        return;
    hx_context_thread_stop(store);
    hx_store_lock(store);
    await_loads(store, INT64_MAX); /* their memory cannot be freed any sooner */
    hx_partials_expire(store, INT64_MAX);
    hx_store_unlock(store);
    hx_disk_close(store);
    hx_event_logs_close(store);
    hx_index_destroy(store);
    hx_names_destroy(store);
    for (size_t tier = 0; tier < HX_COUNT(store->copies); tier++)
        hx_slab_destroy(&store->copies[tier]);
    hx_tracker_destroy(store);
    hx_recorder_close(store->recorder);
    hx_reservations_close(store);
    free(store->tenants);
    free(store->history);
    free(store->recent_keys);
    for (uint32_t i = 0; i < store->memory_count; i++)
        hx_arena_close(store->memories[i]);
    free(store);
}

const hx_metrics *hx_store_metrics(const hx_store *store)
{
    return &store->metrics;
}

const char *hx_store_describe(const hx_store *store)
{
    return store->description;
}
