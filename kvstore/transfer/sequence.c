#include "base/size.h"
#include "kvstore/index/block_table.h"
#include "kvstore/index/chain.h"
#include "kvstore/index/request_tracker.h"
#include "kvstore/remote_source.h"
#include "kvstore/schema/tenant.h"
#include "kvstore/segment/drive_health.h"
#include "kvstore/transfer/load.h"
#include "kvstore/transfer/sequence_state.h"
#include "kvstore/transfer/writer.h"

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

void hx_sequence_keep_first(hx_sequence *sequence, size_t blocks)
{
    while (sequence->count > blocks) {
        hx_block_copy *last = sequence->copies[--sequence->count];
        if (!last) {
            sequence->away--;
            continue;
        }
        const hx_block_copy *next = sequence->count > blocks ? sequence->copies[sequence->count - 1] : NULL;
        hx_load *load = last->load;
        hx_block_copy_unpin(sequence->chain->store, last);
        if (load && (!next || next->load != load))
            hx_load_cancel(load);
    }
    sequence->loading = HX_MIN(sequence->loading, blocks);
    sequence->keyed = HX_MIN(sequence->keyed, blocks);
    if (sequence->shedding.end > blocks)
        sequence->shedding.end = 0;
    sequence->known_tokens = HX_MIN(sequence->known_tokens, blocks * sequence->chain->space->spec.block_tokens);
    for (hx_tier tier = HX_DRAM; tier < HX_TIERS; tier++)
        sequence->written[tier] = HX_MIN(sequence->written[tier], blocks);
}

/* The most blocks of one sequence that the devices hold. */
static size_t device_blocks(const hx_namespace_spec *spec, const hx_store_options *budgets)
{
    return budgets->device_bytes / hx_sequence_device_bytes(spec, budgets->layout, 1) * budgets->layout.kvp;
}

hx_status hx_sequence_open(hx_chain *chain, hx_sequence **sequence_out)
{
    assert(chain->store->options.device_bytes);
    hx_sequence *sequence = calloc(1, sizeof *sequence);
    if (!sequence || grow(sequence, hx_chain_blocks(chain) + 1) != HX_OK) {
        free(sequence);
        hx_chain_free(chain);
        return HX_OUT_OF_MEMORY();
    }
    sequence->chain = chain;
    sequence->first_lost = SIZE_MAX;
    sequence->room = device_blocks(&chain->space->spec, &chain->store->options);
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
    size_t named = hx_div_up(chain->store->counters.tiers[HX_DEVICE].pinned_bytes, hx_spec_block_bytes(spec));
    for (size_t depth = 0; named && depth < hx_chain_blocks(chain); depth++, named--) {
        const hx_block *block = hx_chain_block(chain, depth);
        if (!block || !(block->named >> HX_DEVICE & 1))
            break;
    }
    size_t all = device_blocks(spec, &chain->store->options);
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
    hx_store *store = sequence->chain->store;
    bool writes = store->counters.dirty_bytes;
    if (writes && hx_sequence_finds_disk_stalled(sequence))
        writes = hx_writer_give_up(store);
    sequence->room_is_coming = others_load || writes;
}

/* The cached blocks after those that it holds stay where they are. */
static void leave_away(hx_sequence *sequence)
{
    const hx_chain *chain = sequence->chain;
    while (sequence->count < hx_chain_blocks(chain)) {
        const hx_block *block = hx_chain_block(chain, sequence->count);
        hx_tier tier = block ? hx_block_tier(block) : HX_TIERS;
        if (tier == HX_TIERS || hx_block_is_offline(chain->store, block))
            break;
        sequence->copies[sequence->count++] = NULL;
        sequence->away++;
        sequence->match.blocks++;
        sequence->match.blocks_at[tier]++;
    }
}

hx_status hx_sequence_load(hx_sequence *sequence, int64_t deadline_ns)
{
    const hx_chain *chain = sequence->chain;
    hx_store *store = chain->store;
    const hx_namespace_spec *spec = &chain->space->spec;
    size_t wanted = hx_chain_blocks(chain);
    assert(!sequence->count);
    HX_TRY(grow(sequence, wanted + 1));
    sequence->recomputes = (!sequence->used || sequence->recomputes) && hx_chain_may_be_deleted(chain);
    wanted = sequence->recomputes ? 0 : wanted;
    hx_store_lock(store);
    bool others_load = store->counters.running_loads;
    sequence->used = true;
    sequence->room = room_for(chain);
    size_t room = store->options.attend_in_dram ? hx_tenant_dram_bytes(store, chain->space) / hx_spec_block_bytes(spec)
                                                : sequence->room;
    if (wanted > room)
        wanted = room - hx_div_up(room, TAIL_SHARE);
    (void)hx_load_prefix(&(hx_load_request){chain, HX_DEVICE, {0, (uint32_t)wanted}, .deadline_ns = deadline_ns},
                         sequence->copies, &sequence->match);
    sequence->count = sequence->loading = sequence->match.blocks;
    if (!sequence->recomputes)
        leave_away(sequence);
    sequence->keyed = sequence->count;
    sequence->known_tokens = sequence->count * spec->block_tokens;
    hx_status status = sequence->away && sequence->loading < wanted
                           ? HX_FAIL(HX_BUSY, "busy: other sequences hold the device tier")
                           : hx_sequence_unpark_tail(sequence, deadline_ns);
    note_shortage(sequence);
    if (status == HX_BUSY)
        expect_room(sequence, others_load);
    hx_store_unlock(store);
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

const hx_chain *hx_sequence_chain(const hx_sequence *sequence)
{
    return sequence->chain;
}

const uint32_t *hx_sequence_tokens(const hx_sequence *sequence, size_t *count_out)
{
    *count_out = sequence->chain->token_count;
    return sequence->chain->tokens;
}

hx_status hx_sequence_append(hx_sequence *sequence, uint32_t token)
{
    return hx_chain_append(sequence->chain, &token, 1);
}

hx_status hx_sequence_append_marked(hx_sequence *sequence, uint32_t token, const hx_key *mark)
{
    return hx_chain_append_marked(sequence->chain, token, mark);
}

uint64_t hx_sequence_device_bytes(const hx_namespace_spec *spec, hx_layout layout, size_t global_tokens)
{
    /* The first rank has the most blocks and the most heads. */
    uint64_t local_blocks = hx_div_up(hx_div_up(global_tokens, spec->block_tokens), layout.kvp);
    return local_blocks * spec->layers * hx_split(spec->kv_heads, layout.tpa, 0).count * hx_spec_head_bytes(spec);
}

hx_status hx_sequence_check_fit(const hx_namespace_spec *spec, const hx_store_options *budgets, size_t global_tokens)
{
    size_t blocks = hx_div_up(global_tokens, spec->block_tokens), room = device_blocks(spec, budgets);
    uint64_t bytes = blocks * hx_spec_block_bytes(spec);
    if (!room)
        return HX_FAIL(HX_NO_SPACE, "one block needs %s on a device, but --device-mem is %s; raise it",
                       hx_size_format(hx_sequence_device_bytes(spec, budgets->layout, 1)).text,
                       hx_size_format(budgets->device_bytes).text);
    if (blocks <= room || bytes <= HX_MAX(budgets->dram_bytes, budgets->disk_bytes))
        return HX_OK;
    return HX_FAIL(HX_NO_SPACE,
                   "%zu tokens need %s on each device, but --device-mem is %s; raise it or --kvp, or give --dram or "
                   "--disk %s to stream them from",
                   global_tokens, hx_size_format(hx_sequence_device_bytes(spec, budgets->layout, global_tokens)).text,
                   hx_size_format(budgets->device_bytes).text, hx_size_format(bytes).text);
}

hx_status hx_sequence_check_own_fit(const hx_sequence *sequence)
{
    const hx_chain *chain = sequence->chain;
    const hx_namespace_spec *spec = &chain->space->spec;
    const hx_store_options *budgets = &chain->store->options;
    const hx_tenant_usage *own = chain->space->tenant->in;
    HX_TRY(hx_sequence_check_fit(spec, budgets, chain->token_count));
    uint64_t bytes = hx_div_up(chain->token_count, spec->block_tokens) * hx_spec_block_bytes(spec);
    uint64_t most = HX_MAX(HX_MIN(own[HX_DRAM].quota_bytes, budgets->dram_bytes),
                           HX_MIN(own[HX_DISK].quota_bytes, budgets->disk_bytes));
    if (bytes > most && bytes > own[HX_DEVICE].quota_bytes)
        return HX_FAIL(HX_NO_SPACE, "%zu tokens need %s, which is more than this tenant's quota of any tier; raise one",
                       chain->token_count, hx_size_format(bytes).text);
    return HX_OK;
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
    hx_store *store = chain->store;
    size_t before = sequence->count, blocks = hx_div_up(global_tokens, chain->space->spec.block_tokens);
    if (blocks <= before)
        return HX_OK;
    if (!store->options.attend_in_dram && blocks - sequence->away > sequence->room) {
        sequence->at_quota = sequence->room == quota_blocks(chain);
        return HX_FAIL(HX_NO_SPACE, "%zu tokens do not fit in --device-mem", global_tokens);
    }
    HX_TRY(grow(sequence, blocks));
    hx_status status = HX_OK;
    hx_wait_budget wait = {.deadline_ns = deadline_ns};
    hx_store_lock(store);
    while (sequence->count < blocks) {
        status = hx_block_copy_alloc(&(hx_alloc_request){chain, sequence->count, HX_DEVICE, .holds_ancestors = true},
                                     &sequence->copies[sequence->count]);
        if (status == HX_OK) {
            sequence->count++;
            continue;
        }
        /* A disk that does not keep up loses its writes, rather than hold the engine up. */
        if (status != HX_BUSY || !(hx_await_room(store, &wait) || (deadline_ns && hx_writer_give_up(store)))) {
            note_shortage(sequence);
            expect_room(sequence, store->counters.running_loads);
            hx_sequence_keep_first(sequence, before);
            break;
        }
    }
    hx_store_unlock(store);
    return status;
}

void *hx_sequence_block_memory(const hx_sequence *sequence, size_t block, uint32_t tpa_rank)
{
    assert(block < sequence->count);
    const hx_block_copy *copy = sequence->copies[block];
    return copy ? hx_block_copy_address(sequence->chain->store, copy, tpa_rank) : NULL;
}

bool hx_sequence_is_streamed(const hx_sequence *sequence)
{
    return sequence->away > 0;
}

bool hx_sequence_is_loading(const hx_sequence *sequence)
{
    return sequence->loading > 0;
}

hx_status hx_sequence_poll(hx_sequence *sequence, uint32_t *layers)
{
    hx_store *store = sequence->chain->store;
    uint64_t mark;
    if (sequence->late && hx_lease_wait(sequence->late, 0, &(size_t){0}) == HX_TIMEOUT)
        return HX_BUSY;
    hx_sequence_drop_late(sequence);
    hx_store_lock(store);
    while (*layers < sequence->chain->space->spec.layers &&
           hx_load_await_queued(store, sequence->copies, sequence->loading, *layers, 0, &mark) == HX_OK)
        ++*layers;
    size_t whole = hx_load_await(store, sequence->copies, sequence->loading, 0);
    hx_status status = whole == sequence->loading ? HX_OK : sequence->copies[whole]->failed ? HX_CORRUPT : HX_BUSY;
    if (status == HX_OK)
        sequence->loading = 0;
    hx_store_unlock(store);
    return status;
}

hx_status hx_sequence_order_layer(hx_sequence *sequence, uint32_t layer, hx_stream *const *streams, int64_t deadline_ns)
{
    hx_store *store = sequence->chain->store;
    uint64_t mark;
    hx_store_lock(store);
    hx_status status = hx_load_await_queued(store, sequence->copies, sequence->loading, layer, deadline_ns, &mark);
    hx_store_unlock(store);
    if (status != HX_OK)
        return HX_FAIL(status, "a cached block is %s", status == HX_TIMEOUT ? "late" : "damaged");
    for (uint32_t device = 0; mark && device < store->device_count; device++)
        HX_TRY(hx_arena_hold_stream(store->memories[device], mark, streams[device]));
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

void hx_sequence_drop_late(hx_sequence *sequence)
{
    if (sequence->late)
        hx_lease_release(sequence->late);
    sequence->late = NULL;
}

void hx_sequence_rewind(hx_sequence *sequence, int64_t deadline_ns)
{
    hx_store *store = sequence->chain->store;
    if (sequence->late)
        hx_sequence_lose(sequence, sequence->late_block);
    hx_sequence_drop_late(sequence);
    hx_store_lock(store);
    size_t whole = hx_load_await(store, sequence->copies, sequence->loading, deadline_ns);
    size_t good = HX_MIN(whole < sequence->loading ? whole : sequence->count, sequence->first_lost);
    sequence->first_lost = SIZE_MAX;
    hx_store_unlock(store);
    hx_sequence_trim(sequence, good);
}

void hx_sequence_trim(hx_sequence *sequence, size_t blocks)
{
    hx_match *match = &sequence->match;
    hx_store_lock(sequence->chain->store);
    hx_sequence_keep_first(sequence, blocks);
    hx_store_unlock(sequence->chain->store);
    /* Eviction is leaf first, so the deepest blocks are the ones from the slowest tier. */
    for (int tier = HX_DISK; match->blocks > blocks; tier--) {
        size_t lost = HX_MIN(match->blocks - blocks, match->blocks_at[tier]);
        match->blocks_at[tier] -= lost;
        match->blocks -= lost;
    }
}

void hx_sequence_write_behind(hx_sequence *sequence)
{
    const hx_chain *chain = sequence->chain;
    size_t *in_dram = &sequence->written[HX_DRAM], *on_disk = &sequence->written[HX_DISK];
    while (*on_disk < sequence->keyed && hx_writer_add(chain, *on_disk, false))
        ++*on_disk;
    hx_load *load = NULL;
    for (; chain->store->options.dram_bytes && *in_dram < sequence->keyed; ++*in_dram) {
        hx_block *block = hx_chain_block(chain, *in_dram);
        if (block && !block->in[HX_DRAM] && hx_block_tier(block) == HX_DEVICE &&
            hx_load_add(&load, &(hx_alloc_request){chain, *in_dram, .tier = HX_DRAM}, block) != HX_OK)
            break;
    }
    hx_load_start(load);
}

/* Where another write came first, its copy on the devices replaces this one. Without such a copy, or if the index is
 * full, the block stays private. */
static void key_block(hx_sequence *sequence, size_t depth)
{
    hx_store *store = sequence->chain->store;
    hx_block_copy **own = &sequence->copies[depth];
    hx_block *first = hx_block_copy_publish(*own, sequence->chain, depth) == HX_EXISTS
                          ? hx_chain_block(sequence->chain, depth)
                          : NULL;
    hx_tracker_touch(sequence->chain, depth);
    if (!first || hx_block_tier(first) != HX_DEVICE)
        return;
    hx_block_copy_pin(store, first->in[HX_DEVICE]);
    hx_block_copy_unpin(store, *own);
    *own = first->in[HX_DEVICE];
}

void hx_sequence_commit(hx_sequence *sequence, size_t global_tokens)
{
    const hx_chain *chain = sequence->chain;
    size_t full = global_tokens / chain->space->spec.block_tokens;
    assert(global_tokens <= chain->token_count && full <= sequence->count);
    sequence->known_tokens = global_tokens;
    if (!sequence->loading && !sequence->parked_tail && full == sequence->keyed)
        return;
    hx_store_lock(chain->store);
    /* A step has read the whole prefix, so at most the news of its loads is still on its way. */
    hx_load_await(chain->store, sequence->copies, sequence->loading, hx_deadline_in_ms(CALLBACK_PATIENCE_MS));
    sequence->loading = 0;
    hx_sequence_drop_tail(sequence);
    if (full > 0) /* a prompt that is shorter than a block has no turn yet */
        hx_tracker_join(chain, HX_ACCESS_READ);
    for (; sequence->keyed < full; sequence->keyed++)
        key_block(sequence, sequence->keyed);
    hx_sequence_write_behind(sequence);
    hx_store_unlock(chain->store);
}

void hx_sequence_close(hx_sequence *sequence)
{
    if (!sequence)
        return;
    hx_chain *chain = sequence->chain;
    hx_store *store = chain->store;
    hx_sequence_drop_late(sequence);
    hx_store_lock(store);
    if (sequence->used)
        hx_tracker_join(chain, HX_ACCESS_WRITE);
    hx_sequence_write_behind(sequence);
    for (size_t depth = sequence->written[HX_DISK]; depth < sequence->keyed; depth++) {
        const hx_block *block = hx_chain_block(chain, depth);
        store->counters.dropped_writes += block && !block->segment && !block->dirty;
    }
    hx_writer_end_chain(chain);
    hx_sequence_keep_first(sequence, 0);
    hx_sequence_drop_tail(sequence);
    hx_store_unlock(store);
    hx_chain_free(chain);
    free(sequence->copies);
    free(sequence);
}
