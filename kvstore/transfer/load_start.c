#include "kvstore/transfer/load_start.h"

#include "kvstore/index/hit_rate.h"
#include "kvstore/index/index.h"
#include "kvstore/index/lookup.h"
#include "kvstore/index/request_tracker.h"
#include "kvstore/segment/drive_health.h"
#include "kvstore/transfer/private.h"
#include "kvstore/transfer/reader.h"
#include "kvstore/transfer/room.h"

enum { WARM_BLOCKS = 64 };

void hx_load_start(hx_load *load)
{
    if (!load)
        return;
    load->transfers->counters->running_loads++;
    load->started_ns = hx_now_ns();
    if (load->count && !hx_load_is_remote(load) &&
        (load->moves->segment ? hx_reader_add(load) : hx_load_copy_from_memory(load)) != HX_OK)
        hx_load_fail_all(load);
    hx_load_release(load);
}

/* `loads` are from memory and from disk: a slow disk must not hold the first up. HX_NOT_FOUND is a miss, and HX_EXISTS
 * asks for another try. `wait` is told what room was wanted. */
static hx_status pin_block(const hx_load_request *request, size_t depth, hx_room_wait *wait, hx_load *loads[2],
                           hx_block_copy **copy_out, hx_tier *source_out)
{
    hx_transfers *transfers = transfers_of(request->chain);
    const hx_namespace_spec *spec = &request->chain->space->spec;
    bool prefetch = request->purpose == HX_TO_PREFETCH;
    hx_alloc_request alloc = {request->chain, depth, request->tier,
                              .may_evict_ancestors = request->tier == HX_DRAM && !prefetch};
    hx_block *block = hx_chain_block(request->chain, depth);
    hx_tier source = block ? hx_block_tier(block) : HX_TIERS;
    if (source == HX_TIERS ||
        (source == HX_DISK && hx_drive_reads_stalled(transfers->disk, hx_block_segment(block)->drive)))
        return HX_NOT_FOUND;
    if (transfers->options->attend_in_dram && !hx_block_in(block, HX_DEVICE))
        alloc.tier = HX_DRAM;
    if (source == HX_DISK && request->layers.count < spec->layers)
        alloc.layers = request->layers;
    hx_block_copy *copy = hx_block_in(block, alloc.tier);
    wait->tier = alloc.tier;
    wait->bytes = hx_spec_layer_bytes(spec) * (alloc.layers.count ? alloc.layers.count : spec->layers);
    if (copy && !hx_block_copy_may_pin(transfers->index, copy))
        return HX_FAIL(HX_BUSY,
                       "busy: all of the dram tier that is not reserved is leased; try again, or raise --dram");
    if (!copy) {
        hx_load **load = &loads[source == HX_DISK];
        if (prefetch && !hx_background_may_pin(transfers->index, hx_index_pinned_dram_bytes(transfers->index),
                                               hx_spec_block_bytes(spec)))
            return HX_BUSY;
        HX_TRY(hx_room_check_turn(wait));
        HX_TRY(hx_load_add(load, &alloc, source));
        (*load)->prefetch = prefetch && source == HX_DISK;
        copy = (*load)->moves[(*load)->count - 1].to;
    } else if (!copy->load) {
        source = alloc.tier;
    } else if (copy->load->prefetch && !prefetch) {
        hx_reader_hurry(copy->load);
    }
    hx_block_copy_pin(transfers->index, copy);
    *copy_out = copy;
    *source_out = source;
    return HX_OK;
}

/* Blocks that are in place are readable now, and the others when their load ends. */
static void time_hits(const hx_load_request *request, const hx_match *match, hx_load *loads[2], int64_t asked_ns)
{
    if (match->blocks_at[request->tier])
        hx_histogram_observe(&transfers_of(request->chain)->counters->read_seconds[request->tier],
                             hx_now_ns() - asked_ns);
    for (size_t i = 0; i < 2; i++)
        if (loads[i])
            loads[i]->asked_ns = asked_ns;
}

hx_status hx_load_prefix(const hx_load_request *request, hx_block_copy **copies_out, hx_match *match_out)
{
    /* A lease in DRAM is a window on its context and may be short; on devices each block short is a recompute. */
    bool window = request->tier == HX_DRAM;
    hx_lease_wait_limit limit = request->waits_for_leases ? HX_FULL_WAIT_FOR_LEASES : HX_SHORT_WAIT_FOR_LEASES;
    hx_room_wait wait = hx_room_wait_for_block(request->chain, request->tier, request->deadline_ns,
                                               window ? limit : HX_NO_WAIT_FOR_LEASES);
    hx_match match = {0};
    hx_load *loads[2] = {NULL, NULL};
    hx_status status = HX_OK;
    int64_t asked_ns = hx_now_ns();
    bool from_start = request->purpose == HX_TO_READ && !request->blocks.first && !request->layers.first;
    hx_tracker_join(request->chain, from_start ? HX_ACCESS_READ : HX_ACCESS_READ_PART);
    if (request->tier == HX_DEVICE && request->purpose == HX_TO_READ)
        hx_count_sequence(request->chain);
    while (match.blocks < request->blocks.count) {
        hx_tier source;
        status =
            pin_block(request, request->blocks.first + match.blocks, &wait, loads, &copies_out[match.blocks], &source);
        if (status == HX_OK) {
            match.blocks++;
            match.blocks_at[source]++;
        } else if (status != HX_EXISTS && (status != HX_BUSY || (window && match.blocks) ||
                                           request->purpose == HX_TO_PREFETCH || !hx_await_room(&wait))) {
            break;
        }
        hx_lock_yield(transfers_of(request->chain)->lock);
    }
    hx_room_wait_end(&wait);
    if (request->purpose == HX_TO_READ) {
        hx_count_read(request->chain, request->layers, &match);
        time_hits(request, &match, loads, asked_ns);
    }
    hx_load_start(loads[1]);
    hx_load_start(loads[0]);
    *match_out = match;
    return match.blocks || status == HX_NOT_FOUND ? HX_OK : status;
}

static void warm_group(const hx_chain *chain, hx_tier tier, int64_t deadline_ns, const bool *stopping)
{
    hx_transfers *transfers = transfers_of(chain);
    hx_block_copy *copies[WARM_BLOCKS];
    size_t blocks = tier == HX_DISK ? 0 : hx_chain_blocks(chain);
    for (size_t done = hx_chain_first_needed(chain), ready = 1; done < blocks && ready && !(stopping && *stopping);
         done += ready) {
        hx_match match;
        hx_range window = {(uint32_t)done, (uint32_t)HX_MIN(blocks - done, WARM_BLOCKS)};
        (void)hx_load_prefix(
            &(hx_load_request){chain, tier, window, .deadline_ns = deadline_ns, .purpose = HX_TO_VERIFY}, copies,
            &match);
        ready = hx_load_await(transfers, copies, match.blocks, deadline_ns);
        for (size_t i = 0; i < match.blocks; i++)
            hx_block_copy_unpin(transfers->index, copies[i]);
    }
}

void hx_chain_warm(const hx_chain *chain, hx_tier tier, int64_t deadline_ns, const bool *stopping)
{
    for (; chain; chain = chain->next_group)
        warm_group(chain, tier, deadline_ns, stopping);
}
