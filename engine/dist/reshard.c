#include "engine/dist/reshard.h"

#include "base/clock.h"
#include "kvstore/remote_source.h"

#include <stdlib.h>

enum { CAPACITY_BYTES = 16 << 20, MAX_BLOCKS = 32 };

static const hx_shard_map WHOLE = {1, {0, 1}};

/* Room for all the blocks of one reshard, in order, in every process. */
typedef struct staging {
    hx_range blocks;
    size_t block_bytes;
    int64_t deadline_ns;
    char *bytes;
} staging;

/* A place in one shard's blocks in the staging memory. */
typedef struct staging_cursor {
    const staging *staged;
    hx_shard_map shard_map;
    size_t own_byte;
} staging_cursor;

uint32_t hx_reshard_capacity(const hx_namespace_spec *spec)
{
    return (uint32_t)HX_MIN(hx_div_up(CAPACITY_BYTES, hx_spec_block_bytes(spec)), MAX_BLOCKS);
}

/* The shard's own blocks in the staging memory, up to a global block. */
static hx_range own_blocks(const staging *staged, hx_shard_map shard_map, size_t end)
{
    size_t first = hx_shard_map_own_blocks(shard_map, (size_t)staged->blocks.first * HX_KERNEL_BLOCK_TOKENS);
    size_t own_end = hx_shard_map_own_blocks(shard_map, HX_MAX(end, staged->blocks.first) * HX_KERNEL_BLOCK_TOKENS);
    return (hx_range){(uint32_t)first, (uint32_t)(own_end - first)};
}

static size_t global_block(hx_shard_map shard_map, size_t own_block)
{
    return hx_shard_map_position(shard_map, own_block * HX_KERNEL_BLOCK_TOKENS) / HX_KERNEL_BLOCK_TOKENS;
}

static char *place_of(const staging *staged, hx_shard_map shard_map, size_t own_block)
{
    return staged->bytes + (global_block(shard_map, own_block) - staged->blocks.first) * staged->block_bytes;
}

static hx_status copy_to_staging(void *context, const void *bytes, size_t size)
{
    staging_cursor *at = context;
    for (size_t done = 0, piece; done < size; done += piece, at->own_byte += piece) {
        size_t within = at->own_byte % at->staged->block_bytes;
        piece = HX_MIN(size - done, at->staged->block_bytes - within);
        memcpy(place_of(at->staged, at->shard_map, at->own_byte / at->staged->block_bytes) + within,
               (const char *)bytes + done, piece);
    }
    return HX_OK;
}

/* Returns the first global block that it should have brought and did not, or the end. */
static size_t read_blocks(const staging *staged, hx_shard_map shard_map, const hx_chain *chain)
{
    size_t end = (size_t)staged->blocks.first + staged->blocks.count, copied;
    hx_range own = own_blocks(staged, shard_map, end);
    staging_cursor at = {staged, shard_map, own.first * staged->block_bytes};
    if (own.count)
        (void)hx_chain_copy(chain, own, (hx_block_sink){copy_to_staging, &at}, staged->deadline_ns, &copied);
    return HX_MIN(global_block(shard_map, at.own_byte / staged->block_bytes), end);
}

static void write_blocks(const staging *staged, hx_shard_map shard_map, const hx_chain *chain, size_t end)
{
    hx_range own = own_blocks(staged, shard_map, end);
    hx_put *put;
    if (!own.count ||
        hx_put_start(chain, &(hx_put_options){.deadline_ns = staged->deadline_ns, .first_block = own.first}, &put) !=
            HX_OK)
        return;
    for (size_t block = own.first; block < own.first + own.count; block++)
        if (hx_put_append(put, place_of(staged, shard_map, block), staged->block_bytes) != HX_OK)
            break;
    hx_put_abort(put); /* the chain goes on, and its whole blocks stay */
}

/* Lists bytes that go between the leader and a follower, if this process is either. */
static size_t add_message(const hx_world *world, uint32_t follower, bool to_leader, void *bytes, size_t size,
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
static hx_status exchange_blocks(const hx_control_channel *channel, const staging *staged, bool to_leader,
                                 uint64_t *end)
{
    hx_shard_map shard_map = channel->shard_map;
    uint32_t processes = hx_world_count(channel->world);
    uint64_t ends[HX_MAX_PROCESSES];
    hx_world_message messages[MAX_BLOCKS + HX_MAX_PROCESSES];
    size_t count = 0;
    for (uint32_t i = 0; i < staged->blocks.count; i++) {
        uint32_t owner = (staged->blocks.first + i) % shard_map.kvp / shard_map.ranks.count;
        count += add_message(channel->world, owner, to_leader, staged->bytes + i * staged->block_bytes,
                             staged->block_bytes, messages + count);
    }
    for (uint32_t i = 0; i < processes; i++) {
        ends[i] = *end;
        count += add_message(channel->world, i, to_leader, &ends[i], sizeof *ends, messages + count);
    }
    HX_TRY(hx_world_sendrecv(channel->world, HX_CONTROL_CHANNEL, messages, count));
    for (uint32_t i = 0; i < processes; i++)
        *end = HX_MIN(*end, ends[i]);
    return HX_OK;
}

hx_status hx_reshard(hx_control_channel *channel, const hx_sequence_shard *shard, const hx_chain *whole,
                     const hx_reshard_range *range, int64_t timeout_ms)
{
    const hx_chain *own = hx_sequence_chain(shard->sequence);
    staging staged = {range->blocks, hx_spec_block_bytes(hx_chain_spec(own)), hx_deadline_in_ms(timeout_ms), NULL};
    staged.bytes = calloc(staged.blocks.count * staged.block_bytes + 1, 1);
    if (!staged.bytes)
        return hx_world_fail(channel->world, HX_OUT_OF_MEMORY());
    uint64_t end = range->to_whole ? read_blocks(&staged, shard->shard_map, own)
                   : whole         ? read_blocks(&staged, WHOLE, whole)
                                   : UINT64_MAX;
    hx_status status = exchange_blocks(channel, &staged, range->to_whole, &end);
    if (status == HX_OK && !range->to_whole)
        write_blocks(&staged, shard->shard_map, own, end);
    else if (status == HX_OK && whole)
        write_blocks(&staged, WHOLE, whole, end);
    free(staged.bytes);
    HX_TRY(status);
    size_t cached_tokens = hx_chain_lookup(own).blocks * HX_KERNEL_BLOCK_TOKENS;
    return hx_control_channel_answer(
        channel, &(hx_shard_answer){.known_tokens = hx_shard_map_position(shard->shard_map, cached_tokens)});
}
