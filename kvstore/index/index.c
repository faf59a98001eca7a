#include "kvstore/index/index.h"

#include "kvstore/index/block_copy.h"
#include "kvstore/index/block_table.h"
#include "kvstore/index/context_pins.h"
#include "kvstore/index/hit_rate.h"
#include "kvstore/index/private.h"
#include "kvstore/index/request_tracker.h"
#include "kvstore/index/reservation.h"
#include "kvstore/index/slab.h"
#include "kvstore/index/upkeep.h"
#include "tiers/memory/memory_arena.h"

#include <stdlib.h>

/* A block's DRAM is on the node nearest to the devices that will read it. */
static hx_status open_dram(hx_index *index)
{
    const hx_store_options *options = index->options;
    for (uint32_t rank = 0; rank < options->layout.kvp; rank++)
        index->node_of_kvp_rank[rank] =
            options->device_bytes ? hx_gpu_numa_node(options->gpu, rank * options->layout.tpa) : HX_ANY_NODE;
    return hx_dram_open(&(hx_dram_options){options->gpu, hx_dram_or_buffer_bytes(options), hx_memory_nodes_of_process(),
                                           index->node_of_kvp_rank, options->layout.kvp,
                                           .checks_pages = options->dram_bytes > 0},
                        &index->dram);
}

hx_status hx_index_open_memory(hx_index *index)
{
    const hx_store_options *options = index->options;
    index->device_count = hx_device_count(options);
    for (uint32_t device = 0; device < index->device_count; device++)
        HX_TRY(hx_arena_open_device(options->gpu, device, options->device_bytes, &index->devices[device]));
    HX_TRY(open_dram(index));
    return hx_reservations_open(index);
}

size_t hx_index_dram_ranges(const hx_index *index, struct iovec *ranges_out)
{
    return hx_dram_arenas(index->dram, ranges_out);
}

void hx_index_describe_dram(const hx_index *index, char *text_out, size_t size)
{
    hx_dram_describe(index->dram, text_out, size);
}

static hx_status start(hx_index *index)
{
    index->partials_due_ns = INT64_MAX;
    hx_block_copies_init(index);
    index->history = hx_history_create(!index->options->lru || index->options->daily_write_bytes);
    index->recent_keys = hx_recent_keys_create();
    index->policies = calloc(index->tenants->count, sizeof *index->policies);
    if (!index->history || !index->recent_keys || !index->policies)
        return HX_OUT_OF_MEMORY();
    for (uint32_t tenant = 0; tenant < index->tenants->count; tenant++)
        for (hx_tier tier = HX_DEVICE; tier < HX_TIERS; tier++)
            hx_policy_init(&index->policies[tenant][tier], index->options->lru ? HX_POLICY_LRU : HX_POLICY_LEARNED,
                           index->history);
    HX_TRY(hx_key_table_init(&index->pins, sizeof(hx_pin), index->options->max_blocks));
    HX_TRY(hx_block_table_init(index));
    return hx_upkeep_start(index);
}

hx_status hx_index_open(const hx_store_options *options, hx_lock *lock, const hx_tenant_table *tenants,
                        hx_index_counters *counters, hx_index **index_out)
{
    hx_index *index = malloc(sizeof *index);
    if (!index)
        return HX_OUT_OF_MEMORY();
    *index = (hx_index){.lock = lock, .options = options, .tenants = tenants, .counters = counters};
    hx_status status = start(index);
    if (status == HX_OK)
        *index_out = index;
    else
        hx_index_close(index);
    return status;
}

void hx_index_set_disk(hx_index *index, const hx_disk_view *disk)
{
    index->disk = *disk;
}

void hx_index_set_request_listener(hx_index *index, hx_request_listener listener)
{
    index->listener = listener;
}

void hx_index_set_room_listener(hx_index *index, hx_room_listener listener)
{
    index->room_listener = listener;
}

void hx_index_close(hx_index *index)
{
    if (!index)
        return;
    hx_upkeep_stop(index);
    hx_block_table_destroy(index);
    hx_key_table_destroy(&index->pins);
    for (size_t tier = 0; tier < HX_COUNT(index->copies); tier++)
        hx_slab_destroy(&index->copies[tier]);
    hx_tracker_destroy(index);
    hx_reservations_close(index);
    free(index->policies);
    free(index->history);
    free(index->recent_keys);
    for (uint32_t i = 0; i < index->device_count; i++)
        hx_arena_close(index->devices[i]);
    hx_dram_close(index->dram);
    free(index);
}

hx_arena *hx_index_device(const hx_index *index, uint32_t device)
{
    return index->devices[device];
}

uint64_t hx_index_pinned_dram_bytes(const hx_index *index)
{
    return index->pinned_dram_bytes;
}

uint64_t hx_index_named_bytes(const hx_index *index, hx_tier tier)
{
    return index->counters->tiers[tier].pinned_bytes;
}

uint64_t hx_index_offline_epoch(const hx_index *index)
{
    return index->disk.epoch ? index->disk.epoch(index->disk.context) : 0;
}

uint64_t hx_index_ticks(const hx_index *index)
{
    return hx_history_now(index->history);
}
