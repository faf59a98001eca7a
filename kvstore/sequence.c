#include "kvstore/sequence.h"

#include "base/size.h"
#include "kvstore/chain.h"
#include "kvstore/load.h"
#include "kvstore/prefix_index.h"
#include "kvstore/turn.h"
#include "kvstore/writer.h"

#include <assert.h>
#include <stdlib.h>

enum { CALLBACK_PATIENCE_MS = 1000 };

struct hx_sequence {
    hx_chain *chain;
    hx_match match;
    hx_resident **residents;
    bool loaded; /* a step has used every layer of the prefix */
    size_t count, capacity;
    size_t keyed;              /* leading blocks that are full */
    size_t written[HX_LEVELS]; /* leading blocks that have been handed to each lower tier */
};

static hx_status grow(hx_sequence *sequence, size_t blocks)
{
    if (blocks <= sequence->capacity)
        return HX_OK;
    size_t capacity = HX_MAX(blocks, 2 * sequence->capacity);
    hx_resident **residents = realloc(sequence->residents, capacity * sizeof *residents);
    if (!residents)
        return HX_OUT_OF_MEMORY();
    sequence->residents = residents;
    sequence->capacity = capacity;
    return HX_OK;
}

static void keep_first(hx_sequence *sequence, size_t blocks)
{
    while (sequence->count > blocks)
        hx_resident_unpin(sequence->chain->store, sequence->residents[--sequence->count]);
}

hx_status hx_sequence_open(hx_chain *chain, int64_t deadline_ns, hx_sequence **sequence_out)
{
    assert(chain->store->options.device_bytes);
    hx_range blocks = {0, (uint32_t)hx_chain_blocks(chain)};
    hx_sequence *sequence = calloc(1, sizeof *sequence);
    if (!sequence || grow(sequence, blocks.count + 1) != HX_OK) {
        free(sequence);
        hx_chain_free(chain);
        return HX_OUT_OF_MEMORY();
    }
    sequence->chain = chain;
    hx_store_lock(chain->store);
    /* Whatever cannot be loaded is recomputed, and the reservation for that reports a lack of room. */
    (void)hx_load_prefix(&(hx_demand){chain, HX_DEVICE, blocks, .deadline_ns = deadline_ns}, sequence->residents,
                         &sequence->match);
    hx_store_unlock(chain->store);
    sequence->count = sequence->keyed = sequence->match.blocks;
    *sequence_out = sequence;
    return HX_OK;
}

hx_match hx_sequence_match(const hx_sequence *sequence)
{
    return sequence->match;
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

uint64_t hx_sequence_device_bytes(const hx_namespace_spec *spec, hx_layout layout, size_t global_tokens)
{
    /* The first rank has the most blocks and the most heads. */
    uint64_t local_blocks = hx_div_up(hx_div_up(global_tokens, spec->block_tokens), layout.kvp);
    return local_blocks * spec->layers * hx_split(spec->kv_heads, layout.tpa, 0).count * hx_spec_head_bytes(spec);
}

hx_status hx_sequence_check_fit(const hx_namespace_spec *spec, hx_layout layout, uint64_t device_bytes,
                                size_t global_tokens)
{
    uint64_t bytes = hx_sequence_device_bytes(spec, layout, global_tokens);
    if (bytes > device_bytes)
        return HX_FAIL(HX_NO_SPACE, "%zu tokens need %s on each device, but --device-mem is %s; raise it or --kvp",
                       global_tokens, hx_size_format(bytes).text, hx_size_format(device_bytes).text);
    return HX_OK;
}

hx_status hx_sequence_reserve(hx_sequence *sequence, size_t global_tokens, int64_t deadline_ns)
{
    const hx_chain *chain = sequence->chain;
    hx_store *store = chain->store;
    size_t before = sequence->count, blocks = hx_div_up(global_tokens, chain->space->spec.block_tokens);
    if (blocks <= before)
        return HX_OK;
    if (!store->options.attend_in_dram)
        HX_TRY(hx_sequence_check_fit(&chain->space->spec, store->options.layout, store->options.device_bytes,
                                     global_tokens));
    HX_TRY(grow(sequence, blocks));
    hx_status status = HX_OK;
    hx_patience patience = {.deadline_ns = deadline_ns};
    hx_store_lock(store);
    while (sequence->count < blocks) {
        status = hx_resident_create(&(hx_room){chain, sequence->count, HX_DEVICE, .holds_ancestors = true},
                                    &sequence->residents[sequence->count]);
        if (status == HX_OK) {
            sequence->count++;
            continue;
        }
        /* A disk that does not keep up loses its writes, rather than hold the engine up. */
        if (status != HX_BUSY || !(hx_resident_await_room(store, &patience) || hx_writer_give_up(store))) {
            keep_first(sequence, before);
            break;
        }
    }
    hx_store_unlock(store);
    return status;
}

void *hx_sequence_shard(const hx_sequence *sequence, size_t block, uint32_t tpa_rank)
{
    assert(block < sequence->count);
    return hx_resident_address(sequence->chain->store, sequence->residents[block], tpa_rank);
}

bool hx_sequence_is_loading(const hx_sequence *sequence)
{
    return !sequence->loaded;
}

hx_status hx_sequence_order_layer(hx_sequence *sequence, uint32_t layer, hx_stream *const *streams, int64_t deadline_ns)
{
    hx_store *store = sequence->chain->store;
    uint64_t mark;
    hx_store_lock(store);
    bool coming = hx_load_await_queued(store, sequence->residents, sequence->match.blocks, layer, deadline_ns, &mark);
    hx_store_unlock(store);
    if (!coming)
        return HX_FAIL(HX_CORRUPT, "a cached block is damaged or late");
    for (uint32_t device = 0; mark && device < store->device_count; device++)
        HX_TRY(hx_tier_hold_stream(store->memories[device], mark, streams[device]));
    return HX_OK;
}

void hx_sequence_rewind(hx_sequence *sequence, int64_t deadline_ns)
{
    hx_store *store = sequence->chain->store;
    hx_match *match = &sequence->match;
    hx_store_lock(store);
    size_t good = hx_load_await(store, sequence->residents, match->blocks, deadline_ns);
    while (sequence->count > good) {
        hx_load *load = sequence->residents[sequence->count - 1]->load;
        keep_first(sequence, sequence->count - 1);
        if (load && (sequence->count == good || sequence->residents[sequence->count - 1]->load != load))
            hx_load_cancel(load);
    }
    hx_store_unlock(store);
    /* Eviction is leaf first, so the deepest blocks are the ones from the slowest tier. */
    for (int level = HX_DISK; match->blocks > good; level--) {
        size_t lost = HX_MIN(match->blocks - good, match->blocks_at[level]);
        match->blocks_at[level] -= lost;
        match->blocks -= lost;
    }
    sequence->keyed = good;
}

/* Each tier takes blocks in order, until it has no room; the next call goes on from there. */
static void write_behind(hx_sequence *sequence)
{
    const hx_chain *chain = sequence->chain;
    size_t *in_dram = &sequence->written[HX_DRAM], *on_disk = &sequence->written[HX_DISK];
    while (*on_disk < sequence->keyed && hx_writer_add(chain, *on_disk, false))
        ++*on_disk;
    hx_load *load = NULL;
    for (; chain->store->options.dram_bytes && *in_dram < sequence->keyed; ++*in_dram) {
        hx_block *block = hx_chain_block(chain, *in_dram);
        if (block && !block->in[HX_DRAM] && hx_block_level(block) == HX_DEVICE &&
            hx_load_add(&load, &(hx_room){chain, *in_dram, .level = HX_DRAM}, block) != HX_OK)
            break;
    }
    hx_load_start(load);
}

/* Where another write came first, its copy on the devices replaces this one. Without such a copy, or if the index is
 * full, the block stays private. */
static void key_block(hx_sequence *sequence, size_t depth)
{
    hx_store *store = sequence->chain->store;
    hx_resident **own = &sequence->residents[depth];
    hx_block *first =
        hx_resident_publish(*own, sequence->chain, depth) == HX_EXISTS ? hx_chain_block(sequence->chain, depth) : NULL;
    hx_turn_touch(sequence->chain, depth);
    if (!first || hx_block_level(first) != HX_DEVICE)
        return;
    hx_resident_pin(store, first->in[HX_DEVICE]);
    hx_resident_unpin(store, *own);
    *own = first->in[HX_DEVICE];
}

void hx_sequence_commit(hx_sequence *sequence, size_t global_tokens)
{
    const hx_chain *chain = sequence->chain;
    size_t full = global_tokens / chain->space->spec.block_tokens;
    assert(global_tokens <= chain->token_count && full <= sequence->count);
    if (sequence->loaded && full == sequence->keyed)
        return;
    hx_store_lock(chain->store);
    /* A step has read the whole prefix, so at most the news of its loads is still on its way. */
    if (!sequence->loaded)
        hx_load_await(chain->store, sequence->residents, sequence->match.blocks,
                      hx_deadline_in_ms(CALLBACK_PATIENCE_MS));
    sequence->loaded = true;
    if (full > 0) /* a prompt that is shorter than a block has no turn yet */
        hx_turn_join(chain, HX_ACCESS_READ);
    for (; sequence->keyed < full; sequence->keyed++)
        key_block(sequence, sequence->keyed);
    write_behind(sequence);
    hx_store_unlock(chain->store);
}

void hx_sequence_close(hx_sequence *sequence)
{
    if (!sequence)
        return;
    hx_chain *chain = sequence->chain;
    hx_store *store = chain->store;
    hx_store_lock(store);
    hx_turn_join(chain, HX_ACCESS_WRITE);
    write_behind(sequence);
    for (size_t depth = sequence->written[HX_DISK]; depth < sequence->keyed; depth++) {
        const hx_block *block = hx_chain_block(chain, depth);
        store->counters.dropped_writes += block && !block->run && !block->dirty;
    }
    hx_writer_end_chain(chain);
    keep_first(sequence, 0);
    hx_store_unlock(store);
    hx_chain_free(chain);
    free(sequence->residents);
    free(sequence);
}
