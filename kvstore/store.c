/* Opens the store's parts in order, wires them together, and closes them. */
#include "kvstore/store.h"

#include "base/size.h"
#include "kvstore/context/context_thread.h"
#include "kvstore/context/contexts.h"
#include "kvstore/context/named_context.h"
#include "kvstore/delete_listener.h"
#include "kvstore/events/block_tree.h"
#include "kvstore/events/trace_recorder.h"
#include "kvstore/index/context_pins.h"
#include "kvstore/index/index.h"
#include "kvstore/index/upkeep.h"
#include "kvstore/index/victim_scan.h"
#include "kvstore/policy/history.h"
#include "kvstore/private.h"
#include "kvstore/schema/index_size.h"
#include "kvstore/segment/disk.h"
#include "kvstore/segment/loader.h"
#include "kvstore/transfer/transfers.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { DEFAULT_STALL_MS = 10000, DEFAULT_BLOCKS_BEFORE_SERVING = 1 << 22 };

static hx_status check_budgets(const hx_store_options *options)
{
    if (!options->device_bytes && !options->dram_bytes && !options->disk_bytes)
        return HX_FAIL(HX_INVALID, "every tier is off; give --device-mem, --dram or --disk a size");
    if (options->device_bytes && (!options->gpu || hx_device_count(options) != hx_gpu_devices(options->gpu)))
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
        options->device_bytes > (host - options->dram_bytes) / hx_device_count(options))
        return HX_FAIL(HX_INVALID,
                       "--device-mem %s on %u CPU rank%s and --dram %s are more than this host's %s; "
                       "lower them",
                       hx_size_format(options->device_bytes).text, hx_device_count(options),
                       hx_device_count(options) == 1 ? "" : "s", hx_size_format(options->dram_bytes).text,
                       hx_size_format(host).text);
    return HX_OK;
}

static uint64_t host_bytes_beside_budgets(const hx_store_options *options)
{
    bool on_host = options->device_bytes && hx_gpu_uses_host_memory(options->gpu);
    return hx_host_memory_bytes() - options->dram_bytes - (on_host ? hx_tier_capacity(options, HX_DEVICE) : 0);
}

static hx_size_text budget_text(uint64_t bytes)
{
    return bytes ? hx_size_format(bytes) : (hx_size_text){"off"};
}

static void describe(hx_store *store)
{
    const hx_store_options *options = &store->options;
    char ranks[16] = "";
    if (hx_device_count(options) > 1)
        snprintf(ranks, sizeof ranks, " x %u", hx_device_count(options));
    int length = snprintf(store->description, sizeof store->description, "device %s%s, dram %s, disk %s",
                          budget_text(options->device_bytes).text, ranks, budget_text(options->dram_bytes).text,
                          budget_text(options->disk_bytes).text);
    char others[32] = "";
    uint32_t drives = store->disk ? hx_disk_sizes_of(store->disk).drive_count : 0;
    if (drives > 1)
        snprintf(others, sizeof others, " and %u more", drives - 1);
    if (store->disk)
        snprintf(store->description + length, sizeof store->description - (size_t)length, " in %.300s%s (%s)",
                 options->data_dirs[0], others, hx_disk_io_method(store->disk));
    char pages[80];
    size_t used = strlen(store->description);
    if (options->object.url)
        snprintf(store->description + used, sizeof store->description - used, ", object %s in %.100s",
                 hx_size_format(options->object.bytes).text, options->object.url);
    used = strlen(store->description);
    if (options->dram_bytes && !options->inspector) {
        hx_index_describe_dram(store->index, pages, sizeof pages);
        snprintf(store->description + used, sizeof store->description - used, "; dram is on %s", pages);
    }
}

static void record_request(void *recorder, const hx_path_keys *keys, size_t token_count, bool last, uint64_t *number)
{
    hx_recorder_note(recorder, keys, token_count, last, number);
}

static hx_status open_index(hx_store *store)
{
    const hx_store_options *options = &store->options;
    HX_TRY(hx_index_open(options, &store->lock, &store->tenants, &store->counters.index, &store->index));
    if (options->trace_path) {
        HX_TRY(hx_recorder_open(options->trace_path, &store->counters.unrecorded_requests, &store->recorder));
        hx_index_set_request_listener(store->index, (hx_request_listener){record_request, store->recorder});
    }
    return hx_event_logs_open(options, &store->lock, store->index, &store->event_logs);
}

static hx_status tell_delete_listener(void *context, const hx_deletion *deletion, int64_t deadline_ns)
{
    hx_store *store = context;
    hx_delete_listener *listener = store->options.delete_listener;
    return listener->tell(listener, store, deletion, deadline_ns);
}

static hx_status open_transfers(hx_store *store)
{
    hx_transfer_setup setup = {.options = &store->options,
                               .lock = &store->lock,
                               .counters = &store->counters.transfers,
                               .disk_counters = &store->counters.disk,
                               .index = store->index,
                               .disk = store->disk,
                               .on_delete = store->options.delete_listener ? tell_delete_listener : NULL,
                               .context = store};
    return hx_transfers_open(&setup, &store->transfers);
}

static hx_status open_contexts(hx_store *store)
{
    hx_context_setup setup = {.options = &store->options,
                              .lock = &store->lock,
                              .counters = &store->counters.contexts,
                              .names = &store->names,
                              .index = store->index,
                              .transfers = store->transfers,
                              .disk = store->disk};
    HX_TRY(hx_contexts_open(&setup, &store->contexts));
    hx_transfers_set_naming(store->transfers, hx_contexts_naming(store->contexts));
    return HX_OK;
}

/* Names come from the catalog, then contexts pin their blocks, and only then do the blocks come. */
static hx_status open_parts(hx_store *store)
{
    const hx_store_options *options = &store->options;
    HX_TRY(hx_tenant_table_open(&store->tenants, options));
    hx_store_register_metrics(store);
    HX_TRY(open_index(store));
    if (options->disk_bytes)
        HX_TRY(hx_disk_open(options, &store->lock, &store->names, &store->counters.disk, &store->disk));
    HX_LIST_EACH (link, &store->names.list)
        hx_event_logs_attach(store->event_logs, HX_CONTAINER(link, hx_name, link));
    HX_TRY(open_transfers(store));
    HX_TRY(open_contexts(store));
    HX_TRY(hx_pins_check_index(store->index));
    if (store->disk)
        HX_TRY(hx_disk_recover(store->disk, hx_index_named_bytes(store->index, HX_DISK),
                               hx_pins_limit(store->index, HX_DISK)));
    if (store->disk && !options->inspector)
        HX_TRY(hx_transfers_start(store->transfers));
    /* After the disk, as a locked directory is the likeliest failure and device memory the slowest to get. */
    HX_TRY(hx_index_open_memory(store->index));
    describe(store);
    HX_TRY(hx_loader_start(store->disk));
    if (options->object.url) /* before any context can expire */
        HX_TRY(hx_object_tier_open(store, &store->object));
    return hx_context_thread_start(store->contexts);
}

hx_status hx_store_open(const hx_store_options *options, hx_store **store_out)
{
    hx_store_options full = *options;
    if (!options->device_bytes || !options->layout.kvp)
        full.layout = (hx_layout){1, 1};
    if (!options->most_blocks_before_serving)
        full.most_blocks_before_serving = DEFAULT_BLOCKS_BEFORE_SERVING;
    full.dirty_bytes = options->dirty_bytes ? options->dirty_bytes : hx_transfers_default_dirty_bytes(&full);
    full.stall_ms = options->stall_ms ? options->stall_ms : DEFAULT_STALL_MS;
    HX_TRY(check_budgets(&full));
    HX_TRY(hx_index_choose_size(&full, host_bytes_beside_budgets(&full), hx_host_memory_bytes()));
    hx_store *store = malloc(sizeof *store);
    if (!store)
        return HX_OUT_OF_MEMORY();
    *store = (hx_store){.lock = HX_LOCK_INIT, .options = full};
    hx_names_init(&store->names, &store->tenants);
    hx_status status = open_parts(store);
    if (status != HX_OK) {
        hx_store_close(store);
        return status;
    }
    memset(store->options.data_dirs, 0, sizeof store->options.data_dirs); /* the caller's, as is the next */
    store->options.quotas = NULL;
    *store_out = store;
    return HX_OK;
}

void hx_store_close(hx_store *store)
{
    if (!store)
        return;
    hx_loader_stop(store->disk);
    hx_context_thread_stop(store->contexts);
    hx_object_tier_close(store->object);
    hx_upkeep_stop(store->index);
    bool served = hx_transfers_stop(store->transfers);
    hx_contexts_close(store->contexts);
    hx_upkeep_drop_copies(store->index);
    hx_disk_close(store->disk, served);
    hx_transfers_close(store->transfers);
    hx_event_logs_close(store->event_logs);
    hx_index_close(store->index);
    hx_names_destroy(&store->names);
    hx_recorder_close(store->recorder);
    hx_tenant_table_close(&store->tenants);
    free(store);
}

hx_status hx_store_flush(hx_store *store, int64_t deadline_ns)
{
    return hx_transfers_flush(store->transfers, deadline_ns);
}

hx_status hx_store_await_loaded(hx_store *store, int64_t deadline_ns)
{
    hx_lock_acquire(&store->lock);
    hx_status status = hx_loader_await(store->disk, deadline_ns);
    hx_lock_release(&store->lock);
    return status;
}

void hx_store_evict_all(hx_store *store, hx_tier tier)
{
    hx_lock_acquire(&store->lock);
    hx_victims_evict_all(store->index, tier);
    hx_lock_release(&store->lock);
}

hx_health hx_store_health(hx_store *store, hx_tier tier)
{
    hx_health health = hx_transfers_health(store->transfers, tier);
    health.loading = tier == HX_DISK && store->counters.disk.unloaded_blocks;
    return health;
}

hx_event_log *hx_store_event_log(hx_store *store, size_t number)
{
    return hx_event_logs_at(store->event_logs, number);
}

void hx_store_describe_memory(const hx_store *store, hx_store_memory *memory_out)
{
    memory_out->count = hx_index_dram_ranges(store->index, memory_out->ranges);
    memory_out->is_pinned = store->options.gpu && !hx_gpu_uses_host_memory(store->options.gpu);
    memory_out->has_disk = store->disk != NULL;
}

const char *hx_store_describe(const hx_store *store)
{
    return store->description;
}

uint64_t hx_store_default_disk_bytes(const char *const *data_dirs)
{
    return hx_disk_default_bytes(data_dirs);
}
