#include "engine/dist/reshard.h"

#include "base/clock.h"
#include "engine/exec/workspace.h"
#include "kvstore/remote_source.h"

#include <stdlib.h>

enum { CAPACITY_BYTES = 16 << 20, MAX_BLOCKS = 32 };

static const hx_shard_map WHOLE = {1, {0, 1}};

/* Room for all the blocks of a crossing, in order, in every process. */
typedef struct deck {
    hx_range blocks;
    size_t block_bytes;
    int64_t deadline_ns;
    char *bytes;
} deck;

/* A place in one stripe's blocks on the deck. */
typedef struct cursor {
    const deck *on;
    hx_shard_map stripe;
    size_t own_byte;
} cursor;

uint32_t hx_ferry_capacity(const hx_namespace_spec *spec)
{
    return (uint32_t)HX_MIN(hx_div_up(CAPACITY_BYTES, hx_spec_block_bytes(spec)), MAX_BLOCKS);
}

/* The stripe's own blocks on the deck, up to a global block. */
static hx_range own_blocks(const deck *on, hx_shard_map stripe, size_t end)
{
    size_t first = hx_shard_map_own_blocks(stripe, (size_t)on->blocks.first * HX_KERNEL_BLOCK_TOKENS);
    size_t own_end = hx_shard_map_own_blocks(stripe, HX_MAX(end, on->blocks.first) * HX_KERNEL_BLOCK_TOKENS);
    return (hx_range){(uint32_t)first, (uint32_t)(own_end - first)};
}

static size_t global_block(hx_shard_map stripe, size_t own_block)
{
    return hx_shard_map_position(stripe, own_block * HX_KERNEL_BLOCK_TOKENS) / HX_KERNEL_BLOCK_TOKENS;
}

static char *place_of(const deck *on, hx_shard_map stripe, size_t own_block)
{
    return on->bytes + (global_block(stripe, own_block) - on->blocks.first) * on->block_bytes;
}

static hx_status stow(void *context, const void *bytes, size_t size)
{
    cursor *at = context;
    for (size_t done = 0, piece; done < size; done += piece, at->own_byte += piece) {
        size_t within = at->own_byte % at->on->block_bytes;
        piece = HX_MIN(size - done, at->on->block_bytes - within);
        memcpy(place_of(at->on, at->stripe, at->own_byte / at->on->block_bytes) + within, (const char *)bytes + done,
               piece);
    }
    return HX_OK;
}

/* Returns the first global block that it should have brought and did not, or the end. */
static size_t load(const deck *on, hx_shard_map stripe, const hx_chain *chain)
{
    size_t end = (size_t)on->blocks.first + on->blocks.count, copied;
    hx_range own = own_blocks(on, stripe, end);
    cursor at = {on, stripe, own.first * on->block_bytes};
    if (own.count)
        (void)hx_chain_copy(chain, own, (hx_block_sink){stow, &at}, on->deadline_ns, &copied);
    return HX_MIN(global_block(stripe, at.own_byte / on->block_bytes), end);
}

static void unload(const deck *on, hx_shard_map stripe, const hx_chain *chain, size_t end)
{
    hx_range own = own_blocks(on, stripe, end);
    hx_put *put;
    if (!own.count ||
        hx_put_start(chain, &(hx_put_options){.deadline_ns = on->deadline_ns, .first_block = own.first}, &put) != HX_OK)
        return;
    for (size_t block = own.first; block < own.first + own.count; block++)
        if (hx_put_append(put, place_of(on, stripe, block), on->block_bytes) != HX_OK)
            break;
    hx_put_abort(put); /* the chain goes on, and its whole blocks stay */
}

/* Lists bytes that go between the leader and a follower, if this process is either. */
static size_t list(const hx_world *world, uint32_t follower, bool to_leader, void *bytes, size_t size,
                   hx_world_message *out)
{
    uint32_t self = hx_world_index(world);
    if (!follower || (self && self != follower))
        return 0;
    bool sends = to_leader == (self == follower);
    *out = (hx_world_message){self ? 0 : follower, sends ? bytes : NULL, sends ? NULL : bytes, size};
    return 1;
}

/* Each block goes to or from its owner, and `*end` becomes where the first sender came short. */
static hx_status cross(const hx_relay *relay, const deck *on, bool to_leader, uint64_t *end)
{
    hx_shard_map stripe = relay->forward->stripe;
    uint32_t processes = hx_world_count(relay->world);
    uint64_t ends[HX_MAX_PROCESSES];
    hx_world_message parcels[MAX_BLOCKS + HX_MAX_PROCESSES];
    size_t count = 0;
    for (uint32_t i = 0; i < on->blocks.count; i++) {
        uint32_t owner = (on->blocks.first + i) % stripe.kvp / stripe.ranks.count;
        count +=
            list(relay->world, owner, to_leader, on->bytes + i * on->block_bytes, on->block_bytes, parcels + count);
    }
    for (uint32_t i = 0; i < processes; i++) {
        ends[i] = *end;
        count += list(relay->world, i, to_leader, &ends[i], sizeof *ends, parcels + count);
    }
    HX_TRY(hx_world_sendrecv(relay->world, HX_CONTROL_CHANNEL, parcels, count));
    for (uint32_t i = 0; i < processes; i++)
        *end = HX_MIN(*end, ends[i]);
    return HX_OK;
}

hx_status hx_ferry(hx_relay *relay, const hx_portion *portion, const hx_chain *whole, const hx_crossing *crossing,
                   int64_t timeout_ms)
{
    const hx_chain *own = hx_sequence_chain(portion->sequence);
    deck on = {crossing->blocks, hx_spec_block_bytes(hx_chain_spec(own)), hx_deadline_in_ms(timeout_ms), NULL};
    on.bytes = calloc(on.blocks.count * on.block_bytes + 1, 1);
    if (!on.bytes)
        return hx_world_fail(relay->world, HX_OUT_OF_MEMORY());
    uint64_t end = crossing->to_whole ? load(&on, portion->stripe, own) : whole ? load(&on, WHOLE, whole) : UINT64_MAX;
    hx_status status = cross(relay, &on, crossing->to_whole, &end);
    if (status == HX_OK && !crossing->to_whole)
        unload(&on, portion->stripe, own, end);
    else if (status == HX_OK && whole)
        unload(&on, WHOLE, whole, end);
    free(on.bytes);
    HX_TRY(status);
    size_t cached_tokens = hx_chain_lookup(own).blocks * HX_KERNEL_BLOCK_TOKENS;
    return hx_relay_answer(relay, &(hx_answer){.known_tokens = hx_shard_map_position(portion->stripe, cached_tokens)});
}
