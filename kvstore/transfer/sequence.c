#include "kvstore/transfer/sequence.h"

#include "kvstore/index/allocator.h"
#include "kvstore/index/block.h"
#include "kvstore/index/block_copy.h"
#include "kvstore/index/index.h"
#include "kvstore/index/lookup.h"
#include "kvstore/index/request_tracker.h"
#include "kvstore/transfer/chain.h"
#include "kvstore/transfer/load.h"
#include "kvstore/transfer/load_start.h"
#include "kvstore/transfer/private.h"
#include "kvstore/transfer/remote.h"
#include "kvstore/transfer/room.h"
#include "kvstore/transfer/sequence_state.h"
#include "kvstore/transfer/writer.h"
#include "tiers/memory/memory_arena.h"

#include <assert.h>
#include <stdlib.h>

enum { CALLBACK_PATIENCE_MS = 1000 };
/* A prefix that is too long for its tier leaves this share of it to the tail, or to streaming. */
enum { TAIL_SHARE = 4 };

static hx_status grow(hx_sequence *sequence, size_t blocks)
{
    if (blocks <= sequence->capacity)
        return HX_OK;
    size_t capacity = HX_MAX(blocks, 2 * sequence->capacity);
    hx_block_copy **copies = realloc(sequence->copies, capacity * sizeof *copies);
    if (!copies)
        return HX_OUT_OF_MEMORY();
    sequence->copies = copies;
    sequence->capacity = capacity;
    return HX_OK;
}

hx_status hx_sequence_open(hx_chain *chain, hx_sequence **sequence_out)
{
    hx_transfers *transfers = transfers_of(chain);
    assert(transfers->options->device_bytes);
    hx_sequence *sequence = calloc(1, sizeof *sequence);
    if (!sequence || grow(sequence, hx_chain_blocks(chain) + 1) != HX_OK) {
        free(sequence);
        hx_chain_free(chain);
        return HX_OUT_OF_MEMORY();
    }
    sequence->chain = chain;
    sequence->first_lost = sequence->first_scattered = SIZE_MAX;
    sequence->room = hx_sequence_device_blocks(&chain->space->spec, transfers->options);
    *sequence_out = sequence;
    return HX_OK;
}

static size_t quota_blocks(const hx_chain *chain)
{
    return chain->space->tenant->in[HX_DEVICE].quota_bytes / hx_spec_block_bytes(&chain->space->spec);
}

/* What named contexts keep on the devices is no room for it, unless it shares those blocks. */
static size_t room_for(const hx_chain *chain)
{
    const hx_namespace_spec *spec = &chain->space->spec;
    size_t named = hx_div_up(hx_index_named_bytes(chain->index, HX_DEVICE), hx_spec_block_bytes(spec));
    for (size_t depth = 0; named && depth < hx_chain_blocks(chain);
         depth++, named--, hx_lock_yield(transfers_of(chain)->lock)) {
        const hx_block *block = hx_chain_block(chain, depth);
        if (!block || !(block->named >> HX_DEVICE & 1))
            break;
    }
    size_t all = hx_sequence_device_blocks(spec, transfers_of(chain)->options);
    return HX_MIN(all - HX_MIN(named, all), quota_blocks(chain));
}

/* Before it gives back what it took. */
static void note_shortage(hx_sequence *sequence)
{
    const hx_namespace *space = sequence->chain->space;
    const hx_tenant_usage *own = &space->tenant->in[HX_DEVICE];
    sequence->at_quota = own->used_bytes + hx_spec_block_bytes(&space->spec) > own->quota_bytes;
}

/* After it came short. `others_load` leaves out the loads that it has just started. */
static void expect_room(hx_sequence *sequence, bool others_load)
{
    hx_transfers *transfers = transfers_of(sequence->chain);
    bool writes = transfers->counters->dirty_bytes;
    if (writes && hx_sequence_finds_disk_stalled(sequence))
        writes = hx_writer_give_up(transfers);
    sequence->room_is_coming = others_load || writes;
}

/* The cached blocks after those that it holds stay where they are. */
static void leave_away(hx_sequence *sequence)
{
    const hx_chain *chain = sequence->chain;
    while (sequence->count < hx_chain_blocks(chain)) {
        const hx_block *block = hx_chain_block(chain, sequence->count);
        hx_tier tier = block ? hx_block_tier(block) : HX_TIERS;
        if (tier == HX_TIERS || hx_block_is_offline(chain->index, block))
            break;
        sequence->copies[sequence->count++] = NULL;
        sequence->away++;
        sequence->match.blocks++;
        sequence->match.blocks_at[tier]++;
        hx_lock_yield(transfers_of(chain)->lock);
    }
}

/* Kernels take one address for a block, so one that lies in several ranges of DRAM is streamed, as if it were away. */
static bool is_scattered(const hx_block_copy *copy)
{
    return copy->tier == HX_DRAM && hx_block_copy_bytes(copy).later_count;
}

static size_t first_scattered(const hx_sequence *sequence)
{
    for (size_t depth = 0; depth < sequence->loading; depth++)
        if (is_scattered(sequence->copies[depth]))
            return depth;
    return SIZE_MAX;
}

bool hx_sequence_fits_devices(const hx_sequence *sequence)
{
    return hx_chain_blocks(sequence->chain) < HX_MIN(sequence->room, quota_blocks(sequence->chain));
}

void hx_sequence_set_remote_prefix(hx_sequence *sequence, hx_remote_prefix *prefix)
{
    sequence->remote = prefix;
    sequence->chain->remote_blocks = prefix->blocks;
}

/* HX_BUSY if it finds room for only some. */
static hx_status add_remote_blocks(hx_sequence *sequence, size_t wanted)
{
    const hx_chain *chain = sequence->chain;
    hx_status status = HX_OK;
    hx_load *load = NULL;
    while (status == HX_OK && sequence->count < HX_MIN(wanted, sequence->remote->blocks)) {
        status = hx_load_add_private(
            &load, &(hx_alloc_request){chain, sequence->count, HX_DEVICE, .holds_ancestors = true}, NULL);
        if (status != HX_OK)
            break;
        hx_block_copy_pin(chain->index, sequence->copies[sequence->count] = load->moves[load->count - 1].to);
        sequence->loading = ++sequence->count;
        sequence->match.blocks++;
        sequence->match.blocks_at[HX_DRAM]++; /* through which they pass */
        hx_lock_yield(transfers_of(chain)->lock);
    }
    if (load && load->count)
        sequence->unstarted = load;
    else
        hx_load_start(load);
    return status == HX_BUSY ? HX_BUSY : HX_OK;
}

static void start_remote_load(hx_sequence *sequence)
{
    hx_lock *lock = transfers_of(sequence->chain)->lock;
    hx_load *load = sequence->unstarted;
    if (!load)
        return;
    sequence->unstarted = NULL;
    hx_lock_acquire(lock);
    load->holders++;
    hx_load_start(load);
    hx_lock_release(lock);
    if (sequence->remote->start(sequence->remote, load, sequence->keyed) == HX_OK)
        return;
    hx_lock_acquire(lock);
    hx_load_fail_all(load);
    hx_load_release(load);
    hx_lock_release(lock);
}

hx_status hx_sequence_load(hx_sequence *sequence, int64_t deadline_ns)
{
    const hx_chain *chain = sequence->chain;
    hx_transfers *transfers = transfers_of(chain);
    const hx_namespace_spec *spec = &chain->space->spec;
    size_t wanted = hx_chain_blocks(chain);
    assert(!sequence->count);
    HX_TRY(grow(sequence, wanted + 1));
    sequence->recomputes = (!sequence->used || sequence->recomputes) && hx_chain_may_be_deleted(chain);
    wanted = sequence->recomputes ? 0 : wanted;
    hx_lock_acquire(transfers->lock);
    bool others_load = transfers->counters->running_loads;
    sequence->used = true;
    sequence->room = room_for(chain);
    size_t room = transfers->options->attend_in_dram
                      ? hx_tenant_dram_bytes(transfers->options, chain->space->tenant) / hx_spec_block_bytes(spec)
                      : sequence->room;
    if (wanted > room)
        wanted = room - hx_div_up(room, TAIL_SHARE);
    (void)hx_load_prefix(&(hx_load_request){chain, HX_DEVICE, {0, (uint32_t)wanted}, .deadline_ns = deadline_ns},
                         sequence->copies, &sequence->match);
    sequence->count = sequence->loading = sequence->match.blocks;
    if (!sequence->recomputes)
        leave_away(sequence);
    sequence->keyed = sequence->count;
    bool lacks_room = sequence->remote && !sequence->away && add_remote_blocks(sequence, wanted) != HX_OK;
    sequence->known_tokens = sequence->count * spec->block_tokens;
    hx_status status = lacks_room || (sequence->away && sequence->loading < wanted)
                           ? HX_FAIL(HX_BUSY, "busy: other sequences hold the device tier")
                           : hx_sequence_unpark_tail(sequence, deadline_ns);
    note_shortage(sequence);
    if (status == HX_BUSY)
        expect_room(sequence, others_load);
    hx_lock_release(transfers->lock);
    sequence->first_scattered = transfers->options->attend_in_dram ? first_scattered(sequence) : SIZE_MAX;
    return status;
}

hx_match hx_sequence_match(const hx_sequence *sequence)
{
    return sequence->match;
}

size_t hx_sequence_known_tokens(const hx_sequence *sequence)
{
    return sequence->known_tokens;
}

size_t hx_sequence_keyed_blocks(const hx_sequence *sequence)
{
    return sequence->keyed;
}

const hx_chain *hx_sequence_chain(const hx_sequence *sequence)
{
    return sequence->chain;
}

const uint32_t *hx_sequence_tokens(const hx_sequence *sequence, size_t *count_out)
{
    *count_out = sequence->chain->prefix.token_count;
    return sequence->chain->prefix.tokens;
}

hx_status hx_sequence_append(hx_sequence *sequence, uint32_t token)
{
    return hx_prefix_append(&sequence->chain->prefix, &token, 1);
}

hx_status hx_sequence_append_marked(hx_sequence *sequence, uint32_t token, const hx_key *mark)
{
    return hx_prefix_append_marked(&sequence->chain->prefix, token, mark);
}

bool hx_sequence_is_at_quota(const hx_sequence *sequence)
{
    return sequence->at_quota;
}

bool hx_sequence_expects_room(const hx_sequence *sequence)
{
    return sequence->room_is_coming;
}

hx_status hx_sequence_reserve(hx_sequence *sequence, size_t global_tokens, int64_t deadline_ns)
{
    const hx_chain *chain = sequence->chain;
    hx_transfers *transfers = transfers_of(chain);
    size_t before = sequence->count, blocks = hx_div_up(global_tokens, chain->space->spec.block_tokens);
    if (blocks <= before)
        return HX_OK;
    if (!transfers->options->attend_in_dram && blocks - sequence->away > sequence->room) {
        sequence->at_quota = sequence->room == quota_blocks(chain);
        return HX_FAIL(HX_NO_SPACE, "%zu tokens do not fit in --device-mem", global_tokens);
    }
    HX_TRY(grow(sequence, blocks));
    hx_status status = HX_OK;
    hx_room_wait wait = hx_room_wait_for_block(chain, HX_DEVICE, deadline_ns, HX_NO_WAIT_FOR_LEASES);
    hx_lock_acquire(transfers->lock);
    while (sequence->count < blocks) {
        status = hx_block_copy_alloc(&(hx_alloc_request){chain, sequence->count, HX_DEVICE, .holds_ancestors = true},
                                     &sequence->copies[sequence->count]);
        if (status == HX_OK) {
            sequence->count++;
            hx_lock_yield(transfers->lock);
            continue;
        }
        /* A disk that does not keep up loses its writes, rather than hold the engine up. */
        if (status != HX_BUSY || !(hx_await_room(&wait) || (deadline_ns && hx_writer_give_up(transfers)))) {
            note_shortage(sequence);
            expect_room(sequence, transfers->counters->running_loads);
            hx_sequence_keep_first(sequence, before);
            break;
        }
    }
    hx_room_wait_end(&wait);
    hx_lock_release(transfers->lock);
    return status;
}

void *hx_sequence_block_memory(const hx_sequence *sequence, size_t block, uint32_t tpa_rank)
{
    assert(block < sequence->count);
    const hx_block_copy *copy = sequence->copies[block];
    if (copy && copy->tier == HX_DRAM)
        return is_scattered(copy) ? NULL : hx_block_copy_bytes(copy).bytes;
    return copy ? hx_block_copy_device_address(sequence->chain->index, copy, tpa_rank) : NULL;
}

uint64_t hx_sequence_placement(hx_sequence *sequence)
{
    static _Atomic uint64_t last;
    if (!sequence->placement)
        sequence->placement = ++last;
    return sequence->placement;
}

bool hx_sequence_is_streamed(const hx_sequence *sequence)
{
    return sequence->away > 0 || sequence->first_scattered != SIZE_MAX;
}

bool hx_sequence_is_loading(const hx_sequence *sequence)
{
    return sequence->loading > 0;
}

hx_status hx_sequence_poll(hx_sequence *sequence, uint32_t *layers)
{
    hx_transfers *transfers = transfers_of(sequence->chain);
    uint64_t mark;
    if (sequence->late && hx_lease_wait(sequence->late, 0, &(size_t){0}) == HX_TIMEOUT)
        return HX_BUSY;
    hx_sequence_drop_late(sequence);
    start_remote_load(sequence);
    hx_lock_acquire(transfers->lock);
    while (*layers < sequence->chain->space->spec.layers &&
           hx_load_await_queued(transfers, sequence->copies, sequence->loading, *layers, 0, &mark) == HX_OK)
        ++*layers;
    size_t whole = hx_load_await(transfers, sequence->copies, sequence->loading, 0);
    hx_status status = whole == sequence->loading ? HX_OK : sequence->copies[whole]->failed ? HX_CORRUPT : HX_BUSY;
    if (status == HX_OK)
        sequence->loading = 0;
    hx_lock_release(transfers->lock);
    if (status == HX_OK && sequence->keyed < sequence->known_tokens / sequence->chain->space->spec.block_tokens)
        hx_sequence_commit(sequence, sequence->known_tokens); /* what came from the pool */
    return status;
}

hx_status hx_sequence_order_layer(hx_sequence *sequence, uint32_t layer, hx_stream *const *streams, int64_t deadline_ns)
{
    hx_transfers *transfers = transfers_of(sequence->chain);
    uint64_t mark;
    start_remote_load(sequence);
    hx_lock_acquire(transfers->lock);
    hx_status status = hx_load_await_queued(transfers, sequence->copies, sequence->loading, layer, deadline_ns, &mark);
    hx_lock_release(transfers->lock);
    if (status != HX_OK)
        return HX_FAIL(status, "a cached block is %s", status == HX_TIMEOUT ? "late" : "damaged");
    for (uint32_t device = 0; mark && device < hx_device_count(transfers->options); device++)
        HX_TRY(hx_arena_hold_stream(hx_index_device(transfers->index, device), mark, streams[device]));
    return HX_OK;
}

void hx_sequence_lose(hx_sequence *sequence, size_t block)
{
    sequence->first_lost = HX_MIN(sequence->first_lost, block);
}

void hx_sequence_await_late(hx_sequence *sequence, hx_lease *lease, size_t block)
{
    hx_sequence_drop_late(sequence);
    sequence->late = lease;
    sequence->late_block = block;
}

void hx_sequence_rewind(hx_sequence *sequence, int64_t deadline_ns)
{
    hx_transfers *transfers = transfers_of(sequence->chain);
    if (sequence->late)
        hx_sequence_lose(sequence, sequence->late_block);
    hx_sequence_drop_late(sequence);
    hx_lock_acquire(transfers->lock);
    size_t whole = hx_load_await(transfers, sequence->copies, sequence->loading, deadline_ns);
    size_t good = HX_MIN(whole < sequence->loading ? whole : sequence->count, sequence->first_lost);
    sequence->first_lost = SIZE_MAX;
    hx_lock_release(transfers->lock);
    hx_sequence_trim(sequence, good);
}

void hx_sequence_trim(hx_sequence *sequence, size_t blocks)
{
    hx_transfers *transfers = transfers_of(sequence->chain);
    hx_match *match = &sequence->match;
    hx_lock_acquire(transfers->lock);
    hx_sequence_keep_first(sequence, blocks);
    hx_lock_release(transfers->lock);
    /* Eviction is leaf first, so the deepest blocks are the ones from the slowest tier. */
    for (int tier = HX_DISK; match->blocks > blocks; tier--) {
        size_t lost = HX_MIN(match->blocks - blocks, match->blocks_at[tier]);
        match->blocks_at[tier] -= lost;
        match->blocks -= lost;
    }
}

/* Where another write came first, its copy on the devices replaces this one. Without such a copy, or if the index is
 * full, the block stays private. */
static void key_block(hx_sequence *sequence, size_t depth)
{
    hx_transfers *transfers = transfers_of(sequence->chain);
    hx_block_copy **own = &sequence->copies[depth];
    hx_block *first = hx_block_copy_publish(*own, sequence->chain, depth) == HX_EXISTS
                          ? hx_chain_block(sequence->chain, depth)
                          : NULL;
    hx_tracker_touch(sequence->chain, depth);
    if (!first || hx_block_tier(first) != HX_DEVICE)
        return;
    hx_block_copy_pin(transfers->index, hx_block_in(first, HX_DEVICE));
    hx_block_copy_unpin(transfers->index, *own);
    *own = hx_block_in(first, HX_DEVICE);
    sequence->placement = 0;
}

void hx_sequence_commit(hx_sequence *sequence, size_t global_tokens)
{
    const hx_chain *chain = sequence->chain;
    hx_transfers *transfers = transfers_of(chain);
    size_t full = global_tokens / chain->space->spec.block_tokens;
    assert(global_tokens <= chain->prefix.token_count && full <= sequence->count);
    sequence->known_tokens = global_tokens;
    if (!sequence->loading && !sequence->parked_tail && full == sequence->keyed)
        return;
    hx_lock_acquire(transfers->lock);
    /* A step has read the whole prefix, so at most the news of its loads is still on its way. */
    hx_load_await(transfers, sequence->copies, sequence->loading, hx_deadline_in_ms(CALLBACK_PATIENCE_MS));
    sequence->loading = 0;
    hx_sequence_drop_tail(sequence);
    if (full > 0) /* a prompt that is shorter than a block is not tracked yet */
        hx_tracker_join(chain, HX_ACCESS_READ);
    for (; sequence->keyed < full; sequence->keyed++, hx_lock_yield(transfers->lock))
        key_block(sequence, sequence->keyed);
    hx_sequence_write_behind(sequence);
    hx_lock_release(transfers->lock);
}

void hx_sequence_close(hx_sequence *sequence)
{
    if (!sequence)
        return;
    hx_chain *chain = sequence->chain;
    hx_transfers *transfers = transfers_of(chain);
    hx_sequence_drop_late(sequence);
    hx_lock_acquire(transfers->lock);
    if (sequence->used)
        hx_tracker_join(chain, HX_ACCESS_WRITE);
    hx_sequence_write_behind(sequence);
    for (size_t depth = sequence->written[HX_DISK]; depth < sequence->keyed; depth++, hx_lock_yield(transfers->lock)) {
        const hx_block *block = hx_chain_block(chain, depth);
        transfers->counters->dropped_writes += block && !hx_block_segment(block) && !block->dirty;
    }
    hx_writer_end_chain(chain);
    hx_sequence_keep_first(sequence, 0);
    hx_sequence_drop_tail(sequence);
    hx_lock_release(transfers->lock);
    if (sequence->remote)
        sequence->remote->release(sequence->remote);
    hx_chain_free(chain);
    free(sequence->copies);
    free(sequence);
}
