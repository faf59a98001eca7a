#include "kvstore/transfer/lease.h"

#include "kvstore/index/block.h"
#include "kvstore/index/block_copy.h"
#include "kvstore/index/hit_rate.h"
#include "kvstore/index/index.h"
#include "kvstore/index/lookup.h"
#include "kvstore/segment/segment.h"
#include "kvstore/transfer/chain.h"
#include "kvstore/transfer/disk_blocks.h"
#include "kvstore/transfer/load.h"
#include "kvstore/transfer/load_start.h"
#include "kvstore/transfer/private.h"
#include "kvstore/transfer/remote.h"

#include <assert.h>
#include <stdlib.h>

/* A window on memory is short, so that a stalled client pins little. One on disk is a whole segment where there is
 * room, since a segment is stored layer by layer and any part of it takes smaller reads. */
#define MEMORY_WINDOW_BYTES (4 * HX_MIB)
#define DISK_WINDOW_BYTES (32 * HX_MIB)
enum { MAX_WINDOW_BLOCKS = 1024, REMOTE_WINDOWS = 4 };
enum { MIN_WINDOWS_IN_DRAM = 8, IN_FLIGHT_SHARE = 8 };
/* The pool's room also comes free when a fetch ends that nobody wants any more, and nothing tells of that. */
enum { FETCH_RETRY_MS = 100 };
/* Each connection to a bucket is slow, so a cursor keeps this many times more on its way from there. */
enum { BUCKET_READS_A_FETCH = 4 };

struct hx_lease {
    hx_transfers *transfers;
    hx_range layers;
    uint32_t arrived_layers;
    size_t count;
    size_t readable;
    hx_fetch *fetch;             /* if the blocks come from a pool, into the bytes below and no copy */
    hx_bucket_read *bucket_read; /* or likewise from the bucket */
    const char *fetched;
    size_t layer_bytes;
    hx_block_copy *copies[];
};

static bool is_fetched(const hx_lease *lease)
{
    return lease->fetch || lease->bucket_read;
}

static hx_status start(const hx_load_request *request, hx_lease **lease_out)
{
    hx_lease *lease = calloc(1, sizeof *lease + request->blocks.count * sizeof(hx_block_copy *));
    if (!lease)
        return HX_OUT_OF_MEMORY();
    hx_match match;
    hx_status status = hx_load_prefix(request, lease->copies, &match);
    if (status != HX_OK) {
        free(lease);
        return status;
    }
    lease->transfers = transfers_of(request->chain);
    lease->layers = request->layers.count ? request->layers : (hx_range){0, request->chain->space->spec.layers};
    lease->count = match.blocks;
    *lease_out = lease;
    return HX_OK;
}

static hx_range clip(const hx_chain *chain, size_t first, size_t count)
{
    first = HX_MIN(first, hx_chain_blocks(chain));
    return (hx_range){(uint32_t)first, (uint32_t)HX_MIN(count, hx_chain_blocks(chain) - first)};
}

hx_status hx_lease_start(const hx_chain *chain, size_t first_block, size_t max_blocks, int64_t deadline_ns,
                         hx_lease **lease_out)
{
    hx_transfers *transfers = transfers_of(chain);
    hx_load_request request = {chain, HX_DRAM, clip(chain, first_block, max_blocks), .deadline_ns = deadline_ns};
    hx_lock_acquire(transfers->lock);
    hx_status status = start(&request, lease_out);
    hx_lock_release(transfers->lock);
    return status;
}

size_t hx_chain_windows(const hx_chain *chain)
{
    hx_transfers *transfers = transfers_of(chain);
    if (chain->uses_remote)
        return REMOTE_WINDOWS;
    return transfers->disk ? 2 * (size_t)transfers->sizes.drive_count : 2;
}

/* The leading blocks that make one window, when it reads that many layers of those on disk. */
static hx_range window_of(const hx_chain *chain, hx_range blocks, uint32_t layers)
{
    const hx_transfers *transfers = transfers_of(chain);
    const hx_namespace_spec *spec = &chain->space->spec;
    uint64_t own_bytes = hx_tenant_dram_bytes(transfers->options, chain->space->tenant);
    uint64_t room =
        HX_MIN(hx_dram_or_buffer_bytes(transfers->options) - hx_index_pinned_dram_bytes(transfers->index), own_bytes);
    uint64_t short_bytes = HX_MIN(MEMORY_WINDOW_BYTES, own_bytes / MIN_WINDOWS_IN_DRAM);
    uint64_t share = room / (hx_chain_windows(chain) + 1);
    uint64_t most = HX_MIN(HX_MAX(share, short_bytes), DISK_WINDOW_BYTES), held = 0, ready = 0;
    uint32_t count = 0, at_segment_start = 0;
    for (const hx_segment *last_segment = NULL; count < HX_MIN(blocks.count, MAX_WINDOW_BLOCKS); count++) {
        const hx_block *block = hx_chain_block(chain, blocks.first + count);
        if (!block)
            return (hx_range){blocks.first, HX_MAX(count, 1)};
        const hx_segment *segment = hx_block_tier(block) == HX_DISK ? hx_block_segment(block) : NULL;
        at_segment_start = segment && segment == last_segment ? at_segment_start : count;
        last_segment = segment;
        held += hx_spec_layer_bytes(spec) * (segment ? layers : spec->layers);
        ready += segment ? 0 : hx_spec_layer_bytes(spec) * layers;
        if (count && (ready > short_bytes || held > most))
            return (hx_range){blocks.first, at_segment_start ? at_segment_start : count};
    }
    return (hx_range){blocks.first, count};
}

/* HX_NOT_FOUND if there is no pool, and the bucket lacks the first block. */
static hx_status start_fetch(const hx_chain *chain, hx_range blocks, hx_range layers, hx_lease **lease_out)
{
    hx_transfers *transfers = transfers_of(chain);
    hx_lease *lease = malloc(sizeof *lease);
    if (!lease)
        return HX_OUT_OF_MEMORY();
    *lease =
        (hx_lease){.transfers = transfers, .layers = layers, .layer_bytes = hx_spec_layer_bytes(&chain->space->spec)};
    hx_status status =
        chain->uses_bucket ? hx_chain_read_bucket(chain, &blocks, layers, &lease->bucket_read) : HX_NOT_FOUND;
    lease->count = blocks.count;
    if (status == HX_NOT_FOUND && chain->uses_remote)
        status = transfers->remote->fetch(transfers->cluster, chain, blocks, layers, &lease->fetch, &lease->count);
    if (status == HX_OK && !route_of(chain)->target)
        hx_note_pulled(chain, (hx_range){blocks.first, (uint32_t)lease->count});
    if (status == HX_OK)
        *lease_out = lease;
    else
        free(lease);
    return status;
}

static hx_status await_fetch(const hx_chain *chain, hx_range blocks, hx_range layers, int64_t deadline_ns,
                             hx_lease **lease_out)
{
    hx_transfers *transfers = transfers_of(chain);
    hx_status status;
    transfers->fetch_waiters++;
    while ((status = start_fetch(chain, blocks, layers, lease_out)) == HX_BUSY) {
        transfers->counters->room_waits++;
        hx_lock_acquire(transfers->lock);
        int64_t retry_ns = hx_deadline_in_ms(FETCH_RETRY_MS);
        bool waited = hx_wait_queue_wait(&transfers->fetch_room, transfers->lock, HX_MIN(deadline_ns, retry_ns));
        hx_lock_release(transfers->lock);
        if (!waited)
            break;
    }
    transfers->fetch_waiters--;
    return status;
}

static bool is_here(const hx_chain *chain, size_t depth)
{
    const hx_block *block = chain->remote_only ? NULL : hx_chain_block(chain, depth);
    return block && (hx_block_tier(block) != HX_DISK || !hx_block_is_offline(chain->index, block));
}

static hx_status start_window(const hx_chain *chain, hx_range blocks, hx_range layers, bool waits_for_leases,
                              int64_t deadline_ns, hx_lease **lease_out)
{
    hx_transfers *transfers = transfers_of(chain);
    const hx_namespace_spec *spec = &chain->space->spec;
    HX_TRY(hx_slice_check(spec, &(hx_slice){layers, {0, spec->kv_heads}}));
    blocks = clip(chain, blocks.first, blocks.count);
    hx_lock_acquire(transfers->lock);
    if ((chain->uses_remote || chain->uses_bucket) && blocks.count && !is_here(chain, blocks.first)) {
        hx_lock_release(transfers->lock);
        hx_status status = start_fetch(chain, blocks, layers, lease_out);
        if (status == HX_BUSY && waits_for_leases)
            status = await_fetch(chain, blocks, layers, deadline_ns, lease_out);
        if (status != HX_NOT_FOUND || chain->uses_remote)
            return status;
        hx_lock_acquire(transfers->lock);
    }
    blocks = window_of(chain, blocks, layers.count);
    hx_status status = start(&(hx_load_request){chain, HX_DRAM, blocks, layers, .deadline_ns = deadline_ns,
                                                .waits_for_leases = waits_for_leases},
                             lease_out);
    hx_lock_release(transfers->lock);
    return status;
}

hx_status hx_lease_start_window(const hx_chain *chain, hx_range blocks, hx_range layers, int64_t deadline_ns,
                                hx_lease **lease_out)
{
    return start_window(chain, blocks, layers, false, deadline_ns, lease_out);
}

hx_status hx_lease_await_window(const hx_chain *chain, hx_range blocks, hx_range layers, int64_t deadline_ns,
                                hx_lease **lease_out)
{
    return start_window(chain, blocks, layers, true, deadline_ns, lease_out);
}

/* Blocks that another reader has pinned, such as another rank, cost nothing more. */
static uint32_t count_prefix(const hx_chain *chain, hx_range blocks, uint32_t layers, hx_tier slowest)
{
    const hx_transfers *transfers = transfers_of(chain);
    const hx_namespace_spec *spec = &chain->space->spec;
    const hx_tenant *tenant = chain->space->tenant;
    const hx_tenant_usage *usage = &tenant->in[HX_DRAM];
    uint64_t own_bytes = hx_tenant_dram_bytes(transfers->options, tenant);
    int64_t tenant_room = ((int64_t)own_bytes - (int64_t)usage->pinned_bytes) / 2 - (int64_t)usage->held_bytes;
    int64_t tier_room = (int64_t)(hx_dram_or_buffer_bytes(transfers->options) / 2) -
                        (int64_t)hx_index_pinned_dram_bytes(transfers->index);
    int64_t room = HX_MAX(HX_MIN(tenant_room, tier_room), 0);
    uint32_t count = 0;
    for (; count < blocks.count && is_here(chain, blocks.first + count); count++, hx_lock_yield(transfers->lock)) {
        const hx_block *block = hx_chain_block(chain, blocks.first + count);
        const hx_block_copy *copy = hx_block_in(block, HX_DRAM);
        bool needs_read = !block->in_memory;
        if (!copy || (!copy->pins && !(block->named >> HX_DRAM & 1)))
            room -= (int64_t)(hx_spec_layer_bytes(spec) * (needs_read ? layers : spec->layers));
        if (room < 0 || (needs_read && slowest != HX_DISK))
            break;
    }
    return count;
}

hx_lease *hx_lease_start_prefix(const hx_chain *chain, hx_range blocks, hx_range layers, hx_tier slowest)
{
    hx_transfers *transfers = transfers_of(chain);
    hx_lease *lease = NULL;
    hx_lock_acquire(transfers->lock);
    blocks.count = count_prefix(chain, blocks, layers.count, slowest);
    if (blocks.count)
        (void)start(&(hx_load_request){chain, HX_DRAM, blocks, .layers = layers}, &lease);
    hx_lock_release(transfers->lock);
    return lease;
}

uint64_t hx_chain_in_flight_bytes(const hx_chain *chain)
{
    return hx_tenant_dram_bytes(transfers_of(chain)->options, chain->space->tenant) / IN_FLIGHT_SHARE;
}

size_t hx_lease_runs(const hx_lease *lease)
{
    size_t runs = 0;
    uintptr_t last_end = 0;
    for (size_t i = 0; i < lease->count; i++) {
        hx_scatter bytes = hx_block_copy_bytes(lease->copies[i]);
        runs += bytes.later_count || (uintptr_t)bytes.bytes - last_end >= HX_DISK_ALIGNMENT;
        last_end = (uintptr_t)bytes.bytes + bytes.size;
    }
    return runs;
}

uint64_t hx_lease_progress(const hx_lease *lease)
{
    hx_lock *lock = lease->transfers->lock;
    size_t first = 0;
    hx_lock_acquire(lock);
    for (; first < lease->count && !lease->copies[first]->load; hx_lock_yield(lock))
        first++;
    const hx_load *load = first < lease->count ? lease->copies[first]->load : NULL;
    uint64_t progress = (uint64_t)first << 32;
    for (uint32_t layer = 0; load && layer < load->layers.count; layer++)
        progress += load->progress[load->layers.first + layer].queued;
    hx_lock_release(lock);
    return progress;
}

size_t hx_lease_window_shares(const hx_lease *lease)
{
    size_t shares = hx_div_up(lease->count * lease->layers.count * lease->layer_bytes, HX_FETCH_WINDOW_BYTES);
    if (lease->bucket_read)
        return hx_div_up(shares, BUCKET_READS_A_FETCH);
    return lease->fetch ? HX_MIN(shares, HX_WINDOW_SHARES) : HX_WINDOW_SHARES;
}

size_t hx_lease_blocks(const hx_lease *lease)
{
    return lease->count;
}

/* For its first `layers`. Waiting for the last is waiting for the loads to end. */
static hx_status await_layers(hx_lease *lease, uint32_t layers, int64_t deadline_ns)
{
    size_t count = lease->arrived_layers ? lease->readable : lease->count, ready = count;
    if (layers == lease->layers.count)
        ready = hx_load_await(lease->transfers, lease->copies, count, deadline_ns);
    for (uint32_t layer = lease->arrived_layers; layers < lease->layers.count && layer < layers; layer++)
        ready = hx_load_await_layer(lease->transfers, lease->copies, ready, lease->layers.first + layer, deadline_ns);
    if (ready < count && !lease->copies[ready]->failed)
        return HX_FAIL(HX_TIMEOUT, "the blocks did not load before the deadline");
    lease->readable = ready;
    /* A block that this wait had passed may have failed a later layer since, which the next wait must see. */
    lease->arrived_layers = lease->layers.count;
    for (size_t i = 0; i < ready; i++)
        if (lease->copies[i]->load || lease->copies[i]->failed)
            lease->arrived_layers = layers;
    return HX_OK;
}

hx_status hx_lease_wait_layer(hx_lease *lease, uint32_t layer, int64_t deadline_ns, size_t *blocks_out)
{
    assert(layer - lease->layers.first < lease->layers.count);
    uint32_t layers = layer - lease->layers.first + 1;
    if (lease->arrived_layers < layers && is_fetched(lease)) {
        HX_TRY(lease->fetch
                   ? lease->transfers->remote->await(lease->fetch, deadline_ns, &lease->fetched, &lease->readable)
                   : hx_bucket_read_await(lease->bucket_read, deadline_ns, &lease->fetched, &lease->readable));
        lease->arrived_layers = lease->layers.count;
    } else if (lease->arrived_layers < layers) {
        hx_lock_acquire(lease->transfers->lock);
        hx_status status = await_layers(lease, layers, deadline_ns);
        hx_lock_release(lease->transfers->lock);
        HX_TRY(status);
    }
    *blocks_out = lease->readable;
    return HX_OK;
}

hx_status hx_lease_wait(hx_lease *lease, int64_t deadline_ns, size_t *blocks_out)
{
    return hx_lease_wait_layer(lease, lease->layers.first + lease->layers.count - 1, deadline_ns, blocks_out);
}

bool hx_lease_is_in_target(const hx_lease *lease)
{
    return is_fetched(lease) && !lease->fetched;
}

hx_scatter hx_lease_layers(const hx_lease *lease, size_t index, hx_range layers)
{
    uint32_t skipped = layers.first - lease->layers.first;
    assert(index < lease->readable && skipped < lease->arrived_layers &&
           layers.count <= lease->arrived_layers - skipped);
    if (is_fetched(lease))
        return hx_scatter_of(lease->fetched + (index * lease->layers.count + skipped) * lease->layer_bytes,
                             layers.count * lease->layer_bytes);
    const hx_block_copy *copy = lease->copies[index];
    return hx_block_copy_layers(copy,
                                copy->layers < copy->space->spec.layers ? (hx_range){skipped, layers.count} : layers);
}

hx_scatter hx_lease_block(const hx_lease *lease, size_t index)
{
    return hx_lease_layers(lease, index, lease->layers);
}

static void release(hx_lease *lease)
{
    for (size_t i = 0; i < lease->count; i++, hx_lock_yield(lease->transfers->lock))
        hx_block_copy_unpin(lease->transfers->index, lease->copies[i]);
    free(lease);
}

static void wake_fetch_waiter(hx_transfers *transfers)
{
    if (!transfers->fetch_waiters)
        return;
    hx_lock_acquire(transfers->lock);
    hx_wait_queue_wake_one(&transfers->fetch_room);
    hx_lock_release(transfers->lock);
}

void hx_lease_release(hx_lease *lease)
{
    if (!lease)
        return;
    hx_transfers *transfers = lease->transfers;
    if (is_fetched(lease)) {
        if (lease->fetch)
            transfers->remote->release(lease->fetch);
        else
            hx_bucket_read_release(lease->bucket_read);
        free(lease);
        wake_fetch_waiter(transfers);
        return;
    }
    hx_lock_acquire(transfers->lock);
    release(lease);
    hx_lock_release(transfers->lock);
}

static hx_status read_window(const hx_chain *chain, size_t depth, int64_t deadline_ns)
{
    hx_range blocks = window_of(chain, clip(chain, depth, SIZE_MAX), chain->space->spec.layers);
    hx_lease *lease;
    HX_TRY(
        start(&(hx_load_request){chain, HX_DRAM, blocks, .deadline_ns = deadline_ns, .purpose = HX_TO_VERIFY}, &lease));
    hx_status status = await_layers(lease, lease->layers.count, deadline_ns);
    release(lease);
    return status;
}

hx_status hx_verify_block(const hx_chain *chain, size_t depth, int64_t deadline_ns)
{
    /* A read that fails counts only against the copy that it read, and compaction may have made another meanwhile. */
    for (int tries = 0; tries < 3; tries++) {
        const hx_block *block = hx_chain_block(chain, depth);
        if (!block || !hx_block_is_unverified(block) || hx_block_is_offline(chain->index, block) ||
            (tries && hx_block_is_unreadable(transfers_of(chain), block)))
            break;
        HX_TRY(read_window(chain, depth, deadline_ns));
    }
    return HX_OK;
}

/* A load for each window, so that a get waits for no more than it needs. */
hx_status hx_chain_prefetch(const hx_chain *chain, hx_range blocks, hx_match *match_out)
{
    hx_transfers *transfers = transfers_of(chain);
    hx_match total = {0};
    hx_block_copy *copies[MAX_WINDOW_BLOCKS];
    hx_range all = clip(chain, blocks.first, blocks.count);
    blocks = (hx_range){all.first, transfers->options->dram_bytes && !chain->remote_only ? all.count : 0};
    for (bool more = blocks.count > 0; more;) {
        hx_match match;
        hx_lock_acquire(transfers->lock);
        hx_range window = window_of(chain, blocks, chain->space->spec.layers);
        (void)hx_load_prefix(&(hx_load_request){chain, HX_DRAM, window, .purpose = HX_TO_PREFETCH}, copies, &match);
        for (size_t i = 0; i < match.blocks; i++)
            hx_block_copy_unpin(transfers->index, copies[i]);
        hx_lock_release(transfers->lock);
        total.blocks += match.blocks;
        for (size_t tier = 0; tier < HX_TIERS; tier++)
            total.blocks_at[tier] += match.blocks_at[tier];
        blocks = (hx_range){blocks.first + window.count, blocks.count - window.count};
        more = blocks.count && match.blocks == window.count;
    }
    hx_chain_match_remote(chain, all, true, &total);
    *match_out = total;
    return HX_OK;
}
