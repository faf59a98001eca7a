#include "kvstore/transfer/load.h"

#include "base/log.h"
#include "base/timeline.h"
#include "kvstore/events/block_tree.h"
#include "kvstore/index/block_table.h"
#include "kvstore/index/chain.h"
#include "kvstore/index/hit_rate.h"
#include "kvstore/index/request_tracker.h"
#include "kvstore/schema/tenant.h"
#include "kvstore/segment/drive_health.h"
#include "kvstore/segment/segment.h"
#include "kvstore/transfer/reader.h"

#include <stdlib.h>

#define ALL_LAYERS UINT32_MAX

static hx_status reserve_move(hx_load **load, const hx_alloc_request *alloc)
{
    const hx_chain *chain = alloc->chain;
    uint32_t layers = chain->space->spec.layers;
    if (!*load && (*load = calloc(1, sizeof **load + layers * sizeof(hx_load_layer)))) {
        (*load)->store = chain->store;
        (*load)->tier = alloc->tier;
        (*load)->layer_bytes = hx_spec_layer_bytes(&chain->space->spec);
        (*load)->layers = alloc->layers.count ? alloc->layers : (hx_range){0, layers};
        (*load)->holders = 1;
    }
    if (!*load)
        return HX_OUT_OF_MEMORY();
    if ((*load)->count < (*load)->capacity)
        return HX_OK;
    size_t capacity = 2 * (*load)->capacity + 16;
    hx_move *moves = realloc((*load)->moves, capacity * sizeof *moves);
    if (!moves)
        return HX_OUT_OF_MEMORY();
    (*load)->moves = moves;
    (*load)->capacity = capacity;
    return HX_OK;
}

static void add_move(hx_load *load, hx_move move)
{
    if (move.from)
        hx_block_copy_pin(load->store, move.from);
    if (move.segment)
        move.segment->pins++;
    move.to->load = load;
    if (!load->count)
        load->source = move.from ? move.from->tier : HX_DISK;
    load->moves[load->count++] = move;
    for (uint32_t layer = 0; layer < load->layers.count; layer++)
        load->progress[load->layers.first + layer].unqueued++;
}

hx_status hx_load_add(hx_load **load, const hx_alloc_request *alloc, hx_block *block)
{
    hx_block_copy *to;
    HX_TRY(reserve_move(load, alloc));
    HX_TRY(hx_block_copy_alloc(alloc, &to)); /* evicts only from a tier that `block` is not in */
    hx_tier source = hx_block_tier(block);
    add_move(*load, source == HX_DISK ? (hx_move){to, NULL, block->segment, block->slot}
                                      : (hx_move){to, .from = block->in[source]});
    if (!alloc->layers.count)
        hx_block_copy_attach(alloc->chain->store, to, block);
    return HX_OK;
}

hx_status hx_load_add_private(hx_load **load, const hx_alloc_request *alloc, hx_block_copy *from)
{
    hx_block_copy *to;
    HX_TRY(reserve_move(load, alloc));
    HX_TRY(hx_block_copy_alloc(alloc, &to));
    add_move(*load, (hx_move){to, .from = from});
    return HX_OK;
}

void hx_load_fail(hx_load *load, const hx_move *move)
{
    if (!move->to)
        return;
    move->to->failed = true;
    if (move->to->block)
        hx_block_copy_detach(load->store, move->to);
}

static void fail_all(hx_load *load)
{
    hx_log(HX_LOG_WARNING, "a copy between tiers failed: %s", hx_last_error());
    for (size_t i = 0; i < load->count; i++)
        hx_load_fail(load, &load->moves[i]);
    hx_store_wake(load->store);
}

static void let_go(hx_store *store, hx_move *move)
{
    if (!move->to)
        return;
    move->to->load = NULL;
    if (move->to->block)
        hx_observers_note(move->to->space, move->to->block);
    hx_block_copy_unpin(store, move->to);
    move->to = NULL;
}

void hx_load_cancel(hx_load *load)
{
    for (hx_move *move = load->moves; move < load->moves + load->count; move++) {
        if (move->segment && move->to && move->to->pins == 1) {
            hx_load_fail(load, move);
            let_go(load->store, move);
        }
    }
}

static void add_to_timeline(const hx_load *load)
{
    static const char *const names[HX_TIERS][HX_TIERS] = {
        [HX_DEVICE] = {[HX_DRAM] = "device to dram"},
        [HX_DRAM] = {[HX_DEVICE] = "dram to device"},
        [HX_DISK] = {[HX_DEVICE] = "disk to device", [HX_DRAM] = "disk to dram"}};
    const char *name = names[load->source][load->tier];
    uint64_t bytes = load->count * load->layers.count * load->layer_bytes;
    if (load->count && name && hx_timeline_is_on())
        hx_timeline_add(&(hx_timeline_span){
            HX_LOAD_TRACK, name, load->started_ns, hx_now_ns(), {{"blocks", load->count}, {"bytes", bytes}}});
}

void hx_load_release(hx_load *load)
{
    hx_store *store = load->store;
    if (--load->holders > 0)
        return;
    for (hx_move *move = load->moves; move < load->moves + load->count; move++) {
        const hx_block *block = move->to ? move->to->block : NULL; /* NULL if it failed */
        if (move->segment && block && block->segment) {
            block->segment->unverified &= ~((uint64_t)1 << block->slot);
            block->segment->unreadable &= block->segment->unverified;
        }
        let_go(store, move);
        if (move->from)
            hx_block_copy_unpin(store, move->from);
        else
            hx_segment_unpin(store, move->segment);
    }
    if (load->asked_ns && load->count)
        hx_histogram_observe(&store->counters.tiers[load->source].read_seconds, hx_now_ns() - load->asked_ns);
    add_to_timeline(load);
    store->counters.running_loads--;
    hx_store_wake(store);
    free(load->moves);
    free(load);
}

void hx_load_queued(hx_load *load, hx_range layers, size_t moves)
{
    hx_store *store = load->store;
    uint64_t mark = load->tier == HX_DEVICE ? ++store->last_mark : 0;
    bool marked = true;
    for (uint32_t device = 0; mark && device < store->device_count; device++)
        marked = marked && hx_arena_mark(store->memories[device], mark) == HX_OK;
    hx_store_lock(store);
    if (!marked)
        fail_all(load);
    for (hx_load_layer *layer = load->progress + layers.first; layers.count--; layer++)
        *layer = (hx_load_layer){layer->unqueued - moves, HX_MAX(layer->mark, mark)};
    hx_store_wake(store);
    hx_store_unlock(store);
}

static void batch_done(void *context, hx_status status)
{
    hx_load *load = context;
    hx_store *store = load->store;
    hx_store_lock(store);
    if (status != HX_OK)
        fail_all(load);
    if (status != HX_OK && status != HX_NO_MEMORY) {
        hx_error_save(&store->device_fault, status);
        store->counters.tiers[HX_DEVICE].degraded = 1;
        for (size_t i = 0; i < load->count; i++)
            load->moves[i].to->condemned = true;
    }
    hx_load_release(load);
    hx_store_unlock(store);
}

/* Some layers of a load between memory tiers. Lets go of the lock meanwhile. */
static hx_status start_batch(hx_load *load, hx_range layers)
{
    bool to_device = load->tier == HX_DEVICE;
    hx_layer_copy *layer_copies = malloc(load->count * layers.count * sizeof *layer_copies);
    if (!layer_copies)
        return HX_OUT_OF_MEMORY();
    load->holders++;
    hx_store_unlock(load->store);
    size_t count = 0;
    for (const hx_move *move = load->moves; move < load->moves + load->count; move++) {
        char *host = hx_block_copy_address(load->store, to_device ? move->from : move->to, 0);
        for (uint32_t layer = layers.first; layer < layers.first + layers.count; layer++)
            layer_copies[count++] =
                (hx_layer_copy){to_device ? move->to : move->from, layer, host + layer * load->layer_bytes};
    }
    hx_copy_layers(load->store, to_device ? HX_WRITE : HX_READ, layer_copies, count, batch_done, load);
    free(layer_copies);
    hx_load_queued(load, layers, load->count);
    hx_store_lock(load->store);
    return HX_OK;
}

static hx_status start_from_memory(hx_load *load)
{
    /* Only compute has a use for the first layers early. */
    uint32_t step = load->tier == HX_DEVICE ? 1 : load->layers.count;
    for (uint32_t layer = 0; layer < load->layers.count; layer += step)
        HX_TRY(start_batch(load, (hx_range){layer, step}));
    return HX_OK;
}

void hx_load_start(hx_load *load)
{
    if (!load)
        return;
    load->store->counters.running_loads++;
    load->started_ns = hx_now_ns();
    if (load->count && (load->moves->segment ? hx_reader_add(load) : start_from_memory(load)) != HX_OK)
        fail_all(load);
    hx_load_release(load);
}

/* `loads` are from memory and from disk: a slow disk must not hold the first up. HX_NOT_FOUND is a miss. */
static hx_status pin_block(const hx_load_request *request, size_t depth, hx_load *loads[2], hx_block_copy **copy_out,
                           hx_tier *source_out)
{
    hx_store *store = request->chain->store;
    const hx_namespace_spec *spec = &request->chain->space->spec;
    bool prefetch = request->purpose == HX_TO_PREFETCH;
    hx_alloc_request alloc = {request->chain, depth, request->tier,
                              .passing_through = request->tier == HX_DRAM && !prefetch};
    hx_block *block = hx_chain_block(request->chain, depth);
    hx_tier source = block ? hx_block_tier(block) : HX_TIERS;
    if (source == HX_TIERS || (source == HX_DISK && store->disk->drives[block->segment->drive].reads_stalled))
        return HX_NOT_FOUND;
    if (store->options.attend_in_dram && !block->in[HX_DEVICE])
        alloc.tier = HX_DRAM;
    if (source == HX_DISK && request->layers.count < spec->layers)
        alloc.layers = request->layers;
    hx_block_copy *copy = block->in[alloc.tier];
    if (!copy) {
        hx_load **load = &loads[source == HX_DISK];
        if (prefetch && !hx_background_may_pin(store, store->pinned_dram_bytes, hx_spec_block_bytes(spec)))
            return HX_BUSY;
        HX_TRY(hx_load_add(load, &alloc, block));
        (*load)->prefetch = prefetch && source == HX_DISK;
        copy = (*load)->moves[(*load)->count - 1].to;
    } else if (!copy->load) {
        source = alloc.tier;
    } else if (copy->load->prefetch && !prefetch) {
        hx_reader_hurry(copy->load);
    }
    hx_block_copy_pin(store, copy);
    *copy_out = copy;
    *source_out = source;
    return HX_OK;
}

/* Bytes count whoever reads them, and a get that goes layer by layer counts its blocks once. */
static void count_hits(const hx_load_request *request, const hx_match *match)
{
    const hx_chain *chain = request->chain;
    const hx_namespace_spec *spec = &chain->space->spec;
    uint64_t bytes = hx_spec_layer_bytes(spec) * (request->layers.count ? request->layers.count : spec->layers);
    for (size_t tier = 0; tier < HX_TIERS; tier++) {
        chain->store->counters.tiers[tier].hit_bytes += match->blocks_at[tier] * bytes;
        chain->space->tenant->in[tier].hit_bytes += match->blocks_at[tier] * bytes;
    }
    if (chain->counts && !request->layers.first)
        hx_count_hits(chain, match);
}

/* Blocks that are in place are readable now, and the others when their load ends. */
static void time_hits(const hx_load_request *request, const hx_match *match, hx_load *loads[2], int64_t asked_ns)
{
    if (match->blocks_at[request->tier])
        hx_histogram_observe(&request->chain->store->counters.tiers[request->tier].read_seconds,
                             hx_now_ns() - asked_ns);
    for (size_t i = 0; i < 2; i++)
        if (loads[i])
            loads[i]->asked_ns = asked_ns;
}

hx_status hx_load_prefix(const hx_load_request *request, hx_block_copy **copies_out, hx_match *match_out)
{
    /* A lease in DRAM is a window on its context and may be short; on devices each block short is a recompute. */
    bool window = request->tier == HX_DRAM;
    hx_wait_budget wait = {.deadline_ns = request->deadline_ns, .for_leases = window};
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
        status = pin_block(request, request->blocks.first + match.blocks, loads, &copies_out[match.blocks], &source);
        if (status == HX_OK) {
            match.blocks++;
            match.blocks_at[source]++;
        } else if (status != HX_BUSY || (window && match.blocks) || request->purpose == HX_TO_PREFETCH ||
                   !hx_await_room(request->chain->store, &wait)) {
            break;
        }
    }
    if (request->purpose == HX_TO_READ) {
        count_hits(request, &match);
        time_hits(request, &match, loads, asked_ns);
    }
    hx_load_start(loads[1]);
    hx_load_start(loads[0]);
    *match_out = match;
    return match.blocks || status == HX_NOT_FOUND ? HX_OK : status;
}

size_t hx_load_await_layer(hx_store *store, hx_block_copy *const *copies, size_t count, uint32_t layer,
                           int64_t deadline_ns)
{
    size_t ready = 0;
    while (ready < count && !copies[ready]->failed) {
        const hx_load *load = copies[ready]->load;
        /* From disk, a layer is in DRAM once it is queued. From a device it is not. */
        if (!load || (layer != ALL_LAYERS && load->moves->segment && !load->progress[layer].unqueued))
            ready++;
        else if (!hx_store_wait(store, deadline_ns))
            break;
    }
    return ready;
}

size_t hx_load_await(hx_store *store, hx_block_copy *const *copies, size_t count, int64_t deadline_ns)
{
    return hx_load_await_layer(store, copies, count, ALL_LAYERS, deadline_ns);
}

hx_status hx_load_await_queued(hx_store *store, hx_block_copy *const *copies, size_t count, uint32_t layer,
                               int64_t deadline_ns, uint64_t *mark_out)
{
    *mark_out = 0;
    for (hx_block_copy *const *next = copies; next < copies + count; next++) {
        while (!(*next)->failed && (*next)->load && (*next)->load->progress[layer].unqueued)
            if (!hx_store_wait(store, deadline_ns))
                return HX_TIMEOUT;
        if ((*next)->failed)
            return HX_CORRUPT;
        if ((*next)->load)
            *mark_out = HX_MAX(*mark_out, (*next)->load->progress[layer].mark);
    }
    return HX_OK;
}
