#include "kvstore/transfer/load.h"

#include "base/log.h"
#include "base/timeline.h"
#include "kvstore/index/index.h"
#include "kvstore/index/lookup.h"
#include "kvstore/index/observer.h"
#include "kvstore/transfer/private.h"
#include "kvstore/transfer/room.h"
#include "tiers/common/completion.h"
#include "tiers/memory/memory_arena.h"

#include <assert.h>
#include <stdlib.h>

#define ALL_LAYERS UINT32_MAX

static void copy_in_dram(hx_operation operation, const hx_layer_copy *item)
{
    assert(!item->host.later_count);
    hx_scatter layer = hx_block_copy_layers(item->copy, (hx_range){item->layer, 1});
    if (operation == HX_READ)
        hx_scatter_read(layer, item->host.bytes);
    else
        hx_scatter_write(layer, item->host.bytes);
}

void hx_copy_layers(hx_transfers *transfers, hx_operation operation, const hx_layer_copy *items, size_t count,
                    hx_done *done, void *context)
{
    hx_join *join = hx_join_create(done, context);
    if (!join)
        return;
    size_t most = 0;
    for (const hx_layer_copy *item = items; item < items + count; item++) {
        if (item->copy->tier == HX_DRAM)
            copy_in_dram(operation, item);
        else
            most += hx_scatter_count(item->host);
    }
    hx_piece *pieces = malloc(most * sizeof *pieces + 1);
    for (uint32_t device = 0; pieces && most && device < hx_device_count(transfers->options); device++) {
        hx_arena *arena = hx_index_device(transfers->index, device);
        size_t listed = hx_block_copy_pieces(transfers->index, device, items, count, pieces);
        if (listed)
            arena->submit(arena, operation, pieces, listed, hx_join_done, hx_join_add(join));
    }
    hx_status status = pieces ? HX_OK : HX_OUT_OF_MEMORY();
    free(pieces);
    hx_join_done(join, status);
}

static hx_status reserve_move(hx_load **load, const hx_alloc_request *alloc)
{
    const hx_chain *chain = alloc->chain;
    uint32_t layers = chain->space->spec.layers;
    if (!*load && (*load = calloc(1, sizeof **load + layers * sizeof(hx_load_layer)))) {
        (*load)->transfers = transfers_of(chain);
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
        hx_block_copy_pin(load->transfers->index, move.from);
    if (move.segment)
        move.segment->pins++;
    move.to->load = load;
    if (!load->count)
        load->source = move.from ? move.from->tier : HX_DISK;
    load->moves[load->count++] = move;
}

hx_status hx_load_add(hx_load **load, const hx_alloc_request *alloc, hx_tier source)
{
    hx_block_copy *to;
    HX_TRY(reserve_move(load, alloc));
    HX_TRY(hx_block_copy_alloc(alloc, &to));
    hx_block *block = hx_chain_block(alloc->chain, alloc->depth);
    if (!block || hx_block_tier(block) != source || hx_block_in(block, alloc->tier)) {
        hx_block_copy_unpin(alloc->chain->index, to);
        return HX_EXISTS;
    }
    add_move(*load, source == HX_DISK ? (hx_move){to, NULL, hx_block_segment(block), block->slot}
                                      : (hx_move){to, .from = hx_block_in(block, source)});
    if (!alloc->layers.count)
        hx_block_copy_attach(alloc->chain->index, to, block);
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

static void wake_all(hx_load *load)
{
    if (!load->has_waiters)
        return;
    load->has_waiters = false;
    hx_wait_queue_wake_all(&load->ended);
    for (uint32_t layer = 0; layer < load->layers.count; layer++)
        hx_wait_queue_wake_all(&load->progress[load->layers.first + layer].waiters);
}

void hx_load_fail(hx_load *load, const hx_move *move)
{
    if (!move->to)
        return;
    move->to->failed = true;
    if (move->to->pins > 1)
        wake_all(load);
    if (move->to->block)
        hx_block_copy_detach(load->transfers->index, move->to);
}

void hx_load_fail_all(hx_load *load)
{
    hx_log(HX_LOG_WARNING, "a copy between tiers failed: %s", hx_last_error());
    for (size_t i = 0; i < load->count; i++)
        hx_load_fail(load, &load->moves[i]);
}

static void let_go(hx_transfers *transfers, hx_move *move)
{
    if (!move->to)
        return;
    move->to->load = NULL;
    if (move->to->block)
        hx_observers_note(move->to->space, move->to->block);
    hx_block_copy_unpin(transfers->index, move->to);
    move->to = NULL;
}

void hx_load_cancel(hx_load *load)
{
    if (!load->holders || !load->moves->segment) /* it is ending, or is from memory */
        return;
    load->holders++;
    for (size_t i = 0; i < load->count; i++, hx_lock_yield(load->transfers->lock)) {
        hx_move *move = &load->moves[i];
        if (move->to && move->to->pins == 1) {
            hx_load_fail(load, move);
            let_go(load->transfers, move);
        }
    }
    hx_load_release(load);
}

static void add_to_timeline(const hx_load *load)
{
    static const char *const names[HX_TIERS][HX_TIERS] = {
        [HX_DEVICE] = {[HX_DRAM] = "device to dram"},
        [HX_DRAM] = {[HX_DEVICE] = "dram to device"},
        [HX_DISK] = {[HX_DEVICE] = "disk to device", [HX_DRAM] = "disk to dram"}};
    const char *name = hx_load_is_remote(load) ? "pool to device" : names[load->source][load->tier];
    uint64_t bytes = load->count * load->layers.count * load->layer_bytes;
    if (load->count && name && hx_timeline_is_on())
        hx_timeline_add(&(hx_timeline_span){
            HX_LOAD_TRACK, name, load->started_ns, hx_now_ns(), {{"blocks", load->count}, {"bytes", bytes}}});
}

void hx_load_release(hx_load *load)
{
    hx_transfers *transfers = load->transfers;
    if (--load->holders > 0)
        return;
    load->prefetch = false; /* so that nobody hurries it meanwhile */
    for (hx_move *move = load->moves; move < load->moves + load->count; move++, hx_lock_yield(transfers->lock)) {
        const hx_block *block = move->to ? move->to->block : NULL; /* NULL if it failed */
        /* A later segment is a copy of what was read. An earlier one has been found by the start, and may be torn. */
        if (move->segment && block && hx_block_segment(block) && hx_block_segment(block)->id >= move->segment->id) {
            hx_block_segment(block)->unverified &= ~((uint64_t)1 << block->slot);
            hx_block_segment(block)->unreadable &= hx_block_segment(block)->unverified;
        }
        let_go(transfers, move);
        if (move->from)
            hx_block_copy_unpin(transfers->index, move->from);
        else if (move->segment)
            hx_segment_unpin(transfers->disk, move->segment);
    }
    if (load->asked_ns && load->count)
        hx_histogram_observe(&transfers->counters->read_seconds[load->source], hx_now_ns() - load->asked_ns);
    add_to_timeline(load);
    wake_all(load);
    if (!--transfers->counters->running_loads)
        hx_wait_queue_wake_all(&transfers->loads_ended);
    hx_room_note_transfer_end(transfers);
    free(load->moves);
    free(load);
}

void hx_load_layers_ready(hx_load *load, hx_range layers, size_t moves)
{
    hx_transfers *transfers = load->transfers;
    uint64_t mark = load->tier == HX_DEVICE ? ++transfers->last_mark : 0;
    bool marked = true;
    for (uint32_t device = 0; mark && device < hx_device_count(transfers->options); device++)
        marked = marked && hx_arena_mark(hx_index_device(transfers->index, device), mark) == HX_OK;
    hx_lock_acquire(transfers->lock);
    if (!marked)
        hx_load_fail_all(load);
    for (hx_load_layer *layer = load->progress + layers.first; layers.count--; layer++) {
        layer->mark = HX_MAX(layer->mark, mark);
        if ((layer->queued += moves) == load->count)
            hx_wait_queue_wake_all(&layer->waiters);
    }
    hx_lock_release(transfers->lock);
}

void hx_load_note_copy(hx_load *load, hx_status status)
{
    hx_transfers *transfers = load->transfers;
    if (status != HX_OK)
        hx_load_fail_all(load);
    if (status != HX_OK && status != HX_NO_MEMORY) {
        hx_error_save(&transfers->device_fault, status);
        transfers->counters->devices_degraded = 1;
        for (size_t i = 0; i < load->count; i++)
            load->moves[i].to->leaked = true;
    }
}

static void batch_done(void *context, hx_status status)
{
    hx_load *load = context;
    hx_transfers *transfers = load->transfers;
    hx_lock_acquire(transfers->lock);
    hx_load_note_copy(load, status);
    hx_load_release(load);
    hx_lock_release(transfers->lock);
}

/* Some layers of a load between memory tiers. Lets go of the lock meanwhile. */
static hx_status start_batch(hx_load *load, hx_range layers)
{
    bool to_device = load->tier == HX_DEVICE;
    hx_layer_copy *layer_copies = malloc(load->count * layers.count * sizeof *layer_copies);
    if (!layer_copies)
        return HX_OUT_OF_MEMORY();
    load->holders++;
    hx_lock_release(load->transfers->lock);
    size_t count = 0;
    for (const hx_move *move = load->moves; move < load->moves + load->count; move++) {
        const hx_block_copy *host = to_device ? move->from : move->to;
        for (uint32_t layer = layers.first; layer < layers.first + layers.count; layer++)
            layer_copies[count++] = (hx_layer_copy){to_device ? move->to : move->from, layer,
                                                    hx_block_copy_layers(host, (hx_range){layer, 1})};
    }
    hx_copy_layers(load->transfers, to_device ? HX_WRITE : HX_READ, layer_copies, count, batch_done, load);
    free(layer_copies);
    hx_load_layers_ready(load, layers, load->count);
    hx_lock_acquire(load->transfers->lock);
    return HX_OK;
}

hx_status hx_load_copy_from_memory(hx_load *load)
{
    /* Only compute has a use for the first layers early. */
    uint32_t step = load->tier == HX_DEVICE ? 1 : load->layers.count;
    for (uint32_t layer = 0; layer < load->layers.count; layer += step)
        HX_TRY(start_batch(load, (hx_range){layer, step}));
    return HX_OK;
}

static bool is_queued(const hx_load *load, uint32_t layer)
{
    return load->progress[layer].queued == load->count;
}

/* Until the layer is queued, or with ALL_LAYERS until the end, or until a block fails. The load may be gone then. */
static bool sleep_on(hx_load *load, uint32_t layer, int64_t deadline_ns)
{
    load->has_waiters = true;
    return hx_wait_queue_wait(layer == ALL_LAYERS ? &load->ended : &load->progress[layer].waiters,
                              load->transfers->lock, deadline_ns);
}

size_t hx_load_await_layer(hx_transfers *transfers, hx_block_copy *const *copies, size_t count, uint32_t layer,
                           int64_t deadline_ns)
{
    size_t ready = 0;
    while (ready < count && !copies[ready]->failed) {
        hx_load *load = copies[ready]->load;
        /* From disk, a layer is in DRAM once it is queued. From a device it is not. */
        uint32_t awaited = load && load->moves->segment ? layer : ALL_LAYERS;
        if (!load || (awaited != ALL_LAYERS && is_queued(load, awaited)))
            ready++;
        else if (!sleep_on(load, awaited, deadline_ns))
            break;
        hx_lock_yield(transfers->lock);
    }
    return ready;
}

size_t hx_load_await(hx_transfers *transfers, hx_block_copy *const *copies, size_t count, int64_t deadline_ns)
{
    return hx_load_await_layer(transfers, copies, count, ALL_LAYERS, deadline_ns);
}

hx_status hx_load_await_queued(hx_transfers *transfers, hx_block_copy *const *copies, size_t count, uint32_t layer,
                               int64_t deadline_ns, uint64_t *mark_out)
{
    *mark_out = 0;
    for (hx_block_copy *const *next = copies; next < copies + count; next++, hx_lock_yield(transfers->lock)) {
        while (!(*next)->failed && (*next)->load && !is_queued((*next)->load, layer))
            if (!sleep_on((*next)->load, layer, deadline_ns))
                return HX_TIMEOUT;
        if ((*next)->failed)
            return HX_CORRUPT;
        if ((*next)->load)
            *mark_out = HX_MAX(*mark_out, (*next)->load->progress[layer].mark);
    }
    return HX_OK;
}
