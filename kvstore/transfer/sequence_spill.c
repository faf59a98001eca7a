/* Moves a live sequence down the tiers: some blocks, so that it can outgrow the devices, or all, to give way. */
#include "kvstore/index/allocator.h"
#include "kvstore/index/block.h"
#include "kvstore/index/block_copy.h"
#include "kvstore/index/chain.h"
#include "kvstore/index/lookup.h"
#include "kvstore/transfer/chain.h"
#include "kvstore/transfer/load.h"
#include "kvstore/transfer/load_start.h"
#include "kvstore/transfer/private.h"
#include "kvstore/transfer/room.h"
#include "kvstore/transfer/sequence.h"
#include "kvstore/transfer/sequence_state.h"
#include "kvstore/transfer/writer.h"

/* Each shed waits for the disk, so it takes enough to last for many steps. */
enum { SHED_SHARE = 8 };

static bool is_on_device(const hx_block_copy *copy)
{
    return copy && copy->tier == HX_DEVICE;
}

/* A lower tier may have evicted what it was handed. */
static void write_again(hx_sequence *sequence, size_t first)
{
    for (hx_tier tier = HX_DRAM; tier < HX_TIERS; tier++)
        sequence->written[tier] = HX_MIN(sequence->written[tier], first);
    hx_sequence_write_behind(sequence);
}

static bool is_on_its_way_down(const hx_block *block)
{
    return block->dirty || (hx_block_in(block, HX_DRAM) && hx_block_in(block, HX_DRAM)->load);
}

static bool is_held_below(const hx_transfers *transfers, const hx_block *block)
{
    return hx_block_segment(block) ||
           (transfers->options->dram_bytes && hx_block_in(block, HX_DRAM) && !hx_block_in(block, HX_DRAM)->load);
}

bool hx_sequence_finds_disk_stalled(hx_sequence *sequence)
{
    uint64_t bytes = transfers_of(sequence->chain)->disk_counters->written_bytes;
    if (!sequence->stall_due_ns || bytes != sequence->disk_bytes)
        sequence->stall_due_ns = hx_deadline_in_ms(HX_WRITE_STALL_MS);
    sequence->disk_bytes = bytes;
    return hx_now_ns() >= sequence->stall_due_ns;
}

static hx_status choose_blocks(hx_sequence *sequence, size_t blocks)
{
    size_t first = sequence->keyed, chosen = 0;
    blocks = HX_MAX(blocks, (sequence->count - sequence->away) / SHED_SHARE);
    while (first > 0 && chosen < blocks)
        chosen += is_on_device(sequence->copies[--first]);
    if (!chosen)
        return HX_FAIL(HX_BUSY, "busy: the device tier has no room for a step; try again, or raise --device-mem");
    sequence->shedding.first = sequence->shedding.queued = first;
    sequence->shedding.end = sequence->keyed;
    return HX_OK;
}

/* The sequence will depend on these writes, so the daily write budget may not refuse them. False while the disk is too
 * far behind to take them all. */
static bool queue_writes(hx_sequence *sequence)
{
    size_t *next = &sequence->shedding.queued;
    if (*next == sequence->shedding.end)
        return true;
    for (; *next < sequence->shedding.end; ++*next, hx_lock_yield(transfers_of(sequence->chain)->lock))
        if (sequence->copies[*next] && !hx_writer_add(sequence->chain, *next, true))
            return false;
    write_again(sequence, sequence->shedding.first);
    hx_writer_end_chain(sequence->chain);
    return true;
}

/* Of the blocks that it is shedding. */
typedef struct descent {
    bool is_moving, is_held_below;
} descent;

static descent observe(const hx_sequence *sequence)
{
    descent all = {.is_held_below = true};
    for (size_t depth = sequence->shedding.first; depth < sequence->shedding.end; depth++) {
        const hx_block *block = sequence->copies[depth] ? hx_chain_block(sequence->chain, depth) : NULL;
        all.is_moving |= block && is_on_its_way_down(block);
        all.is_held_below &= !block || is_held_below(transfers_of(sequence->chain), block);
        hx_lock_yield(transfers_of(sequence->chain)->lock);
    }
    return all;
}

static hx_status fail_for_the_disk(hx_status status)
{
    return HX_FAIL(status, "busy: the context has outgrown --device-mem, and the disk is too slow to take the rest; "
                           "try again, or raise that or --dram");
}

/* HX_OK once the chosen blocks are as far down as they will get. With a stalled disk, DRAM is far enough. */
static hx_status write_down(hx_sequence *sequence)
{
    hx_transfers *transfers = transfers_of(sequence->chain);
    bool queued = queue_writes(sequence);
    hx_writer_hurry(transfers);
    if (queued && !observe(sequence).is_moving)
        return HX_OK;
    if ((queued && !transfers->counters->dirty_bytes) || !hx_sequence_finds_disk_stalled(sequence))
        return fail_for_the_disk(HX_TIMEOUT);
    if (!observe(sequence).is_held_below) {
        write_again(sequence, sequence->shedding.first);
        return fail_for_the_disk(HX_IO);
    }
    hx_writer_give_up(transfers);
    return HX_OK;
}

static hx_status shed(hx_sequence *sequence, size_t blocks)
{
    hx_transfers *transfers = transfers_of(sequence->chain);
    size_t before = sequence->away;
    if (!sequence->shedding.end)
        HX_TRY(choose_blocks(sequence, blocks));
    HX_TRY(write_down(sequence));
    for (size_t depth = sequence->shedding.first; depth < sequence->shedding.end;
         depth++, hx_lock_yield(transfers->lock)) {
        const hx_block *block = hx_chain_block(sequence->chain, depth);
        if (!is_on_device(sequence->copies[depth]) || !block || !is_held_below(transfers, block))
            continue;
        hx_block_copy_unpin(transfers->index, sequence->copies[depth]);
        sequence->copies[depth] = NULL;
        sequence->placement = 0;
        sequence->away++;
    }
    sequence->shedding.end = 0;
    if (sequence->away > before)
        return HX_OK;
    bool could_fit = hx_sequence_check_own_fit(sequence) == HX_OK;
    return HX_FAIL(could_fit ? HX_UNAVAILABLE : HX_NO_SPACE,
                   "the context has outgrown --device-mem at %zu tokens, and no lower tier has room for it%s raise "
                   "that, --dram or --disk",
                   sequence->known_tokens, could_fit ? " now; try again, or" : ";");
}

hx_status hx_sequence_shed(hx_sequence *sequence, size_t blocks)
{
    hx_transfers *transfers = transfers_of(sequence->chain);
    if (sequence->loading)
        return HX_FAIL(HX_BUSY, "busy: the sequence is still loading");
    hx_lock_acquire(transfers->lock);
    hx_status status = shed(sequence, blocks);
    hx_lock_release(transfers->lock);
    return status;
}

/* A private copy in the other memory tier, pinned, that a load is filling. */
static hx_status start_copy(const hx_chain *chain, size_t depth, hx_block_copy *from, hx_block_copy **copy_out)
{
    hx_load *load = NULL;
    hx_tier tier = from->tier == HX_DEVICE ? HX_DRAM : HX_DEVICE;
    hx_alloc_request alloc = {chain, depth, tier, .may_evict_ancestors = tier == HX_DRAM,
                              .holds_ancestors = tier == HX_DEVICE};
    hx_status status = hx_load_add_private(&load, &alloc, from);
    if (status == HX_OK) {
        *copy_out = load->moves->to;
        hx_block_copy_pin(chain->index, *copy_out);
    }
    hx_load_start(load);
    return status;
}

void hx_sequence_drop_tail(hx_sequence *sequence)
{
    if (sequence->parked_tail)
        hx_block_copy_unpin(sequence->chain->index, sequence->parked_tail);
    sequence->parked_tail = NULL;
}

void hx_sequence_park(hx_sequence *sequence)
{
    const hx_chain *chain = sequence->chain;
    hx_transfers *transfers = transfers_of(chain);
    hx_sequence_drop_late(sequence);
    hx_lock_acquire(transfers->lock);
    /* Without room for it, its few tokens are recomputed. */
    if (!sequence->parked_tail && sequence->known_tokens % chain->space->spec.block_tokens &&
        start_copy(chain, sequence->keyed, sequence->copies[sequence->keyed], &sequence->parked_tail) == HX_OK)
        sequence->parked_tokens = sequence->known_tokens;
    if (!sequence->loading) {
        write_again(sequence, 0);
        hx_writer_end_chain(chain);
    }
    hx_sequence_keep_first(sequence, 0);
    hx_lock_release(transfers->lock);
}

hx_status hx_sequence_unpark_tail(hx_sequence *sequence, int64_t deadline_ns)
{
    const hx_chain *chain = sequence->chain;
    hx_transfers *transfers = transfers_of(chain);
    size_t depth = sequence->count;
    if (!sequence->parked_tail || sequence->away || sequence->parked_tokens / chain->space->spec.block_tokens != depth)
        return HX_OK;
    if (!hx_load_await(transfers, &sequence->parked_tail, 1, deadline_ns))
        return sequence->parked_tail->failed ? HX_OK : HX_FAIL(HX_BUSY, "busy: the sequence is still moving down");
    hx_status status;
    hx_room_wait wait = hx_room_wait_for_block(chain, HX_DEVICE, deadline_ns, HX_NO_WAIT_FOR_LEASES);
    while ((status = start_copy(chain, depth, sequence->parked_tail, &sequence->copies[depth])) == HX_BUSY &&
           hx_await_room(&wait))
        continue;
    hx_room_wait_end(&wait);
    HX_TRY(status);
    sequence->loading = ++sequence->count;
    sequence->known_tokens = sequence->parked_tokens;
    return HX_OK;
}
